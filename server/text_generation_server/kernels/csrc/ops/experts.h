// Adds up a token's experts. Their products are linear layers; see runtime/experts.cpp.

// In the order of the token's own choices, whichever slots they got.
void mix(const Mix& op, const Choice* choices, int count, int row) {
  const Floats shared_gate = op.shared_gate.data ? times_sigmoid(splat(1), splat(*op.shared_gate.row<float>(row))) : splat(1);
  float* out = op.output.row<float>(row);
  for (int i = 0; i < op.width; i += LANES) {
    Floats sum{};
    for (const Rows& part : op.shared) sum += load(part.row<float>(row) + i);
    sum *= shared_gate;
    for (int k = 0; k < count; ++k)
      sum = fma(load(op.products.row<float>(choices[k].slot) + i), splat(choices[k].weight), sum);
    store(out + i, sum);
  }
}

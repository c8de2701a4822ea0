// RMS normalisation, alone and fused with the sum over ranks and the residual connection.

template <class T>
INLINE void rms_norm(const float* x, const float* weight, int width, float epsilon, T* out) {
  Floats squares{};
  for (int i = 0; i < width; i += LANES) {
    const Floats v = load_some(x + i, width - i, 0);
    squares = fma(v, v, squares);
  }
  const float scale = 1.0f / __builtin_sqrtf(sum_lanes(squares) / width + epsilon);
  for (int i = 0; i < width; i += LANES)
    store_some(out + i, width - i, load_some(x + i, width - i, 0) * scale * load_some(weight + i, width - i, 0));
}

// Every rank adds the same addends in the same order, so the residuals never drift apart.
void add_norm(const AddNorm& op, int row) {
  float* residual = op.residual.row<float>(row);
  const int width = op.width;
  if (op.fresh) std::memset(residual, 0, width * sizeof(float));
  for (const Rows& addend : op.addends) {
    const float* x = addend.row<float>(row);
    for (int i = 0; i < width; i += LANES)
      store_some(residual + i, width - i, load_some(residual + i, width - i, 0) + load_some(x + i, width - i, 0));
  }
  rms_norm(residual, op.weight, width, op.epsilon, op.output.row<Activation>(row));
}

// RMS normalisation, alone and fused with the sum over ranks and the residual connection.

float sum_squares(const float* x, int width) {
  Floats squares{};
  for (int i = 0; i < width; i += LANES) {
    const Floats v = load_some(x + i, width - i, 0);
    squares = fma(v, v, squares);
  }
  return sum_lanes(squares);
}

INLINE float inverse_rms(float squares, int width, float epsilon) {
  return 1.0f / __builtin_sqrtf(squares / width + epsilon);
}

// `weight` may be null.
template <class T>
INLINE void rescale(const float* x, float scale, const float* weight, int width, T* out) {
  for (int i = 0; i < width; i += LANES) {
    const Floats v = load_some(x + i, width - i, 0) * scale;
    store_some(out + i, width - i, weight ? v * load_some(weight + i, width - i, 0) : v);
  }
}

template <class T>
INLINE void rms_norm(const float* x, const float* weight, int width, float epsilon, T* out) {
  rescale(x, inverse_rms(sum_squares(x, width), width, epsilon), weight, width, out);
}

// `spare` may be `x`.
template <class T>
INLINE void normalize(const Norm& norm, const float* x, int width, float* spare, T* out) {
  if (norm.centered) {
    Floats sum{};
    for (int i = 0; i < width; i += LANES) sum += load_some(x + i, width - i, 0);
    const float mean = sum_lanes(sum) / width;
    for (int i = 0; i < width; i += LANES) store(spare + i, load_some(x + i, width - i, 0) - mean);
    x = spare;
  }
  if (norm.weight) rms_norm(x, norm.weight, width, norm.epsilon, out);
  else rescale(x, 1, nullptr, width, out);
}

// Every rank adds the same addends in the same order, so the residuals never drift apart.
void add_norm(const AddNorm& op, int row) {
  const int width = op.width;
  float *residual = op.residual.row<float>(row), *sum = scratch(round_up(width, LANES));
  std::memset(sum, 0, round_up(width, LANES) * sizeof(float));
  for (const Rows& addend : op.addends) {
    const float* x = addend.row<float>(row);
    for (int i = 0; i < width; i += LANES) store(sum + i, load(sum + i) + load_some(x + i, width - i, 0));
  }
  if (op.post_norm.weight) normalize(op.post_norm, sum, width, sum, sum);
  for (int i = 0; i < width; i += LANES) {
    const Floats before = op.fresh ? Floats{} : load_some(residual + i, width - i, 0);
    store_some(residual + i, width - i, (before + load(sum + i) * op.scale) * op.residual_scale);
  }
  if (op.output.data) normalize(op.norm, residual, width, sum, op.output.row<Activation>(row));
}

void gated_norm(const GatedNorm& op, int row) {
  for (int head = 0, width = op.head_dim; head < op.heads; ++head) {
    const float *x = op.values.row<float>(row) + head * width, *gates = op.gates.row<float>(row) + head * width;
    const float scale = inverse_rms(sum_squares(x, width), width, op.epsilon);
    for (int i = 0, left = width; left > 0; i += LANES, left -= LANES)
      store_some(op.output.row<Activation>(row) + head * width + i, left,
                 load_some(x + i, left, 0) * scale * load_some(op.weight + i, left, 0) * silu(load_some(gates + i, left, 0)));
  }
}

void norm_share(const NormShare& op, int row) {
  float squares = 0, *values = op.values.row<float>(row);
  for (const Rows& each : op.squares) squares += *each.row<float>(row);
  rescale(values, inverse_rms(squares, op.whole_width, op.epsilon), op.weight, op.width, values);
}

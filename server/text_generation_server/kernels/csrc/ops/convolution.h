// The short causal convolution of recurrent layers.

void convolve(const Convolution& op, const Sequence& s, int part) {
  const int first = part * CHANNEL_RUN, count = std::min(op.channels - first, CHANNEL_RUN);
  run_sequence(op.slots, s, part, op.part_words(op.taps), [&](const float* before, float* after, const float* inputs, int row) {
    const size_t channels = op.channels, kept = op.taps - 1;
    const float *weights = op.weights + first, *bias = op.bias ? op.bias + first : nullptr;
    const float *values = inputs + first, *factors = op.gates.data ? values + channels : nullptr;
    prefetch_later_row(values, count, op.slots.inputs);
    if (factors) prefetch_later_row(factors, count, op.slots.inputs);

    Floats sums[CHANNEL_RUN / LANES];
    for (int i = 0, left = count; left > 0; i += LANES, left -= LANES) {
      Floats x = load_some(values + i, left, 0), sum = bias ? load_some(bias + i, left, 0) : Floats{};
      if (factors) x *= load_some(factors + i, left, 0);
      ROLLED for (size_t tap = kept; tap > 0; --tap, before += LANES, after += LANES) {  // each input moves back one place
        sum = fma(x, load_some(weights + tap * channels + i, left, 0), sum);
        const Floats older = load(before);
        store(after, x);
        x = older;
      }
      sums[i / LANES] = fma(x, load_some(weights + i, left, 0), sum);
    }

    if (row < 0) return;
    if (factors) {
      const float* gates = op.gates.row<float>(row) + first;
      Activation* output = op.output.row<Activation>(row) + first;
      for (int i = 0; i < count; i += LANES) store_some(output + i, count - i, sums[i / LANES] * load_some(gates + i, count - i, 0));
    } else {
      float* output = op.output.row<float>(row) + first;
      for (int i = 0; i < count; i += LANES) store_some(output + i, count - i, silu(sums[i / LANES]));
    }
  });
}

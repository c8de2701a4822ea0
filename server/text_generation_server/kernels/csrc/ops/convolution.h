// The short causal convolution of recurrent layers.

void convolve(const Convolution& op, const Sequence& s, int part) {
  const int channels = op.channels, kept = op.taps - 1;
  const int first = part * CHANNEL_RUN, count = std::min(channels - first, CHANNEL_RUN);
  const float *weights = op.weights + first, *bias = op.bias ? op.bias + first : nullptr;
  const bool gated = op.gates.data;
  run_sequence(op.slots, s, part, op.part_words(op.taps), [&](const float* before, float* after, const float* inputs, int row) {
    inputs += first;
    for (int factor = 0; factor <= gated; ++factor) prefetch_later_row(inputs + factor * channels, count, op.slots.inputs);
    for (int i = 0, left = count; left > 0; i += LANES, left -= LANES) {
      Floats x = load_some(inputs + i, left, 0), sum = bias ? load_some(bias + i, left, 0) : Floats{};
      if (gated) x *= load_some(inputs + channels + i, left, 0);
      for (int tap = kept - 1; tap >= 0; --tap) {  // each input moves back one place
        sum = fma(x, load_some(weights + (tap + 1) * channels + i, left, 0), sum);
        const Floats older = load(before + tap * CHANNEL_RUN + i);
        store(after + tap * CHANNEL_RUN + i, x);
        x = older;
      }
      if (row < 0) continue;
      sum = fma(x, load_some(weights + i, left, 0), sum);
      if (!gated) store_some(op.output.row<float>(row) + first + i, left, silu(sum));
      else store_some(op.output.row<Activation>(row) + first + i, left, sum * load_some(op.gates.row<float>(row) + first + i, left, 0));
    }
  });
}

// The Walsh-Hadamard transform: a rotation that spreads each number of a vector evenly over all of them.

template <int BIT = LANES / 2>
INLINE Floats mix_lanes(Floats v) {
  if constexpr (BIT) return mix_lanes<BIT / 2>(swap_lanes<BIT>(v) + select((lane_numbers() & BIT) != 0, -v, v));
  else return v;
}

// In place, and dot products stay what they were. Where n is no power of two, the longest run that is one is
// rotated at the start, and then at the end.
OUT_OF_LINE void hadamard(float* x, int n) {
  if (n < LANES) return;
  const int size = 1 << (31 - __builtin_clz(n));
  const float scale = 1 / __builtin_sqrtf(size);
  for (float* run = x;; run = x + n - size) {
    for (int i = 0; i < size; i += LANES) store(run + i, mix_lanes(load(run + i) * scale));
    for (int half = LANES; half < size; half *= 2)
      for (int i = 0; i < size; i = (i + LANES + half) & ~half) {
        const Floats a = load(run + i), b = load(run + i + half);
        store(run + i, a + b), store(run + i + half, a - b);
      }
    if (run + size == x + n) return;
  }
}

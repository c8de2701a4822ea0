// Loops that do nothing but read or multiply, to measure what the hardware allows.

uint32_t read_all(const char* memory, size_t bytes) {
  constexpr int STREAMS = 4;  // one would not keep enough reads in flight
  const size_t part = bytes / STREAMS / 64 * 64;
  uint32_t sum = 0;
  for (size_t i = 0; i < part; i += 64) UNROLL for (int s = 0; s < STREAMS; ++s) {
      __builtin_prefetch(memory + s * part + i + 1024);
      sum += load<uint32_t>(memory + s * part + i);
    }
  return sum;
}

// Returns the floating-point operations done.
double multiply_idly(int rounds) {
  constexpr int SUMS = 12;
  volatile float opaque = 0;
  const Floats x = splat(opaque);
  Floats sums[SUMS];
  UNROLL for (Floats& sum : sums) sum = splat(opaque);
  for (int round = 0; round < rounds; ++round) UNROLL for (Floats& sum : sums) {
#ifdef HAS_PAIR_DOT
      sum = pair_dot(sum, (Words)x, (Words)x);
#else
      sum = fma(x, x, sum);
#endif
    }
  UNROLL for (const Floats& sum : sums) opaque = sum[0];
  return 2.0 * rounds * SUMS * sizeof(Floats) / sizeof(Activation);
}

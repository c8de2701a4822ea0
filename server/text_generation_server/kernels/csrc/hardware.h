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

// With the instructions of the linear layers. Returns the multiplications and additions done.
double multiply_idly(int rounds) {
  constexpr int SUMS = 12;
  volatile uint32_t opaque = 0;
  Words x[2] = {Words{} + opaque, Words{} + opaque}, sums[SUMS];
  UNROLL for (Words& sum : sums) sum = Words{} + opaque;
  for (int round = 0; round < rounds; ++round) UNROLL for (Words& sum : sums) {
#if defined(__x86_64__) && !defined(EMULATE_AVX512)
      asm volatile("" : "+v"(x[0]));  // or the product would be computed once
#endif
#ifdef HAS_PAIR_DOT
      sum = (Words)pair_dot((Floats)sum, x[0], x[1]);
#else
      sum = FULL_STORAGE == INT16 ? (Words)integer_dot((Ints)sum, x[0], x[1])
                                  : (Words)fma((Floats)x[0], (Floats)x[1], (Floats)sum);
#endif
    }
  UNROLL for (const Words& sum : sums) opaque = sum[0];
  return 2.0 * rounds * SUMS * sizeof(Words) / (FULL_STORAGE == INT16 ? 2 : sizeof(Activation));
}

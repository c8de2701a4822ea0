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

inline Floats add_product(Floats sum, Words a, Words b) {
#ifdef HAS_PAIR_DOT
  return pair_dot(sum, a, b);
#else
  return fma((Floats)a, (Floats)b, sum);
#endif
}

inline Ints add_product(Ints sum, Words a, Words b) { return integer_dot(sum, a, b); }

// With the instructions of the linear layers. Returns the multiplications and additions done.
double multiply_idly(int rounds) {
  // With too few sums this would time the latency. With casts, the compiler would copy each around its product.
  constexpr int SUMS = LANES == 16 ? 16 : 12;
  volatile uint32_t opaque = 0;
  Words x[2] = {Words{} + opaque, Words{} + opaque};
  using Sum = Arithmetic<false>::Sum;
  Sum sums[SUMS];
  UNROLL for (Sum& sum : sums) sum = (Sum)(Words{} + opaque);
  for (int round = 0; round < rounds; ++round) UNROLL for (Sum& sum : sums) {
      OPAQUE(x[0]);  // or the product would be computed once
      sum = add_product(sum, x[0], x[1]);
    }
  UNROLL for (const Sum& sum : sums) opaque = sum[0];
  return 2.0 * rounds * SUMS * sizeof(Words) / (FULL_STORAGE == INT16 ? 2 : sizeof(Activation));
}

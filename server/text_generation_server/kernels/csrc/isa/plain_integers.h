// The integer operations in the compiler's own vector syntax, which any processor runs.

inline Ints integer_dot(Ints sum, Words a, Words b) {
  const auto low = [](Words pair) { return (Words)((Ints)(pair << 16) >> 16); };
  const auto high = [](Words pair) { return (Words)((Ints)pair >> 16); };
  return (Ints)((Words)sum + low(a) * low(b) + high(a) * high(b));
}

inline Words widen_bytes(const char* from) {
  typedef int8_t Bytes __attribute__((vector_size(LANES * 2)));
  typedef int16_t Shorts __attribute__((vector_size(LANES * 4)));
  Bytes bytes;
  __builtin_memcpy(&bytes, from, sizeof bytes);
  return (Words)__builtin_convertvector(bytes, Shorts);
}

// The integer operations in the compiler's own vector syntax, which any processor runs.

inline Words integer_dot(Words sum, Words a, Words b) {
  typedef int32_t Signed __attribute__((vector_size(LANES * 4)));
  const auto low = [](Words pair) { return (Words)((Signed)(pair << 16) >> 16); };
  const auto high = [](Words pair) { return (Words)((Signed)pair >> 16); };
  return sum + low(a) * low(b) + high(a) * high(b);
}

inline Words widen_bytes(const char* from) {
  typedef int8_t Bytes __attribute__((vector_size(LANES * 2)));
  typedef int16_t Shorts __attribute__((vector_size(LANES * 4)));
  Bytes bytes;
  __builtin_memcpy(&bytes, from, sizeof bytes);
  return (Words)__builtin_convertvector(bytes, Shorts);
}

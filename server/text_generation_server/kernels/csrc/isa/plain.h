// The products in the compiler's own vector syntax, which any processor runs.

constexpr bool FUSED = false;
inline Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }

inline Ints integer_dot(Ints sum, Words a, Words b) {
  const auto low = [](Words pair) { return (Words)((Ints)(pair << 16) >> 16); };
  const auto high = [](Words pair) { return (Words)((Ints)pair >> 16); };
  return (Ints)((Words)sum + low(a) * low(b) + high(a) * high(b));
}

// Out of line only where it stands in for one instruction, which would take long to compile.
#if defined(EMULATE_AVX512)
__attribute__((noinline))
#endif
inline Ints byte_dot(Ints sum, Words weights, const uint32_t& four) {
  const Words inputs = Words{} + four;
  const auto high = [](Pairs bytes, bool is_signed) { return is_signed ? (Shorts)bytes >> 8 : (Shorts)(bytes >> 8); };
  for (int shift : {0, 8}) {
    const Words products = (Words)(high((Pairs)weights << shift, SIGNED_BYTES) * high((Pairs)inputs << shift, true));
    sum += ((Ints)(products << 16) >> 16) + ((Ints)products >> 16);
  }
  return sum;
}

__attribute__((noinline)) Words look_up(const uint8_t (&table)[16], Words bytes) {
  uint8_t* each = reinterpret_cast<uint8_t*>(&bytes);
  for (size_t i = 0; i < sizeof bytes; ++i) each[i] = table[each[i]];
  return bytes;
}

// Infinity becomes NaN.
__attribute__((noinline)) Floats low_float16(Words words) {
  const Ints exponent = (Ints)(words >> 10 & 31), fraction = (Ints)(words & 1023);
  const Floats digits = __builtin_convertvector(exponent == 0 ? 2 * fraction : fraction + 1024, Floats);
  const Floats value = digits * (Floats)((Words)(exponent + 102) << 23 | words >> 15 << 31);
  return exponent == 31 ? Floats{} + NAN : value;
}

inline Floats from_float16(Halves halves) { return low_float16(__builtin_convertvector(halves, Words)); }

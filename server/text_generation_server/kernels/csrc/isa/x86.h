// The products of x86, at the width that Register, X86() and VNNI() name.

constexpr bool FUSED = true, SIGNED_BYTES = false;
inline Floats fma(Floats a, Floats b, Floats c) { return X86(fmadd_ps)(a, b, c); }

#ifdef HAS_VNNI
constexpr bool SHORT_SUMS = false;

inline Ints integer_dot(Ints sum, Words a, Words b) {
  return (Ints)VNNI(dpwssd)((Register)sum, (Register)a, (Register)b);
}

inline Ints byte_dot(Ints sum, Words weights, const uint32_t& inputs) {
  return (Ints)VNNI(dpbusd)((Register)sum, (Register)weights, (Register)(Words{} + inputs));
}
#else
constexpr bool SHORT_SUMS = true;

inline Ints integer_dot(Ints sum, Words a, Words b) { return sum + (Ints)X86(madd_epi16)((Register)a, (Register)b); }

inline Ints byte_dot(Ints sum, Words weights, const uint32_t& inputs) {
  sum = (Ints)((Pairs)sum + (Pairs)X86(maddubs_epi16)((Register)weights, (Register)(Words{} + inputs)));
  OPAQUE(sum);  // or the compiler reorders the additions, and runs out of registers
  return sum;
}
#endif

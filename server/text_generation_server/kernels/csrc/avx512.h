// What both AVX-512 instruction sets have.

inline Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

inline Ints integer_dot(Ints sum, Words a, Words b) {
  return (Ints)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)a, (__m512i)b);
}

inline Words widen_bytes(const char* from) {
  return (Words)_mm512_cvtepi8_epi16(_mm256_loadu_si256((const __m256i*)from));
}

template <class Lanes>
inline unsigned lane_bits(Lanes set) {
  return _mm512_movepi32_mask((__m512i)set);
}

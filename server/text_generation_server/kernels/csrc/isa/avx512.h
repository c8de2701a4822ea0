// What both AVX-512 instruction sets have.
//
// With -DEMULATE_AVX512 the same tiles and layouts compile for any x86 processor, so that the tests
// can check them on machines that lack these instructions.

constexpr int LANES = 16, TILE_ROWS = 6, PANEL_VECTORS = 4, GROUP_PANELS = 1, PREFETCH_BYTES = 4096;
typedef float Floats __attribute__((vector_size(64)));
typedef uint32_t Words __attribute__((vector_size(64)));
typedef int32_t Ints __attribute__((vector_size(64)));

#if defined(EMULATE_AVX512)
#include "plain_integers.h"

inline Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }

template <class Lanes>
inline unsigned lane_bits(Lanes set) {
  unsigned bits = 0;
  for (int i = 0; i < LANES; ++i) bits |= set[i] & 1 << i;
  return bits;
}
#else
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
#endif

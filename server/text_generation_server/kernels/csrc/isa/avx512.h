// What both AVX-512 instruction sets have.
//
// With -DEMULATE_AVX512 the same tiles and layouts compile for any x86 processor, so that the tests
// can check them on machines that lack these instructions.

constexpr int LANES = 16, TILE_ROWS = 6, BLOCK_TILE_ROWS = 6, PANEL_VECTORS = 4, GROUP_PANELS = 1, PREFETCH_BYTES = 4096;
typedef float Floats __attribute__((vector_size(64)));
typedef uint32_t Words __attribute__((vector_size(64)));
typedef int32_t Ints __attribute__((vector_size(64)));
typedef uint16_t Halves __attribute__((vector_size(32)));

constexpr bool SIGNED_BYTES = false;
#include "wide_runs.h"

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

template <int>
inline Ints byte_dot(Ints run, Words weights, Words inputs) {
  return (Ints)_mm512_dpbusd_epi32((__m512i)run, (__m512i)weights, (__m512i)inputs);
}

inline Words look_up(const uint8_t (&table)[16], Words bytes) {
  return (Words)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i*)table)), (__m512i)bytes);
}

inline Floats from_float16(Halves halves) { return _mm512_cvtph_ps((__m256i)halves); }
inline Floats low_float16(Words words) { return _mm512_cvtph_ps(_mm512_cvtepi32_epi16((__m512i)words)); }

template <class Lanes>
inline unsigned lane_bits(Lanes set) {
  return _mm512_movepi32_mask((__m512i)set);
}
#endif

// What the sets of 512-bit vectors have.
//
// With -DEMULATE_AVX512 the same tiles and layouts compile for any x86 processor, so that the tests
// can check them on machines that lack these instructions.

constexpr int LANES = 16, TILE_ROWS = 6, BLOCK_TILE_ROWS = 6, PANEL_VECTORS = 4, GROUP_PANELS = 1, PREFETCH_BYTES = 4096;
#include "types.h"
#ifdef HAS_PAIR_DOT
using Activation = uint16_t;
constexpr Storage FULL_STORAGE = BFLOAT16;
#else
using Activation = float;
constexpr Storage FULL_STORAGE = INT16;
#endif

#if defined(EMULATE_AVX512)
constexpr bool SIGNED_BYTES = false, SHORT_SUMS = false;
#include "plain.h"

template <class Lanes>
inline unsigned lane_bits(Lanes set) {
  unsigned bits = 0;
  for (int i = 0; i < LANES; ++i) bits |= set[i] & 1 << i;
  return bits;
}
#else
using Register = __m512i;
#define X86(operation) _mm512_##operation
#define VNNI(operation) _mm512_##operation##_epi32
#include "x86.h"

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

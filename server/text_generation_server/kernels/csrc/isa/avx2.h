// What both sets of 256-bit vectors have. Weights and the KV cache are multiplied as 16-bit integers.

constexpr int LANES = 8, TILE_ROWS = 6, PANEL_VECTORS = 2, GROUP_PANELS = 2, PREFETCH_BYTES = 512;
#ifdef HAS_VNNI
constexpr int BLOCK_TILE_ROWS = 6;  // its dot product takes five cycles, and two start in each
#else
constexpr int BLOCK_TILE_ROWS = 4;
#endif
#include "types.h"
using Activation = float;
constexpr Storage FULL_STORAGE = INT16;

using Register = __m256i;
#define X86(operation) _mm256_##operation
#define VNNI(operation) _mm256_##operation##_avx_epi32
#include "x86.h"

inline Words look_up(const uint8_t (&table)[16], Words bytes) {
  const __m256i twice = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i*)table));
  return (Words)_mm256_shuffle_epi8(twice, (__m256i)bytes);
}

inline Floats from_float16(Halves halves) { return _mm256_cvtph_ps((__m128i)halves); }

inline Floats low_float16(Words words) {
  const __m256i low = (__m256i)(words & 0xffff);
  return _mm256_cvtph_ps(_mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1)));
}

template <class Lanes>
inline unsigned lane_bits(Lanes set) {
  return _mm256_movemask_ps((__m256)set);
}

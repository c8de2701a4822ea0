// AVX2 with FMA. Weights and the KV cache are multiplied as 16-bit integers.
#if defined(__x86_64__)
#include <immintrin.h>

#include "../ops.h"

// The target is set after the includes, so no shared inline function is compiled for it.
#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c")
#endif

namespace tgs {
namespace {

constexpr int LANES = 8, TILE_ROWS = 6, BLOCK_TILE_ROWS = 4, PANEL_VECTORS = 2, GROUP_PANELS = 2, PREFETCH_BYTES = 512;
typedef float Floats __attribute__((vector_size(32)));
typedef uint32_t Words __attribute__((vector_size(32)));
typedef int32_t Ints __attribute__((vector_size(32)));
typedef uint16_t Halves __attribute__((vector_size(16)));
using Activation = float;
constexpr Storage FULL_STORAGE = INT16;

inline Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

inline Ints integer_dot(Ints sum, Words a, Words b) { return sum + (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b); }

// Pairs of bytes multiply into 16 bits, which hold the sum of a few. Weights of all 8 bits would overflow those
// at once, so their sign moves to the input.
constexpr bool SIGNED_BYTES = true;
constexpr int longest_run(int largest) { return largest <= 16 || largest > 127 ? 8 : largest <= 32 ? 4 : 2; }

inline Ints add_pairs(Ints sum, __m256i pairs) { return integer_dot(sum, (Words)pairs, Words{} + 0x10001); }

template <int LARGEST>
inline Ints start_run(Ints sum) {
  return LARGEST > 127 ? sum : Ints{};
}

template <int LARGEST>
inline Ints byte_dot(Ints run, Words weights, Words inputs) {
  const __m256i w = (__m256i)weights, x = (__m256i)inputs;
  if (LARGEST > 127) run = add_pairs(run, _mm256_maddubs_epi16(_mm256_abs_epi8(w), _mm256_sign_epi8(x, w)));
  else run = (Ints)_mm256_add_epi16((__m256i)run, _mm256_maddubs_epi16(w, x));
  asm("" : "+x"(run));  // or the compiler reorders the additions, and runs out of registers
  return run;
}

template <int LARGEST>
inline Ints end_run(Ints sum, Ints run) {
  return LARGEST > 127 ? run : add_pairs(sum, (__m256i)run);
}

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

#include "../ops/kernels.h"

}  // namespace

const Isa AVX2 = describe("avx2");

}  // namespace tgs

#if defined(__clang__)
#pragma clang attribute pop
#endif
#endif

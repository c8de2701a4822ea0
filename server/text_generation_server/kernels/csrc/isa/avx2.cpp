// AVX2 with FMA. Weights and the KV cache are multiplied as 16-bit integers.
#if defined(__x86_64__)
#include <immintrin.h>

#include "../ops.h"

// The target is set after the includes, so no shared inline function is compiled for it.
#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,fma"))), apply_to = function)
#else
#pragma GCC target("avx2,fma")
#endif

namespace tgs {
namespace {

constexpr int LANES = 8, TILE_ROWS = 6, PANEL_VECTORS = 2, GROUP_PANELS = 2, PREFETCH_BYTES = 512;
typedef float Floats __attribute__((vector_size(32)));
typedef uint32_t Words __attribute__((vector_size(32)));
typedef int32_t Ints __attribute__((vector_size(32)));
using Activation = float;
constexpr Storage FULL_STORAGE = INT16;

inline Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

inline Ints integer_dot(Ints sum, Words a, Words b) { return sum + (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b); }

inline Words widen_bytes(const char* from) { return (Words)_mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i*)from)); }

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

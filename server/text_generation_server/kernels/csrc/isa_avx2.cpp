// AVX2 with FMA. Weights are widened from bfloat16 in registers, and activations stay float32.
#if defined(__x86_64__)
#include <immintrin.h>

#include "ops.h"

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
using Activation = float;

inline Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

template <class Lanes>
inline unsigned lane_bits(Lanes set) {
  return _mm256_movemask_ps((__m256)set);
}

#include "kernels.h"

}  // namespace

const Isa AVX2 = describe("avx2");

}  // namespace tgs

#if defined(__clang__)
#pragma clang attribute pop
#endif
#endif

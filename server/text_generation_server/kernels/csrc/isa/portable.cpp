// 128-bit vectors, which every 64-bit processor has: NEON on Arm, SSE2 on x86.
#include "../ops.h"

#if defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace tgs {
namespace {

constexpr int LANES = 4, PANEL_VECTORS = 4, GROUP_PANELS = 1, PREFETCH_BYTES = 1024;
typedef float Floats __attribute__((vector_size(16)));
typedef uint32_t Words __attribute__((vector_size(16)));
typedef int32_t Ints __attribute__((vector_size(16)));
typedef uint16_t Halves __attribute__((vector_size(8)));
using Activation = float;
constexpr Storage FULL_STORAGE = BFLOAT16;

#if defined(__aarch64__)
constexpr int TILE_ROWS = 5;  // of 32 registers
inline Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
#else
constexpr int TILE_ROWS = 3;  // of 16
inline Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }
#endif

template <class Lanes>
inline unsigned lane_bits(Lanes set) {
  return (set[0] & 1) | (set[1] & 2) | (set[2] & 4) | (set[3] & 8);
}

constexpr int BLOCK_TILE_ROWS = 2;
constexpr bool SIGNED_BYTES = true;
#include "plain_integers.h"
#include "wide_runs.h"
#include "../ops/kernels.h"

}  // namespace

const Isa PORTABLE = describe("portable");

}  // namespace tgs

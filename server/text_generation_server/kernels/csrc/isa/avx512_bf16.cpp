// AVX-512 with the bfloat16 dot product, which multiplies a pair of inputs in one instruction.
#if defined(__x86_64__)
#include <immintrin.h>

#include "../ops.h"

// The target is set after the includes, so no shared inline function is compiled for it.
#if defined(EMULATE_AVX512)
#elif defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,avx512bf16,fma"))), \
                             apply_to = function)
#else
#pragma GCC target("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,avx512bf16,fma")
#endif

namespace tgs {
namespace {

using Activation = uint16_t;
constexpr Storage FULL_STORAGE = BFLOAT16;
#define HAS_PAIR_DOT

#include "avx512.h"

#if defined(EMULATE_AVX512)
// A product of two bfloat16 values is exact in float32, so this rounds as VDPBF16PS does.
__attribute__((noinline)) Floats pair_dot(Floats sum, Words a, Words b) {
  sum += (Floats)(a & 0xffff0000) * (Floats)(b & 0xffff0000);
  return sum + (Floats)(a << 16) * (Floats)(b << 16);
}
#else
inline Floats pair_dot(Floats sum, Words a, Words b) { return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b); }
#endif

#include "../ops/kernels.h"

}  // namespace

const Isa AVX512_BF16 = describe("avx512_bf16");

}  // namespace tgs

#if defined(__clang__) && !defined(EMULATE_AVX512)
#pragma clang attribute pop
#endif
#endif

// AVX-512 with the bfloat16 dot product too, which multiplies a pair of inputs in one instruction.
#include "sets.h"
#include "target.h"

#ifdef BUILD_AVX512_BF16
#include <immintrin.h>

BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,avx512bf16")
namespace tgs {
namespace {

#define HAS_VNNI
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
END_TARGET
#endif

// AVX-512 with the integer dot products.
#include "sets.h"
#include "target.h"

#ifdef BUILD_AVX512
#include <immintrin.h>

BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")
namespace tgs {
namespace {

#define HAS_VNNI
#include "avx512.h"
#include "../ops/kernels.h"

}  // namespace

const Isa AVX512 = describe("avx512");

}  // namespace tgs
END_TARGET
#endif

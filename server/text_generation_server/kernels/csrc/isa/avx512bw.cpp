// AVX-512 without any dot product, as on Skylake.
#include "sets.h"
#include "target.h"

#ifdef BUILD_AVX512BW
#include <immintrin.h>

BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl")
namespace tgs {
namespace {

#include "avx512.h"
#include "../ops/kernels.h"

}  // namespace

const Isa AVX512BW = describe("avx512bw");

}  // namespace tgs
END_TARGET
#endif

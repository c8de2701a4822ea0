// AVX2 with FMA.
#include "sets.h"
#include "target.h"

#ifdef BUILD_AVX2
#include <immintrin.h>

BEGIN_TARGET("avx2,fma,f16c")
namespace tgs {
namespace {

#include "avx2.h"
#include "../ops/kernels.h"

}  // namespace

const Isa AVX2 = describe("avx2");

}  // namespace tgs
END_TARGET
#endif

// AVX2 with the integer dot products, as on Intel's cores without AVX-512.
#include "sets.h"
#include "target.h"

#ifdef BUILD_AVX_VNNI
#include <immintrin.h>

BEGIN_TARGET("avx2,fma,f16c,avxvnni")
namespace tgs {
namespace {

#define HAS_VNNI
#include "avx2.h"
#include "../ops/kernels.h"

}  // namespace

const Isa AVX_VNNI = describe("avx_vnni");

}  // namespace tgs
END_TARGET
#endif

// What every 64-bit processor has: NEON on Arm, SSE2 on x86.
#include "sets.h"
#include "target.h"

#if !defined(EMULATE_AVX512)
#if defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace tgs {
namespace {

#include "portable.h"
#include "../ops/kernels.h"

}  // namespace

const Isa PORTABLE = describe("portable");

}  // namespace tgs
#endif

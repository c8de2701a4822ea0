// NEON with the dot product of bytes, as on Graviton 2, Apple's M1 and their successors.
#include "sets.h"
#include "target.h"

#ifdef BUILD_NEON_DOT
#include <arm_neon.h>

#if defined(__ARM_FEATURE_DOTPROD)
#elif defined(__clang__)
BEGIN_TARGET("dotprod")
#else
BEGIN_TARGET("arch=armv8.2-a+dotprod")
#endif
namespace tgs {
namespace {

#define HAS_BYTE_DOT
#include "portable.h"
#include "../ops/kernels.h"

}  // namespace

const Isa NEON_DOT = describe("neon_dot");

}  // namespace tgs
#if !defined(__ARM_FEATURE_DOTPROD)
END_TARGET
#endif
#endif

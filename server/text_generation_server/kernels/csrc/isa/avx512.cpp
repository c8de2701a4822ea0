// AVX-512 without bfloat16. Weights and the KV cache are multiplied as 16-bit integers.
#if defined(__x86_64__)
#include <immintrin.h>

#include "../ops.h"

// The target is set after the includes, so no shared inline function is compiled for it.
#if defined(EMULATE_AVX512)
#elif defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,fma"))), \
                             apply_to = function)
#else
#pragma GCC target("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,fma")
#endif

namespace tgs {
namespace {

using Activation = float;
constexpr Storage FULL_STORAGE = INT16;

#include "avx512.h"
#include "../ops/kernels.h"

}  // namespace

const Isa AVX512 = describe("avx512");

}  // namespace tgs

#if defined(__clang__) && !defined(EMULATE_AVX512)
#pragma clang attribute pop
#endif
#endif

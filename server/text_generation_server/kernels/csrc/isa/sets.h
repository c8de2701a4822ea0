// The instruction sets that are built: those of this architecture that the compiler knows.
#pragma once

#include "../ops.h"

#if defined(EMULATE_AVX512)
#define BUILD_AVX512
#define BUILD_AVX512_BF16
#elif defined(__x86_64__)
#define BUILD_AVX2
#define BUILD_AVX512BW
#if __has_include(<avxvnniintrin.h>)
#define BUILD_AVX_VNNI
#endif
#if __has_include(<avx512vnniintrin.h>)
#define BUILD_AVX512
#endif
#if __has_include(<avx512bf16intrin.h>)
#define BUILD_AVX512_BF16
#endif
#elif defined(__ARM_FEATURE_DOTPROD) && defined(__aarch64__)
#define BUILD_NEON_DOT
#elif defined(__aarch64__) && defined(__linux__) && (__GNUC__ >= 8 || __clang_major__ >= 16)
#define BUILD_NEON_DOT
#endif

namespace tgs {

extern const Isa AVX512_BF16, AVX512, AVX512BW, AVX_VNNI, AVX2, NEON_DOT, PORTABLE;

}  // namespace tgs

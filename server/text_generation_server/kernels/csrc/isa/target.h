// What lies between BEGIN_TARGET and END_TARGET may use more instructions than the rest of the module.
// Include all headers first, so that no shared inline function is compiled for the target.
#pragma once

#define PRAGMA(text) _Pragma(#text)

#if defined(EMULATE_AVX512) || defined(EMULATE_INTRINSICS)
#define BEGIN_TARGET(features)
#define END_TARGET
#elif defined(__clang__)
#define BEGIN_TARGET(features) PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define END_TARGET PRAGMA(clang attribute pop)
#else
#define BEGIN_TARGET(features) PRAGMA(GCC push_options) PRAGMA(GCC target(features))
#define END_TARGET PRAGMA(GCC pop_options)
#endif

// Hides from the compiler where a vector came from.
#if defined(__x86_64__) && !defined(EMULATE_AVX512) && !defined(EMULATE_INTRINSICS)
#define OPAQUE(vector) asm("" : "+v"(vector))
#elif defined(__aarch64__)
// Volatile, or GCC moves every later load before it, and runs out of registers.
#define OPAQUE(vector) asm volatile("" : "+w"(vector))
#else
#define OPAQUE(vector) void()
#endif

// Stands in for the compiler's header, with SIMDe's implementation of each intrinsic.
#pragma once
#define SIMDE_NO_NATIVE
#define SIMDE_NO_INLINE
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>
#include <simde/x86/fma.h>

// SIMDe 0.7 has these under other names.
#undef _mm512_madd_epi16
#define _mm512_madd_epi16 simde_mm512_madd_epi16
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
#define _mm256_dpwssd_avx_epi32 simde_mm256_dpwssd_epi32
#define __m256bh simde__m256i
#define __m512bh simde__m512bh

// It lacks the conversions, so these follow Intel's descriptions.
#ifndef _mm512_cvtph_ps
static inline __m512 _mm512_cvtph_ps(__m256i halves) {
  const __m512 low = _mm512_castps256_ps512(_mm256_cvtph_ps(_mm256_castsi256_si128(halves)));
  return _mm512_insertf32x8(low, _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1)), 1);
}
#endif

#ifndef _mm512_cvtepi32_epi16
static inline __m256i _mm512_cvtepi32_epi16(__m512i words) {
  uint32_t from[16];
  uint16_t to[16];
  _mm512_storeu_si512(from, words);
  for (int i = 0; i < 16; ++i) to[i] = from[i];
  return _mm256_loadu_si256((const __m256i*)to);
}
#endif

// For finite numbers.
static inline __m256i _mm512_cvtneps_pbh(__m512 floats) {
  uint32_t bits[16];
  _mm512_storeu_ps((float*)bits, floats);
  for (uint32_t& each : bits) each = (each & 0x7f800000 ? each + 0x7fff + (each >> 16 & 1) : each & 0x80000000) >> 16;
  return _mm512_cvtepi32_epi16(_mm512_loadu_si512(bits));
}

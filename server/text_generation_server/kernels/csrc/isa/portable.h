// What the sets of 128-bit vectors have.

constexpr int LANES = 4, PANEL_VECTORS = 4, GROUP_PANELS = 1, PREFETCH_BYTES = 1024;
#include "types.h"
using Activation = float;
constexpr Storage FULL_STORAGE = BFLOAT16;
constexpr bool SIGNED_BYTES = true, SHORT_SUMS = false;

template <class Lanes>
inline unsigned lane_bits(Lanes set) {
  return (set[0] & 1) | (set[1] & 2) | (set[2] & 4) | (set[3] & 8);
}

#if defined(__aarch64__)
#ifdef HAS_BYTE_DOT
constexpr int TILE_ROWS = 5, BLOCK_TILE_ROWS = 5;  // of 32 registers
#else
constexpr int TILE_ROWS = 5, BLOCK_TILE_ROWS = 4;
#endif
constexpr bool FUSED = true;
inline Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }

inline Ints integer_dot(Ints sum, Words a, Words b) {
  const int16x8_t x = (int16x8_t)a, y = (int16x8_t)b;
  return sum + vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y));
}

inline Ints byte_dot(Ints sum, Words weights, const uint32_t& inputs) {
  const int8x16_t w = (int8x16_t)weights;
#ifdef HAS_BYTE_DOT
  // A plain load leaves the vector units free, where one that fills every lane would not. It reads a word too many.
  return vdotq_lane_s32(sum, w, vld1_s8(reinterpret_cast<const int8_t*>(&inputs)), 0);
#else
  const int8x16_t x = (int8x16_t)(Words{} + inputs);  // never -128, so two products fit 16 bits
  return vpadalq_s16(sum, vpaddq_s16(vmull_s8(vget_low_s8(w), vget_low_s8(x)), vmull_high_s8(w, x)));
#endif
}

inline Words look_up(const uint8_t (&table)[16], Words bytes) {
  return (Words)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)bytes);
}

inline Floats from_float16(Halves halves) { return vcvt_f32_f16(vreinterpret_f16_u16(halves)); }
inline Floats low_float16(Words words) { return from_float16(vmovn_u32(words)); }
#else
constexpr int TILE_ROWS = 3, BLOCK_TILE_ROWS = 2;  // of 16
#include "plain.h"
#endif

// Rounds bfloat16 weights to GGUF's blocks while a model loads.

// The product, as an integer from -LEVELS to LEVELS - 1.
template <int LEVELS>
INLINE Floats nearest(Floats x, Floats factor) {
  const Floats shifter = splat(SHIFTER);
  // Near the shifter a float's bits count in ones, and integers are clamped in fewer instructions.
  const Ints bits = (Ints)fma(x, factor, shifter), least = (Ints)shifter - LEVELS, most = (Ints)shifter + (LEVELS - 1);
  const Ints capped = bits < most ? bits : most;
  return (Floats)(capped > least ? capped : least) - shifter;
}

constexpr int FITTED = 512;  // weights at a time: whole blocks of each format, and a group for each lane

// A scale for each group of N among FITTED weights. For 6 bits it is the one that errs least among a few tried.
// For 4 bits it keeps the largest weight exact: fitting lowers the weights' error, but raises the model's.
// A lane takes a whole group, so that nothing is summed across lanes.
template <int N, int LEVELS>
void fit_scales(const float* x, float* scales) {
  static_assert(FITTED % (N * LANES) == 0);
  for (int first = 0; first < FITTED / N; first += LANES, x += N * LANES) {
    float across[N][LANES];
    for (int lane = 0; lane < LANES; ++lane)
      UNROLL for (int i = 0; i < N; ++i) across[i][lane] = x[lane * N + i];
    Floats high{}, low{}, poison{};  // NaN if any weight is not finite
    for (const float* each : across)
      high = larger(load(each), high), low = larger(-load(each), low), poison += load(each) * 0.0f;
    const Floats peak = high > low ? high : -low, size = larger(high, low);
    Floats best = LEVELS == 128 ? size / 127 : peak / float(-LEVELS), best_gain = splat(-1);
    constexpr float STRETCHES[] = {0.0f, -0.6f, -0.3f, 0.3f, 0.6f, 0.9f};
    for (int tried = 0; LEVELS == 32 && tried < 6; tried += 3) {  // three at once, as each sum waits for itself
      Floats factors[3], products[3]{}, squares[3]{};
      UNROLL for (int i = 0; i < 3; ++i) factors[i] = -(LEVELS + STRETCHES[tried + i]) / peak;
      for (const float* each : across)
        UNROLL for (int i = 0; i < 3; ++i) {
          const Floats v = load(each), q = nearest<LEVELS>(v, factors[i]);
          products[i] = fma(q, v, products[i]), squares[i] = fma(q, q, squares[i]);
        }
      UNROLL for (int i = 0; i < 3; ++i) {
        const Floats scale = products[i] / squares[i], gain = scale * products[i];
        best = gain > best_gain ? scale : best, best_gain = larger(gain, best_gain);
      }
    }
    store(scales + first, (size > 1e-30f ? best : Floats{}) + poison);
  }
}

// Writes each weight's integer plus `zero`.
template <int N, int LEVELS>
INLINE void round_weights(const float* x, float scale, int zero, uint8_t* quants) {
  const Floats factor = splat(scale != 0 ? 1 / scale : 0);
  UNROLL for (int i = 0; i < N; i += LANES)
    store_bytes(quants + i, __builtin_convertvector(nearest<LEVELS>(load(x + i), factor), Ints) + zero);
}

// Returns the value that was stored.
INLINE float store_float16(uint8_t* to, float value) {
  const float size = std::fabs(value);
  const uint32_t bits = load<uint32_t>(&size);
  uint16_t half = 0x7e00;  // NaN, for what is too large
  if (size < 0x1p-14f) half = size * 0x1p24f + 0.5f;
  else if (size < 65520) half = (bits - (112 << 23) + 0x1000) >> 13;
  half |= value < 0 ? 0x8000 : 0;
  std::memcpy(to, &half, 2);
  return low_float16(Words{} + half)[0];
}

INLINE void quantize_q6_k(const float* x, const float* scales, uint8_t* block) {
  float peak = 0, poison = 0;
  for (int i = 0; i < 16; ++i) {
    poison += scales[i] * 0;
    peak = std::max(peak, std::fabs(scales[i]));
  }
  const float unit = store_float16(block + 208, peak / 127 + poison);
  round_weights<16, 128>(scales, unit, 0, block + 192);
  uint8_t quants[256];
  for (int i = 0; i < 16; ++i) round_weights<16, 32>(x + 16 * i, unit * int8_t(block[192 + i]), 32, quants + 16 * i);
  std::memset(block, 0, 192);
  for (int span = 0; span < 8; ++span)
    for (int i = 0; i < SPAN; ++i) {
      block[span / 4 * 64 + span % 2 * 32 + i] |= (quants[SPAN * span + i] & 15) << span / 2 % 2 * 4;
      block[128 + span / 4 * 32 + i] |= quants[SPAN * span + i] >> 4 << span % 4 * 2;
    }
}

// The storage is Q8_0, Q4_0 or Q6_K.
void quantize_column(const Matrix& matrix, int column, const uint16_t* weights) {
  const Format& format = FORMATS[matrix.storage];
  uint8_t* const blocks = reinterpret_cast<uint8_t*>(scratch(matrix.column_bytes() / 4 + 1));
  float some[FITTED], scales[FITTED / 16];
  for (int index = 0; index < matrix.blocks(); ++index) {
    const int at = index * format.inputs, within = at % FITTED;
    if (within == 0) {
      for (int i = 0; i < FITTED; i += LANES) store(some + i, load_some(weights + at + i, matrix.inputs - at - i, 0));
      if (matrix.storage == Q6_K) fit_scales<16, 32>(some, scales);
      else if (matrix.storage == Q8_0) fit_scales<SPAN, 128>(some, scales);
      else fit_scales<SPAN, 8>(some, scales);
    }
    const float* x = some + within;
    uint8_t *block = blocks + index * format.bytes, quants[SPAN];
    if (matrix.storage == Q6_K) {
      quantize_q6_k(x, scales + within / 16, block);
    } else if (matrix.storage == Q8_0) {
      round_weights<SPAN, 128>(x, store_float16(block, scales[within / SPAN]), 0, block + 2);
    } else {
      round_weights<SPAN, 8>(x, store_float16(block, scales[within / SPAN]), 8, quants);
      for (int i = 0; i < 16; ++i) block[2 + i] = quants[i] | quants[16 + i] << 4;
    }
  }
  pack_blocks(matrix, column, blocks);
}

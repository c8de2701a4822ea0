// Rounds bfloat16 weights to GGUF's blocks while a model loads.

// The product, as an integer from -LEVELS to LEVELS - 1.
template <int LEVELS>
INLINE Floats nearest(Floats x, Floats factor) {
  const Floats shifter = splat(SHIFTER);
  return larger(smaller(fma(x, factor, shifter) - shifter, splat(LEVELS - 1)), splat(-LEVELS));
}

// The scale with which N weights err least among a few tried.
template <int N, int LEVELS>
INLINE float fitted_scale(const float* x) {
  Floats highs{}, lows{}, poisons{};
  UNROLL for (int i = 0; i < N; i += LANES)
    highs = larger(load(x + i), highs), lows = larger(-load(x + i), lows), poisons += load(x + i) * 0.0f;
  const float high = max_lane(highs), low = max_lane(lows), peak = high > low ? high : -low;
  const float poison = sum_lanes(poisons);  // NaN if any weight is not finite
  if (!(std::fabs(peak) > 1e-30f)) return poison;
  if (LEVELS == 128) return std::fabs(peak) / 127 + poison;
  float best = 0, best_gain = -1;
  UNROLL for (float stretch : {0.0f, -0.6f, -0.3f, 0.3f, 0.6f, 0.9f}) {
    const Floats factor = splat(-(LEVELS + stretch) / peak);
    Floats products{}, squares{};
    UNROLL for (int i = 0; i < N; i += LANES) {
      const Floats v = load(x + i), q = nearest<LEVELS>(v, factor);
      products = fma(q, v, products), squares = fma(q, q, squares);
    }
    const float product = sum_lanes(products), scale = product / sum_lanes(squares);
    if (scale * product > best_gain) best = scale, best_gain = scale * product;
  }
  return best + poison;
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

INLINE void quantize_q6_k(const float* x, uint8_t* block) {
  float scales[16], peak = 0, poison = 0;
  for (int i = 0; i < 16; ++i) {
    poison += (scales[i] = fitted_scale<16, 32>(x + 16 * i)) * 0;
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
  for (int index = 0; index < matrix.blocks(); ++index) {
    float x[256];
    for (int i = 0, at = index * format.inputs; i < format.inputs; i += LANES, at += LANES)
      store(x + i, load_some(weights + at, matrix.inputs - at, 0));
    uint8_t *block = blocks + index * format.bytes, quants[SPAN];
    if (matrix.storage == Q6_K) {
      quantize_q6_k(x, block);
    } else if (matrix.storage == Q8_0) {
      round_weights<SPAN, 128>(x, store_float16(block, fitted_scale<SPAN, 128>(x)), 0, block + 2);
    } else {
      round_weights<SPAN, 8>(x, store_float16(block, fitted_scale<SPAN, 8>(x)), 8, quants);
      for (int i = 0; i < 16; ++i) block[2 + i] = quants[i] | quants[16 + i] << 4;
    }
  }
  pack_blocks(matrix, column, blocks);
}

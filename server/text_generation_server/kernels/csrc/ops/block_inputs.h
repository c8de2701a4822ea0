// Rounds activations to 8 bits for quantized weights, with a scale for each span of a row.

// How the products of a part, which is the quads that share a scale of the weights, are summed.
enum Summing {
  WHOLE,    // in 32 bits
  HALVES,   // in 16 bits, which are widened once
  CENTRED,  // likewise, but they fit only with the quants' middle taken off. They wrap around until the last is in
  WIDENED,  // as products of 16-bit integers: each quad's even bytes are one word, and its odd ones another
};

// Formats that agree in this share their code.
template <Summing HOW, int SCALE_COUNT, bool MINIMUM>
struct Method {
  static constexpr Summing SUMMING = HOW;
  static constexpr int SCALES = SCALE_COUNT, PART = QUADS / SCALES;
  static constexpr bool HAS_MINIMUM = MINIMUM, WIDE = HOW == WIDENED;
  static_assert(!WIDE || SCALES == 1);
};

template <class B>
constexpr int MIDDLE = (B::LARGEST + 1) / 2;

template <class B>
constexpr Summing summing() {
  constexpr int FITS = INT16_MAX / (127 * 2 * QUADS / B::SCALES);
  return !SHORT_SUMS ? WHOLE : B::LARGEST <= FITS ? HALVES : MIDDLE<B> <= FITS ? CENTRED : WIDENED;
}

template <Storage S>
using MethodOf = Method<summing<Block<S>>(), Block<S>::SCALES, Block<S>::HAS_MINIMUM>;

// An integer sum starts from SHIFTER's bits, so it is a float already, and one multiply-add both takes SHIFTER
// off and scales it. The scale has two bits fewer than a float, which makes `unshift` exact.
template <class M>
struct InputSpan {
  uint32_t quads[M::WIDE ? 2 * QUADS : QUADS];
  float scale, unshift;
  uint32_t starts[M::SCALES];  // for each part, less what the weights' zero adds
  uint32_t half_starts[M::SUMMING == CENTRED ? M::SCALES : 0];
  uint32_t crossed_start[M::WIDE];  // for crossed_products()
  float negated_sum[M::HAS_MINIMUM];

  INLINE Floats scaled(Ints sum) const {
    return FUSED ? fma((Floats)sum, splat(scale), splat(unshift)) : ((Floats)sum - SHIFTER) * scale;
  }
};

int span_bytes(Storage storage) {
  int bytes = 0;
  if (is_quantized(storage)) with_block_format(storage, [&](auto s) { bytes = sizeof(InputSpan<MethodOf<s>>); });
  return bytes;
}

// Of the span that begins with input `first`. Those that the matrix has no use for are zeros.
OUT_OF_LINE void gather_span(const Matrix& weights, const Activation* inputs, int first, Activation* span) {
  std::fill_n(span, SPAN, 0);
  for (int i = std::max(0, -first); i < std::min(SPAN, weights.inputs - first); ++i)
    if (const int place = weights.order ? weights.order[first + i] : first + i; place >= 0) span[i] = inputs[place];
}

// NaN if any is not finite.
INLINE float span_scale(const Activation* x) {
  Ints sizes = (Ints)splat(1e-30f);  // without their signs, floats order like their bits, and NaN comes last
  UNROLL for (int i = 0; i < SPAN; i += LANES) {
    const Ints size = (Ints)load_some(x + i, LANES, 0) & 0x7fffffff;
    sizes = size > sizes ? size : sizes;
  }
  const int32_t bits = fold<true, int32_t>(&sizes);
  const float largest = load<float>(&bits), scale = largest / 127 + largest * 0;
  const uint32_t shortened = load<uint32_t>(&scale) & ~3u;
  return load<float>(&shortened);
}

template <class M>
INLINE void round_span(const Activation* x, float scale, int zero, int middle, InputSpan<M>& span) {
  const Floats factor = splat(1 / scale);
  int8_t narrow[SPAN];
  uint8_t* const bytes = M::WIDE ? reinterpret_cast<uint8_t*>(narrow) : reinterpret_cast<uint8_t*>(span.quads);
  Words sums[M::SCALES] = {};
  UNROLL for (int i = 0; i < SPAN; i += LANES) {
    const Words shifted = (Words)fma(load_some(x + i, LANES, 0), factor, splat(SHIFTER));
    store_bytes(bytes + i, (Ints)shifted);
    sums[i * M::SCALES / SPAN] += shifted;
  }
  span.scale = scale, span.unshift = -SHIFTER * scale;
  UNROLL for (int part = 0; part < M::SCALES; ++part) {
    const uint32_t sum = fold<false, uint32_t>(sums + part) - SPAN / M::SCALES * SHIFTER_BITS;
    span.starts[part] = SHIFTER_BITS - zero * sum;
    if constexpr (M::SUMMING == CENTRED) {
      const Words later = sums[part] & (Words)(lane_numbers() % 4 >= 2);  // SHIFTER's low 16 bits are 0
      const uint32_t high = fold<false, uint32_t>(&later);
      span.half_starts[part] = uint16_t(-middle * (sum - high)) | -middle * high << 16;
      span.starts[part] += middle * sum;
    }
    if constexpr (M::HAS_MINIMUM) span.negated_sum[0] = -scale * int32_t(sum);
  }
  if constexpr (M::WIDE) {
    int16_t *evens = reinterpret_cast<int16_t*>(span.quads), *odds = evens + SPAN / 2;
    int32_t products = 0;
    ROLLED for (int i = 0; i < SPAN / 2; ++i)
      products += (evens[i] = narrow[2 * i]) * (odds[i] = narrow[2 * i + 1]);
    span.crossed_start[0] = span.starts[0] - products;
  }
}

template <class M>
void round_spans(const Linear& op, int row, int zero, int middle) {
  constexpr int BATCH = 8;  // of spans whose scales are found first, as each is a long wait
  const Matrix weights = op.weights;
  const Activation* inputs = op.input.row<Activation>(row);
  InputSpan<M>* spans = op.rounded.row<InputSpan<M>>(row);
  for (int left = weights.spans(), first = -weights.skip; left > 0; left -= BATCH, spans += BATCH) {
    const int count = std::min(left, BATCH);
    Activation gathered[BATCH][SPAN];
    const Activation* x[BATCH];
    float scales[BATCH];
    ROLLED for (int i = 0; i < count; ++i, first += SPAN) {
      const bool whole = !weights.order && first >= 0 && first + SPAN <= weights.inputs;
      if (!whole) gather_span(weights, inputs, first, gathered[i]);
      scales[i] = span_scale(x[i] = whole ? inputs + first : gathered[i]);
    }
    ROLLED for (int i = 0; i < count; ++i) round_span(x[i], scales[i], zero, middle, spans[i]);
  }
}

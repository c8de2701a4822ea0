// Multiplies quantized weights by activations that are rounded to 8 bits, with a scale for each span of a row.
// The sums of a span are exact integers, and are added up in order, whatever the tile's size.

template <Storage S>
void round_spans(const Linear& op, int row) {
  using B = Block<S>;
  const Activation* inputs = op.input.row<Activation>(row);
  InputSpan* span = op.rounded.row<InputSpan>(row);
  for (int first = -op.weights.skip, left = op.weights.spans(); left; --left, first += SPAN, ++span) {
    Activation edge[SPAN] = {};
    const Activation* x = inputs + first;
    if (first < 0 || first + SPAN > op.weights.inputs) {
      for (int i = std::max(0, -first); i < std::min(SPAN, op.weights.inputs - first); ++i) edge[i] = x[i];
      x = edge;
    }
    Floats values[SPAN / LANES], sizes = splat(1e-30f), poison{};
    UNROLL for (int i = 0; i < SPAN / LANES; ++i) {
      values[i] = load_some(x + i * LANES, LANES, 0);
      sizes = larger((Floats)((Words)values[i] & 0x7fffffff), sizes);
      poison += values[i] * 0.0f;  // NaN if any is not finite
    }
    const float scale = max_lane(sizes) / 127;
    const Floats factor = splat(1 / scale), shifter = splat(12582912.0f);  // 1.5 * 2^23
    Floats sums[2] = {};
    UNROLL for (int i = 0; i < SPAN / LANES; ++i) {
      const Floats shifted = fma(values[i], factor, shifter);
      store_bytes(reinterpret_cast<uint8_t*>(span->quads) + i * LANES, (Ints)shifted);
      sums[i * LANES * B::SCALES / SPAN] += shifted - shifter;
    }
    const float sum = sum_lanes(sums[0] + poison);
    span->scale = sum == sum ? scale : sum;
    span->negated_sum = -scale * sum;
    span->offsets[0] = sum == sum ? -B::ZERO * int(sum) : 0;
    if (B::SCALES == 2) span->offsets[1] = sum == sum ? -B::ZERO * int(sum_lanes(sums[1])) : 0;
  }
}

template <Storage S, int R, int V>
INLINE void add_span(Floats (&totals)[R][V], const Block<S> (&blocks)[V], int span, const char* inputs, size_t stride) {
  using B = Block<S>;
  constexpr int PART = QUADS / B::SCALES, RUN = std::min(PART, longest_run(B::LARGEST));
  const auto input = [&](int r) -> const InputSpan& { return *reinterpret_cast<const InputSpan*>(inputs + r * stride); };
  UNROLL for (int part = 0; part < B::SCALES; ++part) {
    Ints sums[R][V];
    UNROLL for (int r = 0; r < R; ++r)
      UNROLL for (int v = 0; v < V; ++v) sums[r][v] = Ints{} + (B::ZERO ? input(r).offsets[part] : 0);
    UNROLL for (int first = part * PART; first < (part + 1) * PART; first += RUN) {
      Ints runs[R][V];
      UNROLL for (int r = 0; r < R; ++r)
        UNROLL for (int v = 0; v < V; ++v) runs[r][v] = start_run<B::LARGEST>(sums[r][v]);
      UNROLL for (int quad = first; quad < first + RUN; ++quad) {
        Words weights[V];
        UNROLL for (int v = 0; v < V; ++v) weights[v] = blocks[v].quants(span, quad);
        UNROLL for (int r = 0; r < R; ++r) {
          const Words four = Words{} + input(r).quads[quad];
          UNROLL for (int v = 0; v < V; ++v) runs[r][v] = byte_dot<B::LARGEST>(runs[r][v], weights[v], four);
        }
      }
      UNROLL for (int r = 0; r < R; ++r)
        UNROLL for (int v = 0; v < V; ++v) sums[r][v] = end_run<B::LARGEST>(sums[r][v], runs[r][v]);
    }
    UNROLL for (int v = 0; v < V; ++v) {
      const Floats scale = blocks[v].scale(span, part);
      UNROLL for (int r = 0; r < R; ++r)
        totals[r][v] = fma(__builtin_convertvector(sums[r][v], Floats), scale * input(r).scale, totals[r][v]);
      if constexpr (B::HAS_MINIMUM) {
        const Floats minimum = blocks[v].minimum(span);
        UNROLL for (int r = 0; r < R; ++r) totals[r][v] = fma(minimum, splat(input(r).negated_sum), totals[r][v]);
      }
    }
  }
}

// Adds R rows times V vectors of columns, starting at `panel`, to `totals`.
template <Storage S, int R, int V>
INLINE void sum_blocks(Floats (&totals)[R][V], const Linear& op, int row, int panel, Prefetch prefetch) {
  constexpr int SPANS = FORMATS[S].inputs / SPAN, BLOCK_BYTES = FORMATS[S].bytes * PANEL_COLUMNS;
  const size_t panel_bytes = op.weights.column_bytes() * PANEL_COLUMNS, stride = op.rounded.stride;
  const char* start = op.weights.data + panel * panel_bytes;
  const char* ahead = start + prefetch.ahead + BLOCK_BYTES;  // a block's bytes are not read in order
  const char* inputs = op.rounded.row<char>(row);
  for (const char *at = start, *end = start + panel_bytes; at != end; at += BLOCK_BYTES) {
    Block<S> blocks[V];
    UNROLL for (int v = 0; v < V; ++v) blocks[v].enter(at + v / PANEL_VECTORS * panel_bytes, v % PANEL_VECTORS * LANES);
    _Pragma("GCC unroll 1") for (int span = 0; span < SPANS; ++span) {
      for (size_t line = 0; line < prefetch.pace; line += 64)
        UNROLL for (int p = 0; p < V / PANEL_VECTORS; ++p) __builtin_prefetch(ahead + p * panel_bytes + line);
      add_span<S>(totals, blocks, span, inputs, stride);
      ahead += prefetch.pace, inputs += sizeof(InputSpan);
    }
  }
}

// Multiplies quantized weights by activations that are rounded to 8 bits.
// The sums of a span are exact integers, and are added up in order, whatever the tile's size.
//
// A few rows read the blocks themselves. With more, the first tile of rows also keeps what it unpacks, a chunk
// of the panel at a time, and the other tiles read that from the first-level cache.

constexpr int FIRST_TILE_ROWS = std::min(4, BLOCK_TILE_ROWS);
constexpr size_t LONGEST_LEAD = 96 * 1024;  // of prefetching, which the second-level cache must hold

// A span of a panel, unpacked.
template <class M>
struct WeightSpan {
  Words quants[M::WIDE ? 2 * QUADS : QUADS][PANEL_VECTORS];
  Floats scales[M::SCALES][PANEL_VECTORS];
  Floats minimums[M::HAS_MINIMUM * PANEL_VECTORS];
  Ints crossed[M::WIDE * PANEL_VECTORS];  // each even quant times the odd one after it, summed
};

// A lone tile waits for memory, so it spreads its requests evenly. This is one of SHARES of each panel's next BYTES.
template <int BYTES, int SHARES, int V>
INLINE void fetch_share(int share, const char* ahead, size_t panel_bytes) {
  constexpr int LINES = ceil_div(BYTES, 64);
  UNROLL for (int line = LINES * share / SHARES; line < LINES * (share + 1) / SHARES; ++line)
    UNROLL for (int p = 0; p < V / PANEL_VECTORS; ++p) __builtin_prefetch(ahead + p * panel_bytes + 64 * line);
}

// The two sources of a span's weights.
template <class M>
struct FromUnpacked {
  static constexpr bool UNPACKED = true;
  const WeightSpan<M>& span;

  INLINE void fetch(int) const {}
  INLINE Words quants(int v, int quad, int odd = 0) const { return span.quants[quad + odd * QUADS][v]; }
  INLINE Floats scale(int v, int part) const { return span.scales[part][v]; }
  INLINE Floats minimum(int v) const { return span.minimums[v]; }
  INLINE Ints crossed(int v, Ints) const { return span.crossed[v]; }
};

template <Storage S, int V, bool KEEP>
struct FromBlocks {
  using M = MethodOf<S>;
  static constexpr bool UNPACKED = false;
  static constexpr int SPAN_BYTES = ceil_div(PANEL_COLUMNS * FORMATS[S].bytes * SPAN, FORMATS[S].inputs);
  // Decoding a block's many factors takes a quarter of the time, in which memory must not rest.
  static constexpr int ENTRY_BYTES = S == Q4_K || S == Q5_K ? 2 * SPAN_BYTES : 0, PACE = SPAN_BYTES - ENTRY_BYTES / 8;
  const Block<S> (&blocks)[V];
  int span;
  WeightSpan<M>* kept;
  const char* ahead;
  size_t panel_bytes;

  INLINE void fetch(int quad) const {
    if (!KEEP) fetch_share<PACE, QUADS, V>(quad, ahead, panel_bytes);
  }
  INLINE Words quants(int v, int quad, int odd = 0) const {
    Words bytes = blocks[v].quants(span, quad);
    if (M::WIDE) bytes = (Words)(odd ? (Pairs)bytes >> 8 : (Pairs)bytes & 255);
    return KEEP ? kept->quants[quad + odd * QUADS][v] = bytes : bytes;
  }
  INLINE Floats scale(int v, int part) const {
    return KEEP ? kept->scales[part][v] = blocks[v].scale(span, part) : blocks[v].scale(span, part);
  }
  INLINE Floats minimum(int v) const {
    return KEEP ? kept->minimums[v] = blocks[v].minimum(span) : blocks[v].minimum(span);
  }
  INLINE Ints crossed(int v, Ints sum) const { return KEEP ? kept->crossed[v] = sum : sum; }
};

// The same span of a tile's rows.
template <class M>
struct TileInputs {
  const char* first;
  size_t stride;

  INLINE const InputSpan<M>& operator[](int r) const {
    return *reinterpret_cast<const InputSpan<M>*>(first + r * stride);
  }
  INLINE void next() { first += sizeof(InputSpan<M>); }
};

#define FOR_TILE(r, v) UNROLL for (int r = 0; r < R; ++r) UNROLL for (int v = 0; v < V; ++v)

template <class M, int R, int V, class Weights>
INLINE void byte_products(Ints (&sums)[R][V], const Weights& weights, TileInputs<M> inputs, int part) {
  FOR_TILE(r, v) {
    if constexpr (M::SUMMING == CENTRED) sums[r][v] = (Ints)(Words{} + inputs[r].half_starts[part]);
    else sums[r][v] = M::SUMMING == WHOLE ? (Ints)(Words{} + inputs[r].starts[part]) : Ints{};
  }
  UNROLL for (int quad = part * M::PART; quad < (part + 1) * M::PART; ++quad) {
    weights.fetch(quad);
    Words quants[V];
    UNROLL for (int v = 0; v < V; ++v) {
      quants[v] = weights.quants(v, quad);
      if (R > 1) OPAQUE(quants[v]);  // or each row may load it again
    }
    FOR_TILE(r, v) sums[r][v] = byte_dot(sums[r][v], quants[v], inputs[r].quads[quad]);
  }
  if constexpr (M::SUMMING != WHOLE)
    FOR_TILE(r, v)
      sums[r][v] = integer_dot((Ints)(Words{} + inputs[r].starts[part]), (Words)sums[r][v], Words{} + 0x10001);
}

template <class M, int R, int V, class Weights>
INLINE void widened_products(Ints (&sums)[R][V], const Weights& weights, TileInputs<M> inputs) {
  FOR_TILE(r, v) sums[r][v] = (Ints)(Words{} + inputs[r].starts[0]);
  UNROLL for (int quad = 0; quad < QUADS; ++quad) {
    weights.fetch(quad);
    UNROLL for (int odd = 0; odd < 2; ++odd)
      UNROLL for (int v = 0; v < V; ++v) {
        const Words quants = weights.quants(v, quad, odd);
        UNROLL for (int r = 0; r < R; ++r) {
          sums[r][v] = integer_dot(sums[r][v], quants, Words{} + inputs[r].quads[quad + odd * QUADS]);
          OPAQUE(sums[r][v]);
        }
      }
  }
}

// The same sums from half the multiplications, after Winograd: w0 x0 + w1 x1 = (w0 + x1)(w1 + x0) - w0 w1 - x0 x1,
// of which the last two are needed only once for a column and for a row.
template <class M, int R, int V, class Weights>
INLINE void crossed_products(Ints (&sums)[R][V], const Weights& weights, TileInputs<M> inputs) {
  FOR_TILE(r, v) sums[r][v] = (Ints)(Words{} + inputs[r].crossed_start[0]);
  Ints crossed[V] = {};
  UNROLL for (int quad = 0; quad < QUADS; ++quad) {
    weights.fetch(quad);
    Pairs evens[V], odds[V];
    UNROLL for (int v = 0; v < V; ++v) {
      evens[v] = (Pairs)weights.quants(v, quad, 0), odds[v] = (Pairs)weights.quants(v, quad, 1);
      if (!Weights::UNPACKED) {
        crossed[v] = integer_dot(crossed[v], (Words)evens[v], (Words)odds[v]);
        OPAQUE(crossed[v]);
      }
    }
    FOR_TILE(r, v) {
      const Pairs even = (Pairs)(Words{} + inputs[r].quads[quad]);
      const Pairs odd = (Pairs)(Words{} + inputs[r].quads[quad + QUADS]);
      sums[r][v] = integer_dot(sums[r][v], (Words)(evens[v] + odd), (Words)(odds[v] + even));
      OPAQUE(sums[r][v]);
    }
  }
  UNROLL for (int v = 0; v < V; ++v) crossed[v] = weights.crossed(v, crossed[v]);
  FOR_TILE(r, v) sums[r][v] -= crossed[v];
}

// `totals` is [R][V]. That of a large tile stays in memory, since the integer sums fill the registers.
template <int R, int V, class M, class Weights>
INLINE void add_span(Floats* totals, const Weights& weights, TileInputs<M> inputs) {
  UNROLL for (int part = 0; part < M::SCALES; ++part) {
    Ints sums[R][V];
    if constexpr (!M::WIDE) byte_products(sums, weights, inputs, part);
    else if constexpr (R <= 2) widened_products(sums, weights, inputs);
    else crossed_products(sums, weights, inputs);

    Floats scales[V], minimums[V];
    UNROLL for (int v = 0; v < V; ++v) scales[v] = weights.scale(v, part);
    if constexpr (M::HAS_MINIMUM) UNROLL for (int v = 0; v < V; ++v) minimums[v] = weights.minimum(v);
    UNROLL for (int r = 0; r < R; ++r) {
      Floats row[V];
      UNROLL for (int v = 0; v < V; ++v) row[v] = fma(inputs[r].scaled(sums[r][v]), scales[v], totals[r * V + v]);
      if constexpr (M::HAS_MINIMUM)
        UNROLL for (int v = 0; v < V; ++v) row[v] = fma(minimums[v], splat(inputs[r].negated_sum[0]), row[v]);
      UNROLL for (int v = 0; v < V; ++v) totals[r * V + v] = row[v];
    }
    asm volatile("" ::: "memory");  // or the compiler keeps a second copy of the totals, on the stack
  }
}

// The weights to come, of which each tile fetches its share while the arithmetic goes on.
struct Stream {
  const char* ahead;
  size_t pace;  // for a span

  INLINE void next() {
    ROLLED for (size_t line = 0; line < pace; line += 64) __builtin_prefetch(ahead + line, 0, 2);
    ahead += pace;
  }
};

template <Storage S, int R, int V, bool KEEP, class M = MethodOf<S>>
INLINE void add_blocks(Floats* totals, const char* at, const char* end, size_t panel_bytes, TileInputs<M> inputs,
                       Stream stream, WeightSpan<M>* kept) {
  using Weights = FromBlocks<S, V, KEEP>;
  for (; at != end; at += FORMATS[S].bytes * PANEL_COLUMNS) {
    Block<S> blocks[V];
    UNROLL for (int v = 0; v < V; ++v) {
      blocks[v].enter(at + v / PANEL_VECTORS * panel_bytes, v % PANEL_VECTORS * LANES);
      if (!KEEP) fetch_share<Weights::ENTRY_BYTES, V, V>(v, stream.ahead, panel_bytes);
    }
    if (!KEEP) stream.ahead += Weights::ENTRY_BYTES;
    ROLLED for (int span = 0; span < FORMATS[S].inputs / SPAN; ++span, inputs.next()) {
      add_span<R, V>(totals, Weights{blocks, span, kept, stream.ahead, panel_bytes}, inputs);
      if (KEEP) stream.next(), ++kept;
      else stream.ahead += Weights::PACE;
    }
  }
}

template <class M>
struct Chunk {
  static constexpr int SPANS = std::max<int>(8, 20 * 1024 / sizeof(WeightSpan<M>) / 8 * 8);  // of whole blocks
  WeightSpan<M> spans[SPANS];
  int count;
  const char* ahead;  // as in Stream
  size_t row_pace;

  INLINE Stream share(int rows) {
    const Stream stream{ahead, row_pace * rows};
    ahead += stream.pace * count;
    return stream;
  }

  template <int R>
  struct Tile {
    OUT_OF_LINE static void run(int row, Chunk* chunk, Floats* totals, TileInputs<M> inputs) {
      Stream stream = chunk->share(R);
      totals += row * PANEL_VECTORS, inputs.first += row * inputs.stride;
      for (const WeightSpan<M>*span = chunk->spans, *end = span + chunk->count; span != end; ++span, inputs.next()) {
        stream.next();
        add_span<R, PANEL_VECTORS>(totals, FromUnpacked<M>{*span}, inputs);
      }
    }
  };
};

template <int V>
OUT_OF_LINE void write_rows(const Linear& op, int first_row, int rows, int panel, Floats* totals) {
  for (int r = 0; r < rows; ++r) write_outputs<V>(op, first_row + r, panel, totals + r * V);
}

template <Storage S, int R, int V>
OUT_OF_LINE void few_rows(const Linear& op, int group, int first_row) {
  const size_t panel_bytes = op.weights.column_bytes() * PANEL_COLUMNS;
  // A short panel ends before the processor has learned to fetch it, so the same place of the next pass is fetched.
  const size_t pass_bytes = V / PANEL_VECTORS * panel_bytes;
  const size_t lead = GROUP_PANELS > 1 && pass_bytes <= LONGEST_LEAD ? pass_bytes : PREFETCH_BYTES;
  ROLLED for (int panel = group * GROUP_PANELS; panel < (group + 1) * GROUP_PANELS; panel += V / PANEL_VECTORS) {
    Floats totals[R * V], results[R * V];  // only the second must lie in memory
    UNROLL for (Floats& total : totals) total = Floats{};
    const char* start = op.weights.data + panel * panel_bytes;
    const Stream stream{start + lead + FORMATS[S].bytes * PANEL_COLUMNS};  // a block's scales may come last
    add_blocks<S, R, V, false>(totals, start, start + panel_bytes, panel_bytes,
                               {op.rounded.row<char>(first_row), op.rounded.stride}, stream, {});
    UNROLL for (int i = 0; i < R * V; ++i) results[i] = totals[i];
    write_rows<V>(op, first_row, R, panel, results);
  }
}

template <Storage S, class M>
OUT_OF_LINE void first_tile(Floats* totals, const char* start, const char* end, TileInputs<M> inputs, Chunk<M>& chunk) {
  constexpr int R = FIRST_TILE_ROWS;
  add_blocks<S, R, PANEL_VECTORS, true>(totals, start, end, 0, inputs, chunk.share(R), chunk.spans);
}

template <Storage S>
INLINE void many_rows(const Linear& op, int panel, int first_row, int rows) {
  using M = MethodOf<S>;
  constexpr int V = PANEL_VECTORS, FIRST = FIRST_TILE_ROWS, BLOCK_SPANS = FORMATS[S].inputs / SPAN;
  const auto bytes = [](int spans) { return size_t(spans) / BLOCK_SPANS * FORMATS[S].bytes * PANEL_COLUMNS; };
  const int spans = op.weights.spans();
  Floats* const totals = reinterpret_cast<Floats*>(scratch(rows * PANEL_COLUMNS));
  std::memset(totals, 0, rows * V * sizeof(Floats));
  Chunk<M> chunk;
  chunk.row_pace = ceil_div(FromBlocks<S, V, true>::SPAN_BYTES, rows);
  for (int first = 0; first < spans; first += chunk.SPANS) {
    const char* start = op.weights.data + panel * bytes(spans) + bytes(first);
    chunk.count = std::min(spans - first, chunk.SPANS);
    chunk.ahead = start + bytes(chunk.SPANS) + PREFETCH_BYTES;
    TileInputs<M> inputs{op.rounded.row<char>(first_row) + first * sizeof(InputSpan<M>), op.rounded.stride};
    first_tile<S>(totals, start, start + bytes(chunk.count), inputs, chunk);
    inputs.first += FIRST * inputs.stride;
    for_each_tile<Chunk<M>::template Tile, BLOCK_TILE_ROWS>(rows - FIRST, &chunk, totals + FIRST * V, inputs);
  }
  write_rows<V>(op, first_row, rows, panel, totals);
}

template <Storage S>
void block_linear(const Linear& op, int group, int first_row, int rows) {
  // One or two rows leave registers free, and need more independent sums to keep up with memory.
  if (rows == 1) return few_rows<S, 1, GROUP_VECTORS>(op, group, first_row);
  if constexpr (FIRST_TILE_ROWS > 2) {
    if (rows == 2) return few_rows<S, 2, GROUP_VECTORS>(op, group, first_row);
    if (rows == 3) return few_rows<S, 3, PANEL_VECTORS>(op, group, first_row);
    if (rows == 4) return few_rows<S, 4, PANEL_VECTORS>(op, group, first_row);
  }
  for (int i = 0; i < GROUP_PANELS; ++i) many_rows<S>(op, group * GROUP_PANELS + i, first_row, rows);
}

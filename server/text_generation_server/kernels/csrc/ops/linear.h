// Linear layers on packed weights, and the tiles for those of 16 bits.

template <int R, int V>
INLINE void sum_floats(Floats (&sums)[R][V], const Linear& op, int row, const char* const (&starts)[V],
                       Prefetch prefetch) {
  const uint32_t* columns[V];
  UNROLL for (int v = 0; v < V; ++v) columns[v] = reinterpret_cast<const uint32_t*>(starts[v]);
  const Activation* inputs = op.input.row<Activation>(row);
  const size_t pairs = op.weights.pairs(), stride = op.input.stride / sizeof(Activation);
  for (size_t pair = 0; pair < pairs; ++pair) {
    prefetch.next(columns);
    multiply_pair(sums, inputs + 2 * pair, stride, columns, pair * PANEL_COLUMNS);
  }
}

// Out of line, so that nothing but the integer sums competes for registers.
template <int R, int V>
OUT_OF_LINE void add_chunk(Floats (&totals)[R][V], const Linear& op, int row, int chunk,
                           const char* const (&starts)[V], Prefetch prefetch) {
  constexpr size_t SCALES = SCALE_BYTES * PANEL_COLUMNS, PAIR = 4 * PANEL_COLUMNS;
  const size_t start = chunk * (SCALES + CHUNK_PAIRS * PAIR), stride = op.rounded.stride / 4;
  const char* columns[V];
  UNROLL for (int v = 0; v < V; ++v) columns[v] = starts[v];
  const uint32_t* inputs = op.rounded.row<uint32_t>(row) + chunk * CHUNK_PAIRS;
  const uint32_t* end = inputs + std::min(op.weights.pairs() - chunk * CHUNK_PAIRS, CHUNK_PAIRS);

  Ints sums[R][V];
  clear(sums);
  prefetch.ahead += chunk * (CHUNK_PAIRS + 1) * prefetch.pace;
  prefetch.next(columns);
  size_t offset = start + SCALES;
  do {
    prefetch.next(columns);
    multiply_integer_pair(sums, inputs, stride, columns, offset);
    offset += PAIR;
  } while (++inputs != end);

  const float* input_scales = op.rounded.row<float>(row) + scales_at(op.weights.pairs()) + chunk;
  UNROLL for (int r = 0; r < R; ++r)
    UNROLL for (int v = 0; v < V; ++v) {
      const Floats scale = load(starts[v] + start) * input_scales[r * stride];
      totals[r][v] = fma(__builtin_convertvector(sums[r][v], Floats), scale, totals[r][v]);
    }
}

// R rows times V vectors of columns, starting at `panel`.
template <int R, int V>
void linear_tile(const Linear& op, int row, int panel, Prefetch prefetch) {
  const size_t panel_bytes = op.weights.column_bytes() * PANEL_COLUMNS;
  const char* starts[V];  // of each vector's first 32-bit words, which are weights or scales
  UNROLL for (int v = 0; v < V; ++v)
    starts[v] = op.weights.data + (panel + v / PANEL_VECTORS) * panel_bytes + v % PANEL_VECTORS * LANES * 4;
  Floats sums[R][V];
  clear(sums);
  if constexpr (FULL_STORAGE == BFLOAT16) sum_floats(sums, op, row, starts, prefetch);
  else for (int i = 0; i * CHUNK_PAIRS < op.weights.pairs(); ++i) add_chunk(sums, op, row, i, starts, prefetch);
  UNROLL for (int r = 0; r < R; ++r) write_outputs<V>(op, row + r, panel, sums[r]);
}

constexpr int PAIR_BYTES = 4 * PANEL_COLUMNS;

// One of several passes over a panel. Each fetches its share of the next panel, so that memory is
// read evenly while the arithmetic goes on.
template <int R>
struct Pass {
  static INLINE void run(int row, const Linear& op, int first_row, int rows, int panel) {
    const size_t panel_bytes = op.weights.column_bytes() * PANEL_COLUMNS;
    const size_t ahead = rows == R ? PREFETCH_BYTES : panel_bytes + panel_bytes * row / rows;
    linear_tile<R, PANEL_VECTORS>(op, first_row + row, panel, {ahead, size_t(ceil_div(PAIR_BYTES * R, rows))});
  }
};

void full_linear(const Linear& op, int group, int first_row, int rows) {
  const int panel = group * GROUP_PANELS;
  // One or two rows leave registers free, and need more independent sums to keep up with memory.
  if (rows == 1) return linear_tile<1, GROUP_VECTORS>(op, first_row, panel, {PREFETCH_BYTES, PAIR_BYTES});
  if (rows == 2) return linear_tile<2, GROUP_VECTORS>(op, first_row, panel, {PREFETCH_BYTES, PAIR_BYTES});
  for (int i = 0; i < GROUP_PANELS; ++i) for_each_tile<Pass>(rows, op, first_row, rows, panel + i);
}

void round_inputs(const Linear& op, int row) {
  if (!is_quantized(op.weights.storage)) return round_chunks(op, row);
  with_block_format(op.weights.storage, [&](auto s) { round_spans<MethodOf<s>>(op, row, Block<s>::ZERO, MIDDLE<Block<s>>); });
}

void linear(const Linear& op, int group, int first_row, int rows) {
  auto run = full_linear;
  if (is_quantized(op.weights.storage)) with_block_format(op.weights.storage, [&](auto s) { run = block_linear<s>; });
  if (!op.needed.data) return run(op, group, first_row, rows);
  const int flag = group * GROUP_PANELS * PANEL_COLUMNS / NEED_COLUMNS, end = first_row + rows;
  for (int row = first_row; row < end; ++row) {
    const int first = row;
    while (row < end && op.needed.row<uint8_t>(row)[flag]) ++row;
    if (row > first) run(op, group, first, row - first);
  }
}

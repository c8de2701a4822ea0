// Linear layers on packed weights, and the embedding lookup in the same packing.

constexpr int GROUP_VECTORS = GROUP_PANELS * PANEL_VECTORS;
constexpr int PANEL_ROW_BYTES = PANEL_COLUMNS * 4;

INLINE Floats silu(Floats x) { return x / (1.0f + exp(smaller(splat(88.0f), -x))); }

// R rows times V vectors of columns, starting at `panel`. While pair p is multiplied, the bytes at
// `ahead + p * pace` past the start of each panel are prefetched.
template <int R, int V>
void linear_tile(const Linear& op, int row, int panel, size_t ahead, size_t pace) {
  const size_t pairs = op.weights.pairs, panel_words = pairs * PANEL_COLUMNS;
  const uint32_t* columns[V];
  UNROLL for (int v = 0; v < V; ++v)
    columns[v] = op.weights.words + (panel + v / PANEL_VECTORS) * panel_words + v % PANEL_VECTORS * LANES;
  const Activation* inputs = op.input.row<Activation>(row);
  const size_t stride = op.input.stride / sizeof(Activation);

  Floats sums[R][V];
  clear(sums);
  for (size_t pair = 0; pair < pairs; ++pair, ahead += pace) {
    UNROLL for (int v = 0; v < V; v += 16 / LANES)
      __builtin_prefetch(reinterpret_cast<const char*>(columns[v]) + ahead);
    multiply_pair(sums, inputs + 2 * pair, stride, columns, pair * PANEL_COLUMNS);
  }

  const int column = panel * PANEL_COLUMNS;
  UNROLL for (int r = 0; r < R; ++r) {
    if (op.bias) UNROLL for (int v = 0; v < V; ++v) sums[r][v] += load(op.bias + column + v * LANES);
    if (op.gated) {
      Activation* out = op.output.row<Activation>(row + r) + column / 2;
      UNROLL for (int v = 0; v < V; v += 2) store(out + v / 2 * LANES, silu(sums[r][v]) * sums[r][v + 1]);
    } else {
      float* out = op.output.row<float>(row + r) + column;
      UNROLL for (int v = 0; v < V; ++v) store(out + v * LANES, sums[r][v]);
    }
  }
}

// One of several passes over a panel. Each fetches its share of the next panel, so that memory is
// read evenly while the arithmetic goes on.
template <int R>
struct LinearPass {
  static INLINE void run(int row, const Linear& op, int first_row, int rows, int panel) {
    const size_t panel_bytes = size_t(op.weights.pairs) * PANEL_ROW_BYTES;
    const size_t ahead = rows == R ? PREFETCH_BYTES : panel_bytes + panel_bytes * row / rows;
    linear_tile<R, PANEL_VECTORS>(op, first_row + row, panel, ahead, ceil_div(PANEL_ROW_BYTES * R, rows));
  }
};

void linear_rows(const Linear& op, int group, int first_row, int rows) {
  const int panel = group * GROUP_PANELS;
  // One or two rows leave registers free, and need more independent sums to keep up with memory.
  if (rows == 1) return linear_tile<1, GROUP_VECTORS>(op, first_row, panel, PREFETCH_BYTES, PANEL_ROW_BYTES);
  if (rows == 2) return linear_tile<2, GROUP_VECTORS>(op, first_row, panel, PREFETCH_BYTES, PANEL_ROW_BYTES);
  for (int i = 0; i < GROUP_PANELS; ++i) for_each_tile<LinearPass>(rows, op, first_row, rows, panel + i);
}

void linear(const Linear& op, int group, int first_row, int rows) {
  if (!op.needed.data) return linear_rows(op, group, first_row, rows);
  const int flag = group * GROUP_PANELS * PANEL_COLUMNS / NEED_COLUMNS, end = first_row + rows;
  for (int row = first_row; row < end; ++row) {
    const int first = row;
    while (row < end && op.needed.row<uint8_t>(row)[flag]) ++row;
    if (row > first) linear_rows(op, group, first, row - first);
  }
}

void embed(const Embed& op, int token, int row) {
  uint32_t* out = op.output.row<uint32_t>(row);
  if (token < op.first_token || token >= op.end_token) {
    std::memset(out, 0, op.width * sizeof(float));
    return;
  }
  const int column = token - op.first_token;
  const uint32_t* words =
      op.table.words + size_t(column / PANEL_COLUMNS) * op.table.pairs * PANEL_COLUMNS + column % PANEL_COLUMNS;
  for (int i = 0; i < op.width; ++i) {
    const uint32_t both = words[i / 2 * PANEL_COLUMNS];
    out[i] = i % 2 ? both & 0xffff0000 : both << 16;
  }
}

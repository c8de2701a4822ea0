// What a linear layer does with its sums.

INLINE Floats silu(Floats x) { return x / (1.0f + exp(smaller(splat(88.0f), -x))); }

// For one row's V vectors of columns, starting at `panel`.
template <int V>
INLINE void write_outputs(const Linear& op, int row, int panel, Floats* sums) {
  const int column = panel * PANEL_COLUMNS;
  if (op.bias) UNROLL for (int v = 0; v < V; ++v) sums[v] += load(op.bias + column + v * LANES);
  if (op.gated) {
    Activation* out = op.output.row<Activation>(row) + column / 2;
    UNROLL for (int v = 0; v < V; v += 2) store(out + v / 2 * LANES, silu(sums[v]) * sums[v + 1]);
  } else {
    float* out = op.output.row<float>(row) + column;
    UNROLL for (int v = 0; v < V; ++v) store(out + v * LANES, sums[v]);
  }
}

// What a linear layer does with its sums.

// Out of line, or each of the many tiles would have a copy.
OUT_OF_LINE void write_through_function(const Linear& op, int row, int column, const Floats* sums, int vectors) {
  if (op.gate) {
    Activation* out = op.output.row<Activation>(row) + column / 2;
    for (int v = 0; v < vectors; v += 2, out += LANES)
      store(out, op.gate == CLAMPED ? gated(op.clamp, sums[v], sums[v + 1]) : gated(op.gate, sums[v], sums[v + 1]));
  } else {
    float* out = op.output.row<float>(row) + column;
    for (int v = 0; v < vectors; ++v) store(out + v * LANES, capped(sums[v] * (2 / op.softcap), op.softcap));
  }
}

// For one row's V vectors of columns, starting at `panel`.
template <int V>
INLINE void write_outputs(const Linear& op, int row, int panel, Floats* sums) {
  const int column = panel * PANEL_COLUMNS;
  if (op.bias) UNROLL for (int v = 0; v < V; ++v) sums[v] += load(op.bias + column + v * LANES);
  if (op.gate || op.softcap) {
    Floats copy[V];  // the sums themselves must stay in registers
    UNROLL for (int v = 0; v < V; ++v) copy[v] = sums[v];
    write_through_function(op, row, column, copy, V);
  } else {
    float* out = op.output.row<float>(row) + column;
    UNROLL for (int v = 0; v < V; ++v) store(out + v * LANES, sums[v]);
  }
}

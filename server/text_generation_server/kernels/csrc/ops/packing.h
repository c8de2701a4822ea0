// Puts weights into the order that Matrix describes, and reads a column back as an embedding.

// Where a column's weights for the pairs from `first` on begin, `first` being the start of a chunk.
INLINE char* chunk_at(const Matrix& matrix, int column, int first) {
  return matrix.data + column / PANEL_COLUMNS * matrix.column_bytes() * PANEL_COLUMNS +
         column_bytes(2 * first, matrix.storage) * PANEL_COLUMNS;
}

// `weights` holds the column's bfloat16 values, an even number of them.
void pack_column(const Matrix& matrix, int column, const uint16_t* weights) {
  if (is_quantized(matrix.storage)) return quantize_column(matrix, column, weights);
  const int place = column % PANEL_COLUMNS;
  for (int first = 0; first < matrix.pairs(); first += CHUNK_PAIRS) {
    const int pairs = std::min(matrix.pairs() - first, CHUNK_PAIRS);
    const uint16_t* from = weights + 2 * first;
    char* to = chunk_at(matrix, column, first);
    uint16_t rounded[2 * CHUNK_PAIRS];
    if (matrix.storage != BFLOAT16) {
      const float scale = weight_scale(from, 2 * pairs);
      round_chunk(from, 2 * pairs, scale, rounded);
      reinterpret_cast<float*>(to)[place] = scale;
      from = rounded, to += SCALE_BYTES * PANEL_COLUMNS;
    }
    for (int pair = 0; pair < pairs; ++pair, from += 2)
      reinterpret_cast<uint32_t*>(to)[pair * PANEL_COLUMNS + place] = load<uint32_t>(from);
  }
}

void read_column(const Embed& op, int token, float* out) {
  if (token < op.first_token || token >= op.end_token) {
    std::memset(out, 0, op.width * sizeof(float));
    return;
  }
  const int column = token - op.first_token, place = column % PANEL_COLUMNS;
  if (const int32_t* order = op.table.order) {
    float* const all = scratch(op.table.inputs);
    with_block_format(op.table.storage, [&](auto s) { unpack_blocks<s>(op.table, column, op.table.inputs, all); });
    for (int i = 0; i < op.table.inputs; ++i)
      if (order[i] >= 0 && order[i] < op.width) out[order[i]] = all[i];
    return;
  }
  if (is_quantized(op.table.storage))
    return with_block_format(op.table.storage, [&](auto s) { unpack_blocks<s>(op.table, column, op.width, out); });
  for (int first = 0; first < op.width; first += 2 * CHUNK_PAIRS) {
    const char* chunk = chunk_at(op.table, column, first / 2);
    const char* integers = chunk + SCALE_BYTES * PANEL_COLUMNS;
    const float* scale = reinterpret_cast<const float*>(chunk) + place;
    for (int i = 0; i < std::min(op.width - first, 2 * CHUNK_PAIRS); ++i) {
      const int at = (i / 2 * PANEL_COLUMNS + place) * 2 + i % 2;
      if (op.table.storage == INT16) out[first + i] = load<int16_t>(integers + 2 * at) * *scale;
      else reinterpret_cast<uint32_t*>(out)[first + i] = uint32_t(load<uint16_t>(chunk + 2 * at)) << 16;
    }
  }
}

void embed(const Embed& op, int token, int row) {
  float* out = op.output.row<float>(row);
  read_column(op, token, out);
  if (op.scale != 1)
    for (int i = 0; i < op.width; ++i) out[i] *= op.scale;
}

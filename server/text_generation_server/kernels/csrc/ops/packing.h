// Puts weights into the order that Matrix describes, and reads a column back as an embedding.

// Where a column's weights for the pairs from `first` on begin, `first` being the start of a chunk.
INLINE char* chunk_at(const Matrix& matrix, int column, int first) {
  return matrix.data + column / PANEL_COLUMNS * matrix.column_bytes() * PANEL_COLUMNS +
         column_bytes(first, matrix.storage) * PANEL_COLUMNS;
}

// `weights` holds the column's bfloat16 values, 2 * pairs of them.
void pack_column(const Matrix& matrix, int column, const uint16_t* weights) {
  const int place = column % PANEL_COLUMNS;
  for (int first = 0; first < matrix.pairs; first += CHUNK_PAIRS) {
    const int pairs = std::min(matrix.pairs - first, CHUNK_PAIRS);
    const uint16_t* from = weights + 2 * first;
    char* to = chunk_at(matrix, column, first);
    uint16_t rounded[2 * CHUNK_PAIRS];
    if (matrix.storage != BFLOAT16) {
      const float scale = weight_scale(from, 2 * pairs, matrix.storage);
      round_chunk(from, 2 * pairs, scale, rounded);
      reinterpret_cast<float*>(to)[place] = scale;
      from = rounded, to += SCALE_BYTES * PANEL_COLUMNS;
    }
    for (int pair = 0; pair < pairs; ++pair, from += 2) {
      const int at = pair * PANEL_COLUMNS + place;
      if (matrix.storage == INT8) to[2 * at] = from[0], to[2 * at + 1] = from[1];
      else reinterpret_cast<uint32_t*>(to)[at] = load<uint32_t>(from);
    }
  }
}

void embed(const Embed& op, int token, int row) {
  float* out = op.output.row<float>(row);
  if (token < op.first_token || token >= op.end_token) {
    std::memset(out, 0, op.width * sizeof(float));
    return;
  }
  const int column = token - op.first_token, place = column % PANEL_COLUMNS;
  for (int first = 0; first < op.width; first += 2 * CHUNK_PAIRS) {
    const char* chunk = chunk_at(op.table, column, first / 2);
    const char* integers = chunk + SCALE_BYTES * PANEL_COLUMNS;
    const float* scale = reinterpret_cast<const float*>(chunk) + place;
    for (int i = 0; i < std::min(op.width - first, 2 * CHUNK_PAIRS); ++i) {
      const int at = (i / 2 * PANEL_COLUMNS + place) * 2 + i % 2;
      switch (op.table.storage) {
        case INT8: out[first + i] = load<int8_t>(integers + at) * *scale; break;
        case INT16: out[first + i] = load<int16_t>(integers + 2 * at) * *scale; break;
        case BFLOAT16: reinterpret_cast<uint32_t*>(out)[first + i] = uint32_t(load<uint16_t>(chunk + 2 * at)) << 16;
      }
    }
  }
}

// Causal attention over the paged cache.
//
// A query's scores are all computed before its softmax, and a position that it may not see gets a
// weight of exactly 0. Adding zeros changes no sum, so the result does not depend on which other
// queries share the tile.

// Of one chunk's weights, as integers. Times LARGEST_VALUE, and with rounding, it is below 2^31.
// Times bytes, any sum of a chunk is.
constexpr float LARGEST_SUM = 520000;

// The softmax of one query, without its division.
struct Softmax {
  float* scores;
  float scale, max;  // of the scores
  Floats sum;

  INLINE void cap(int n, float limit) {
    for (int i = 0; i < n; i += LANES) store(scores + i, capped(load(scores + i) * (2 * scale / limit), limit));
    scale = 1;
  }

  // Only the positions from `begin` to `end` of the `n` count.
  INLINE void start(int n, int begin, int end) {
    for (int i = 0; i < begin; ++i) scores[i] = NEG_INF;
    for (int i = end; i < n; ++i) scores[i] = NEG_INF;
    max = max_of(scores, n), sum = Floats{};
  }

  // Rewrites the scores from `first` to `end` as Factors, and returns their scale.
  template <bool INT8>
  INLINE float weigh(int first, int end, const float* value_scales) {
    using Factor = typename Arithmetic<INT8>::Factor;
    constexpr bool INTEGERS = Arithmetic<INT8>::INTEGERS;
    Factor* out = reinterpret_cast<Factor*>(scores);
    float* const in = scores;
    constexpr bool ROUGH = INT8 || (!INTEGERS && sizeof(Factor) == 2);  // the values or the weights have 8 bits
    const Floats top = splat(max), factor = splat(ROUGH ? scale * 1.44269504f : scale);
    Floats all = sum, largest = splat(1e-30f), together{};
    for (int i = first; i < end; i += LANES) {
      const Floats exponent = (load(in + i) - top) * factor;
      Floats weights = ROUGH ? rough_exp2(exponent) : exp(exponent);
      all += weights;
      if (Arithmetic<INT8>::SCALED) weights *= load(value_scales + i);
      if (INTEGERS) {
        store(in + i, weights);
        largest = larger(weights, largest), together += weights;
      } else {
        store(out + i, weights);
      }
    }
    sum = all;
    if (!INTEGERS) return 1;
    const float unit = std::max(INT8 ? 0 : sum_lanes(together) / LARGEST_SUM, max_lane(largest) / 32750);
    round_chunk(in + first, end - first, unit, reinterpret_cast<uint16_t*>(out) + first);
    return unit;
  }
};

INLINE int first_visible(const Attention& op, int position) {
  if (op.chunk) return position - position % op.chunk;
  return op.window && position >= op.window ? position - op.window + 1 : 0;
}

template <bool INT8>
void attend_to(const Attention& op, const Piece& piece, int kv_head) {
  using Factor = typename Arithmetic<INT8>::Factor;
  constexpr bool INTEGERS = Arithmetic<INT8>::INTEGERS;
  const int dim = op.head_dim, first_head = op.first_query[kv_head];
  const int group = op.first_query[kv_head + 1] - first_head, total = piece.count * group;

  // After a piece that fills no block, the thread's next task is most likely the next head.
  const bool next_head_follows = piece.count < BLOCK_TOKENS && kv_head + 2 < int(op.first_query.size());

  // Query i is head i % group of token i / group.
  for (int first = 0; first < total; first += MAX_QUERIES) {
    const int count = std::min(total - first, MAX_QUERIES);
    const int first_block = first_visible(op, piece.position + first / group) / BLOCK_TOKENS;
    const int block_count = (piece.position + (first + count - 1) / group) / BLOCK_TOKENS + 1 - first_block;
    // One block of padding keeps the rows of scores out of each other's cache sets.
    const size_t span = (round_up(block_count, TILE_BLOCKS) | 1) * BLOCK_TOKENS, width = round_up(dim, PANEL_COLUMNS);
    float *scores = scratch(count * (span + 3 * width) + span), *totals = scores + count * span;
    float *vectors = totals + count * width, *unrounded = vectors + count * width;
    float* value_scales = unrounded + count * width;
    const int ahead_count = next_head_follows && first == 0 ? AHEAD_BLOCKS : 0;
    const Queries<INT8> q{op,     kv_head, table_of(op, piece) + first_block,   block_count, ahead_count, span, width,
                          scores, totals,  reinterpret_cast<Factor*>(vectors), unrounded,   value_scales};
    const auto row_of = [&](int i) { return piece.row + (first + i) / group; };
    const auto column_of = [&](int i) { return (first_head + (first + i) % group) * dim; };

    Softmax softmax[MAX_QUERIES];
    for (int i = 0; i < count; ++i) {
      float* query = op.qkv.row<float>(row_of(i)) + column_of(i);
      if (INT8) hadamard(query, dim);
      const float unit = INTEGERS ? length_of(query, dim) / INPUT_LENGTH : 1;
      Factor* vector = q.vectors + i * width;
      if (INTEGERS) round_chunk(query, dim, unit, reinterpret_cast<uint16_t*>(vector));
      else for (int d = 0; d < dim; d += LANES) store(vector + d, load_some(query + d, dim - d, 0));
      if (INT8)
        for (int d = 0; d < dim; d += LANES) store(unrounded + i * width + d, load_some(query + d, dim - d, 0) * (1 / unit));
      softmax[i].scores = scores + i * span, softmax[i].scale = unit * op.scale;
    }
    for (int block = 0; block < block_count; block += TILE_BLOCKS) for_each_tile<ScoreTile>(count, q, block);
    for (int i = 0; i < count; ++i) {
      const int position = piece.position + (first + i) / group, origin = first_block * BLOCK_TOKENS;
      if (op.softcap) softmax[i].cap(block_count * BLOCK_TOKENS, op.softcap);
      softmax[i].start(block_count * BLOCK_TOKENS, first_visible(op, position) - origin, position + 1 - origin);
    }

    std::memset(totals, 0, count * width * sizeof(float));
    for (int block = 0, end; block < block_count; block = end) {
      end = std::min(round_up(first_block + block + 1, CHUNK_BLOCKS) - first_block, block_count);
      float scales[MAX_QUERIES];
      for (int i = 0; i < count; ++i)
        scales[i] = softmax[i].weigh<INT8>(block * BLOCK_TOKENS, end * BLOCK_TOKENS, value_scales);
      for (int d = 0; d < dim; d += PANEL_COLUMNS) for_each_tile<ValueTile>(count, q, block, end, d, &scales[0]);
    }
    for (int i = 0; i < count; ++i) {
      Activation* output = op.output.row<Activation>(row_of(i)) + column_of(i);
      const float sink = op.sinks ? std::exp(op.sinks[column_of(i) / dim] - softmax[i].max * softmax[i].scale) : 0;
      const float inverse = 1.0f / (sum_lanes(softmax[i].sum) + sink);
      const float* gates = op.gate.data ? op.gate.row<float>(row_of(i)) + column_of(i) : nullptr;
      for (int d = 0; d < dim; d += LANES) {
        const Floats mean = load(totals + i * width + d) * inverse;
        store_some(output + d, dim - d, gates ? times_sigmoid(mean, load_some(gates + d, dim - d, 0)) : mean);
      }
    }
  }
}

void attend(const Attention& op, const Piece& piece, int kv_head) {
  (op.int8_cache ? attend_to<true> : attend_to<false>)(op, piece, kv_head);
}

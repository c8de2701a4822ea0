// Causal attention over the paged cache, with RoPE.
//
// A query's scores are all computed before its softmax, and a position that it may not see gets a
// weight of exactly 0. Adding zeros changes no sum, so the result does not depend on which other
// queries share the tile.

constexpr int BLOCK_VECTORS = BLOCK_TOKENS / LANES;
constexpr int TILE_BLOCKS = PANEL_VECTORS / BLOCK_VECTORS;
constexpr int STRIP_WORDS = STRIP * BLOCK_TOKENS / 2;
// Queries that share one read of the cache. Their scores take 4 bytes a token each.
constexpr int MAX_QUERIES = 4 * TILE_ROWS;

INLINE uint32_t* head_in_block(const Attention& op, int block, int kv_head) {
  return op.cache.row<uint32_t>(block) + kv_head * head_words(op.head_dim);
}

INLINE void norm_and_rotate(const Attention& op, float* head, const float* norm, const float* angles) {
  if (norm) rms_norm(head, norm, op.head_dim, op.epsilon, head);
  const int half = op.head_dim / 2;
  for (int i = 0; i < half; i += LANES) {
    const int left = half - i;
    const Floats a = load_some(head + i, left, 0), b = load_some(head + half + i, left, 0);
    const Floats cos = load_some(angles + i, left, 0), sin = load_some(angles + half + i, left, 0);
    store_some(head + i, left, a * cos - b * sin);
    store_some(head + half + i, left, b * cos + a * sin);
  }
}

// Rotates the piece's queries in place, and writes its keys and values to the cache.
void store_keys_values(const Attention& op, const Piece& piece, int kv_head) {
  const int dim = op.head_dim, query_heads = op.first_query.back(), kv_heads = op.first_query.size() - 1;
  uint32_t* keys = head_in_block(op, piece.blocks[piece.position / BLOCK_TOKENS], kv_head);
  uint32_t* values = keys + key_words(dim);
  // Slots past the end are multiplied by 0, which would not erase a NaN left by the last owner.
  if (piece.position % BLOCK_TOKENS == 0) std::memset(values, 0, (head_words(dim) - key_words(dim)) * 4);

  for (int i = 0; i < piece.count; ++i) {
    float* heads = op.qkv.row<float>(piece.row + i);
    const float* angles = op.angles.row<float>(piece.row + i);
    for (int h = op.first_query[kv_head]; h < op.first_query[kv_head + 1]; ++h)
      norm_and_rotate(op, heads + h * dim, op.query_norm, angles);
    float* key = heads + (query_heads + kv_head) * dim;
    const float* value = key + kv_heads * dim;
    norm_and_rotate(op, key, op.key_norm, angles);

    const int slot = (piece.position + i) % BLOCK_TOKENS;
    for (int d = 0; d < dim; d += 2)
      keys[d / 2 * BLOCK_TOKENS + slot] = to_bfloat16(key[d]) | uint32_t(to_bfloat16(key[d + 1])) << 16;
    for (int d = 0; d < dim; d += LANES) {
      uint16_t rounded[LANES];
      store(rounded, load_some(value + d, dim - d, 0));
      const Words wide = __builtin_convertvector(load<Halves>(rounded), Words);
      uint32_t* pair = values + d / STRIP * STRIP_WORDS + slot / 2 * STRIP + d % STRIP;
      const Words both = slot % 2 ? (load<Words>(pair) & 0xffff) | wide << 16 : wide;
      __builtin_memcpy(pair, &both, sizeof both);
    }
  }
}

// Up to MAX_QUERIES queries of one KV head, and the blocks that any of them sees.
struct Queries {
  const Attention& op;
  int kv_head;
  const int32_t* blocks;
  int block_count;
  Activation* vectors;  // [query][head_dim]
  float* scores;        // [query][span]; the softmax rewrites each row as activations
  size_t span;
  float inverse_sum[MAX_QUERIES];
  Activation* output[MAX_QUERIES];

  const uint32_t* keys(int block) const {
    return head_in_block(op, blocks[block < block_count ? block : block_count - 1], kv_head);
  }
};

// Inlined into `attend`, the tiles would spill their sums to the stack.
template <int R>
struct ScoreTile {
  OUT_OF_LINE static void run(int row, const Queries& q, int block) {
    const int dim = q.op.head_dim;
    const uint32_t *columns[PANEL_VECTORS], *next[TILE_BLOCKS];
    UNROLL for (int v = 0; v < PANEL_VECTORS; ++v)
      columns[v] = q.keys(block + v / BLOCK_VECTORS) + v % BLOCK_VECTORS * LANES;
    UNROLL for (int b = 0; b < TILE_BLOCKS; ++b) next[b] = q.keys(block + TILE_BLOCKS + b);
    const Activation* inputs = q.vectors + row * dim;

    Floats sums[R][PANEL_VECTORS];
    clear(sums);
    for (size_t pair = 0; pair < size_t(dim / 2); ++pair) {
      // Blocks are scattered, so the hardware can't guess the next keys, nor the values after them.
      if (row == 0) UNROLL for (int b = 0; b < TILE_BLOCKS; ++b) {
          __builtin_prefetch(next[b] + pair * BLOCK_TOKENS);
          __builtin_prefetch(columns[b * BLOCK_VECTORS] + key_words(dim) + pair * BLOCK_TOKENS, 0, 2);
        }
      multiply_pair(sums, inputs + 2 * pair, dim, columns, pair * BLOCK_TOKENS);
    }
    UNROLL for (int r = 0; r < R; ++r)
      UNROLL for (int v = 0; v < PANEL_VECTORS; ++v)
        store(q.scores + (row + r) * q.span + block * BLOCK_TOKENS + v * LANES, sums[r][v]);
  }
};

template <int R>
struct ValueTile {
  OUT_OF_LINE static void run(int row, const Queries& q, int first_dim) {
    const int dim = q.op.head_dim;
    int offsets[PANEL_VECTORS];
    UNROLL for (int v = 0; v < PANEL_VECTORS; ++v) {
      const int d = first_dim + v * LANES < dim ? first_dim + v * LANES : 0;
      offsets[v] = key_words(dim) + d / STRIP * STRIP_WORDS + d % STRIP;
    }
    const Activation* weights = reinterpret_cast<const Activation*>(q.scores + row * q.span);
    const size_t stride = q.span * sizeof(float) / sizeof(Activation);

    Floats sums[R][PANEL_VECTORS];
    clear(sums);
    for (int block = 0; block < q.block_count; ++block) {
      const uint32_t* columns[PANEL_VECTORS];
      UNROLL for (int v = 0; v < PANEL_VECTORS; ++v) columns[v] = q.keys(block) + offsets[v];
      _Pragma("GCC unroll 1") for (size_t pair = 0; pair < BLOCK_TOKENS / 2; ++pair, weights += 2)
        multiply_pair(sums, weights, stride, columns, pair * STRIP);
    }
    UNROLL for (int r = 0; r < R; ++r)
      UNROLL for (int v = 0; v < PANEL_VECTORS; ++v) {
        const int d = first_dim + v * LANES;
        store_some(q.output[row + r] + d, dim - d, sums[r][v] * q.inverse_sum[row + r]);
      }
  }
};

// Rewrites `n` scores as unnormalised weights, zero outside [begin, end), and returns their sum.
INLINE float softmax(float* scores, int n, int begin, int end) {
  for (int i = 0; i < begin; ++i) scores[i] = NEG_INF;
  for (int i = end; i < n; ++i) scores[i] = NEG_INF;
  const float max = max_of(scores, n);
  Floats sum{};
  for (int i = 0; i < n; i += LANES) {
    const Floats weights = exp(load(scores + i) - max);
    store(reinterpret_cast<Activation*>(scores) + i, weights);
    sum += weights;
  }
  return sum_lanes(sum);
}

INLINE int first_visible(const Attention& op, int position) {
  return op.window && position >= op.window ? position - op.window + 1 : 0;
}

void attend(const Attention& op, const Piece& piece, int kv_head) {
  const int dim = op.head_dim, first_head = op.first_query[kv_head];
  const int group = op.first_query[kv_head + 1] - first_head, total = piece.count * group;

  // Query i is head i % group of token i / group.
  for (int first = 0; first < total; first += MAX_QUERIES) {
    const int count = total - first < MAX_QUERIES ? total - first : MAX_QUERIES;
    const int first_block = first_visible(op, piece.position + first / group) / BLOCK_TOKENS;
    const int block_count = (piece.position + (first + count - 1) / group) / BLOCK_TOKENS + 1 - first_block;
    // One block of padding keeps the rows of scores out of each other's cache sets.
    const size_t span = (round_up(block_count, TILE_BLOCKS) | 1) * BLOCK_TOKENS;
    float* memory = scratch(count * (span + dim));
    Queries q{op, kv_head, piece.blocks + first_block, block_count,
              reinterpret_cast<Activation*>(memory + count * span), memory, span, {}, {}};

    for (int i = 0; i < count; ++i) {
      const int row = piece.row + (first + i) / group, column = (first_head + (first + i) % group) * dim;
      const float* query = op.qkv.row<float>(row) + column;
      for (int d = 0; d < dim; d += LANES)
        store_some(q.vectors + i * dim + d, dim - d, load_some(query + d, dim - d, 0) * op.scale);
      q.output[i] = op.output.row<Activation>(row) + column;
    }
    for (int block = 0; block < block_count; block += TILE_BLOCKS) for_each_tile<ScoreTile>(count, q, block);
    for (int i = 0; i < count; ++i) {
      const int position = piece.position + (first + i) / group, origin = first_block * BLOCK_TOKENS;
      q.inverse_sum[i] = 1.0f / softmax(q.scores + i * span, block_count * BLOCK_TOKENS,
                                        first_visible(op, position) - origin, position + 1 - origin);
    }
    for (int d = 0; d < dim; d += PANEL_COLUMNS) for_each_tile<ValueTile>(count, q, d);
  }
}

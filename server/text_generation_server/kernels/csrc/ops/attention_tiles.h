// The two matrix products of attention: queries times keys, and weights times values.

constexpr int BLOCK_VECTORS = BLOCK_TOKENS / LANES;
constexpr int TILE_BLOCKS = PANEL_VECTORS / BLOCK_VECTORS;
// Values are summed over this many blocks at a time, counted from the start of the sequence.
constexpr int CHUNK_BLOCKS = 16;
// Queries that share one read of the cache. Their scores take 4 bytes a token each.
constexpr int MAX_QUERIES = 4 * TILE_ROWS;

// What keys and values are multiplied by, and what the products add up in.
using Factor = std::conditional_t<INTEGER_CACHE, uint16_t, Activation>;
using Sum = std::conditional_t<INTEGER_CACHE, Ints, Floats>;

// Up to MAX_QUERIES queries of one KV head, and the blocks that any of them sees.
struct Queries {
  const Attention& op;
  int kv_head;
  const int32_t* blocks;
  int block_count;
  size_t span, width;  // of the rows below
  float* scores;       // [query][span]; the softmax rewrites each row as Factors
  float* totals;       // [query][width], of the weighted values
  Factor* vectors;     // [query][width]
  float* value_scales;  // [span]

  const uint32_t* keys(int block) const {
    return head_in_block(op, blocks[block < block_count ? block : block_count - 1], kv_head);
  }
};

template <int R, class Vector>
INLINE void multiply_cached(Vector (&sums)[R][PANEL_VECTORS], const Factor* inputs, size_t stride,
                            const uint32_t* const (&columns)[PANEL_VECTORS], size_t offset) {
  if constexpr (INTEGER_CACHE)
    multiply_integer_pair(sums, reinterpret_cast<const uint32_t*>(inputs), stride / 2, columns, offset);
  else
    multiply_pair(sums, reinterpret_cast<const Activation*>(inputs), stride, columns, offset);
}

// Inlined into `attend`, the tiles would spill their sums to the stack.
template <int R>
struct ScoreTile {
  OUT_OF_LINE static void run(int row, const Queries& q, int block) {
    const int dim = q.op.head_dim;
    const uint32_t* columns[PANEL_VECTORS];
    UNROLL for (int v = 0; v < PANEL_VECTORS; ++v)
      columns[v] = q.keys(block + v / BLOCK_VECTORS) + v % BLOCK_VECTORS * LANES;
    const Factor *inputs = q.vectors + row * q.width, *end = inputs + dim;

    Sum sums[R][PANEL_VECTORS];
    clear(sums);
    if (size_t offset = 0; row) {
      do multiply_cached(sums, inputs, q.width, columns, offset);
      while (offset += BLOCK_TOKENS, (inputs += 2) != end);
    } else {
      // Blocks are scattered, so the hardware can't guess the next keys, nor the values after them.
      const uint32_t* next[TILE_BLOCKS];
      UNROLL for (int b = 0; b < TILE_BLOCKS; ++b) next[b] = q.keys(block + TILE_BLOCKS + b);
      UNROLL for (int b = 0; b < TILE_BLOCKS; ++b) {
        __builtin_prefetch(next[b] + key_scales_at(dim));
        __builtin_prefetch(next[b] + value_scales_at(dim));
      }
      do {
        UNROLL for (int b = 0; b < TILE_BLOCKS; ++b) {
          __builtin_prefetch(next[b] + offset);
          __builtin_prefetch(columns[b * BLOCK_VECTORS] + key_words(dim) + offset, 0, 2);
        }
        multiply_cached(sums, inputs, q.width, columns, offset);
      } while (offset += BLOCK_TOKENS, (inputs += 2) != end);
    }
    float* scores = q.scores + row * q.span + block * BLOCK_TOKENS;
    const size_t span = q.span;
    UNROLL for (int r = 0; r < R; ++r)
      UNROLL for (int v = 0; v < PANEL_VECTORS; ++v) {
        const Floats sum = __builtin_convertvector(sums[r][v], Floats);
        store(scores + r * span + v * LANES, INTEGER_CACHE ? sum * load(columns[v] + key_scales_at(dim)) : sum);
      }
    if (INTEGER_CACHE && row == 0) UNROLL for (int v = 0; v < PANEL_VECTORS; ++v)
        store(q.value_scales + block * BLOCK_TOKENS + v * LANES, load(columns[v] + value_scales_at(dim)));
  }
};

// Adds the values of the blocks from `first` to `end`. `scales` has one for each query's weights.
template <int R>
struct ValueTile {
  OUT_OF_LINE static void run(int row, const Queries& q, int first, int end, int first_dim, const float* scales) {
    const int dim = q.op.head_dim;
    int offsets[PANEL_VECTORS];
    UNROLL for (int v = 0; v < PANEL_VECTORS; ++v) {
      const int d = v * LANES < STRIP || first_dim + v * LANES < dim ? v * LANES : 0;
      offsets[v] = d / STRIP * STRIP_WORDS + d % STRIP;
    }
    const size_t strip = key_words(dim) + first_dim / STRIP * STRIP_WORDS;
    const Factor* weights = reinterpret_cast<const Factor*>(q.scores + row * q.span) + first * BLOCK_TOKENS;
    const size_t stride = q.span * sizeof(float) / sizeof(Factor);

    Sum sums[R][PANEL_VECTORS];
    clear(sums);
    int block = first;
    do {
      const uint32_t *values = head_in_block(q.op, q.blocks[block], q.kv_head) + strip, *columns[PANEL_VECTORS];
      UNROLL for (int v = 0; v < PANEL_VECTORS; ++v) columns[v] = values + offsets[v];
      _Pragma("GCC unroll 1") for (size_t offset = 0; offset < STRIP_WORDS; offset += STRIP, weights += 2)
        multiply_cached(sums, weights, stride, columns, offset);
    } while (++block != end);
    float* totals = q.totals + row * q.width + first_dim;
    const size_t width = q.width;
    UNROLL for (int r = 0; r < R; ++r)
      UNROLL for (int v = 0; v < PANEL_VECTORS; ++v) {
        float* total = totals + r * width + v * LANES;
        store(total, fma(__builtin_convertvector(sums[r][v], Floats), splat(scales[row + r]), load(total)));
      }
  }
};

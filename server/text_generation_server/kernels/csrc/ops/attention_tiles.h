// The two matrix products of attention: queries times keys, and weights times values.

constexpr int BLOCK_VECTORS = BLOCK_TOKENS / LANES;
constexpr int TILE_BLOCKS = PANEL_VECTORS / BLOCK_VECTORS;
// Values are summed over this many blocks at a time, counted from the start of the sequence.
constexpr int CHUNK_BLOCKS = 16;
// While a head sums its values, memory would be idle, so the next head's keys are fetched for up to this many blocks.
constexpr int AHEAD_BLOCKS = 32;
// Queries that share one read of the cache. Their scores take 4 bytes a token each.
constexpr int MAX_QUERIES = 4 * TILE_ROWS;

// How a cache of 8 or 16 bits is multiplied.
template <bool INT8>
struct Arithmetic {
  static constexpr bool SCALED = INT8 || FULL_STORAGE == INT16;
  // Where activations are bfloat16, bytes become 16-bit integers much more cheaply than they become that.
  static constexpr bool INTEGERS = FULL_STORAGE == INT16 || (INT8 && sizeof(Activation) == 2);
  // What keys and values are multiplied by, and what the products add up in.
  using Factor = std::conditional_t<INTEGERS, uint16_t, Activation>;
  using Sum = std::conditional_t<INTEGERS, Ints, Floats>;
};

// Up to MAX_QUERIES queries of one KV head, and the blocks that any of them sees.
template <bool INT8>
struct Queries {
  using Factor = typename Arithmetic<INT8>::Factor;

  const Attention& op;
  int kv_head;
  const int32_t* blocks;
  int block_count;
  int ahead_count;      // of those blocks, the ones in which the next head's keys are fetched
  size_t span, width;   // of the rows below
  float* scores;        // [query][span]; the softmax rewrites each row as Factors
  float* totals;        // [query][width], of the weighted values
  Factor* vectors;      // [query][width]
  float* unrounded;     // [query][width], the same for the anchors
  float* value_scales;  // [span]

  const uint32_t* keys(int block) const {
    return head_in_block<INT8>(op, blocks[block < block_count ? block : block_count - 1], kv_head);
  }
};

// Adds the products of the inputs that one word of each column is for.
template <bool INT8, int R, class Sum, class Factor>
INLINE void multiply_cached(Sum (&sums)[R][PANEL_VECTORS], const Factor* inputs, size_t stride,
                            const uint32_t* const (&columns)[PANEL_VECTORS], size_t offset) {
  constexpr bool INTEGERS = Arithmetic<INT8>::INTEGERS;
  if constexpr (!INT8 && INTEGERS) {
    multiply_integer_pair(sums, reinterpret_cast<const uint32_t*>(inputs), stride / 2, columns, offset);
  } else if constexpr (!INT8) {
    multiply_pair(sums, inputs, stride, columns, offset);
  } else {
    typedef int16_t Shorts __attribute__((vector_size(sizeof(Words))));
    typedef uint16_t Pairs __attribute__((vector_size(sizeof(Words))));
    UNROLL for (int i = 0; i < 4; i += INTEGERS ? 2 : 1) {
      std::conditional_t<INTEGERS, Words, Floats> wide[PANEL_VECTORS];
      UNROLL for (int v = 0; v < PANEL_VECTORS; ++v) {
        const Words bytes = load<Words>(columns[v] + offset);
        if constexpr (INTEGERS) wide[v] = (Words)((Shorts)((Pairs)bytes << (8 - byte_shift(i))) >> 8);
        else wide[v] = __builtin_convertvector((Ints)(bytes << (24 - byte_shift(i))) >> 24, Floats);
      }
      UNROLL for (int r = 0; r < R; ++r) {
        const Factor* input = inputs + r * stride + i;
        UNROLL for (int v = 0; v < PANEL_VECTORS; ++v)
          if constexpr (INTEGERS) sums[r][v] = integer_dot(sums[r][v], Words{} + load<uint32_t>(input), wide[v]);
          else sums[r][v] = fma(splat(*input), wide[v], sums[r][v]);
      }
      asm("" : "+r"(offset));  // as in multiply_pair
    }
  }
}

// Adds each query's product with the anchor of a block to the scores of the keys that are stored less it.
template <int R>
INLINE void add_anchor(const Queries<true>& q, int row, int block) {
  const HeadLayout at{q.op.head_dim, true};
  const uint32_t* head = q.keys(block);
  const uint16_t* anchor = reinterpret_cast<const uint16_t*>(head + at.anchor());
  const size_t span = q.span, width = q.width;
  const float* queries = q.unrounded + row * width;
  float* scores = q.scores + row * span + block * BLOCK_TOKENS;
  Floats products[R] = {};
  for (int d = 0; d < at.head_dim; d += LANES) {
    const Floats part = load_some(anchor + d, LANES, 0);
    UNROLL for (int r = 0; r < R; ++r) products[r] = fma(load(queries + r * width + d), part, products[r]);
  }
  UNROLL for (int r = 0; r < R; ++r) products[r] = sum_in_lanes(products[r]);
  UNROLL for (int slot = 0; slot < BLOCK_TOKENS; slot += LANES) {
    const Ints anchored = load(head + at.key_scales() + slot) < 0;
    UNROLL for (int r = 0; r < R; ++r) {
      float* score = scores + r * span + slot;
      store(score, load(score) + select(anchored, products[r], Floats{}));
    }
  }
}

// Inlined into `attend`, the tiles would spill their sums to the stack.
template <int R>
struct ScoreTile {
  template <bool INT8>
  OUT_OF_LINE static void run(int row, const Queries<INT8>& q, int block) {
    constexpr bool SCALED = Arithmetic<INT8>::SCALED;
    const HeadLayout at{q.op.head_dim, INT8};
    const uint32_t* columns[PANEL_VECTORS];
    UNROLL for (int v = 0; v < PANEL_VECTORS; ++v)
      columns[v] = q.keys(block + v / BLOCK_VECTORS) + v % BLOCK_VECTORS * LANES;
    const auto* inputs = q.vectors + row * q.width;
    const size_t end = at.values();

    typename Arithmetic<INT8>::Sum sums[R][PANEL_VECTORS];
    clear(sums);
    if (size_t offset = 0; row) {
      do multiply_cached<INT8>(sums, inputs, q.width, columns, offset);
      while (inputs += at.per_word(), (offset += BLOCK_TOKENS) != end);
    } else {
      // Blocks are scattered, so the hardware can't guess the next keys, nor the values after them.
      const uint32_t* next[TILE_BLOCKS];
      UNROLL for (int b = 0; b < TILE_BLOCKS; ++b) next[b] = q.keys(block + TILE_BLOCKS + b);
      for (int word = at.key_scales(); word < at.words(); word += BLOCK_TOKENS)
        UNROLL for (int b = 0; b < TILE_BLOCKS; ++b) __builtin_prefetch(next[b] + word);
      do {
        UNROLL for (int b = 0; b < TILE_BLOCKS; ++b) {
          __builtin_prefetch(next[b] + offset);
          __builtin_prefetch(columns[b * BLOCK_VECTORS] + end + offset, 0, 2);
        }
        multiply_cached<INT8>(sums, inputs, q.width, columns, offset);
      } while (inputs += at.per_word(), (offset += BLOCK_TOKENS) != end);
    }
    float* scores = q.scores + row * q.span + block * BLOCK_TOKENS;
    const size_t span = q.span;
    UNROLL for (int r = 0; r < R; ++r)
      UNROLL for (int v = 0; v < PANEL_VECTORS; ++v) {
        const Floats sum = __builtin_convertvector(sums[r][v], Floats);
        store(scores + r * span + v * LANES, SCALED ? sum * load(columns[v] + at.key_scales()) : sum);
      }
    if (SCALED && row == 0) UNROLL for (int v = 0; v < PANEL_VECTORS; ++v)
        store(q.value_scales + block * BLOCK_TOKENS + v * LANES, load(columns[v] + at.value_scales()));
    if constexpr (INT8)
      for (int b = block; b < std::min(block + TILE_BLOCKS, q.block_count); ++b) add_anchor<R>(q, row, b);
  }
};

// Adds the values of the blocks from `first` to `end`. `scales` has one for each query's weights.
template <int R>
struct ValueTile {
  template <bool INT8>
  OUT_OF_LINE static void run(int row, const Queries<INT8>& q, int first, int end, int first_dim, const float* scales) {
    using Factor = typename Arithmetic<INT8>::Factor;
    const HeadLayout at{q.op.head_dim, INT8};
    constexpr size_t STRIP_WORDS = HeadLayout{0, INT8}.strip_words(), PER_WORD = HeadLayout{0, INT8}.per_word();
    int offsets[PANEL_VECTORS];
    UNROLL for (int v = 0; v < PANEL_VECTORS; ++v) {
      const int d = v * LANES < STRIP || first_dim + v * LANES < at.head_dim ? v * LANES : 0;
      offsets[v] = d / STRIP * STRIP_WORDS + d % STRIP;
    }
    const size_t strip = at.values() + first_dim / STRIP * STRIP_WORDS;
    const Factor* weights = reinterpret_cast<const Factor*>(q.scores + row * q.span) + first * BLOCK_TOKENS;
    const size_t stride = q.span * sizeof(float) / sizeof(Factor);

    typename Arithmetic<INT8>::Sum sums[R][PANEL_VECTORS];
    clear(sums);
    int block = first;
    do {
      const uint32_t *values = head_in_block<INT8>(q.op, q.blocks[block], q.kv_head) + strip, *columns[PANEL_VECTORS];
      UNROLL for (int v = 0; v < PANEL_VECTORS; ++v) columns[v] = values + offsets[v];
      if (row || block >= q.ahead_count) {
        ROLLED for (size_t offset = 0; offset < STRIP_WORDS; offset += STRIP, weights += PER_WORD)
          multiply_cached<INT8>(sums, weights, stride, columns, offset);
      } else {
        const uint32_t* next = values + at.words() - at.values();  // as far into its keys as we are into our values
        if (first_dim == 0)
          for (int word = at.key_scales(); word < at.words(); word += BLOCK_TOKENS) __builtin_prefetch(next + word, 0, 2);
        ROLLED for (size_t offset = 0; offset < STRIP_WORDS; offset += STRIP, weights += PER_WORD) {
          UNROLL for (int s = 0; s < PANEL_COLUMNS / STRIP; ++s) __builtin_prefetch(next + s * STRIP_WORDS + offset, 0, 2);
          multiply_cached<INT8>(sums, weights, stride, columns, offset);
        }
      }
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

// GGUF's quantized blocks, read for a vector of columns at once.
//
// A panel keeps each block's bytes as they are, but side by side for its columns: first the one field that
// is narrower than a word, then each 32-bit word. A word of quants thus holds four inputs of one column.
// A weight is `scale * (quant - ZERO) - minimum`. `span` counts the 32 inputs that share a scale of activations.

constexpr uint32_t each_byte(uint32_t byte) { return byte * 0x01010101; }

template <Storage S>
struct Columns {
  static constexpr bool HAS_MINIMUM = false;
  static constexpr int SCALES = 1;  // in a span
  const char* block;                // of the panel
  int column;                       // the first of the vector

  INLINE void enter(const char* block, int column) { this->block = block, this->column = column; }
  INLINE Words word(int index) const {
    return load<Words>(block + (FORMATS[S].narrow_bytes + 4 * index) * PANEL_COLUMNS + 4 * column);
  }
  INLINE Floats narrow_half() const { return from_float16(load<Halves>(block + 2 * column)); }
  INLINE Words low_then_high(int quad) const { return word(quad % 4) >> quad / 4 * 4 & each_byte(15); }
};

template <Storage S>
struct Block;

template <>
struct Block<Q8_0> : Columns<Q8_0> {
  static constexpr int LARGEST = 255, ZERO = SIGNED_BYTES ? 0 : 128;
  INLINE Words quants(int, int quad) const { return word(quad) ^ each_byte(ZERO); }
  INLINE Floats scale(int, int) const { return narrow_half(); }
};

template <>
struct Block<Q4_0> : Columns<Q4_0> {
  static constexpr int LARGEST = 15, ZERO = 8;
  INLINE Words quants(int, int quad) const { return low_then_high(quad); }
  INLINE Floats scale(int, int) const { return narrow_half(); }
};

template <>
struct Block<MXFP4> : Columns<MXFP4> {
  static constexpr int LARGEST = 24, ZERO = 12;
  INLINE Words quants(int, int quad) const {
    static constexpr uint8_t DOUBLED[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
    return look_up(DOUBLED, low_then_high(quad));
  }
  // Half of 2^(exponent - 127). The two smallest, which are denormal, count as zero.
  INLINE Floats scale(int, int) const {
    typedef uint8_t Bytes __attribute__((vector_size(LANES)));
    const Ints exponent = __builtin_convertvector(load<Bytes>(block + column), Ints);
    return select(exponent > 1, (Floats)((exponent - 1) << 23), Floats{});
  }
};

// A word of two float16 factors, three words of 6-bit scales and minimums, Q5_K's fifth bits, and nibbles.
template <Storage S>
struct WithMinimums : Columns<S> {
  static constexpr bool HAS_MINIMUM = true;
  static constexpr int LARGEST = S == Q5_K ? 31 : 15, ZERO = 0;
  using Columns<S>::word;
  Floats factors[2][8];

  INLINE Words quants(int span, int quad) const {
    const Words low = word((S == Q5_K ? 12 : 4) + span / 2 * 8 + quad) >> span % 2 * 4 & each_byte(15);
    return S == Q5_K ? low | (word(4 + quad) >> span & each_byte(1)) << 4 : low;
  }
  INLINE Floats scale(int span, int) const { return factors[0][span]; }
  INLINE Floats minimum(int span) const { return factors[1][span]; }

  INLINE void enter(const char* block, int column) {
    Columns<S>::enter(block, column);
    UNROLL for (int which = 0; which < 2; ++which) {
      const Floats unit = low_float16(word(0) >> 16 * which);
      const Words own = word(1 + which);
      const Words sixes[2] = {own, (word(3) >> 4 * which & each_byte(15)) | (own >> 2 & each_byte(48))};
      UNROLL for (int span = 0; span < 8; ++span)
        factors[which][span] = unit * __builtin_convertvector((Ints)(sixes[span / 4] >> span % 4 * 8 & 63), Floats);
    }
  }
};

template <>
struct Block<Q4_K> : WithMinimums<Q4_K> {};
template <>
struct Block<Q5_K> : WithMinimums<Q5_K> {};

// 32 words of nibbles, 16 of pairs of high bits, and 4 of signed scales.
template <>
struct Block<Q6_K> : Columns<Q6_K> {
  static constexpr int LARGEST = 63, ZERO = 32, SCALES = 2;
  INLINE Words quants(int span, int quad) const {
    const Words low = word(span / 4 * 16 + span % 2 * 8 + quad) >> span / 2 % 2 * 4 & each_byte(15);
    return low | (word(32 + span / 4 * 8 + quad) >> span % 4 * 2 & each_byte(3)) << 4;
  }
  INLINE Floats scale(int span, int part) const {
    const Ints own = (Ints)(word(48 + span / 2) << (24 - span % 2 * 16 - part * 8)) >> 24;
    return narrow_half() * __builtin_convertvector(own, Floats);
  }
};

// Calls `run` with the storage as a type.
template <class Run>
INLINE void with_block_format(Storage storage, const Run& run) {
  switch (storage) {
    case Q8_0: return run(std::integral_constant<Storage, Q8_0>());
    case Q4_0: return run(std::integral_constant<Storage, Q4_0>());
    case MXFP4: return run(std::integral_constant<Storage, MXFP4>());
    case Q4_K: return run(std::integral_constant<Storage, Q4_K>());
    case Q5_K: return run(std::integral_constant<Storage, Q5_K>());
    default: return run(std::integral_constant<Storage, Q6_K>());
  }
}

// `blocks` holds a column as GGUF stores it.
void pack_blocks(const Matrix& matrix, int column, const uint8_t* blocks) {
  const Format& format = FORMATS[matrix.storage];
  const int place = column % PANEL_COLUMNS, narrow = format.narrow_bytes, words = (format.bytes - narrow) / 4;
  char* to = matrix.data + column / PANEL_COLUMNS * matrix.column_bytes() * PANEL_COLUMNS;
  for (int left = matrix.blocks(); left; --left, blocks += format.bytes, to += format.bytes * PANEL_COLUMNS) {
    const uint8_t *field = format.narrow_last ? blocks + 4 * words : blocks;
    const uint8_t *from = format.narrow_last ? blocks : blocks + narrow;
    for (int i = 0; i < narrow; ++i) to[place * narrow + i] = field[i];
    for (int i = 0; i < words; ++i) std::memcpy(to + (narrow + 4 * i) * PANEL_COLUMNS + 4 * place, from + 4 * i, 4);
  }
}

template <Storage S>
void unpack_blocks(const Matrix& matrix, int column, int width, float* out) {
  using B = Block<S>;
  const int lane = column % LANES;
  B block;
  const char* panel = matrix.data + column / PANEL_COLUMNS * matrix.column_bytes() * PANEL_COLUMNS;
  for (int i = 0; i < width; i += 4) {
    if (i % FORMATS[S].inputs == 0)
      block.enter(panel + column_bytes(i, S) * PANEL_COLUMNS, column % PANEL_COLUMNS - lane);
    const int span = i % FORMATS[S].inputs / SPAN, quad = i % SPAN / 4;
    const uint32_t quants = block.quants(span, quad)[lane];
    const float scale = block.scale(span, quad * B::SCALES / QUADS)[lane];
    float minimum = 0;
    if constexpr (B::HAS_MINIMUM) minimum = block.minimum(span)[lane];
    for (int j = 0; j < std::min(4, width - i); ++j) {
      const int quant = B::ZERO ? uint8_t(quants >> 8 * j) : int8_t(quants >> 8 * j);
      out[i + j] = scale * (quant - B::ZERO) - minimum;
    }
  }
}

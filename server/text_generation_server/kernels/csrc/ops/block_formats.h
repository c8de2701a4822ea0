// Quantized blocks, read for a vector of columns at once.
//
// A panel keeps a block in as many bytes as GGUF does, side by side for its columns: first the one field that
// is narrower than a word, then each 32-bit word. A word of quants thus holds four inputs of one column.
// `regroup` moves the bits of GGUF's words to where they take the fewest instructions to read.
// A weight is `scale * (quant - ZERO) - minimum`. `span` counts the 32 inputs that share a scale of activations.

constexpr uint32_t each_byte(uint32_t byte) { return byte * 0x01010101; }

template <Storage S>
struct Columns {
  static constexpr bool HAS_MINIMUM = false;
  static constexpr int SCALES = 1;  // in a span
  const char* block;                // of the panel
  int column;                       // the first of the vector

  static INLINE void regroup(const uint32_t*, uint32_t*) {}
  INLINE void enter(const char* block, int column) { this->block = block, this->column = column; }
  INLINE Words word(int index) const {
    return load<Words>(block + (FORMATS[S].narrow_bytes + 4 * index) * PANEL_COLUMNS + 4 * column);
  }
  INLINE Floats narrow_half() const { return from_float16(load<Halves>(block + 2 * column)); }
  INLINE Words low_then_high(int quad, int first = 0) const { return word(first + quad % 4) >> quad / 4 * 4 & each_byte(15); }
};

template <Storage S>
struct Block;

template <>
struct Block<Q8_0> : Columns<Q8_0> {
  static constexpr int LARGEST = 255, ZERO = SIGNED_BYTES ? 0 : 128;
  static INLINE void regroup(const uint32_t* from, uint32_t* to) {
    for (int quad = 0; quad < QUADS; ++quad) to[quad] = from[quad] ^ each_byte(ZERO);
  }
  INLINE Words quants(int, int quad) const { return word(quad); }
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
    Ints exponent;
    UNROLL for (int i = 0; i < LANES; ++i) exponent[i] = uint8_t(block[column + i]);
    return select(exponent > 1, (Floats)((exponent - 1) << 23), Floats{});
  }
};

// A word of two float16 factors, three words of 6-bit scales and minimums, and the quants.
template <Storage S>
struct WithMinimums : Columns<S> {
  static constexpr bool HAS_MINIMUM = true;
  static constexpr int LARGEST = S == Q5_K ? 31 : 15, ZERO = 0;
  using Columns<S>::word;
  Floats factors[2][8];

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

// Each span becomes four words, as in Q4_0.
template <>
struct Block<Q4_K> : WithMinimums<Q4_K> {
  static INLINE void regroup(const uint32_t* from, uint32_t* to) {
    UNROLL for (int span = 0; span < 8; ++span) {
      const auto q = [&](int quad) { return from[4 + span / 2 * 8 + quad] >> span % 2 * 4 & each_byte(15); };
      for (int i = 0; i < 4; ++i) to[4 + 4 * span + i] = q(i) | q(i + 4) << 4;
    }
  }
  INLINE Words quants(int span, int quad) const { return low_then_high(quad, 4 + 4 * span); }
};

// Five quads of a span take a word each, and the other three lie in the bits above them.
template <>
struct Block<Q5_K> : WithMinimums<Q5_K> {
  static INLINE void regroup(const uint32_t* from, uint32_t* to) {
    UNROLL for (int span = 0; span < 8; ++span) {
      uint32_t q[QUADS], *own = to + 4 + 5 * span;
      for (int i = 0; i < QUADS; ++i)
        q[i] = (from[12 + span / 2 * 8 + i] >> span % 2 * 4 & each_byte(15)) | (from[4 + i] >> span & each_byte(1)) << 4;
      for (int i = 0; i < 3; ++i) own[i] = q[i] | (q[5 + i] & each_byte(7)) << 5;
      for (int i = 3; i < 5; ++i) own[i] = q[i] | (q[2 + i] & each_byte(24)) << 2 | (q[7] << (7 - i) & each_byte(128));
    }
  }
  INLINE Words quants(int span, int quad) const {
    const int own = 4 + 5 * span;
    if (quad < 5) return word(own + quad) & each_byte(31);
    const Words low = word(own + quad - 5) >> 5 & each_byte(7);
    if (quad < 7) return low | (word(own + quad - 2) >> 2 & each_byte(24));
    return low | (word(own + 3) >> 4 & each_byte(8)) | (word(own + 4) >> 3 & each_byte(16));
  }
};

// 48 words of quants and 4 of signed scales. Three quads take a word each, and a fourth lies in the bits above them.
template <>
struct Block<Q6_K> : Columns<Q6_K> {
  static constexpr int LARGEST = 63, ZERO = 32, SCALES = 2;
  static INLINE void regroup(const uint32_t* from, uint32_t* to) {
    UNROLL for (int span = 0; span < 8; ++span) {
      uint32_t q[QUADS];
      for (int i = 0; i < QUADS; ++i)
        q[i] = (from[span / 4 * 16 + span % 2 * 8 + i] >> span / 2 % 2 * 4 & each_byte(15)) |
               (from[32 + span / 4 * 8 + i] >> span % 4 * 2 & each_byte(3)) << 4;
      UNROLL for (int i = 0; i < 6; ++i)
        to[6 * span + i] = q[i + i / 3] | (q[i / 3 * 4 + 3] << (6 - i % 3 * 2) & each_byte(192));
    }
  }
  INLINE Words quants(int span, int quad) const {
    const int own = 6 * span + quad / 4 * 3;
    if (quad % 4 < 3) return word(own + quad % 4) & each_byte(63);
    return (word(own) >> 6 & each_byte(3)) | (word(own + 1) >> 4 & each_byte(12)) | (word(own + 2) >> 2 & each_byte(48));
  }
  INLINE Floats scale(int span, int part) const {
    const Ints own = (Ints)(word(48 + span / 2) << (24 - span % 2 * 16 - part * 8)) >> 24;
    return narrow_half() * __builtin_convertvector(own, Floats);
  }
};

// Not GGUF's: the groups of AWQ and GPTQ. Four spans of nibbles as in Q4_0, and then the groups' factors. A factor
// is the top 24 bits of a word: 20 of a float32, which hold a float16 or bfloat16 scale exactly, and a zero point.
template <Storage S>
struct WithZeroPoints : Columns<S> {
  static constexpr bool HAS_MINIMUM = true;
  static constexpr int LARGEST = 15, ZERO = 0, GROUPS = S == INT4_G32 ? 4 : 1;
  using Columns<S>::word;
  Floats scales[GROUPS], minimums[GROUPS];

  INLINE Words quants(int span, int quad) const { return this->low_then_high(quad, 4 * span); }
  INLINE Floats scale(int span, int) const { return scales[span % GROUPS]; }
  INLINE Floats minimum(int span) const { return minimums[span % GROUPS]; }

  INLINE void enter(const char* block, int column) {
    Columns<S>::enter(block, column);
    UNROLL for (int group = 0; group < GROUPS; ++group) {
      // The fourth is in the bytes that the other three leave free.
      const Words factor = group < 3 ? word(16 + group) : (word(16) & 255) << 8 | (word(17) & 255) << 16 | word(18) << 24;
      scales[group] = (Floats)(factor & 0xfffff000);
      minimums[group] = scales[group] * __builtin_convertvector((Ints)(factor >> 8 & 15), Floats);
    }
  }
};

template <>
struct Block<INT4_G128> : WithZeroPoints<INT4_G128> {};
template <>
struct Block<INT4_G32> : WithZeroPoints<INT4_G32> {};

// Calls `run` with the storage as a type.
template <class Run>
INLINE void with_block_format(Storage storage, const Run& run) {
  switch (storage) {
    case Q8_0: return run(std::integral_constant<Storage, Q8_0>());
    case Q4_0: return run(std::integral_constant<Storage, Q4_0>());
    case MXFP4: return run(std::integral_constant<Storage, MXFP4>());
    case Q4_K: return run(std::integral_constant<Storage, Q4_K>());
    case Q5_K: return run(std::integral_constant<Storage, Q5_K>());
    case INT4_G128: return run(std::integral_constant<Storage, INT4_G128>());
    case INT4_G32: return run(std::integral_constant<Storage, INT4_G32>());
    default: return run(std::integral_constant<Storage, Q6_K>());
  }
}

template <Storage S>
void pack_blocks_of(const Matrix& matrix, int column, const uint8_t* blocks) {
  constexpr Format FORMAT = FORMATS[S];
  constexpr int NARROW = FORMAT.narrow_bytes, WORDS = (FORMAT.bytes - NARROW) / 4;
  const int place = column % PANEL_COLUMNS;
  char* to = matrix.data + column / PANEL_COLUMNS * matrix.column_bytes() * PANEL_COLUMNS;
  for (int left = matrix.blocks(); left; --left, blocks += FORMAT.bytes, to += FORMAT.bytes * PANEL_COLUMNS) {
    uint32_t theirs[WORDS], ours[WORDS];
    std::memcpy(theirs, FORMAT.narrow_last ? blocks : blocks + NARROW, sizeof theirs);
    std::memcpy(ours, theirs, sizeof ours);
    Block<S>::regroup(theirs, ours);
    std::memcpy(to + place * NARROW, FORMAT.narrow_last ? blocks + sizeof theirs : blocks, NARROW);
    for (int i = 0; i < WORDS; ++i) std::memcpy(to + (NARROW + 4 * i) * PANEL_COLUMNS + 4 * place, ours + i, 4);
  }
}

// `blocks` holds a column as GGUF stores it.
void pack_blocks(const Matrix& matrix, int column, const uint8_t* blocks) {
  with_block_format(matrix.storage, [&](auto s) { pack_blocks_of<s>(matrix, column, blocks); });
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

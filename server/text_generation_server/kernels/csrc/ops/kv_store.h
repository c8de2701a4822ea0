// RoPE, and writing to the paged cache.

constexpr float LARGEST_VALUE = 4090;  // as a 16-bit integer; see LARGEST_SUM

INLINE const int32_t* table_of(const Attention& op, const Piece& piece) {
  return op.window ? piece.window_blocks : piece.blocks;
}

template <bool INT8>
INLINE uint32_t* head_in_block(const Attention& op, int block, int kv_head) {
  return op.cache.row<uint32_t>(block) + kv_head * HeadLayout{op.head_dim, INT8}.words();
}

INLINE void clip(const Attention& op, float* head) {
  if (op.clip)
    for (int i = 0; i < op.head_dim; ++i) head[i] = head[i] > op.clip ? op.clip : head[i] < -op.clip ? -op.clip : head[i];
}

INLINE void norm_and_rotate(const Attention& op, float* head, const float* norm, const float* angles) {
  if (norm) rms_norm(head, norm, op.head_dim, op.epsilon, head);
  clip(op, head);
  const int half = op.turned / 2;
  for (int i = 0; i < half; i += LANES) {
    const int left = half - i;
    const Floats a = load_some(head + i, left, 0), b = load_some(head + half + i, left, 0);
    const Floats cos = load_some(angles + i, left, 0), sin = load_some(angles + half + i, left, 0);
    store_some(head + i, left, a * cos - b * sin);
    store_some(head + half + i, left, b * cos + a * sin);
  }
}

// NaN if any is.
INLINE float largest_magnitude(const float* x, int n) {
  Floats most = splat(1e-30f), nan{};
  for (int i = 0; i < n; i += LANES) {
    const Floats v = load_some(x + i, n - i, 0);
    most = larger(larger(v, -v), most), nan += v * 0.0f;
  }
  return max_lane(most) + sum_lanes(nan);
}

// Writes whole vectors of the cache's 16-bit type. `scale` counts only for integers.
INLINE void to_16_bits(const float* x, int n, float scale, uint16_t* out) {
  if (FULL_STORAGE == INT16) return round_chunk(x, n, scale, out);
  for (int i = 0; i < n; i += LANES) store(out + i, load_some(x + i, n - i, 0));
}

INLINE void store_16_bits(uint32_t* head, int slot, const float* key, const float* value, int dim, float* spare) {
  const HeadLayout at{dim, false};
  // Slots past the end are multiplied by 0, which would not erase a NaN left by the last owner.
  if (slot == 0) std::memset(head + at.values(), 0, (at.words() - at.values()) * 4);
  float* scales = reinterpret_cast<float*>(head) + slot;
  float &key_scale = scales[at.key_scales()], &value_scale = scales[at.value_scales()];
  if (FULL_STORAGE == INT16) {
    key_scale = length_of(key, dim) / INPUT_LENGTH;
    value_scale = largest_magnitude(value, dim) / LARGEST_VALUE;
  }
  uint16_t* rounded = reinterpret_cast<uint16_t*>(spare);
  to_16_bits(key, dim, key_scale, rounded);
  for (int d = 0; d < dim; d += 2) head[d / 2 * BLOCK_TOKENS + slot] = load<uint32_t>(rounded + d);
  to_16_bits(value, dim, value_scale, rounded);
  for (int d = 0; d < dim; d += LANES) {
    const Words wide = __builtin_convertvector(load<Halves>(rounded + d), Words);
    uint32_t* pair = head + at.values() + d / STRIP * at.strip_words() + slot / 2 * STRIP + d % STRIP;
    const Words both = slot % 2 ? (load<Words>(pair) & 0xffff) | wide << 16 : wide;
    __builtin_memcpy(pair, &both, sizeof both);
  }
}

// Where the i-th number of a word of bytes is: the first pair has the low bytes of its halves, the second the high.
constexpr int byte_shift(int i) { return i % 2 * 16 + i / 2 * 8; }

// A few channels of a key are far larger than the rest, most of all under a bias, and would leave those no bits.
// So keys are rotated, as the queries will be. And as RoPE turns those channels slowly, a key is stored less the
// first of its block, the anchor, wherever that makes it smaller. Its scale is then negative.
INLINE void store_8_bits(uint32_t* head, int slot, float* key, const float* value, int dim, float* spare) {
  const HeadLayout at{dim, true};
  uint16_t *anchor = reinterpret_cast<uint16_t*>(head + at.anchor()), *rounded = reinterpret_cast<uint16_t*>(spare);
  hadamard(key, dim);
  if (slot == 0) {
    for (int d = 0; d < dim; d += LANES) store(anchor + d, load_some(key + d, dim - d, 0));
    std::memset(head + at.value_scales(), 0, BLOCK_TOKENS * 4);  // as above, but no byte is NaN
  }
  float* relative = spare + round_up(dim, LANES);
  for (int d = 0; d < dim; d += LANES)
    store(relative + d, load_some(key + d, dim - d, 0) - load_some(anchor + d, LANES, 0));
  const float whole = largest_magnitude(key, dim), rest = largest_magnitude(relative, dim);
  const float key_scale = (rest < whole ? -rest : whole) / 127, value_scale = largest_magnitude(value, dim) / 127;
  float* scales = reinterpret_cast<float*>(head) + slot;
  scales[at.key_scales()] = key_scale, scales[at.value_scales()] = value_scale;

  round_chunk(rest < whole ? relative : key, dim, key_scale, rounded);
  for (int d = 0; d < dim; d += 4) {
    const uint32_t low = load<uint32_t>(rounded + d) & 0xff00ff, high = load<uint32_t>(rounded + d + 2) & 0xff00ff;
    head[d / 4 * BLOCK_TOKENS + slot] = low | high << 8;
  }
  round_chunk(value, dim, value_scale, rounded);
  const int shift = byte_shift(slot % 4);
  for (int d = 0; d < dim; d += LANES) {
    const Words bytes = __builtin_convertvector(load<Halves>(rounded + d), Words) & 0xff;
    uint32_t* quad = head + at.values() + d / STRIP * at.strip_words() + slot / 4 * STRIP + d % STRIP;
    const Words all = (load<Words>(quad) & ~(0xffu << shift)) | bytes << shift;
    __builtin_memcpy(quad, &all, sizeof all);
  }
}

// Rotates the piece's queries in place, and writes its keys and values to the cache.
void store_keys_values(const Attention& op, const Piece& piece, int kv_head) {
  const int dim = op.head_dim, query_heads = op.first_query.back(), kv_heads = op.first_query.size() - 1;
  const int block = table_of(op, piece)[piece.position / BLOCK_TOKENS];
  float* spare = scratch(2 * round_up(dim, LANES));

  for (int i = 0; i < piece.count; ++i) {
    float* heads = op.qkv.row<float>(piece.row + i);
    const float* angles = op.angles.row<float>(piece.row + i);
    if (op.stores && piece.count > 1 && kv_head + 1 < kv_heads) {  // rows lie too far apart for the hardware to follow them all
      const auto fetch = [&](int first, int end) {
        for (int d = first * dim; d < end * dim; d += 16) __builtin_prefetch(heads + d, 0, 2);
      };
      const int next_key = query_heads + kv_head + 1;
      fetch(op.first_query[kv_head + 1], op.first_query[kv_head + 2]);
      fetch(next_key, next_key + 1), fetch(next_key + kv_heads, next_key + kv_heads + 1);
    }
    const float growth = op.growth ? 1 + op.growth * std::log(1.0f + (piece.position + i) / op.growth_period) : 1;
    for (int h = op.first_query[kv_head]; h < op.first_query[kv_head + 1]; ++h) {
      float* query = heads + h * dim;
      norm_and_rotate(op, query, op.query_norm, angles);
      if (growth != 1) rescale(query, growth, nullptr, dim, query);
    }
    if (!op.stores) continue;
    float *key = heads + (query_heads + kv_head) * dim, *value = key + kv_heads * dim;
    norm_and_rotate(op, key, op.key_norm, angles);
    if (op.value_norm) rms_norm(value, nullptr, dim, op.epsilon, value);
    clip(op, value);

    const int slot = (piece.position + i) % BLOCK_TOKENS;
    if (op.int8_cache) store_8_bits(head_in_block<true>(op, block, kv_head), slot, key, value, dim, spare);
    else store_16_bits(head_in_block<false>(op, block, kv_head), slot, key, value, dim, spare);
  }
}

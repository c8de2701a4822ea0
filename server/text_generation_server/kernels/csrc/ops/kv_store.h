// RoPE, and writing to the paged cache.

constexpr bool INTEGER_CACHE = FULL_STORAGE == INT16;
constexpr int STRIP_WORDS = STRIP * BLOCK_TOKENS / 2;
constexpr float LARGEST_VALUE = 4090;  // as an integer; see LARGEST_SUM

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

// Writes whole vectors of the cache's type. `scale` counts only for integers.
INLINE void to_cache_type(const float* x, int n, float scale, uint16_t* out) {
  if (INTEGER_CACHE) return round_chunk(x, n, scale, out);
  for (int i = 0; i < n; i += LANES) store(out + i, load_some(x + i, n - i, 0));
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

// Rotates the piece's queries in place, and writes its keys and values to the cache.
void store_keys_values(const Attention& op, const Piece& piece, int kv_head) {
  const int dim = op.head_dim, query_heads = op.first_query.back(), kv_heads = op.first_query.size() - 1;
  uint32_t* keys = head_in_block(op, piece.blocks[piece.position / BLOCK_TOKENS], kv_head);
  uint32_t* values = keys + key_words(dim);
  // Slots past the end are multiplied by 0, which would not erase a NaN left by the last owner.
  if (piece.position % BLOCK_TOKENS == 0) std::memset(values, 0, (head_words(dim) - key_words(dim)) * 4);
  float* scales = reinterpret_cast<float*>(keys);
  uint16_t* rounded = reinterpret_cast<uint16_t*>(scratch(round_up(dim, LANES)));

  for (int i = 0; i < piece.count; ++i) {
    float* heads = op.qkv.row<float>(piece.row + i);
    const float* angles = op.angles.row<float>(piece.row + i);
    for (int h = op.first_query[kv_head]; h < op.first_query[kv_head + 1]; ++h)
      norm_and_rotate(op, heads + h * dim, op.query_norm, angles);
    float* key = heads + (query_heads + kv_head) * dim;
    const float* value = key + kv_heads * dim;
    norm_and_rotate(op, key, op.key_norm, angles);

    const int slot = (piece.position + i) % BLOCK_TOKENS;
    float &key_scale = scales[key_scales_at(dim) + slot], &value_scale = scales[value_scales_at(dim) + slot];
    if (INTEGER_CACHE) {
      key_scale = length_of(key, dim) / INPUT_LENGTH;
      value_scale = largest_magnitude(value, dim) / LARGEST_VALUE;
    }
    to_cache_type(key, dim, key_scale, rounded);
    for (int d = 0; d < dim; d += 2) keys[d / 2 * BLOCK_TOKENS + slot] = load<uint32_t>(rounded + d);
    to_cache_type(value, dim, value_scale, rounded);
    for (int d = 0; d < dim; d += LANES) {
      const Words wide = __builtin_convertvector(load<Halves>(rounded + d), Words);
      uint32_t* pair = values + d / STRIP * STRIP_WORDS + slot / 2 * STRIP + d % STRIP;
      const Words both = slot % 2 ? (load<Words>(pair) & 0xffff) | wide << 16 : wide;
      __builtin_memcpy(pair, &both, sizeof both);
    }
  }
}

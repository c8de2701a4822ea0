// Integers with a scale for each chunk of inputs. Where the processor has no bfloat16 dot product,
// it multiplies pairs of 16-bit integers faster than floats.
//
// A chunk of activations is scaled to one Euclidean length, and a chunk of weights to at most
// another. Their product, rounding included, is below 2^31, so by Cauchy-Schwarz no sum overflows.
// A typical value keeps 11 bits, where bfloat16 has 8.

constexpr float INPUT_LENGTH = 32750, WEIGHT_LENGTH = 65500;

INLINE Floats load_some(const uint16_t* from, int left, float) {
  Halves halves{};
  if (__builtin_expect(left >= LANES, 1)) halves = load<Halves>(from);
  else for (int i = 0; i < left; ++i) halves[i] = from[i];
  return (Floats)(__builtin_convertvector(halves, Words) << 16);
}

// Never 0, and no smaller than the true length where the squares underflow.
template <class T>
INLINE float length_of(const T* x, int n) {
  Floats squares{};
  for (int i = 0; i < n; i += LANES) {
    const Floats v = load_some(x + i, n - i, 0);
    squares = fma(v, v, squares);
  }
  return __builtin_sqrtf(sum_lanes(squares) + 1e-30f);
}

// Writes whole vectors. A scale of NaN or infinity gives any integers, and later makes their sums NaN.
template <class T>
INLINE void round_chunk(const T* x, int n, float scale, uint16_t* out) {
  const Floats factor = splat(1 / scale), shifter = splat(SHIFTER);
  for (int i = 0; i < n; i += LANES) {
    const Words rounded = (Words)fma(load_some(x + i, n - i, 0), factor, shifter);
    const Halves halves = __builtin_convertvector(rounded, Halves);
    __builtin_memcpy(out + i, &halves, sizeof halves);
  }
}

void round_chunks(const Linear& op, int row) {
  const int width = 2 * op.weights.pairs();
  float* scales = op.rounded.row<float>(row) + scales_at(op.weights.pairs());
  for (int first = 0; first < width; first += 2 * CHUNK_PAIRS, ++scales) {
    const Activation* x = op.input.row<Activation>(row) + first;
    const int n = std::min(width - first, 2 * CHUNK_PAIRS);
    *scales = length_of(x, n) / INPUT_LENGTH;
    round_chunk(x, n, *scales, op.rounded.row<uint16_t>(row) + first);
  }
}

INLINE float weight_scale(const uint16_t* weights, int n) {
  uint16_t most = 0;  // without its sign, a bfloat16 value orders like its bits
  for (int i = 0; i < n; ++i) most = (weights[i] & 0x7fff) > most ? weights[i] & 0x7fff : most;
  const float largest = load_some(&most, 1, 0)[0] + 1e-30f;
  if (!std::isfinite(largest)) return largest;
  // With a power of two, every weight of 128 steps or more stays exactly what it was.
  int exponent;
  std::frexp(std::max(largest / 32767, length_of(weights, n) / WEIGHT_LENGTH), &exponent);
  return std::ldexp(1.0f, exponent);
}

// Adds the products of one pair of inputs. `columns[v] + offset` holds their weights.
template <int R, int V, class T>
INLINE void multiply_integer_pair(Ints (&sums)[R][V], const uint32_t* inputs, size_t stride,
                                  const T* const (&columns)[V], size_t offset) {
  Words weights[V];
  UNROLL for (int v = 0; v < V; ++v) weights[v] = load<Words>(columns[v] + offset);
  UNROLL for (int r = 0; r < R; ++r) {
    const Words pair = Words{} + inputs[r * stride];
    UNROLL for (int v = 0; v < V; ++v) sums[r][v] = integer_dot(sums[r][v], pair, weights[v]);
  }
}

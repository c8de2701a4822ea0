// Warping one row of logits and picking a token from it, with no sort and one random number.
// A token is removed by setting its logit to -inf.

void mask(float* logits, int n, const uint32_t* allowed) {
  const Words bits = (Words{} + 1) << (Words)lane_numbers();
  for (int i = 0; i < n; i += LANES) {
    const Ints keep = ((Words{} + (allowed[i / 32] >> i % 32)) & bits) != 0;
    store_some(logits + i, n - i, select(keep, load_some(logits + i, n - i, 0), splat(NEG_INF)));
  }
}

void temperature(float* logits, int n, double value) {
  const float divisor = value < FLT_MIN ? FLT_MIN : value > FLT_MAX ? FLT_MAX : value;
  // Moving the best logit to 0 changes no probability, and keeps it finite under a tiny divisor.
  const float max = divisor < 1 ? max_of(logits, n) : 0;
  const float shift = __builtin_isinf(max / divisor) ? max : 0;
  for (int i = 0; i < n; i += LANES)
    store_some(logits + i, n - i, (load_some(logits + i, n - i, 0) - shift) / divisor);
}

// Finite keys with their weights, of which a search keeps those that can still be its answer.
struct Candidates {
  const float *keys, *weights;  // null weights are all 1
  int count;

  INLINE Floats weights_from(int i, float bound) const {
    const Floats w = weights ? load_some(weights + i, count - i, 0) : splat(1);
    return select(load_some(keys + i, count - i, NEG_INF) >= bound, w, Floats{});
  }

  double weight_from(float bound) const {
    constexpr int RUN = 1024;  // float sums stay short, so that their rounding doesn't build up
    double total = 0;
    int i = 0;
    for (; i + RUN <= count; i += RUN) {
      Floats sums[4] = {};
      for (int j = i; j < i + RUN; j += 4 * LANES) UNROLL for (int k = 0; k < 4; ++k) {
          const Floats w = weights ? load(weights + j + k * LANES) : splat(1);
          sums[k] += select(load(keys + j + k * LANES) >= bound, w, Floats{});
        }
      total += sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
    }
    Floats rest{};
    for (; i < count; i += LANES) rest += weights_from(i, bound);
    return total + sum_lanes(rest);
  }

  float lowest() const {
    Floats least = splat(INFINITY);
    for (int i = 0; i < count; i += LANES) {
      const Floats v = load_some(keys + i, count - i, NEG_INF);
      least = smaller(select(v > NEG_INF, v, splat(INFINITY)), least);
    }
    return -max_lane(-least);
  }

  // Keeps the keys in [low, high]. The buffers may be the ones that it already reads.
  void narrow(float low, float high, float* key_buffer, float* weight_buffer) {
    int kept = 0;
    for (int i = 0; i < count; i += LANES) {
      const Floats v = load_some(keys + i, count - i, NEG_INF);
      for (unsigned found = lane_bits((v >= low) & (v <= high)); found; found &= found - 1, ++kept) {
        const int at = i + __builtin_ctz(found);
        weight_buffer[kept] = weights ? weights[at] : 1;
        key_buffer[kept] = keys[at];
      }
    }
    *this = {key_buffer, weight_buffer, kept};
  }
};

struct Cut {
  float key;
  double missing;  // weight that the keys above `key` lack of the target
  int ties;        // keys equal to `key`
};

// Finds the largest key such that it and the keys above it weigh at least `target`; failing that,
// the lowest finite key. Bisecting costs one cheap vector pass a halving, and the candidates are
// copied aside once they are few. `buffer` has room for 2 * count floats.
Cut find_cut(Candidates c, double target, float* buffer) {
  float* const weight_buffer = buffer + c.count;
  for (bool narrowed = false;; narrowed = true) {
    float low = c.lowest(), high = max_of(c.keys, c.count);
    if (!(low <= high) || high == INFINITY) return {NEG_INF, 0, 0};
    if (low == high && narrowed) return {low, target, c.count};
    double above = 0;
    for (int halving = 0; halving < 6 && low < high; ++halving) {
      float middle = (double(low) + high) / 2;
      if (middle <= low) middle = high;
      const double weight = c.weight_from(middle);
      if (weight >= target) {
        low = middle;
      } else {
        high = __builtin_nextafterf(middle, NEG_INF);
        above = weight;
      }
    }
    target -= above;
    c.narrow(low, high, buffer, weight_buffer);
  }
}

INLINE void keep_from(float* logits, const float* keys, int n, float bound) {
  for (int i = 0; i < n; i += LANES) {
    const Ints drop = load_some(keys + i, n - i, 0) < bound;
    store_some(logits + i, n - i, select(drop, splat(NEG_INF), load_some(logits + i, n - i, 0)));
  }
}

// Tokens that tie with the k-th stay.
void top_k(float* logits, int n, double k) {
  if (k < n) keep_from(logits, logits, n, find_cut({logits, nullptr, n}, k, scratch(2 * n)).key);
}

constexpr int CHUNK = 256;

// The sum of e^(logit - max) over the chunk that starts at `first`; the terms go to `weights`.
INLINE float exp_chunk(const float* logits, int first, int n, float max, float* weights) {
  Floats sum{};
  if (first + CHUNK <= n) {
    _Pragma("GCC unroll 2") for (int i = 0; i < CHUNK; i += LANES) {
      const Floats w = exp(load(logits + first + i) - max);
      store(weights + i, w);
      sum += w;
    }
  } else {
    for (int i = 0; first + i < n; i += LANES) {
      const Floats w = exp(load_some(logits + first + i, n - first - i, NEG_INF) - max);
      store_some(weights + i, n - first - i, w);
      sum += w;
    }
  }
  return sum_lanes(sum);
}

INLINE double exp_row(const float* logits, int n, float max, float* weights) {
  double total = 0;
  for (int i = 0; i < n; i += CHUNK) total += exp_chunk(logits, i, n, max, weights + i);
  return total;
}

// Keeps the fewest tokens whose probabilities reach p. Among ties the highest ids stay.
void top_p(float* logits, int n, double p) {
  float* weights = scratch(3 * n);
  const float max = max_of(logits, n);
  const double total = exp_row(logits, n, max, weights);
  if (!(total > 0)) return;
  const Cut cut = find_cut({logits, weights, n}, p * total, weights + n);
  keep_from(logits, logits, n, cut.key);
  if (cut.ties < 2) return;
  const double needed = __builtin_ceil(cut.missing / exp(splat(cut.key - max))[0]);
  int spare = needed >= cut.ties ? 0 : cut.ties - (needed > 1 ? int(needed) : 1);
  for (int i = 0; spare; ++i)
    if (logits[i] == cut.key) logits[i] = NEG_INF, --spare;
}

INLINE int first_equal(const float* x, int n, float value) {
  for (int i = 0;; i += LANES)
    if (const unsigned found = lane_bits(load_some(x + i, n - i, NEG_INF) == value)) return i + __builtin_ctz(found);
}

// The first index at which the running sum of `weights` passes `point`, which it then reduces to an
// offset into that weight. Where rounding leaves the sum short, the last positive weight.
INLINE int locate(const float* weights, int n, double& point) {
  int last = 0;
  for (int i = 0; i < n; ++i) {
    if (!(weights[i] > 0)) continue;
    if (point < weights[i]) return i;
    point -= weights[i];
    last = i;
  }
  point = INFINITY;
  return last;
}

// The token at the quantile `uniform`, in [0, 1), of the row's distribution; for a negative
// `uniform`, the first of the best tokens.
Pick pick(const float* logits, int n, double uniform) {
  const int chunks = ceil_div(n, CHUNK);
  float *weights = scratch(CHUNK + chunks), *sums = weights + CHUNK;
  const float max = max_of(logits, n);
  double total = 0;
  for (int i = 0; i < chunks; ++i) total += sums[i] = exp_chunk(logits, i * CHUNK, n, max, weights);
  if (!(total > 0)) return {-1, NAN, NAN, NAN};

  int token;
  if (uniform < 0) {
    token = first_equal(logits, n, max);
  } else {
    double point = uniform * total;
    const int first = locate(sums, chunks, point) * CHUNK;
    exp_chunk(logits, first, n, max, weights);
    token = first + locate(weights, n - first < CHUNK ? n - first : CHUNK, point);
  }
  const float log_sum = __builtin_log(total);
  return {token, (logits[token] - max) - log_sum, max, log_sum};
}

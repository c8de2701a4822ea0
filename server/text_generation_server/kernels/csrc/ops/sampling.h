// Warping one row of logits and picking a token from it, with no sort and one random number.
// A token is removed by setting its logit to -inf.

void mask(float* logits, int n, const uint32_t* allowed) {
  const Words bits = (Words{} + 1) << (Words)lane_numbers();
  for (int first = 0; first < n; first += 32) {
    const uint32_t word = allowed[first / 32];
    if (word == ~0u) continue;
    for (int i = first; i < std::min(first + 32, n); i += LANES) {
      const Ints keep = ((Words{} + (word >> i % 32)) & bits) != 0;
      store_some(logits + i, n - i, select(keep, load_some(logits + i, n - i, 0), splat(NEG_INF)));
    }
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

// Keeps the tokens that are at least p times as likely as the best.
void min_p(float* logits, int n, double p) { keep_from(logits, logits, n, max_of(logits, n) + __builtin_log(p)); }

// Keeps the tokens whose surprisal is nearest to the entropy, until their probabilities reach p.
// That distance is also the one between a logit and the expected logit.
void typical_p(float* logits, int n, double p) {
  float *weights = scratch(4 * n), *nearness = weights + n;
  const float max = max_of(logits, n);
  const double total = exp_row(logits, n, max, weights);
  if (!(total > 0)) return;
  double moment = 0;
  for (int first = 0; first < n; first += CHUNK) {
    Floats sum{};
    for (int i = first; i < first + CHUNK && i < n; i += LANES) {
      const Floats w = load_some(weights + i, n - i, 0);
      sum += select(w > 0, w * (load_some(logits + i, n - i, 0) - max), Floats{});
    }
    moment += sum_lanes(sum);
  }
  const float expected = moment / total;
  for (int i = 0; i < n; i += LANES) {
    const Floats distance = (load_some(logits + i, n - i, 0) - max) - expected;
    store_some(nearness + i, n - i, smaller(distance, -distance));
  }
  keep_from(logits, nearness, n, find_cut({nearness, weights, n}, p * total, nearness + n).key);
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
  if (!(total > 0)) return {-1, NAN, NAN};

  int token;
  if (uniform < 0) {
    token = first_equal(logits, n, max);
  } else {
    double point = uniform * total;
    const int first = locate(sums, chunks, point) * CHUNK;
    exp_chunk(logits, first, n, max, weights);
    token = first + locate(weights, n - first < CHUNK ? n - first : CHUNK, point);
  }
  return {token, max, float(__builtin_log(total))};
}

// Writes the `wanted` best tokens that are not removed, best first, then their ties. Returns how many.
int best(const float* logits, int n, int wanted, int* tokens) {
  const int room = wanted + MAX_TIES;
  int count = 0, insertions = 0;
  float bound = -FLT_MAX;  // no more than the logit of the last wanted token
  for (int i = 0; i < n; i += LANES) {
    for (unsigned found = lane_bits(load_some(logits + i, n - i, NEG_INF) >= bound); found; found &= found - 1) {
      const int token = i + __builtin_ctz(found);
      if (count == room && logits[token] <= logits[tokens[room - 1]]) continue;
      int at = count < room ? count++ : room - 1;
      for (; at && logits[tokens[at - 1]] < logits[token]; --at) tokens[at] = tokens[at - 1];
      tokens[at] = token;
      if (count >= wanted) bound = std::max(bound, logits[tokens[wanted - 1]]);
      // A bias can make the logits rise along the row, so that every token would be inserted.
      if (++insertions == 16 * room) bound = std::max(bound, find_cut({logits, nullptr, n}, wanted, scratch(2 * n)).key);
    }
  }
  while (count && logits[tokens[count - 1]] < bound) --count;
  return count;
}

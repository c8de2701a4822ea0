// Finds where a sorted row would be cut, without sorting it.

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

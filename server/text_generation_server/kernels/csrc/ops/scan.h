// The recurrence of linear attention, token by token, on a strip of a state that stays in the first-level cache.

constexpr int STATE_VECTORS = STATE_COLUMNS / LANES;
// Added to a state with each token, so that what nothing renews decays to this and not into slow denormals.
constexpr float STATE_FLOOR = 1e-20f;

INLINE void scale_to_length(float* x, int width, float length) {
  rescale(x, length / __builtin_sqrtf(sum_squares(x, width) + 1e-6f), nullptr, width, x);
}

void prepare_scan(const Scan& op, int row) {
  const ScanLayout& at = op.layout;
  float* inputs = op.slots.inputs.row<float>(row);
  for (int head = 0, width = at.key_dim; head < at.key_heads; ++head) {
    float *query = op.queries.row<float>(row) + head * width, *key = inputs + head * width;
    if (!op.skips) scale_to_length(query, width, 1 / __builtin_sqrtf(width)), scale_to_length(key, width, 1);
    Floats products{};
    for (int i = 0; i < width; i += LANES)
      products = fma(load_some(query + i, width - i, 0), load_some(key + i, width - i, 0), products);
    inputs[at.overlaps() + head] = sum_lanes(products);
  }
  for (int head = 0; head < at.value_heads; ++head) {
    const float x = op.steps.row<float>(row)[head] + op.step_bias[head];
    const float step = x > 20 ? x : std::log1p(std::exp(x)), exponent = op.rates[head] * step;
    inputs[at.decays() + head] = exponent < -30 ? 0 : std::exp(exponent);  // times the floor, it is still normal
    inputs[at.strengths() + head] = op.skips ? step : 1 / (1 + std::exp(-op.betas.row<float>(row)[head]));
  }
}

// Both products are taken with the state before the token, so one pass reads it and one writes it. Meanwhile they
// fetch the next strip, a line for each row, as a step that only decodes is limited by memory.
void scan(const Scan& op, const Sequence& s, int part) {
  const ScanLayout& at = op.layout;
  const int head = part / at.strips(), key_head = op.key_head[head], key_dim = at.key_dim;
  const int within = part % at.strips() * STATE_COLUMNS, column = head * at.value_dim + within;
  const int columns = std::min(at.value_dim - within, STATE_COLUMNS);
  const float* next_strip = op.slots.memory.row<float>(s.restore) + size_t(part + 1) * at.part_words();
  run_sequence(op.slots, s, part, at.part_words(), [&](const float* before, float* after, const float* inputs, int row) {
    const float *key = inputs + key_head * key_dim, *value = inputs + at.values() + column;
    const float* query = row < 0 ? key : op.queries.row<float>(row) + key_head * key_dim;
    prefetch_later_row(key, key_dim, op.slots.inputs), prefetch_later_row(query, key_dim, op.queries);
    prefetch_later_row(value, columns, op.slots.inputs), prefetch_later_row(inputs + at.decays() + head, 1, op.slots.inputs);

    Floats recalled[STATE_VECTORS] = {}, answer[STATE_VECTORS] = {};
    PRAGMA(GCC unroll 4) for (int i = 0; i < key_dim; ++i) {
      __builtin_prefetch(next_strip + i * STATE_COLUMNS / 2, 0, 2);
      UNROLL for (int v = 0; v < STATE_VECTORS; ++v) {
        Floats state = load(before + i * STATE_COLUMNS + v * LANES);
        OPAQUE(state);  // or it is loaded twice
        recalled[v] = fma(state, splat(key[i]), recalled[v]), answer[v] = fma(state, splat(query[i]), answer[v]);
      }
    }

    const Floats decay = splat(inputs[at.decays() + head]), overlap = splat(inputs[at.overlaps() + key_head]);
    Floats delta[STATE_VECTORS];
    UNROLL for (int v = 0; v < STATE_VECTORS; ++v) {
      const int left = columns - v * LANES;
      const Floats x = load_some(value + v * LANES, left, 0);
      delta[v] = (op.skips ? x : x - decay * recalled[v]) * inputs[at.strengths() + head];
      if (row < 0 || left <= 0) continue;
      Floats y = fma(delta[v], overlap, decay * answer[v]);
      if (op.skips) y = (y + op.skips[head] * x) * silu(load_some(op.gates.row<float>(row) + column + v * LANES, left, 0));
      store_some(op.output.row<float>(row) + column + v * LANES, left, y);
    }

    PRAGMA(GCC unroll 4) for (int i = 0; i < key_dim; ++i) {
      __builtin_prefetch(next_strip + (key_dim + i) * STATE_COLUMNS / 2, 0, 2);
      const Floats k = splat(key[i]);
      UNROLL for (int v = 0; v < STATE_VECTORS; ++v) {
        const int place = i * STATE_COLUMNS + v * LANES;
        store(after + place, fma(load(before + place), decay, fma(k, delta[v], splat(STATE_FLOOR))));
      }
    }
    next_strip = after;  // later tokens fetch nothing
  });
}

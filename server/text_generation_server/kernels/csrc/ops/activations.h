// Activation functions.

// x * sigmoid(y)
INLINE Floats times_sigmoid(Floats x, Floats y) { return x / (1.0f + exp(smaller(splat(88.0f), -y))); }

INLINE Floats silu(Floats x) { return times_sigmoid(x, x); }

INLINE Floats gated(Gate gate, Floats x, Floats value) {
  return times_sigmoid(x, gate == GELU ? x * fma(x * x, splat(0.07135482f), splat(1.59576912f)) : x) * value;
}

INLINE Floats gated(Clamp clamp, Floats x, Floats value) {
  const Floats limit = splat(clamp.limit);
  x = smaller(limit, x);
  return times_sigmoid(x, x * clamp.slope) * (larger(-limit, smaller(limit, value)) + 1.0f);
}

// limit * tanh(x), from 2x.
INLINE Floats capped(Floats twice, float limit) {
  const Floats small = exp(smaller(twice, -twice)), size = limit * (1.0f - small) / (1.0f + small);
  return select(twice < 0, -size, size);
}

void gate(const Gating& op, int row) {
  const float *gates = op.gates.row<float>(row), *values = op.values.row<float>(row);
  for (int i = 0, left = op.width; left > 0; i += LANES, left -= LANES)
    store_some(op.output.row<Activation>(row) + i, left,
               gated(op.gate, load_some(gates + i, left, 0), load_some(values + i, left, 0)));
}

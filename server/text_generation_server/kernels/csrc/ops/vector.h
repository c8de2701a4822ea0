// Arithmetic on vectors of LANES floats, in the compiler's own vector syntax.
//
// The build turns floating-point contraction off and every fused multiply-add is spelled out, so
// two instantiations of one template can't round differently.

#define UNROLL _Pragma("GCC unroll 16")
#define ROLLED _Pragma("GCC unroll 1")
#define INLINE inline __attribute__((always_inline))
#define OUT_OF_LINE __attribute__((noinline))

constexpr float NEG_INF = -INFINITY;
// Adding this rounds a number below 2^22 in size to an integer, which is then also added to its bits.
constexpr float SHIFTER = 0x1.8p23f;
constexpr uint32_t SHIFTER_BITS = 0x4b400000;

template <class Vector = Floats>
INLINE Vector load(const void* from) {
  Vector v;
  __builtin_memcpy(&v, from, sizeof v);
  return v;
}

INLINE Floats splat(float x) { return x - Floats{}; }

INLINE Ints lane_numbers() {
  Ints numbers{};
  UNROLL for (int i = 0; i < LANES; ++i) numbers[i] = i;
  return numbers;
}

INLINE Floats select(Ints condition, Floats yes, Floats no) { return condition ? yes : no; }
INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }   // b where a is NaN
INLINE Floats smaller(Floats a, Floats b) { return a < b ? a : b; }  // likewise

// Reads at most `left` floats; the other lanes get `fill`.
INLINE Floats load_some(const float* from, int left, float fill) {
  if (__builtin_expect(left >= LANES, 1)) return load(from);
  float lanes[LANES];
  for (int i = 0; i < LANES; ++i) lanes[i] = i < left ? from[i] : fill;
  return load(lanes);
}

INLINE void store(float* to, Floats v) { __builtin_memcpy(to, &v, sizeof v); }

INLINE void store(uint16_t* to, Floats v) {
#if defined(HAS_PAIR_DOT) && !defined(EMULATE_AVX512)
  const __m256bh halves = _mm512_cvtneps_pbh(v);  // the same, but denormals become 0, as in `pair_dot`
#else
  const Words bits = (Words)v;
  const Words rounded = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  const Halves halves = __builtin_convertvector(v != v ? Words{} + 0x7fc0 : rounded, Halves);
#endif
  __builtin_memcpy(to, &halves, sizeof halves);
}

// Writes each lane's lowest byte. Through 16 bits, or GCC would move the lanes one by one.
INLINE void store_bytes(uint8_t* to, Ints v) {
  typedef uint8_t Bytes __attribute__((vector_size(LANES)));
  const Bytes bytes = __builtin_convertvector(__builtin_convertvector(v, Halves), Bytes);
  __builtin_memcpy(to, &bytes, LANES);
}

// Writes at most `left` values.
template <class T>
INLINE void store_some(T* to, int left, Floats v) {
  if (__builtin_expect(left >= LANES, 1)) return store(to, v);
  T lanes[LANES];
  store(lanes, v);
  for (int i = 0; i < left; ++i) to[i] = lanes[i];
}

// Joins a vector's halves until one number is left: to their sum, or with LARGEST to the largest.
template <bool LARGEST, class T, int N = LANES>
INLINE T fold(const void* vector) {
  if constexpr (N == 1) {
    return load<T>(vector);
  } else {
    typedef T Half __attribute__((vector_size(N / 2 * sizeof(T))));
    Half halves[2];
    __builtin_memcpy(halves, vector, sizeof halves);
    const Half joined = LARGEST ? (halves[0] > halves[1] ? halves[0] : halves[1]) : halves[0] + halves[1];
    return fold<LARGEST, T, N / 2>(&joined);
  }
}

INLINE float sum_lanes(Floats v) { return fold<false, float>(&v); }

// Each lane gets the one whose number differs from its own in this bit.
template <int BIT>
INLINE Floats swap_lanes(Floats v) {
#if defined(__clang__)
  Floats swapped;
  UNROLL for (int i = 0; i < LANES; ++i) swapped[i] = v[i ^ BIT];
  return swapped;
#else
  return __builtin_shuffle(v, lane_numbers() ^ BIT);
#endif
}

// Each lane gets the sum of all.
template <int BIT = LANES / 2>
INLINE Floats sum_in_lanes(Floats v) {
  if constexpr (BIT) return sum_in_lanes<BIT / 2>(v + swap_lanes<BIT>(v));
  else return v;
}

INLINE float max_lane(Floats v) {
  float best = v[0];
  UNROLL for (int i = 1; i < LANES; ++i) best = v[i] > best ? v[i] : best;
  return best;
}

// e^x to a few units in the last place, for x up to 88. Below -80 it is exactly 0, which keeps
// denormals out of the sums that follow. NaN stays NaN.
INLINE Floats exp(Floats x) {
  const Floats shifter = splat(SHIFTER);
  const Floats shifted = fma(x, splat(1.44269504f), shifter);
  const Floats n = shifted - shifter;
  Floats r = fma(n, splat(-0.693359375f), x);  // ln 2 in two parts, the first exact in 9 bits
  r = fma(n, splat(2.12194440e-4f), r);
  Floats series = splat(1.0f / 720);
  UNROLL for (float coefficient : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f})
    series = fma(series, r, splat(coefficient));
  const Floats power = (Floats)(((Words)shifted + 127) << 23);
  return select(x < -80.0f, Floats{}, series * power);
}

// 2^x to 1 part in 9,000, for x up to 0: enough for what is then rounded to bfloat16, at half the work.
// It is exactly 1 at 0, and exactly 0 below -115. NaN stays NaN.
INLINE Floats rough_exp2(Floats x) {
  const Floats shifter = splat(SHIFTER + 127);  // also adds the bias of an exponent
  const Floats shifted = x + shifter, r = x - (shifted - shifter);
  Floats series = splat(0.05500893f);
  UNROLL for (float coefficient : {0.24221096f, 0.69328293f, 1.0f}) series = fma(series, r, splat(coefficient));
  return select(x < -115.0f, Floats{}, series * (Floats)((Words)shifted << 23));
}

// The largest of n floats, NaN aside.
inline float max_of(const float* x, int n) {
  Floats best[4] = {splat(NEG_INF), splat(NEG_INF), splat(NEG_INF), splat(NEG_INF)};
  int i = 0;
  for (; i + 4 * LANES <= n; i += 4 * LANES)
    UNROLL for (int j = 0; j < 4; ++j) best[j] = larger(load(x + i + j * LANES), best[j]);
  for (; i < n; i += LANES) best[0] = larger(load_some(x + i, n - i, NEG_INF), best[0]);
  return max_lane(larger(larger(best[0], best[1]), larger(best[2], best[3])));
}

// For a byte_dot() that adds to 32-bit sums, so that a run needs no limit and no widening.

constexpr int longest_run(int) { return QUADS; }

template <int>
inline Ints start_run(Ints sum) {
  return sum;
}

template <int>
inline Ints end_run(Ints, Ints run) {
  return run;
}

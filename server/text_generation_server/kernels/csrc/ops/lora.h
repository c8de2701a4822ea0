// LoRA adapters: a row's inputs shrink to its adapter's ranks, which then expand into the layer's outputs.
// Rows that share an adapter go together, wherever they are in the step, so that it is read once.

constexpr int LORA_TILE_ROWS = std::min(4, TILE_ROWS), HALF_WORDS = 2 * LANES;
static_assert(GROUP_VECTORS == 4, "a group has two halves of two vectors");

// As `multiply_pair` over a run of pairs, for rows that lie anywhere.
template <bool STREAMS, int R, int V>
INLINE void multiply_rows(Floats (&sums)[R][V], Rows input, const int* rows, int first_pair, int pairs,
                          const uint32_t* weights) {
  const Activation* inputs[R];
  UNROLL for (int r = 0; r < R; ++r) inputs[r] = input.row<Activation>(rows[r]) + 2 * first_pair;
  clear(sums);
  for (size_t i = 0; i < 2 * size_t(pairs); i += 2, weights += V * LANES) {
    if (STREAMS) __builtin_prefetch(weights + 512);
#ifdef HAS_PAIR_DOT
    UNROLL for (int r = 0; r < R; ++r)
      UNROLL for (int v = 0; v < V; ++v)
        sums[r][v] = pair_dot(sums[r][v], Words{} + load<uint32_t>(inputs[r] + i), load<Words>(weights + v * LANES));
#else
    UNROLL for (int half = 0; half < 2; ++half)
      UNROLL for (int v = 0; v < V; ++v) {
        const Words both = load<Words>(weights + v * LANES);
        const Floats wide = (Floats)(half ? both & 0xffff0000 : both << 16);
        UNROLL for (int r = 0; r < R; ++r) sums[r][v] = fma(splat(inputs[r][i + half]), wide, sums[r][v]);
      }
#endif
  }
}

template <int R>
struct ShrinkTile {
  static INLINE void run(int first, const int* rows, Rows input, const Loras& loras, const Lora& lora, int strip) {
    constexpr int V = LORA_STRIP / LANES;
    Floats sums[R][V];
    multiply_rows<true>(sums, input, rows + first, 0, loras.pairs, lora.a + size_t(strip) * loras.pairs * LORA_STRIP);
    UNROLL for (int r = 0; r < R; ++r)
      UNROLL for (int v = 0; v < V; ++v) {
        const int rank = strip * LORA_STRIP + v * LANES;
        store(loras.shrunk.row<Activation>(rows[first + r]) + rank, sums[r][v] * load(lora.scales + rank));
      }
  }
};

void shrink(Rows input, const Loras& loras, const AdapterRows& run, int strip) {
  const Lora& lora = loras.of(run);
  if (strip < lora.strips) for_each_tile<ShrinkTile, LORA_TILE_ROWS>(run.count, &run.rows[0], input, loras, lora, strip);
}

template <int R>
struct ExpandTile {
  static INLINE void run(int first, const int* rows, Rows shrunk, const Lora& lora, int group, Floats* totals, int top) {
    ROLLED for (int half = 0; half < 2; ++half) {
      const Lora::Half at = lora.halves[2 * group + half];
      Floats sums[R][2];
      multiply_rows<false>(sums, shrunk, rows + first, at.first_pair, at.pairs, lora.b + size_t(at.start) * HALF_WORDS);
      UNROLL for (int r = 0; r < R; ++r)
        UNROLL for (int v = 0; v < 2; ++v) totals[(rows[first + r] - top) * GROUP_VECTORS + 2 * v + half] += sums[r][v];
    }
  }
};

// `linear`, with the adapters' products added before the bias and all that follows it.
void adapted_linear(const Linear& op, const Loras& loras, const std::vector<AdapterRows>& runs, int group,
                    int first_row, int rows) {
  constexpr int MOST_ROWS = 120;
  bool is_adapted = false;
  for (const AdapterRows& run : runs) {
    const Lora& lora = loras.of(run);
    if (!lora.strips || run.rows[0] >= first_row + rows || run.rows[run.count - 1] < first_row) continue;
    is_adapted = true;
    const Lora::Half* halves = lora.halves + 2 * group;  // whose weights arrive while the layer's own are multiplied
    const char* start = reinterpret_cast<const char*>(lora.b + size_t(halves[0].start) * HALF_WORDS);
    for (int line = 0; line < (halves[0].pairs + halves[1].pairs) * HALF_WORDS * 4; line += 64)
      __builtin_prefetch(start + line, 0, 2);
  }
  if (!is_adapted) return linear(op, group, first_row, rows);

  Floats totals[MOST_ROWS * GROUP_VECTORS];
  Linear bare = op;
  bare.bias = nullptr, bare.gate = NO_GATE, bare.softcap = 0, bare.output.stride = GROUP_VECTORS * sizeof(Floats);
  for (int top = first_row; top < first_row + rows; top += MOST_ROWS) {
    const int end = std::min(top + MOST_ROWS, first_row + rows);
    // Where the whole output would begin, if `totals` were these rows and columns of it.
    bare.output.data = reinterpret_cast<char*>(uintptr_t(totals) - (size_t(top) + group) * bare.output.stride);
    if (op.needed.data) std::memset(totals, 0, (end - top) * bare.output.stride);
    linear(bare, group, top, end - top);
    for (const AdapterRows& run : runs) {
      if (!loras.of(run).strips) continue;
      const int *first = run.rows, *last = first + run.count;
      while (first != last && *first < top) ++first;
      while (first != last && last[-1] >= end) --last;
      for_each_tile<ExpandTile, LORA_TILE_ROWS>(last - first, first, loras.shrunk, loras.of(run), group, &totals[0], top);
    }
    write_rows<GROUP_VECTORS>(op, top, end - top, group * GROUP_PANELS, totals);
  }
}

// The innermost loop of the linear layers and of attention: R rows of activations times V vectors
// of bfloat16 columns, summed in registers. Each sum runs over the inputs in order, whatever R is.

constexpr int PANEL_COLUMNS = PANEL_VECTORS * LANES, GROUP_VECTORS = GROUP_PANELS * PANEL_VECTORS;

// Adds the products of one pair of inputs. `columns[v] + offset` holds their weights.
template <int R, int V>
INLINE void multiply_pair(Floats (&sums)[R][V], const Activation* inputs, size_t stride,
                          const uint32_t* const (&columns)[V], size_t offset) {
#ifdef HAS_PAIR_DOT
  Words weights[V];
  UNROLL for (int v = 0; v < V; ++v) weights[v] = load<Words>(columns[v] + offset);
  UNROLL for (int r = 0; r < R; ++r) {
    const Words pair = Words{} + load<uint32_t>(inputs + r * stride);
    UNROLL for (int v = 0; v < V; ++v) sums[r][v] = pair_dot(sums[r][v], pair, weights[v]);
  }
#else
  UNROLL for (int half = 0; half < 2; ++half) {
    Floats weights[V];
    UNROLL for (int v = 0; v < V; ++v) {
      const Words both = load<Words>(columns[v] + offset);
      weights[v] = (Floats)(half ? both & 0xffff0000 : both << 16);
    }
    UNROLL for (int r = 0; r < R; ++r) {
      const Floats input = splat(inputs[r * stride + half]);
      UNROLL for (int v = 0; v < V; ++v) sums[r][v] = fma(input, weights[v], sums[r][v]);
    }
    // Makes the compiler load the words again: keeping them would push sums out of the registers.
    asm("" : "+r"(offset));
  }
#endif
}

template <class Vector, int R, int V>
INLINE void clear(Vector (&sums)[R][V]) {
  UNROLL for (int r = 0; r < R; ++r)
    UNROLL for (int v = 0; v < V; ++v) sums[r][v] = Vector{};
}

// While pair or span p is multiplied, the bytes at `ahead + p * pace` past the start of each panel are fetched.
struct Prefetch {
  size_t ahead, pace;

  template <class T, int V>
  INLINE void next(const T* const (&columns)[V]) {
    UNROLL for (int v = 0; v < V; v += std::min(16 / LANES, PANEL_VECTORS))
      __builtin_prefetch(reinterpret_cast<const char*>(columns[v]) + ahead);
    ahead += pace;
  }
};

// Cuts `rows` into tiles of nearly equal height, and calls Tile<height>::run(first row, args...).
template <template <int> class Tile, int MOST = TILE_ROWS, class... Args>
INLINE void for_each_tile(int rows, const Args&... args) {
  static_assert(MOST <= 6);
  for (int row = 0, tiles = ceil_div(rows, MOST); tiles; --tiles) {
    const int height = rows - row >= tiles * MOST ? MOST : ceil_div(rows - row, tiles);
    switch (height) {
      case 1: Tile<1>::run(row, args...); break;
      case 2: Tile<2>::run(row, args...); break;
      case 3: Tile<std::min(3, MOST)>::run(row, args...); break;
      case 4: Tile<std::min(4, MOST)>::run(row, args...); break;
      case 5: Tile<std::min(5, MOST)>::run(row, args...); break;
      default: Tile<MOST>::run(row, args...);
    }
    row += height;
  }
}

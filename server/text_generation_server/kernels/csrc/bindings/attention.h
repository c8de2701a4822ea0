// Records attention.

inline void attention(CheckedProgram& p, py::array qkv, py::array angles, py::array cache, py::array output,
                      std::vector<int> group_sizes, int head_dim, float scale, bool int8_cache, int window, bool stores,
                      std::optional<py::array> query_norm, std::optional<py::array> key_norm, bool value_norm,
                      float epsilon, float clip, std::pair<float, int> growth, float softcap,
                      std::optional<py::array> sinks, std::optional<py::array> gate, int chunk) {
  const int turned = angles.shape(1);
  require(head_dim > 0 && head_dim % 2 == 0 && turned <= head_dim && window >= 0 && growth.second > 0,
          "bad head size, angles, window or growth");
  require(chunk >= 0 && !(chunk && window), "bad chunk");
  std::vector<int> first_query{0};
  for (int size : group_sizes) {
    require(size > 0, "every KV head needs a query head");
    first_query.push_back(first_query.back() + size);
  }
  const int heads = first_query.back(), kv_heads = group_sizes.size();
  p.arrays.push_back(cache);
  const Rows blocks = as_rows(cache, 4, kv_heads * HeadLayout{head_dim, int8_cache}.words());
  py::ssize_t& most_blocks = window ? p.window_blocks : p.blocks;
  most_blocks = std::min(most_blocks, cache.shape(0));
  p.program.attention({p.floats(qkv, (heads + (stores ? 2 * kv_heads : 0)) * head_dim), p.floats(angles, turned),
                       head_dim, turned, first_query, blocks, p.activations(output, heads * head_dim), scale,
                       int8_cache, window, stores, p.vector(query_norm, head_dim), p.vector(key_norm, head_dim),
                       value_norm, epsilon, clip, growth.first, growth.second, softcap, p.vector(sinks, heads),
                       gate ? p.floats(*gate, heads * head_dim) : Rows{}, chunk});
}

inline void bind_attention(ProgramClass& program) {
  program.def("attention", &attention, "qkv"_a, "angles"_a, "cache"_a, "output"_a, py::kw_only(), "group_sizes"_a,
              "head_dim"_a, "scale"_a, "int8_cache"_a = false, "window"_a = 0, "stores"_a = true,
              "query_norm"_a = py::none(), "key_norm"_a = py::none(), "value_norm"_a = false, "epsilon"_a = 0,
              "clip"_a = 0, "growth"_a = std::pair(0, 1), "softcap"_a = 0, "sinks"_a = py::none(), "gate"_a = py::none(),
              "chunk"_a = 0);
}

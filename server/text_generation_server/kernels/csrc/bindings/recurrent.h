// Records the kernels of recurrent layers.

// In whole cache lines.
inline int slot_words(int state_words, int input_words, int most_drafted) {
  require(most_drafted >= 0, "a slot can't hold fewer than no drafts");
  return round_up(state_words + most_drafted * input_words, 16);
}

inline int convolution_words(int channels, int taps, bool gated, int most_drafted) {
  require(channels >= 0 && taps > 0, "a convolution needs a tap");
  return slot_words(Convolution::parts(channels) * Convolution::part_words(taps), channels * (1 + gated), most_drafted);
}

inline std::vector<int> key_heads_of(const std::vector<int>& group_sizes) {
  std::vector<int> heads;
  for (size_t head = 0; head < group_sizes.size(); ++head) {
    require(group_sizes[head] > 0, "every key head needs a value head");
    heads.insert(heads.end(), group_sizes[head], head);
  }
  return heads;
}

inline ScanLayout scan_layout(const std::vector<int>& group_sizes, int key_dim, int value_dim) {
  require(key_dim > 0 && value_dim > 0, "bad head size");
  return {int(group_sizes.size()), int(key_heads_of(group_sizes).size()), key_dim, value_dim};
}

inline int scan_words(std::vector<int> group_sizes, int key_dim, int value_dim, int most_drafted) {
  const ScanLayout layout = scan_layout(group_sizes, key_dim, value_dim);
  return slot_words(layout.parts() * layout.part_words(), layout.input_words(), most_drafted);
}

inline Slots as_slots(CheckedProgram& p, py::array memory, int state_words, Rows inputs, int input_words, int most_drafted) {
  const Rows rows = as_rows(memory, 4, slot_words(state_words, input_words, most_drafted));
  p.arrays.push_back(memory);
  p.slots = std::min(p.slots, memory.shape(0)), p.most_drafted = std::min<py::ssize_t>(p.most_drafted, most_drafted);
  return {rows, state_words, inputs, input_words};
}

inline void convolution(CheckedProgram& p, py::array inputs, py::array slots, py::array output, int most_drafted,
                        py::array weights, std::optional<py::array> bias, std::optional<py::array> gates) {
  require(weights.ndim() == 2 && weights.shape(0) > 0, "a convolution needs a tap");
  const int taps = weights.shape(0), channels = weights.shape(1), width = channels * (gates ? 2 : 1);
  const int state_words = Convolution::parts(channels) * Convolution::part_words(taps);
  p.program.convolution({as_slots(p, slots, state_words, p.floats(inputs, width), width, most_drafted), channels, taps,
                         p.vector(weights, taps * channels), p.vector(bias, channels),
                         gates ? p.floats(*gates, channels) : Rows{},
                         gates ? p.activations(output, channels) : p.floats(output, channels)});
}

inline void scan(CheckedProgram& p, py::array mixed, py::array slots, py::array output, int most_drafted,
                 std::vector<int> group_sizes, int key_dim, int value_dim, py::array steps, py::array step_bias,
                 py::array rates, std::optional<py::array> betas, std::optional<py::array> skips,
                 std::optional<py::array> gates) {
  require(bool(betas) != bool(skips) && bool(skips) == bool(gates), "a scan has betas, or else skips and gates");
  const ScanLayout layout = scan_layout(group_sizes, key_dim, value_dim);
  const int heads = layout.value_heads, query_words = layout.key_heads * key_dim;
  const Rows queries = p.floats(mixed, query_words + layout.input_words());
  const Rows inputs{queries.data + 4 * query_words, queries.stride};
  p.program.scan({as_slots(p, slots, layout.parts() * layout.part_words(), inputs, layout.input_words(), most_drafted),
                  layout, key_heads_of(group_sizes), queries, p.floats(steps, heads), p.vector(rates, heads),
                  p.vector(step_bias, heads), p.floats(output, heads * value_dim), betas ? p.floats(*betas, heads) : Rows{},
                  p.vector(skips, heads), gates ? p.floats(*gates, heads * value_dim) : Rows{}});
}

inline void gated_norm(CheckedProgram& p, py::array values, py::array gates, int heads, py::array weight, float epsilon,
                       py::array output) {
  const int head_dim = weight.size(), width = heads * head_dim;
  p.program.gated_norm({p.floats(values, width), p.floats(gates, width), heads, head_dim, p.vector(weight, head_dim),
                        epsilon, p.activations(output, width)});
}

inline void bind_recurrent(py::module_& module, ProgramClass& program) {
  module.def("convolution_words", &convolution_words).def("scan_words", &scan_words);
  program
      .def("convolution", &convolution, "inputs"_a, "slots"_a, "output"_a, py::kw_only(), "most_drafted"_a, "weights"_a,
           "bias"_a = py::none(), "gates"_a = py::none())
      .def("scan", &scan, "mixed"_a, "slots"_a, "output"_a, py::kw_only(), "most_drafted"_a, "group_sizes"_a, "key_dim"_a,
           "value_dim"_a, "steps"_a, "step_bias"_a, "rates"_a, "betas"_a = py::none(), "skips"_a = py::none(),
           "gates"_a = py::none())
      .def("gated_norm", &gated_norm);
}

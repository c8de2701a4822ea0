// Records mixtures of experts.

inline void route(CheckedProgram& p, py::array logits, int chosen, py::array scales, bool normalized, bool sigmoid,
                  std::optional<py::array> bias) {
  const int experts = scales.size();
  require(0 < chosen && chosen <= experts, "a token takes at least one expert, and at most all");
  p.experts = experts, p.chosen = chosen;
  p.program.route({p.floats(logits, experts), experts, chosen, sigmoid, normalized, p.vector(bias, experts),
                   p.vector(scales, experts)},
                  logits.shape(0));
}

inline Rows per_slot(CheckedProgram& p, py::array array, int item_size, int width) {
  require(p.chosen, "no tokens have been routed");
  const Rows rows = as_rows(array, item_size, width);
  p.arrays.push_back(array);
  p.most_rows = std::min(p.most_rows, array.shape(0) / p.chosen);
  return rows;
}

inline void linear_by_expert(CheckedProgram& p, py::array input,
                             const std::vector<std::pair<Packed, std::optional<py::array>>>& layers, py::array output,
                             std::optional<std::string> gate, std::optional<std::pair<float, float>> clamp) {
  require(p.experts && int(layers.size()) == p.experts, "each expert needs one matrix");
  require(!clamp || gate == "silu", "only silu is clamped");
  const int size = p.isa().activation_size;
  std::vector<Linear> experts;
  for (const auto& [weights, bias] : layers) {
    const Matrix matrix = p.matrix(weights);
    require(experts.empty() || matrix.panels == experts[0].weights.panels, "the experts differ in their outputs");
    const int inputs = std::get<2>(weights), columns = matrix.panels * p.isa().panel_columns;
    Linear& op = experts.emplace_back();
    op.input = gate ? p.activations(input, inputs) : per_slot(p, input, size, inputs);
    op.output = gate ? per_slot(p, output, size, columns / 2) : per_slot(p, output, 4, columns);
    op.weights = matrix, op.bias = p.vector(bias, columns), op.gate = clamp ? CLAMPED : as_gate(gate);
    if (clamp) op.clamp = {clamp->first, clamp->second};
  }
  p.program.linear_by_expert(std::move(experts), gate.has_value(), input.shape(0));
}

inline void mix(CheckedProgram& p, py::array products, int width, py::array output, std::vector<py::array> shared,
                std::optional<py::array> shared_gate) {
  width = round_up(width, p.isa().lanes);
  p.program.mix({per_slot(p, products, 4, width), width, each_as_floats(p, shared, width),
                 shared_gate ? p.floats(*shared_gate, 1) : Rows{}, p.floats(output, width)});
}

inline void bind_experts(ProgramClass& program) {
  program.def("unread_bytes", [](const CheckedProgram& p) { return p.program.unread_bytes(); })
      .def("route", &route, "logits"_a, "chosen"_a, "scales"_a, py::kw_only(), "normalized"_a, "sigmoid"_a = false,
           "bias"_a = py::none())
      .def("linear_by_expert", &linear_by_expert, "input"_a, "layers"_a, "output"_a, py::kw_only(),
           "gate"_a = py::none(), "clamp"_a = py::none())
      .def("mix", &mix, "products"_a, "width"_a, "output"_a, "shared"_a = py::list(), "shared_gate"_a = py::none());
}

// Records linear layers, or runs one at once.

inline void linear(CheckedProgram& p, py::array input, const Packed& weights, std::optional<py::array> bias,
                   py::array output, std::optional<std::string> gate, float softcap, std::optional<py::array> needed) {
  const Matrix packed = p.matrix(weights);
  const int columns = packed.panels * p.isa().panel_columns;
  p.program.linear({p.activations(input, std::get<2>(weights)), packed, p.vector(bias, columns),
                    gate ? p.activations(output, columns / 2) : p.floats(output, columns), as_gate(gate), softcap,
                    needed ? p.per_token(*needed, 1, columns / NEED_COLUMNS) : Rows{}, {}},
                   input.shape(0));
}

inline void linear_at_once(Runtime& runtime, py::array input, const Packed& weights, std::optional<py::array> bias,
                           py::array output) {
  CheckedProgram program(runtime);
  linear(program, input, weights, bias, output, std::nullopt, 0, std::nullopt);
  run_rows(program, input.shape(0));
}

inline void bind_linear(ProgramClass& program) {
  program.def("linear", &linear, "input"_a, "weights"_a, "bias"_a, "output"_a, py::kw_only(),
           "gate"_a = py::none(), "softcap"_a = 0, "needed"_a = py::none());
}

// Records linear layers, or runs one at once.

template <class T>
using Contiguous = py::array_t<T, py::array::c_style>;
using PackedLora = std::tuple<Contiguous<uint32_t>, Contiguous<float>, Contiguous<uint32_t>, Contiguous<int32_t>>;
using PackedLoras = std::vector<std::optional<PackedLora>>;

inline Lora as_lora(CheckedProgram& p, const PackedLora& packed, int pairs, int columns) {
  const auto& [a, scales, b, table] = packed;
  const int strips = scales.size() / LORA_STRIP, half_columns = 2 * p.isa().lanes, count = columns / half_columns;
  require(a.size() == py::ssize_t(strips) * LORA_STRIP * pairs && table.size() == 3 * count,
          "an adapter has another shape than its layer");
  const auto* halves = reinterpret_cast<const Lora::Half*>(table.data());
  for (const Lora::Half* half = halves; half != halves + count; ++half)
    require(std::min({half->start, half->first_pair, half->pairs}) >= 0 &&
                half->first_pair + half->pairs <= strips * LORA_STRIP / 2 &&
                half->start + half->pairs <= b.size() / half_columns,
            "an adapter is not packed for this instruction set");
  p.arrays.insert(p.arrays.end(), {a, scales, b, table});
  return {strips, a.data(), scales.data(), b.data(), halves};
}

inline Loras as_loras(CheckedProgram& p, const PackedLoras& packed, py::array input, int inputs, int columns) {
  Loras loras{{}, ceil_div(inputs, 2), {}};
  if (packed.empty()) return loras;
  p.activations(input, 2 * loras.pairs);
  p.adapters = std::min<int>(p.adapters, packed.size());
  for (const auto& each : packed) loras.by_adapter.push_back(each ? as_lora(p, *each, loras.pairs, columns) : Lora{});
  return loras;
}

inline void linear(CheckedProgram& p, py::array input, const Packed& weights, std::optional<py::array> bias,
                   py::array output, std::optional<std::string> gate, float softcap, std::optional<py::array> needed,
                   const PackedLoras& loras) {
  const Matrix packed = p.matrix(weights);
  const int columns = packed.panels * p.isa().panel_columns;
  p.program.linear({p.activations(input, std::get<2>(weights)), packed, p.vector(bias, columns),
                    gate ? p.activations(output, columns / 2) : p.floats(output, columns), as_gate(gate), softcap,
                    needed ? p.per_token(*needed, 1, columns / NEED_COLUMNS) : Rows{}, {}},
                   input.shape(0), as_loras(p, loras, input, std::get<2>(weights), columns));
}

inline void linear_at_once(Runtime& runtime, py::array input, const Packed& weights, std::optional<py::array> bias,
                           py::array output) {
  CheckedProgram program(runtime);
  linear(program, input, weights, bias, output, std::nullopt, 0, std::nullopt, {});
  run_rows(program, input.shape(0));
}

inline void bind_linear(ProgramClass& program) {
  program.def("linear", &linear, "input"_a, "weights"_a, "bias"_a, "output"_a, py::kw_only(),
           "gate"_a = py::none(), "softcap"_a = 0, "needed"_a = py::none(), "loras"_a = PackedLoras());
}

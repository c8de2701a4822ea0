// Records the kernels that work row by row, and the wait between ranks.

inline void embed(CheckedProgram& p, const Packed& table, int first_token, int end_token, int width, py::array output,
                  float scale) {
  const Matrix packed = p.matrix(table);
  require(end_token - first_token <= packed.panels * p.isa().panel_columns && width <= packed.inputs && !packed.skip,
          "the table is too small");
  p.program.embed({packed, first_token, end_token, width, p.floats(output, width), scale});
}

inline void angles(CheckedProgram& p, std::vector<float> frequencies, float scale, py::array output) {
  p.program.angles(frequencies, scale, p.floats(output, 2 * frequencies.size()));
}

using GivenNorm = std::optional<std::tuple<py::array, float, bool>>;  // weights, epsilon, whether it is centered

inline Norm as_norm(CheckedProgram& p, const GivenNorm& given, int width) {
  return given ? Norm{p.vector(std::get<0>(*given), width), std::get<1>(*given), std::get<2>(*given)} : Norm{};
}

inline std::vector<Rows> each_as_floats(CheckedProgram& p, const std::vector<py::array>& arrays, int width) {
  std::vector<Rows> rows;
  for (const py::array& array : arrays) rows.push_back(p.floats(array, width));
  return rows;
}

inline void add_norm(CheckedProgram& p, py::array residual, std::vector<py::array> addends, int width, GivenNorm norm,
                     std::optional<py::array> output, bool fresh, GivenNorm post_norm, float scale,
                     float residual_scale) {
  p.program.add_norm({p.floats(residual, width), fresh, each_as_floats(p, addends, width), width,
                      as_norm(p, norm, width), output ? p.activations(*output, width) : Rows{},
                      as_norm(p, post_norm, width), scale, residual_scale});
}

inline void sum_squares(CheckedProgram& p, py::array values, py::array output) {
  p.program.sum_squares(p.floats(values, 0), values.shape(1), p.floats(output, 1));
}

inline void norm_share(CheckedProgram& p, py::array values, std::vector<py::array> squares, py::array weight,
                       int whole_width, float epsilon) {
  const int width = weight.size();
  p.program.norm_share(
      {p.floats(values, width), each_as_floats(p, squares, 1), p.vector(weight, width), width, whole_width, epsilon});
}

inline void gate(CheckedProgram& p, py::array gates, py::array values, int width, std::string name, py::array output) {
  p.program.gate({p.floats(gates, width), p.floats(values, width), width, as_gate(name), p.activations(output, width)});
}

inline void barrier(CheckedProgram& p, py::array counters, int rank) {
  const Rows rows = as_rows(counters, 8, 1);
  require(0 <= rank && rank < counters.shape(0), "no counter for this rank");
  p.arrays.push_back(counters);
  p.program.barrier(rows, rank, counters.shape(0));
}

inline void keep_wanted(CheckedProgram& p, std::vector<py::array> buffers) {
  std::vector<Rows> rows;
  for (py::array& buffer : buffers) {
    require(buffer.flags() & py::array::c_style, "the buffer must be contiguous");
    rows.push_back(p.per_token(buffer, buffer.itemsize(), 1));
  }
  p.program.keep_wanted(rows);
}

inline void bind_rows(ProgramClass& program) {
  program.def("embed", &embed, "table"_a, "first_token"_a, "end_token"_a, "width"_a, "output"_a, "scale"_a = 1)
      .def("angles", &angles)
      .def("add_norm", &add_norm, "residual"_a, "addends"_a, "width"_a, py::kw_only(), "norm"_a = py::none(),
           "output"_a = py::none(), "fresh"_a = false, "post_norm"_a = py::none(), "scale"_a = 1, "residual_scale"_a = 1)
      .def("sum_squares", &sum_squares)
      .def("norm_share", &norm_share)
      .def("gate", &gate)
      .def("barrier", &barrier)
      .def("keep_wanted", &keep_wanted);
}

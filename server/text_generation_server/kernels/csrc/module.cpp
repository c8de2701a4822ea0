// The Python face of the kernels. See _native.pyi for what each call means.
#include "bindings/checked.h"

namespace tgs {
namespace {

#include "bindings/step.h"
#include "bindings/attention.h"
#include "bindings/linear.h"
#include "bindings/recurrent.h"
#include "bindings/rows.h"
#include "bindings/experts.h"

template <class T>
void pack_columns(Runtime& runtime, const py::array_t<T, py::array::c_style>& weights, const Matrix& matrix,
                  size_t width, void (*pack)(const Matrix&, int, const T*)) {
  const int panel_columns = runtime.isa.panel_columns;
  require(weights.ndim() == 2 && weights.shape(0) <= matrix.panels * panel_columns && size_t(weights.shape(1)) == width,
          "the weights have another shape than their packing");
  const int columns = weights.shape(0);
  const T* data = weights.data();
  py::gil_scoped_release unlocked;
  runtime.pool.run({{matrix.panels, [&](int panel) {
                       for (int i = panel * panel_columns; i < std::min((panel + 1) * panel_columns, columns); ++i)
                         pack(matrix, i, data + i * width);
                     }}});
}

void pack(Runtime& runtime, py::array_t<uint16_t, py::array::c_style> weights, const Packed& packed) {
  const Matrix matrix = as_matrix(runtime.isa, packed);
  const Storage to = matrix.storage;
  require(!matrix.skip && !matrix.order && (!is_quantized(to) || to == Q8_0 || to == Q4_0 || to == Q6_K), "that format is only read");
  pack_columns(runtime, weights, matrix, matrix.inputs, runtime.isa.pack_column);
}

void pack_blocks(Runtime& runtime, py::array_t<uint8_t, py::array::c_style> blocks, const Packed& packed) {
  const Matrix matrix = as_matrix(runtime.isa, packed);
  require(is_quantized(matrix.storage), "that format has no blocks");
  pack_columns(runtime, blocks, matrix, matrix.column_bytes(), runtime.isa.pack_blocks);
}

// Calls kernel(i, row of logits, width) for each of `rows`, in parallel and without the GIL.
template <class Kernel>
void for_rows(Runtime& runtime, py::array logits, const std::vector<int>& rows, size_t settings, Kernel kernel) {
  require(py::isinstance<py::array_t<float>>(logits), "logits must be float32");
  const Rows all = as_rows(logits, 4, 1);
  const int width = logits.shape(1);
  require(rows.size() == settings, "each row needs one setting");
  for (int row : rows) require(0 <= row && row < logits.shape(0), "no such row");
  py::gil_scoped_release unlocked;
  runtime.pool.run({{int(rows.size()), [&](int i) { kernel(i, all.row<float>(rows[i]), width); }}});
}

auto warper(void (*Isa::*kernel)(float*, int, double)) {
  return [kernel](Runtime& runtime, py::array logits, std::vector<int> rows, std::vector<double> values) {
    for_rows(runtime, logits, rows, values.size(),
             [&](int i, float* row, int width) { (runtime.isa.*kernel)(row, width, values[i]); });
  };
}

void mask(Runtime& runtime, py::array logits, std::vector<int> rows, py::array bitmasks) {
  const Rows allowed = as_rows(bitmasks, 4, ceil_div(logits.shape(1), 32));
  for_rows(runtime, logits, rows, bitmasks.shape(0),
           [&](int i, float* row, int width) { runtime.isa.mask(row, width, allowed.row<uint32_t>(i)); });
}

using Picked = std::tuple<int, float, std::vector<int>, std::vector<float>>;

std::vector<Picked> pick(Runtime& runtime, py::array logits, std::vector<int> rows, std::vector<double> uniforms,
                         std::vector<int> top_n) {
  require(top_n.size() == rows.size(), "each row needs one setting");
  std::vector<Picked> picks(rows.size());
  for_rows(runtime, logits, rows, uniforms.size(), [&](int i, float* row, int width) {
    auto& [token, logprob, top_tokens, top_logprobs] = picks[i];
    const Pick picked = runtime.isa.pick(row, width, uniforms[i]);
    token = picked.token;
    if (token < 0) return;
    logprob = picked.logprob(row[token]);
    if (const int wanted = std::min(top_n[i], width); wanted > 0) {
      top_tokens.resize(wanted + MAX_TIES);
      top_tokens.resize(runtime.isa.best(row, width, wanted, top_tokens.data()));
      for (int other : top_tokens) top_logprobs.push_back(picked.logprob(row[other]));
    }
  });
  return picks;
}

std::vector<float> logprobs(Runtime& runtime, py::array logits, std::vector<int> rows, std::vector<int> tokens) {
  for (int token : tokens) require(0 <= token && token < logits.shape(1), "no such token");
  std::vector<float> values(rows.size());
  for_rows(runtime, logits, rows, tokens.size(), [&](int i, float* row, int width) {
    values[i] = runtime.isa.pick(row, width, -1).logprob(row[tokens[i]]);
  });
  return values;
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  module.def("head_words", [](int head_dim, bool int8) { return HeadLayout{head_dim, int8}.words(); });
  module.def("block_formats", [] {
    std::map<std::string, std::pair<int, int>> sizes;
    for (int storage = Q8_0; storage < STORAGES; ++storage)
      sizes[FORMATS[storage].name] = {FORMATS[storage].inputs, FORMATS[storage].bytes};
    return sizes;
  });
  module.def("available_isas", [] {
    std::vector<std::string> names;
    for (const Isa* isa : available_isas()) names.push_back(isa->name);
    return names;
  });

  py::class_<Runtime>(module, "Runtime", py::module_local())
      .def(py::init<std::string, int>(), "isa"_a, "threads"_a)
      .def_property_readonly("isa", [](const Runtime& r) { return r.isa.name; })
      .def_property_readonly("lanes", [](const Runtime& r) { return r.isa.lanes; })
      .def_property_readonly("panel_columns", [](const Runtime& r) { return r.isa.panel_columns; })
      .def_property_readonly("activation_size", [](const Runtime& r) { return r.isa.activation_size; })
      .def("program", [](Runtime& r) { return std::make_unique<CheckedProgram>(r); }, py::keep_alive<0, 1>())
      .def("read_speed", [](Runtime& r, py::array_t<uint8_t, py::array::c_style> memory) {
        return r.read_speed(reinterpret_cast<const char*>(memory.data()), memory.size());
      })
      .def("column_bytes", [](const Runtime& r, const std::string& format, int inputs) {
        return column_bytes(inputs, storage_of(r.isa, format));
      })
      .def("pack", &pack)
      .def("pack_blocks", &pack_blocks)
      .def("linear", &linear_at_once)
      .def("multiply_speed", &Runtime::multiply_speed)
      .def("mask", &mask)
      .def("temperature", warper(&Isa::temperature))
      .def("top_k", warper(&Isa::top_k))
      .def("top_p", warper(&Isa::top_p))
      .def("min_p", warper(&Isa::min_p))
      .def("typical_p", warper(&Isa::typical_p))
      .def("pick", &pick)
      .def("logprobs", &logprobs);

  ProgramClass program(module, "Program", py::module_local());
  program.def("run", &run_step).def("timings", [](const CheckedProgram& p) { return p.program.timings(); });
  bind_attention(program);
  bind_experts(program);
  bind_linear(program);
  bind_recurrent(module, program);
  bind_rows(program);
}

}  // namespace tgs

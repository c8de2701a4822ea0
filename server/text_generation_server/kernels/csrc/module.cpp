// The Python face of the kernels. Shapes and indices are checked here, once, so that the kernels
// need not. See _native.pyi for what each call means.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <climits>
#include <optional>
#include <utility>

#include "runtime/program.h"

namespace py = pybind11;

namespace tgs {
namespace {

using Sequence = std::tuple<int, std::vector<int32_t>, std::vector<int32_t>>;  // start, tokens, blocks
// Bytes [panel, ...], format, inputs, skip, order.
using Packed = std::tuple<py::array, std::string, int, int, std::optional<py::array>>;

void require(bool holds, const char* complaint) {
  if (!holds) throw py::value_error(complaint);
}

Rows as_rows(py::array array, py::ssize_t item_size, py::ssize_t least_width) {
  require(array.ndim() == 2 && array.itemsize() == item_size, "a buffer has the wrong rank or item size");
  require(array.shape(1) >= least_width, "a buffer is too narrow");
  require(array.size() == 0 || array.shape(1) == 1 || array.strides(1) == item_size, "rows must be contiguous");
  require(array.strides(0) >= 0, "rows must ascend in memory");
  return {static_cast<char*>(array.mutable_data()), size_t(array.strides(0))};
}

Storage storage_of(const Isa& isa, const std::string& format) {
  for (int storage = 0; storage < STORAGES; ++storage)
    if (format == FORMATS[storage].name) return is_quantized(Storage(storage)) ? Storage(storage) : isa.full_storage;
  throw py::value_error("no such format");
}

Matrix as_matrix(const Isa& isa, const Packed& packed) {
  auto [array, format, inputs, skip, order] = packed;
  const Storage storage = storage_of(isa, format);
  const int32_t* places = nullptr;
  if (order) {
    require(py::isinstance<py::array_t<int32_t, py::array::c_style>>(*order) && is_quantized(storage) && !skip,
            "an order is int32, and is for whole blocks");
    places = static_cast<const int32_t*>(order->data());
    const int width = std::exchange(inputs, order->size());
    require(std::all_of(places, places + inputs, [&](int place) { return place < width; }), "no such input");
  }
  require(py::isinstance<py::array_t<uint8_t, py::array::c_style>>(array) && array.ndim() == 2 && inputs >= 0 &&
              (is_quantized(storage) ? skip >= 0 : skip == 0 && inputs % 2 == 0) &&
              size_t(array.shape(1)) == column_bytes(skip + inputs, storage) * isa.panel_columns &&
              array.shape(0) * isa.panel_columns % isa.group_columns == 0,
          "the weights are not packed for this instruction set");
  return {static_cast<char*>(array.mutable_data()), int(array.shape(0)), inputs, storage, skip, places};
}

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

// A Program that keeps its arrays alive and knows what steps they have room for.
class CheckedProgram {
 public:
  explicit CheckedProgram(Runtime& runtime) : program_(runtime) {}

  void embed(const Packed& table, int first_token, int end_token, int width, py::array output) {
    const Matrix packed = matrix(table);
    require(end_token - first_token <= packed.panels * isa().panel_columns && width <= packed.inputs && !packed.skip,
            "the table is too small");
    program_.embed({packed, first_token, end_token, width, floats(output, width)});
  }

  void angles(std::vector<float> frequencies, float scale, py::array output) {
    program_.angles(frequencies, scale, floats(output, 2 * frequencies.size()));
  }

  void add_norm(py::array residual, std::vector<py::array> addends, py::array weight, float epsilon,
                py::array output, bool fresh) {
    const int width = weight.size();
    std::vector<Rows> rows;
    for (py::array& addend : addends) rows.push_back(floats(addend, width));
    program_.add_norm(
        {floats(residual, width), fresh, rows, vector(weight, width), width, epsilon, activations(output, width)});
  }

  void linear(py::array input, const Packed& weights, std::optional<py::array> bias, py::array output, bool gated,
              std::optional<py::array> needed) {
    const Matrix packed = matrix(weights);
    const int columns = packed.panels * isa().panel_columns;
    program_.linear({activations(input, std::get<2>(weights)), packed, vector(bias, columns),
                     gated ? activations(output, columns / 2) : floats(output, columns), gated,
                     needed ? per_token(*needed, 1, columns / NEED_COLUMNS) : Rows{}, {}},
                    input.shape(0));
  }

  void attention(py::array qkv, py::array angles, py::array cache, py::array output, std::vector<int> group_sizes,
                 int head_dim, int window, std::optional<py::array> query_norm,
                 std::optional<py::array> key_norm, float epsilon, float softcap,
                 std::optional<py::array> sinks, bool int8_cache) {
    require(head_dim > 0 && head_dim % 2 == 0 && window >= 0, "bad head size or window");
    std::vector<int> first_query{0};
    for (int size : group_sizes) {
      require(size > 0, "every KV head needs a query head");
      first_query.push_back(first_query.back() + size);
    }
    const int heads = first_query.back(), kv_heads = group_sizes.size();
    arrays_.push_back(cache);
    const Rows blocks = as_rows(cache, 4, kv_heads * HeadLayout{head_dim, int8_cache}.words());
    blocks_ = std::min(blocks_, cache.shape(0));
    program_.attention({floats(qkv, (heads + 2 * kv_heads) * head_dim), floats(angles, head_dim),
                        vector(query_norm, head_dim), vector(key_norm, head_dim), epsilon,
                        float(1 / std::sqrt(head_dim)), head_dim, window, first_query, blocks,
                        activations(output, heads * head_dim), softcap, vector(sinks, heads), int8_cache});
  }

  void barrier(py::array counters, int rank) {
    const Rows rows = as_rows(counters, 8, 1);
    require(0 <= rank && rank < counters.shape(0), "no counter for this rank");
    arrays_.push_back(counters);
    program_.barrier(rows, rank, counters.shape(0));
  }

  void keep_wanted(std::vector<py::array> buffers) {
    std::vector<Rows> rows;
    for (py::array& buffer : buffers) {
      require(buffer.flags() & py::array::c_style, "the buffer must be contiguous");
      rows.push_back(per_token(buffer, buffer.itemsize(), 1));
    }
    program_.keep_wanted(rows);
  }

  void run(const std::vector<Sequence>& sequences, std::vector<int32_t> wanted) {
    Step step;
    for (const auto& [start, tokens, blocks] : sequences) {
      const int end = start + tokens.size();
      require(start >= 0 && size_t(end) <= blocks.size() * BLOCK_TOKENS, "a sequence has too few blocks");
      for (int32_t block : blocks) require(0 <= block && block < blocks_, "no such block");
      for (int position = start; position < end;) {
        const int count = std::min(end - position, BLOCK_TOKENS - position % BLOCK_TOKENS);
        step.pieces.push_back({int(step.positions.size()), position, count, blocks.data()});
        for (int i = 0; i < count; ++i) step.positions.push_back(position++);
      }
      const int first = step.siblings.size();
      step.siblings.resize(step.pieces.size(), {first, int(step.pieces.size()) - first});
      step.tokens.insert(step.tokens.end(), tokens.begin(), tokens.end());
    }
    require(py::ssize_t(step.tokens.size()) <= rows_, "the step has more tokens than the buffers have rows");
    for (size_t i = 0; i < wanted.size(); ++i)
      require(wanted[i] > (i ? wanted[i - 1] : -1) && size_t(wanted[i]) < step.tokens.size(),
              "wanted rows must ascend within the step");
    step.wanted = std::move(wanted);
    py::gil_scoped_release unlocked;
    program_.run(std::move(step));
  }

  // For kernels that know nothing of sequences.
  void run_rows(py::ssize_t rows) {
    require(rows <= rows_, "the buffers differ in their rows");
    Step step;
    step.tokens.resize(rows);
    py::gil_scoped_release unlocked;
    program_.run(std::move(step));
  }

  auto timings() const { return program_.timings(); }

 private:
  const Isa& isa() const { return program_.isa(); }

  Rows per_token(py::array array, int item_size, int width) {
    const Rows rows = as_rows(array, item_size, width);
    arrays_.push_back(array);
    rows_ = std::min(rows_, array.shape(0));
    return rows;
  }
  Rows floats(py::array array, int width) { return per_token(array, 4, width); }
  Rows activations(py::array array, int width) { return per_token(array, isa().activation_size, width); }

  const float* vector(const std::optional<py::array>& array, int size) {
    if (!array) return nullptr;
    require(py::isinstance<py::array_t<float, py::array::c_style>>(*array) && array->size() == size,
            "a bias or norm must be float32 and of the layer's size");
    arrays_.push_back(*array);
    return static_cast<const float*>(array->data());
  }

  Matrix matrix(const Packed& packed) {
    arrays_.push_back(std::get<0>(packed));
    if (const auto& order = std::get<4>(packed)) arrays_.push_back(*order);
    return as_matrix(isa(), packed);
  }

  Program program_;
  std::vector<py::array> arrays_;
  py::ssize_t rows_ = INT_MAX, blocks_ = INT_MAX;
};

void linear(Runtime& runtime, py::array input, const Packed& weights, std::optional<py::array> bias, py::array output) {
  CheckedProgram program(runtime);
  program.linear(input, weights, bias, output, false, std::nullopt);
  program.run_rows(input.shape(0));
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
  using namespace pybind11::literals;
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
      .def("linear", &linear)
      .def("multiply_speed", &Runtime::multiply_speed)
      .def("mask", &mask)
      .def("temperature", warper(&Isa::temperature))
      .def("top_k", warper(&Isa::top_k))
      .def("top_p", warper(&Isa::top_p))
      .def("min_p", warper(&Isa::min_p))
      .def("typical_p", warper(&Isa::typical_p))
      .def("pick", &pick)
      .def("logprobs", &logprobs);

  py::class_<CheckedProgram>(module, "Program", py::module_local())
      .def("embed", &CheckedProgram::embed)
      .def("angles", &CheckedProgram::angles)
      .def("add_norm", &CheckedProgram::add_norm, "residual"_a, "addends"_a, "weight"_a, "epsilon"_a, "output"_a,
           py::kw_only(), "fresh"_a = false)
      .def("linear", &CheckedProgram::linear, "input"_a, "weights"_a, "bias"_a, "output"_a, py::kw_only(),
           "gated"_a = false, "needed"_a = py::none())
      .def("attention", &CheckedProgram::attention, "qkv"_a, "angles"_a, "cache"_a, "output"_a, py::kw_only(),
           "group_sizes"_a, "head_dim"_a, "window"_a, "query_norm"_a, "key_norm"_a, "epsilon"_a,
           "softcap"_a = 0, "sinks"_a = py::none(), "int8_cache"_a = false)
      .def("barrier", &CheckedProgram::barrier)
      .def("keep_wanted", &CheckedProgram::keep_wanted)
      .def("timings", &CheckedProgram::timings)
      .def("run", &CheckedProgram::run);
}

}  // namespace tgs

// Shapes and indices from Python are checked here, once, so that the kernels need not.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <climits>
#include <optional>
#include <utility>

#include "../runtime/program.h"

namespace py = pybind11;
using namespace pybind11::literals;

namespace tgs {

// Bytes [panel, ...], format, inputs, skip, order.
using Packed = std::tuple<py::array, std::string, int, int, std::optional<py::array>>;

inline void require(bool holds, const char* complaint) {
  if (!holds) throw py::value_error(complaint);
}

inline Rows as_rows(py::array array, py::ssize_t item_size, py::ssize_t least_width) {
  require(array.ndim() == 2 && array.itemsize() == item_size, "a buffer has the wrong rank or item size");
  require(array.shape(1) >= least_width, "a buffer is too narrow");
  require(array.size() == 0 || array.shape(1) == 1 || array.strides(1) == item_size, "rows must be contiguous");
  require(array.strides(0) >= 0, "rows must ascend in memory");
  return {static_cast<char*>(array.mutable_data()), size_t(array.strides(0))};
}

inline Storage storage_of(const Isa& isa, const std::string& format) {
  for (int storage = 0; storage < STORAGES; ++storage)
    if (format == FORMATS[storage].name) return is_quantized(Storage(storage)) ? Storage(storage) : isa.full_storage;
  throw py::value_error("no such format");
}

inline Gate as_gate(const std::optional<std::string>& name) {
  require(!name || name == "silu" || name == "gelu", "no such gate");
  return !name ? NO_GATE : name == "silu" ? SILU : GELU;
}

inline Matrix as_matrix(const Isa& isa, const Packed& packed) {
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

// A Program that keeps its arrays alive and knows what steps they have room for.
struct CheckedProgram {
  explicit CheckedProgram(Runtime& runtime) : program(runtime) {}

  const Isa& isa() const { return program.isa(); }

  Rows per_token(py::array array, int item_size, int width) {
    const Rows rows = as_rows(array, item_size, width);
    arrays.push_back(array);
    most_rows = std::min(most_rows, array.shape(0));
    return rows;
  }
  Rows floats(py::array array, int width) { return per_token(array, 4, width); }
  Rows activations(py::array array, int width) { return per_token(array, isa().activation_size, width); }

  const float* vector(const std::optional<py::array>& array, int size) {
    if (!array) return nullptr;
    require(py::isinstance<py::array_t<float, py::array::c_style>>(*array) && array->size() == size,
            "a bias or norm must be float32 and of the layer's size");
    arrays.push_back(*array);
    return static_cast<const float*>(array->data());
  }

  Matrix matrix(const Packed& packed) {
    arrays.push_back(std::get<0>(packed));
    if (const auto& order = std::get<4>(packed)) arrays.push_back(*order);
    return as_matrix(isa(), packed);
  }

  Program program;
  std::vector<py::array> arrays;
  int adapters = INT_MAX;
  int experts = 0, chosen = 0;  // of the last router
  py::ssize_t most_rows = INT_MAX, blocks = INT_MAX, window_blocks = INT_MAX;
  py::ssize_t slots = INT_MAX, most_drafted = INT_MAX;  // as long as there is no recurrent kernel
};

using ProgramClass = py::class_<CheckedProgram>;

}  // namespace tgs

// The Python module: turns a Python Problem into the C++ one, and runs it without the GIL.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <limits>

#include "dispatch.h"
#include "python/simple_calls.h"
#include "runtime/scratch.h"
#include "runtime/threads.h"

namespace fasterattn {
namespace {

// The fields of the Python Problem, in order. The names are compared at import.
// clang-format off
#define FASTERATTN_FIELDS(X)                                                   \
  X(query) X(key) X(value) X(mask) X(bias) X(sinks) X(alibi_slopes) X(seed)    \
  X(left) X(right) X(query_offset) X(top_k) X(scale) X(softcap) X(dropout_p)   \
  X(tile_offsets) X(tile_columns) X(tile_kinds) X(tile_patterns)               \
  X(query_starts) X(key_starts) X(max_queries) X(max_keys)                     \
  X(tile_spans) X(tile_entries) X(indices) X(index_block_size) X(saved_keys) \
  X(page_table) X(key_ranges) X(precision)
// clang-format on

enum class Field {
#define FASTERATTN_ENUMERATE(name) name,
  FASTERATTN_FIELDS(FASTERATTN_ENUMERATE)
};

Problem problem_of(const py::tuple& fields, int threads) {
  const auto field = [&](Field name) -> py::handle {
    PyObject* item = PyTuple_GetItem(fields.ptr(), static_cast<Py_ssize_t>(name));
    if (!item) throw py::error_already_set();
    return item;
  };
  const auto number = [&](Field name, auto otherwise) {
    return field(name).is_none() ? otherwise : field(name).cast<decltype(otherwise)>();
  };
  Problem problem;
  problem.query = view_of(field(Field::query));
  problem.key = view_of(field(Field::key));
  problem.value = view_of(field(Field::value));
  problem.mask = view_of(field(Field::mask));
  problem.bias = view_of(field(Field::bias));
  problem.sinks = view_of(field(Field::sinks));
  problem.alibi_slopes = view_of(field(Field::alibi_slopes));
  problem.tile_offsets = view_of(field(Field::tile_offsets));
  problem.tile_columns = view_of(field(Field::tile_columns));
  problem.tile_kinds = view_of(field(Field::tile_kinds));
  problem.tile_patterns = view_of(field(Field::tile_patterns));
  problem.query_starts = view_of(field(Field::query_starts));
  problem.key_starts = view_of(field(Field::key_starts));
  problem.indices = view_of(field(Field::indices));
  problem.index_block_size = number(Field::index_block_size, Index{0});
  problem.page_table = view_of(field(Field::page_table));
  problem.key_ranges = view_of(field(Field::key_ranges));
  problem.left = number(Field::left, kUnbounded);
  problem.right = number(Field::right, kUnbounded);
  problem.query_offset = number(Field::query_offset, Index{0});
  // A k that keeps every key is dense, unless that would let other sequences choose the kernel.
  const Index top_k = std::min<Index>(number(Field::top_k, Index{0}), Index{1} << 31);
  const bool lengths_differ = problem.query_starts || problem.key_ranges;
  problem.top_k = top_k < problem.keys() || lengths_differ ? top_k : 0;
  problem.scale = number(Field::scale, default_scale(problem));
  problem.softcap = number(Field::softcap, 0.0);
  problem.precision = precision_named(field(Field::precision).ptr()).value_or(Precision::kHighest);
  if (const View seed = view_of(field(Field::seed))) {
    problem.seed = *seed.at<std::uint64_t>(0);
    problem.dropout_p = number(Field::dropout_p, 0.0);
  }
  problem.threads = std::max(threads, 1);
  const bool lists_keys = problem.top_k || problem.index_block_size;
  if (lists_keys && problem.keys() > std::numeric_limits<std::int32_t>::max() - kTile) {
    throw py::value_error("key is too long for top_k or indices: expected fewer than 2^31 keys");
  }
  return problem;
}

template <void (*kEntry)(Problem, const Results&)>
void run_forward(const py::tuple& fields, py::handle output, py::handle statistics, int threads) {
  const Problem problem = problem_of(fields, threads);
  const Results results{view_of(output), view_of(statistics)};
  py::gil_scoped_release unlocked;
  kEntry(problem, results);
}

// `grads` holds the members of Gradients, in order.
void run_backward(const py::tuple& fields, py::handle output, py::handle statistics,
                  const py::tuple& grads, int threads) {
  const Problem problem = problem_of(fields, threads);
  const Results results{view_of(output), view_of(statistics)};
  const Gradients gradients{view_of(grads[0]), view_of(grads[1]), view_of(grads[2]),
                            view_of(grads[3]), view_of(grads[4]), view_of(grads[5])};
  py::gil_scoped_release unlocked;
  backward(problem, results, gradients);
}

void run_quantise(py::handle rows, py::handle codes) {
  const View from = view_of(rows), to = view_of(codes);
  py::gil_scoped_release unlocked;
  quantise(from, to);
}

double run_saturate(py::handle like, int threads, Index steps) {
  return saturate(view_of(like).dtype, threads, steps);
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  look_up_torch();
#define FASTERATTN_NAME(name) #name,
  module.attr("FIELDS") = std::vector<std::string>{FASTERATTN_FIELDS(FASTERATTN_NAME)};
  module.attr("OPENMP") = built_with_openmp();
  module.attr("COMPILER") = __VERSION__;
  module.def("forward", run_forward<forward>);
  if (PyModule_AddFunctions(module.ptr(), short_cuts) != 0) throw py::error_already_set();
  module.def("top_k_indices", run_forward<top_k_indices>);
  module.def("weights", run_forward<weights>);
  module.def("backward", run_backward);
  module.def("quantise", run_quantise);
  module.def("are_plain", are_plain);
  module.def("saturate", run_saturate);
  module.def("instruction_sets", instruction_sets);
  module.def("instruction_set", instruction_set);
  module.def("set_instruction_set", set_instruction_set);
  module.def("has_screen", has_screen);
  module.def("fewest_screened_keys", fewest_screened_keys);
  module.def("scale_screen_margin", scale_screen_margin);
  module.def("scale_guard", scale_guard);
  module.def("poison_scratch", poison_scratch);
}

}  // namespace fasterattn

// The only file that knows of Python. It reads tensors through their Python methods, so the
// extension links no part of torch and one binary serves every torch release.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <stdexcept>

#include "dispatch.h"
#include "parallel.h"
#include "scratch.h"

namespace py = pybind11;

namespace fasterattn {
namespace {

// The fields of the Python Problem, in order. The names are compared at import.
#define FASTERATTN_FIELDS(X)                                                                  \
  X(query)                                                                                    \
  X(key)                                                                                      \
  X(value) X(mask) X(bias) X(sinks) X(alibi_slopes) X(seed) X(left) X(right) X(query_offset)  \
      X(top_k) X(scale) X(softcap) X(dropout_p) X(tile_offsets) X(tile_columns) X(tile_kinds) \
          X(tile_patterns) X(query_starts) X(key_starts) X(max_queries) X(max_keys)

enum class Field {
#define FASTERATTN_ENUMERATE(name) name,
  FASTERATTN_FIELDS(FASTERATTN_ENUMERATE)
};

struct KnownDtype {
  const char* name;
  Dtype dtype;
  PyObject* object = nullptr;
};

// Looked up once, at import, and kept for the life of the process.
KnownDtype known_dtypes[] = {{"float32", Dtype::kFloat32}, {"bfloat16", Dtype::kBFloat16},
                             {"float16", Dtype::kFloat16}, {"float64", Dtype::kFloat64},
                             {"bool", Dtype::kBool},       {"int32", Dtype::kInt32},
                             {"int64", Dtype::kInt64}};
PyObject *data_ptr_name, *dtype_name, *shape_name, *stride_name, *is_neg_name;
PyTypeObject *tensor_type, *parameter_type;

py::object owned(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

const KnownDtype& dtype_of(py::handle tensor) {
  const py::object dtype = owned(PyObject_GetAttr(tensor.ptr(), dtype_name));
  for (const KnownDtype& known : known_dtypes) {
    if (known.object == dtype.ptr()) return known;
  }
  throw py::type_error("no kernel reads " + std::string(py::str(dtype)));
}

View view_of(py::handle tensor) {
  View view;
  if (tensor.is_none()) return view;
  const KnownDtype& known = dtype_of(tensor);
  const py::tuple shape = owned(PyObject_GetAttr(tensor.ptr(), shape_name));
  const py::tuple strides = owned(PyObject_CallMethodNoArgs(tensor.ptr(), stride_name));
  const py::object address = owned(PyObject_CallMethodNoArgs(tensor.ptr(), data_ptr_name));
  if (shape.size() > 4) throw py::value_error("the kernels take tensors of rank 4 or less");
  view.data = static_cast<char*>(PyLong_AsVoidPtr(address.ptr()));
  view.dtype = known.dtype;
  bool empty = false;
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    view.size[axis] = PyLong_AsLongLong(PyTuple_GET_ITEM(shape.ptr(), axis));
    const Index stride = PyLong_AsLongLong(PyTuple_GET_ITEM(strides.ptr(), axis));
    view.stride[axis] = view.size[axis] == 1 ? 0 : stride * bytes_of(known.dtype);
    empty |= view.size[axis] == 0;
  }
  if (empty) {
    view.data = nullptr;
    for (Index& stride : view.stride) stride = 0;
  } else if (!view.data) {
    throw py::value_error("a tensor has elements but no memory; was its storage freed?");
  }
  return view;
}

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
  problem.left = number(Field::left, kUnbounded);
  problem.right = number(Field::right, kUnbounded);
  problem.query_offset = number(Field::query_offset, Index{0});
  const Index top_k = number(Field::top_k, kUnbounded);
  problem.top_k = top_k < problem.keys() ? top_k : 0;
  problem.scale = number(Field::scale, 1 / std::sqrt(std::max<double>(problem.features(), 1)));
  problem.softcap = number(Field::softcap, 0.0);
  if (const View seed = view_of(field(Field::seed))) {
    problem.seed = *seed.at<std::uint64_t>(0);
    problem.dropout_p = number(Field::dropout_p, 0.0);
  }
  problem.threads = std::max(threads, 1);
  if (problem.top_k && problem.keys() > std::numeric_limits<std::int32_t>::max() - kTile) {
    throw py::value_error("key is too long for top_k: expected fewer than 2^31 keys");
  }
  return problem;
}

// Whether each tensor among `arguments` is just what its memory holds.
bool are_plain(const py::tuple& arguments) {
  for (const py::handle argument : arguments) {
    PyTypeObject* type = Py_TYPE(argument.ptr());
    if (type != tensor_type && type != parameter_type) {
      if (!argument.is_none() && PyType_IsSubtype(type, tensor_type)) return false;
      continue;
    }
    if (owned(PyObject_CallMethodNoArgs(argument.ptr(), is_neg_name)).ptr() == Py_True)
      return false;
    // Batched gradients have no storage; meta and zero tensors have it at address 0.
    PyObject* address = PyObject_CallMethodNoArgs(argument.ptr(), data_ptr_name);
    if (!address && PyErr_ExceptionMatches(PyExc_RuntimeError)) {
      PyErr_Clear();
      return false;
    }
    if (!PyLong_AsVoidPtr(owned(address).ptr())) return false;
  }
  return true;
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

double run_saturate(py::handle like, int threads, Index steps) {
  return saturate(dtype_of(like).dtype, threads, steps);
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  const py::module_ torch = py::module_::import("torch");
  for (KnownDtype& known : known_dtypes) {
    known.object = py::object(torch.attr(known.name)).release().ptr();
  }
  data_ptr_name = PyUnicode_InternFromString("data_ptr");
  is_neg_name = PyUnicode_InternFromString("is_neg");
  tensor_type = reinterpret_cast<PyTypeObject*>(py::object(torch.attr("Tensor")).release().ptr());
  parameter_type = reinterpret_cast<PyTypeObject*>(
      py::object(torch.attr("nn").attr("Parameter")).release().ptr());
  dtype_name = PyUnicode_InternFromString("dtype");
  shape_name = PyUnicode_InternFromString("shape");
  stride_name = PyUnicode_InternFromString("stride");

#define FASTERATTN_NAME(name) #name,
  module.attr("FIELDS") = std::vector<std::string>{FASTERATTN_FIELDS(FASTERATTN_NAME)};
  module.attr("OPENMP") = built_with_openmp();
  module.attr("COMPILER") = __VERSION__;
  module.def("forward", run_forward<forward>);
  module.def("weights", run_forward<weights>);
  module.def("backward", run_backward);
  module.def("are_plain", are_plain);
  module.def("saturate", run_saturate);
  module.def("instruction_sets", instruction_sets);
  module.def("instruction_set", instruction_set);
  module.def("set_instruction_set", set_instruction_set);
  module.def("poison_scratch", poison_scratch);
}

}  // namespace fasterattn

// Reads torch tensors through DLPack and Python, so that the extension links no part of torch and
// one binary serves every torch release. For binding.cpp alone.
#pragma once

#include <pybind11/pybind11.h>

#include <algorithm>
#include <optional>

#include "problem.h"
#include "python/dlpack.h"

namespace fasterattn {
namespace {

namespace py = pybind11;

// Looked up once, at import, and kept for the life of the process.
PyObject *data_ptr_name, *is_neg_name, *requires_grad_name, *new_empty_name, *empty_like,
    *is_grad_enabled, *get_num_threads;
PyTypeObject *tensor_type, *parameter_type;
const dlpack::Exchange* exchange;

void look_up_torch() {
  const py::module_ torch = py::module_::import("torch");
  const auto keep = [](py::object object) { return object.release().ptr(); };
  empty_like = keep(torch.attr("empty_like"));
  is_grad_enabled = keep(torch.attr("is_grad_enabled"));
  get_num_threads = keep(torch.attr("get_num_threads"));
  tensor_type = reinterpret_cast<PyTypeObject*>(keep(torch.attr("Tensor")));
  parameter_type = reinterpret_cast<PyTypeObject*>(keep(torch.attr("nn").attr("Parameter")));
  data_ptr_name = PyUnicode_InternFromString("data_ptr");
  is_neg_name = PyUnicode_InternFromString("is_neg");
  new_empty_name = PyUnicode_InternFromString("new_empty");
  requires_grad_name = PyUnicode_InternFromString("requires_grad");
  const py::capsule capsule = torch.attr("Tensor").attr("__dlpack_c_exchange_api__");
  exchange = capsule.get_pointer<dlpack::Exchange>();
  if (exchange->major_version != dlpack::kMajorVersion || !exchange->describe) {
    throw py::import_error("this torch does not describe tensors in version 1 of DLPack");
  }
}

py::object owned(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

std::optional<Dtype> dtype_of(const dlpack::Tensor& tensor) {
  constexpr std::pair<dlpack::Kind, Dtype> kKnown[] = {
      {dlpack::kFloat, Dtype::kFloat32}, {dlpack::kBFloat, Dtype::kBFloat16},
      {dlpack::kFloat, Dtype::kFloat16}, {dlpack::kFloat, Dtype::kFloat64},
      {dlpack::kBool, Dtype::kBool},     {dlpack::kInt, Dtype::kInt32},
      {dlpack::kInt, Dtype::kInt64},     {dlpack::kUnsigned, Dtype::kCodes}};
  for (const auto& [kind, dtype] : kKnown) {
    if (kind == tensor.kind && 8 * bytes_of(dtype) == tensor.bits) return dtype;
  }
  return {};
}

// Why the kernels cannot read the tensor; or null, with `view` and `rank` filled in.
const char* read_view(py::handle tensor, View& view, int& rank) {
  dlpack::Tensor given;
  if (exchange->describe(tensor.ptr(), &given) != 0) {
    PyErr_Clear();
    return "the kernels take strided tensors with memory of their own";
  }
  const std::optional<Dtype> dtype = dtype_of(given);
  if (!dtype || given.rank > 4 || given.device_type != dlpack::kCpu) {
    return "the kernels take CPU tensors of rank 4 or less, of bools, floats, int32 or int64";
  }
  view.dtype = *dtype;
  rank = given.rank;
  std::copy_n(given.sizes, rank, view.size);
  const bool is_empty = std::count(view.size, view.size + rank, 0);
  if (view.dtype == Dtype::kCodes) {
    if (rank < 4 || view.size[3] < kStepBytes)
      return "the kernels take uint8 only as quantised rows";
    view.size[3] -= kStepBytes;
  }
  if (is_empty) return nullptr;
  if (!given.data) return "a tensor has elements but no memory; was its storage freed?";
  view.data = given.data + given.byte_offset;
  for (int axis = 0; axis < rank; ++axis) {
    view.stride[axis] = given.sizes[axis] == 1 ? 0 : given.strides[axis] * bytes_of(*dtype);
  }
  return nullptr;
}

View view_of(py::handle tensor) {
  View view;
  int rank;
  if (tensor.is_none()) return view;
  if (const char* refusal = read_view(tensor, view, rank)) throw py::value_error(refusal);
  return view;
}

int thread_count() {
  return static_cast<int>(PyLong_AsLong(owned(PyObject_CallNoArgs(get_num_threads)).ptr()));
}

bool is_true(py::handle tensor, PyObject* attribute) {
  return owned(PyObject_GetAttr(tensor.ptr(), attribute)).ptr() == Py_True;
}

// Neither a subclass nor a lazily negated view.
bool is_ordinary_tensor(py::handle object) {
  const PyTypeObject* type = Py_TYPE(object.ptr());
  return (type == tensor_type || type == parameter_type) &&
         owned(PyObject_CallMethodNoArgs(object.ptr(), is_neg_name)).ptr() == Py_False;
}

// Whether each tensor among `arguments` is just what its memory holds.
bool are_plain(const py::tuple& arguments) {
  for (const py::handle argument : arguments) {
    if (argument.is_none() || !PyObject_TypeCheck(argument.ptr(), tensor_type)) continue;
    if (!is_ordinary_tensor(argument)) return false;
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

}  // namespace
}  // namespace fasterattn

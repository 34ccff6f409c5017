// Reads torch tensors through their Python methods, so that the extension links no part of torch
// and one binary serves every torch release. For binding.cpp alone.
#pragma once

#include <pybind11/pybind11.h>

#include "problem.h"

namespace fasterattn {
namespace {

namespace py = pybind11;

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
PyObject *data_ptr_name, *dtype_name, *shape_name, *stride_name, *is_neg_name, *is_cpu_name,
    *requires_grad_name, *new_empty_name, *empty_like;
PyTypeObject *tensor_type, *parameter_type;

void look_up_torch() {
  const py::module_ torch = py::module_::import("torch");
  const auto keep = [](py::object object) { return object.release().ptr(); };
  for (KnownDtype& known : known_dtypes) known.object = keep(torch.attr(known.name));
  empty_like = keep(torch.attr("empty_like"));
  tensor_type = reinterpret_cast<PyTypeObject*>(keep(torch.attr("Tensor")));
  parameter_type = reinterpret_cast<PyTypeObject*>(keep(torch.attr("nn").attr("Parameter")));
  data_ptr_name = PyUnicode_InternFromString("data_ptr");
  dtype_name = PyUnicode_InternFromString("dtype");
  shape_name = PyUnicode_InternFromString("shape");
  stride_name = PyUnicode_InternFromString("stride");
  is_neg_name = PyUnicode_InternFromString("is_neg");
  is_cpu_name = PyUnicode_InternFromString("is_cpu");
  new_empty_name = PyUnicode_InternFromString("new_empty");
  requires_grad_name = PyUnicode_InternFromString("requires_grad");
}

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

View view_of(py::handle tensor, std::size_t* rank = nullptr) {
  View view;
  if (tensor.is_none()) return view;
  const KnownDtype& known = dtype_of(tensor);
  const py::tuple shape = owned(PyObject_GetAttr(tensor.ptr(), shape_name));
  const py::tuple strides = owned(PyObject_CallMethodNoArgs(tensor.ptr(), stride_name));
  const py::object address = owned(PyObject_CallMethodNoArgs(tensor.ptr(), data_ptr_name));
  if (shape.size() > 4) throw py::value_error("the kernels take tensors of rank 4 or less");
  view.data = static_cast<char*>(PyLong_AsVoidPtr(address.ptr()));
  view.dtype = known.dtype;
  if (rank) *rank = shape.size();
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

// The short cut: a whole pass on unchecked arguments. It takes CPU operands of rank 4 that
// need no broadcasting, with at most a mask, a bias, causality, a scale and a precision. Anything
// else gives None, and Python then checks the arguments and words the errors. For binding.cpp
// alone.
#pragma once

#include <algorithm>
#include <cmath>
#include <optional>

#include "dispatch.h"
#include "python/tensors.h"

namespace fasterattn {
namespace {

double default_scale(const Problem& problem) {
  return 1 / std::sqrt(std::max<double>(problem.features(), 1));
}

// A tensor with elements, its axes moved to the end of the view.
bool read_plain(py::handle tensor, int least_rank, View& view) {
  int rank;
  if (!is_ordinary_tensor(tensor) || read_view(tensor, view, rank)) return false;
  std::rotate(view.size, view.size + rank, view.size + 4);
  std::rotate(view.stride, view.stride + rank, view.stride + 4);
  return view && rank >= least_rank;
}

bool read_operand(py::handle tensor, View& view) {
  return read_plain(tensor, 4, view) && view.stride[3] == bytes_of(view.dtype);
}

bool widens_to(Dtype stored, Dtype query) {
  if (stored == Dtype::kCodes) return query != Dtype::kFloat64;
  return stored == query || (query == Dtype::kFloat32 && bytes_of(stored) == 2);
}

bool read_per_score(py::handle tensor, const Problem& problem, View& view) {
  const Index scores[] = {problem.query.size[0], problem.heads(), problem.queries(),
                          problem.keys()};
  const auto fits = [](Index whole, Index size) { return size == whole || size == 1; };
  return tensor.is_none() ||
         (read_plain(tensor, 0, view) && std::equal(scores, scores + 4, view.size, fits));
}

std::optional<Precision> precision_named(PyObject* name) {
  constexpr std::pair<const char*, Precision> kNames[] = {
      {"highest", Precision::kHighest}, {"high", Precision::kHigh}, {"low", Precision::kLow}};
  for (const auto& [each, precision] : kNames) {
    if (PyUnicode_Check(name) && PyUnicode_CompareWithASCIIString(name, each) == 0)
      return precision;
  }
  return {};
}

// Of both passes, and then those that each adds.
enum Argument { kQuery, kKey, kValue, kMask, kBias, kCausal, kQueryOffset, kScale };
enum ForwardArgument { kPrecision = kScale + 1 };
enum BackwardArgument { kOutput = kScale + 1, kSavedStatistics, kOutputGrad };

std::optional<Problem> simple_problem(PyObject* const* given) {
  Problem problem;
  const View &q = problem.query, &k = problem.key, &v = problem.value;
  const bool fits =
      read_operand(given[kQuery], problem.query) && read_operand(given[kKey], problem.key) &&
      read_operand(given[kValue], problem.value) && is_floating(q.dtype) &&
      widens_to(k.dtype, q.dtype) && widens_to(v.dtype, q.dtype) &&
      std::equal(k.size, k.size + 4, v.size) && k.size[0] == q.size[0] &&
      q.size[1] % k.size[1] == 0 && k.size[3] == q.size[3] &&
      read_per_score(given[kMask], problem, problem.mask) &&
      read_per_score(given[kBias], problem, problem.bias) &&
      (!problem.mask || problem.mask.dtype == Dtype::kBool) && is_floating(problem.bias.dtype);
  if (!fits) return {};

  const py::handle causal = given[kCausal], offset = given[kQueryOffset], scale = given[kScale];
  if (!PyBool_Check(causal.ptr())) return {};
  if (causal.ptr() == Py_True) problem.right = 0;
  if (offset.is_none()) {
    if (problem.right == 0 && problem.queries() != problem.keys()) return {};
  } else {
    int overflow = !PyLong_CheckExact(offset.ptr());
    if (!overflow) problem.query_offset = PyLong_AsLongLongAndOverflow(offset.ptr(), &overflow);
    if (overflow || problem.query_offset < 0 || problem.query_offset > problem.keys()) return {};
  }
  if (!scale.is_none() && !PyFloat_CheckExact(scale.ptr())) return {};
  problem.scale = scale.is_none() ? default_scale(problem) : PyFloat_AS_DOUBLE(scale.ptr());
  problem.threads = thread_count();
  return std::isfinite(problem.scale) ? std::optional(problem) : std::nullopt;
}

// None unless its features are adjacent.
py::object empty_operand_like(PyObject* operand, View& view) {
  const py::object result = owned(PyObject_CallOneArg(empty_like, operand));
  view = view_of(result);
  return view.stride[3] == bytes_of(view.dtype) ? result : py::none();
}

// The output; or, if an operand needs a gradient, the output and the statistics.
py::object forward_if_simple(PyObject* const* given) {
  std::optional<Problem> problem = simple_problem(given);
  const std::optional<Precision> precision = precision_named(given[kPrecision]);
  if (!problem || !precision) return py::none();
  problem->precision = *precision;
  const bool records = owned(PyObject_CallNoArgs(is_grad_enabled)).ptr() == Py_True;
  const auto is_learned = [&](Argument n) {
    return records && given[n] != Py_None && is_true(given[n], requires_grad_name);
  };
  const bool for_backward = is_learned(kQuery) || is_learned(kKey) || is_learned(kValue);
  // Gradients need a 16-bit output unrounded too.
  const bool is_narrow = bytes_of(problem->query.dtype) == 2 || !problem->has_one_dtype();
  if (is_learned(kBias) || (for_backward && is_narrow)) return py::none();

  Results results;
  const py::object output = empty_operand_like(given[kQuery], results.output);
  if (output.is_none()) return output;
  py::object statistics;
  if (for_backward) {
    const py::tuple shape = py::make_tuple(problem->query.size[0], problem->heads(),
                                           Index{kStatistics}, problem->queries());
    statistics = owned(PyObject_CallMethodOneArg(output.ptr(), new_empty_name, shape.ptr()));
    results.statistics = view_of(statistics);
  }
  {
    py::gil_scoped_release unlocked;
    forward(*problem, results);
  }
  return for_backward ? py::make_tuple(output, statistics) : output;
}

// The operands' gradients. Hooks may have replaced any tensor since the forward pass.
py::object backward_if_simple(PyObject* const* given) {
  const std::optional<Problem> problem = simple_problem(given);
  Results results;
  Gradients gradients;
  const auto read_like_query = [&](BackwardArgument n, View& view) {
    return read_plain(given[n], 4, view) && view.dtype == problem->query.dtype &&
           std::equal(view.size, view.size + 2, problem->query.size);
  };
  if (!problem || bytes_of(problem->query.dtype) == 2 || !problem->has_one_dtype() ||
      !read_like_query(kOutput, results.output) ||
      !read_like_query(kSavedStatistics, results.statistics) ||
      !read_like_query(kOutputGrad, gradients.output)) {
    return py::none();
  }
  const py::object query = empty_operand_like(given[kQuery], gradients.query);
  const py::object key = empty_operand_like(given[kKey], gradients.key);
  const py::object value = empty_operand_like(given[kValue], gradients.value);
  if (query.is_none() || key.is_none() || value.is_none()) return py::none();
  {
    py::gil_scoped_release unlocked;
    backward(*problem, results, gradients);
  }
  return py::make_tuple(query, key, value);
}

// In CPython's own calling convention, which costs less than pybind11's.
template <py::object (*kPass)(PyObject* const*), Py_ssize_t kLast>
PyObject* call(PyObject*, PyObject* const* given, Py_ssize_t count) {
  try {
    if (count == kLast + 1) return kPass(given).release().ptr();
    PyErr_Format(PyExc_TypeError, "expected %zd arguments, got %zd", kLast + 1, count);
  } catch (py::error_already_set& error) {
    error.restore();
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

template <class Function>
PyMethodDef method(const char* name, Function function) {
  const auto untyped = reinterpret_cast<void (*)()>(function);
  return {name, reinterpret_cast<PyCFunction>(untyped), METH_FASTCALL, nullptr};
}

PyMethodDef short_cuts[] = {method("forward_if_simple", &call<forward_if_simple, kPrecision>),
                            method("backward_if_simple", &call<backward_if_simple, kOutputGrad>),
                            {}};

}  // namespace
}  // namespace fasterattn

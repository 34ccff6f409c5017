// Whole attention calls on unchecked arguments: CPU operands of rank 4 that need no broadcasting,
// with at most a mask, a bias, causality and a scale. Each attribute is read once, which halves the
// time of a small call. Anything else gives None, and Python then checks the arguments and words
// the errors. For binding.cpp alone.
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
bool read_plain(py::handle tensor, std::size_t least_rank, View& view) {
  if (!is_ordinary_tensor(tensor) || !is_true(tensor, is_cpu_name)) return false;
  std::size_t rank;
  try {
    view = view_of(tensor, &rank);
  } catch (const std::exception&) {
    return false;  // sparse, nested, quantised, without memory, ...
  }
  std::rotate(view.size, view.size + rank, view.size + 4);
  std::rotate(view.stride, view.stride + rank, view.stride + 4);
  return view && rank >= least_rank;
}

bool read_operand(py::handle tensor, View& view) {
  return read_plain(tensor, 4, view) && view.stride[3] == bytes_of(view.dtype);
}

bool read_per_score(py::handle tensor, const Problem& problem, View& view) {
  const Index scores[] = {problem.query.size[0], problem.heads(), problem.queries(),
                          problem.keys()};
  const auto fits = [](Index whole, Index size) { return size == whole || size == 1; };
  return tensor.is_none() ||
         (read_plain(tensor, 0, view) && std::equal(scores, scores + 4, view.size, fits));
}

// `tensors` starts with the query, key, value, mask and bias. `numbers` is causal, query_offset
// and scale.
std::optional<Problem> simple_problem(const py::tuple& tensors, const py::tuple& numbers,
                                      int threads) {
  Problem problem;
  const View &q = problem.query, &k = problem.key, &v = problem.value;
  const bool fits =
      read_operand(tensors[0], problem.query) && read_operand(tensors[1], problem.key) &&
      read_operand(tensors[2], problem.value) && is_floating(q.dtype) && k.dtype == q.dtype &&
      v.dtype == q.dtype && std::equal(k.size, k.size + 4, v.size) && k.size[0] == q.size[0] &&
      q.size[1] % k.size[1] == 0 && k.size[3] == q.size[3] &&
      read_per_score(tensors[3], problem, problem.mask) &&
      read_per_score(tensors[4], problem, problem.bias) &&
      (!problem.mask || problem.mask.dtype == Dtype::kBool) && is_floating(problem.bias.dtype);
  if (!fits) return {};

  const py::handle causal = numbers[0], offset = numbers[1], scale = numbers[2];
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
  problem.threads = std::max(threads, 1);
  return std::isfinite(problem.scale) ? std::optional(problem) : std::nullopt;
}

// None unless its features are adjacent.
py::object empty_operand_like(py::handle operand, View& view) {
  const py::object result = owned(PyObject_CallOneArg(empty_like, operand.ptr()));
  view = view_of(result);
  return view.stride[3] == bytes_of(view.dtype) ? result : py::none();
}

// The output; or, if an operand needs a gradient, the output and the statistics.
py::object forward_if_simple(const py::tuple& tensors, const py::tuple& numbers, bool grad_enabled,
                             int threads) {
  const std::optional<Problem> problem = simple_problem(tensors, numbers, threads);
  if (!problem) return py::none();
  const auto is_learned = [&](int n) {
    return grad_enabled && !tensors[n].is_none() && is_true(tensors[n], requires_grad_name);
  };
  const bool for_backward = is_learned(0) || is_learned(1) || is_learned(2);
  // Gradients need a 16-bit output unrounded too.
  if (is_learned(4) || (for_backward && bytes_of(problem->query.dtype) == 2)) return py::none();

  Results results;
  const py::object output = empty_operand_like(tensors[0], results.output);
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

// The operands' gradients. `tensors` goes on with the output and the statistics; hooks may have
// replaced any of them since the forward pass.
py::object backward_if_simple(const py::tuple& tensors, const py::tuple& numbers,
                              py::handle output_grad, int threads) {
  const std::optional<Problem> problem = simple_problem(tensors, numbers, threads);
  Results results;
  Gradients gradients;
  const auto read_like_query = [&](py::handle tensor, View& view) {
    return read_plain(tensor, 4, view) && view.dtype == problem->query.dtype &&
           std::equal(view.size, view.size + 2, problem->query.size);
  };
  if (!problem || bytes_of(problem->query.dtype) == 2 ||
      !read_like_query(tensors[5], results.output) ||
      !read_like_query(tensors[6], results.statistics) ||
      !read_like_query(output_grad, gradients.output)) {
    return py::none();
  }
  const py::object query = empty_operand_like(tensors[0], gradients.query);
  const py::object key = empty_operand_like(tensors[1], gradients.key);
  const py::object value = empty_operand_like(tensors[2], gradients.value);
  if (query.is_none() || key.is_none() || value.is_none()) return py::none();
  {
    py::gil_scoped_release unlocked;
    backward(*problem, results, gradients);
  }
  return py::make_tuple(query, key, value);
}

}  // namespace
}  // namespace fasterattn

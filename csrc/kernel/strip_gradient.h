// What the backward pass holds for one strip while it walks the tiles.
#pragma once

#include <optional>

#include "kernel/dropout.h"
#include "kernel/faint_tiles.h"
#include "kernel/listed_keys.h"
#include "kernel/scores.h"

namespace fasterattn {
namespace {

// Bit r is set if the strip's r-th row has no saved keys.
inline std::uint64_t unsaved_rows(const Results& results, const Strip& strip) {
  std::uint64_t rows = 0;
  strip.for_each_row([&](int r, Index head, Index row) {
    rows |= std::uint64_t{!SavedKeys(results.statistics, strip.sequence, head, row).exist()} << r;
  });
  return rows;
}

struct StripGradient {
  StripRows queries, output_grads;
  Pairs query_pairs, output_grad_pairs;
  Matrix stacked_queries, stacked_output_grads;
  Matrix query_grads;
  Real row_max[kTile], inverse_row_sum[kTile], threshold[kTile];
  Real delta[kTile];     // dO . O, the mean of dO . V under the weights
  Real rounding[kTile];  // how far two orders of summing that can differ
  Real lse_grad[kTile];
  std::uint64_t unsaved;
  Dropout dropout;
  bool started;
  std::optional<RowBounds> known_bounds;

  void allocate(const Problem& problem, Scratch& scratch, int rows) {
    queries = {scratch, rows, problem.features()};
    output_grads = {scratch, rows, problem.value_features()};
    query_pairs = {scratch, problem.features()};
    output_grad_pairs = {scratch, problem.value_features()};
    query_grads = take_matrix(scratch, rows, problem.features());
  }

  // `outputs` is scratch for the strip's rows of the output.
  void start(const Problem& problem, const Results& results, const Gradients& gradients,
             const Strip& strip, Matrix outputs) {
    queries.load(problem.query, strip);
    output_grads.load(gradients.output, strip);
    stacked_queries = query_pairs.down_columns(queries.plain(), strip.rows());
    stacked_output_grads = output_grad_pairs.down_columns(output_grads.plain(), strip.rows());
    clear(query_grads, strip.rows(), problem.features());
    dropout.start(problem, strip);
    if (problem.top_k) unsaved = unsaved_rows(results, strip);

    load_strip(results.output, strip, outputs);
    strip.for_each_row([&](int r, Index head, Index row) {
      const auto saved = [&](Statistic which) {
        return *results.statistics.at<Real>(strip.sequence.batch, head, which,
                                            strip.sequence.query_start + row);
      };
      Vec dot{}, size{};
      for (Index at = 0; at < problem.value_features(); at += kLanes) {
        const Vec terms = load(output_grads.plain()[r] + at) * load(outputs[r] + at);
        dot += terms;
        size += magnitude(terms);
      }
      delta[r] = reduce<Sum>(dot);
      rounding[r] = reduce<Sum>(size) * 8 * std::numeric_limits<Real>::epsilon();
      row_max[r] = saved(kRowMax);
      inverse_row_sum[r] = saved(kRowSum) == 0 ? 0 : 1 / saved(kRowSum);
      threshold[r] = saved(kThreshold);
      lse_grad[r] = gradients.lse ? *query_row<Real>(gradients.lse, strip, head, row) : 0;
    });
    started = true;
    known_bounds.reset();
  }

  const RowBounds& bounds(const Problem& problem, int rows) {
    if (known_bounds) return *known_bounds;
    RowBounds& found =
        known_bounds.emplace(RowBounds::of(queries.plain(), row_max, rows, problem.features()));
    found.output_grad =
        largest_magnitude<Real>(as_key_rows(output_grads.plain(), rows, problem.value_features()));
    for (int r = 0; r < rows; ++r) {
      const Real others = std::abs(delta[r]) + std::abs(lse_grad[r]) + inverse_row_sum[r];
      if (!FaintTiles::is_far_from_overflow(others)) found.output_grad = kInfinity;
    }
    return found;
  }
};

}  // namespace
}  // namespace fasterattn

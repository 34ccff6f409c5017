#include "schedule.h"

#include <algorithm>
#include <numeric>

namespace fasterattn {
namespace {

// With this many tasks each, threads that take them as they come finish close together.
constexpr Index kTasksPerThread = 8;
// A range of keys is long enough to hide the cost of merging it, and there are few enough ranges
// for their partial outputs to stay small. Neither depends on the batch or the thread count.
constexpr Index kLeastPieceColumns = 8;
constexpr Index kMostPieces = 64;
// Multiply-adds that take about as long as starting and joining threads.
constexpr double kLeastParallelWork = 1 << 18;

// Scratch need be no larger than the problem.
BlockShape shrink_to_fit(const Problem& problem, BlockShape shape) {
  const Sequence whole{0, 0, problem.queries(), 0, problem.keys(), 0};
  const Index strips = Strips(problem, whole, shape.rows).count();
  return {static_cast<int>(std::clamp<Index>(strips, 1, shape.strips)),
          static_cast<int>(std::min<Index>(shape.rows, problem.queries() * problem.group()))};
}

}  // namespace

int useful_threads(const Problem& problem) {
  // Reading a key costs as much as using it for a few rows.
  const double rows = static_cast<double>(problem.queries()) * problem.group() + kFewRows;
  const double work = rows * problem.query.size[0] * problem.key_heads() *
                      round_up(problem.keys(), kTile) *
                      (problem.features() + problem.value_features() + 1);
  return work < kLeastParallelWork ? 1 : problem.threads;
}

ForwardSchedule::ForwardSchedule(const Problem& problem, BlockShape largest, bool may_split_keys)
    : problem_(problem), shape_(shrink_to_fit(problem, largest)), strip_rows_(largest.rows) {
  const Index sequences = sequence_count(problem);
  const Index rows = problem.query.size[0] * problem.heads() * problem.queries();
  if (problem.threads > 1) {
    const Index affordable = rows / (strip_rows_ * kTasksPerThread * problem.threads);
    shape_.strips = static_cast<int>(std::clamp<Index>(affordable, 1, shape_.strips));
  }
  if (problem.query_starts) {
    first_tasks_ = scratch_.take<Index>(sequences + 1);
    for (Index n = 0; n < sequences; ++n) {
      first_tasks_[n] = tasks_;
      tasks_ += problem.key_heads() * blocks_in(sequence_at(problem, n));
    }
    first_tasks_[sequences] = tasks_;
    return;
  }
  const Sequence sequence = sequence_at(problem, 0);
  if (may_split_keys && sequence.queries * problem.group() <= strip_rows_) {
    piece_columns_ = std::max(kLeastPieceColumns, ceil_div(sequence.columns(), kMostPieces));
    pieces_ = std::max<Index>(ceil_div(sequence.columns(), piece_columns_), 1);
  }
  tasks_ = sequences * problem.key_heads() * blocks_in(sequence) * pieces_;
}

Index ForwardSchedule::blocks_in(const Sequence& sequence) const {
  return ceil_div(Strips(problem_, sequence, strip_rows_).count(), shape_.strips);
}

void ForwardSchedule::describe(Index task, Block& block) const {
  const Index sequences = sequence_count(problem_);
  Index n;
  if (first_tasks_) {
    n = std::upper_bound(first_tasks_, first_tasks_ + sequences, task) - first_tasks_ - 1;
    task -= first_tasks_[n];
  } else {
    n = task / (tasks_ / sequences);
    task %= tasks_ / sequences;
  }
  const Sequence sequence = sequence_at(problem_, n);
  const Index first_column = task % pieces_ * piece_columns_;
  block.columns = {first_column, std::min(first_column + piece_columns_, sequence.columns()), 1};
  task /= pieces_;

  const Strips strips(problem_, sequence, strip_rows_);
  const Index blocks = ceil_div(strips.count(), shape_.strips);
  // Last rows first: under a causal mask they are the most work, and the run ends on small tasks.
  const Index first = (blocks - 1 - task % blocks) * shape_.strips;
  block.count = static_cast<int>(std::min<Index>(shape_.strips, strips.count() - first));
  for (int s = 0; s < block.count; ++s) block.strips[s] = strips.at(task / blocks, first + s);
  block.columns.first =
      std::max(block.columns.first, window_columns(problem_, block.strips[0]).first);
  block.columns.end =
      std::min(block.columns.end, window_columns(problem_, block.strips[block.count - 1]).end);
}

BackwardSchedule::BackwardSchedule(const Problem& problem, const View& bias_grad,
                                   BlockShape largest)
    : problem_(problem),
      shape_(shrink_to_fit(problem, largest)),
      sequence_units_(bias_grad ? bias_grad.size[0] : sequence_count(problem)),
      head_units_(bias_grad && bias_grad.size[1] == 1 ? 1 : problem.key_heads()) {
  const double sequences = problem.query_starts ? order_by_cost() : sequence_units_;
  const Index units = std::max<Index>(static_cast<Index>(sequences * head_units_), 1);
  const Index threads = useful_threads(problem);
  if (units >= kTasksPerThread / 2 * threads) return;
  const Index strips = ceil_div(problem.queries() * problem.group(), kTile);
  const Index columns = ceil_div(problem.keys(), kTile);
  parts_ = std::max<Index>(std::min({threads / std::gcd(units, threads), strips, columns}), 1);
}

double BackwardSchedule::order_by_cost() {
  const auto cost = [&](Index n) {
    const Sequence sequence = sequence_at(problem_, n);
    return static_cast<double>(sequence.queries) * sequence.keys;
  };
  order_ = scratch_.take<Index>(sequence_units_);
  std::iota(order_, order_ + sequence_units_, 0);
  std::sort(order_, order_ + sequence_units_, [&](Index a, Index b) { return cost(a) > cost(b); });
  double total = 0;
  for (Index n = 0; n < sequence_units_; ++n) total += cost(n);
  return total > 0 ? total / cost(order_[0]) : 1;
}

}  // namespace fasterattn

#include "plan/schedule.h"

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
constexpr double kLeastParallelWork = 1 << 20;
// Reading a key costs as much as using it for this many rows.
constexpr double kRowsPerRead = 4;

// Scratch need be no larger than the problem.
BlockShape shrink_to_fit(const Problem& problem, BlockShape shape) {
  const Index strips = Strips(problem, problem.queries(), shape.rows).count();
  return {static_cast<int>(std::min<Index>(strips, shape.strips)),
          static_cast<int>(std::min<Index>(shape.rows, problem.queries() * problem.group()))};
}

BlockShape shrink_to_share(const Problem& problem, BlockShape shape) {
  if (problem.threads == 1) return shape;
  const Index rows = problem.query.size[0] * problem.heads() * problem.queries();
  const Index affordable = rows / (shape.rows * kTasksPerThread * problem.threads);
  return {static_cast<int>(std::clamp<Index>(affordable, 1, shape.strips)), shape.rows};
}

}  // namespace

int whole_rows(Index keys) {
  int rows = kTile;
  while (rows > kFewestWholeRows && rows * keys > kMostScores) rows /= 2;
  return rows;
}

int useful_threads(const Problem& problem) {
  const double rows = static_cast<double>(problem.queries()) * problem.group() + kRowsPerRead;
  const double work = rows * problem.query.size[0] * problem.key_heads() *
                      round_up(problem.keys(), kTile) *
                      (problem.features() + problem.value_features() + 1);
  return work < kLeastParallelWork ? 1 : problem.threads;
}

ForwardSchedule::ForwardSchedule(const Problem& problem, BlockShape limit, Freedom freedom)
    : problem_(problem),
      shape_(shrink_to_fit(problem, shrink_to_share(problem, limit))),
      limit_(limit),
      may_split_keys_(freedom != Freedom::kNone && !problem.query_starts),
      common_cut_(cut(problem.queries(), problem.keys())),
      heads_each_(freedom == Freedom::kSplitKeysAndMixHeads ? heads_to_mix() : 1),
      head_runs_(ceil_div(problem.key_heads(), heads_each_)) {
  shape_.strips = std::max(shape_.strips, heads_each_);
  const Index sequences = sequence_count(problem);
  const auto add_tasks = [&](const Cut& cut, Index times) {
    tasks_ += times * head_runs_ * cut.blocks * cut.pieces;
    splits_keys_ |= cut.pieces > 1;
  };
  if (!problem.query_starts && !problem.cached_keys) {
    add_tasks(common_cut_, sequences);
    return;
  }
  first_tasks_ = scratch_.take<Index>(sequences);
  for (Index n = 0; n < sequences; ++n) {
    first_tasks_[n] = tasks_;
    add_tasks(cut_of(n), 1);
  }
}

ForwardSchedule::Cut ForwardSchedule::cut(Index queries, Index keys) const {
  const Strips strips(problem_, queries, limit_.holds_whole_rows ? whole_rows(keys) : limit_.rows);
  if (!may_split_keys_ || strips.count() != 1) {
    return {strips, ceil_div(strips.count(), shape_.strips), 1, kUnbounded};
  }
  const Index columns = std::max<Index>(ceil_div(keys, kTile), 1);
  const Index piece_columns = std::max(kLeastPieceColumns, ceil_div(columns, kMostPieces));
  return {strips, 1, columns > piece_columns ? ceil_div(columns, piece_columns) : 1, piece_columns};
}

int ForwardSchedule::heads_to_mix() const {
  const View& key = problem_.key;
  if (!may_split_keys_ || common_cut_.strips.count() != 1 || key.stride[1] >= key.stride[2])
    return 1;
  const Index heads = problem_.key_heads(), threads = useful_threads(problem_);
  const Index ranges = sequence_count(problem_) * common_cut_.pieces;
  const Index wanted = threads == 1 ? 1 : ceil_div(kTasksPerThread / 2 * threads, ranges);
  return static_cast<int>(ceil_div(heads, std::max(wanted, ceil_div(heads, kMostStrips))));
}

ForwardSchedule::Cut ForwardSchedule::cut_of(Index index) const {
  if (!first_tasks_) return common_cut_;
  const Sequence sequence = sequence_at(problem_, index);
  return cut(sequence.queries, sequence.keys);
}

ForwardSchedule::Pieces ForwardSchedule::pieces_of(Index sequence, Index key_head) const {
  const Index count = cut_of(sequence).pieces;
  const Index first = first_tasks_ ? first_tasks_[sequence] : sequence * head_runs_ * count;
  return {first + key_head / heads_each_ * count, count, static_cast<int>(key_head % heads_each_)};
}

void ForwardSchedule::describe(Index task, Block& block) const {
  Index earlier = 0;  // sequences, whose tasks are taken off the number
  if (first_tasks_) {
    const Index* end = first_tasks_ + sequence_count(problem_);
    earlier = std::upper_bound<const Index*>(first_tasks_, end, task) - first_tasks_ - 1;
    task -= first_tasks_[earlier];
  }
  const auto [strips, blocks, pieces, piece_columns] = cut_of(earlier);
  const Index first_column = pop_digit(task, pieces) * piece_columns;
  // Last rows first: under a causal mask they are the most work, and the run ends on small tasks.
  const Index first_strip = (blocks - 1 - pop_digit(task, blocks)) * shape_.strips;
  const Index key_head = pop_digit(task, head_runs_) * heads_each_;
  const Sequence sequence = sequence_at(problem_, earlier + task);

  block.count = static_cast<int>(std::min<Index>(shape_.strips, strips.count() - first_strip));
  for (int s = 0; s < block.count; ++s)
    block.strips[s] = strips.at(sequence, key_head, first_strip + s);
  for (Index head = key_head + 1; head < std::min(key_head + heads_each_, problem_.key_heads());
       ++head) {
    block.strips[block.count++] = strips.at(sequence, head, 0);
  }
  block.columns = {first_column, std::min(first_column + piece_columns, sequence.columns()), 1};
  block.columns.first =
      std::max(block.columns.first, window_columns(problem_, block.strips[0]).first);
  block.columns.end =
      std::min(block.columns.end, window_columns(problem_, block.strips[block.count - 1]).end);
}

BackwardSchedule::BackwardSchedule(const Problem& problem, const View& bias_grad, BlockShape limit)
    : problem_(problem),
      shape_(shrink_to_fit(problem, limit)),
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
  double total_cost = 0;
  for (Index n = 0; n < sequence_units_; ++n) total_cost += cost(n);
  return total_cost > 0 ? total_cost / cost(order_[0]) : 1;
}

}  // namespace fasterattn

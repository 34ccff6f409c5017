// Softmax: over tiles as they come, over a whole row at once, and its last step for either.
#pragma once

#include <algorithm>

#include "kernel/matrix.h"
#include "simd/math.h"

namespace fasterattn {
namespace {

struct RowStatistics {
  Real row_max;  // kLowest rather than -inf for an empty row, so that subtracting it gives no NaN
  Real row_sum;  // of exp(score - row_max)
  Real threshold = kLowest;
};

// Adds the sink and records the statistics. Returns what turns the row's exp(score - row_max) into
// weights: 0 if it is empty.
FASTERATTN_INLINE Real finish_row(const Problem& problem, const Results& results,
                                  const Strip& strip, Index head, Index row,
                                  RowStatistics statistics) {
  Real rescale = statistics.row_sum == 0 ? 0 : 1;
  if (problem.sinks) {
    const Real sink = *problem.sinks.at<Real>(head), row_max = larger(statistics.row_max, sink);
    rescale *= exponential(statistics.row_max - row_max);
    statistics.row_sum = statistics.row_sum * rescale + exponential(sink - row_max);
    statistics.row_max = row_max;
  }
  if (results.statistics) {
    const auto entry = [&](Statistic which) -> Real& {
      return *results.statistics.at<Real>(strip.sequence.batch, head, which,
                                          strip.sequence.query_start + row);
    };
    entry(kRowMax) = statistics.row_max;
    entry(kRowSum) = statistics.row_sum;
    entry(kThreshold) = statistics.threshold;
  }
  return statistics.row_sum == 0 ? 0 : rescale / statistics.row_sum;
}

// Replaces `count` scores, padded with -inf to whole vectors, by exp(score - row_max), or by 0 if
// they are below the threshold.
inline RowStatistics exponentiate_row(Real* scores, Index count, Real threshold) {
  Vec max_lanes = splat(kLowest);
  for (Index at = 0; at < count; at += kLanes) max_lanes = larger(load(scores + at), max_lanes);
  const Real row_max = reduce<Max>(max_lanes);
  Vec row_sum{};
  for (Index at = 0; at < count; at += kLanes) {
    const Vec score = load(scores + at);
    const Vec weight = score < threshold ? Vec{} : exponential(score - row_max);
    store(scores + at, weight);
    row_sum += weight;
  }
  return {row_max, reduce<Sum>(row_sum), threshold};
}

// Calls `use(at, exp(scores[at...] - row_max))` along the first kKeys of one row of a tile.
template <int kKeys = kTile, class Use>
FASTERATTN_INLINE void exponentiate_tile_row(const Real* scores, Real row_max, const Use& use) {
  constexpr int kWays = std::min(kExpWays, kKeys / kLanes);
  FASTERATTN_UNROLL
  for (int at = 0; at < kKeys; at += kWays * kLanes) {
    Vec weights[kWays];
    FASTERATTN_UNROLL
    for (int n = 0; n < kWays; ++n) weights[n] = load(scores + at + n * kLanes) - row_max;
    exponential(weights);
    FASTERATTN_UNROLL
    for (int n = 0; n < kWays; ++n) use(at + n * kLanes, weights[n]);
  }
}

// Lane n combines the lanes of `row(first + n)`, for the rows before `end`.
template <class Combine, class RowAt>
FASTERATTN_INLINE Vec reduce_rows(int first, int end, const RowAt& row) {
  if (first + 1 == end) return splat(reduce<Combine>(row(first)));
  Vec each[kLanes];
  for (int n = 0; n < kLanes; ++n) each[n] = first + n < end ? row(first + n) : Vec{};
  return reduce_each<Combine>(each);
}

template <int kKeys>
FASTERATTN_INLINE Vec max_lanes(const Real* row) {
  Vec lanes = load(row);
  FASTERATTN_UNROLL
  for (int at = kLanes; at < kKeys; at += kLanes) lanes = larger(lanes, load(row + at));
  return lanes;
}

// A strip's softmax over the tiles so far, and the sums of values under those weights.
struct RunningSoftmax {
  // One of each for each row, padded to whole vectors. `compensation` is what rounding took
  // from `row_sum`: after one dominant key, every later tile would otherwise be rounded away.
  Real *row_max, *row_sum, *compensation;
  Matrix sums;

  static RunningSoftmax take(Scratch& scratch, Index strips, int rows, Index width) {
    const auto take_rows = [&] { return scratch.take<Real>(strips * padded(rows)); };
    return {take_rows(), take_rows(), take_rows(), take_matrix(scratch, strips * rows, width)};
  }

  // The n-th of those that were taken together.
  RunningSoftmax nth(Index n, int rows) const {
    const Index first = n * padded(rows);
    return {row_max + first, row_sum + first, compensation + first, {sums[n * rows], sums.stride}};
  }

  void reset(int rows, Index width) const {
    fill(row_max, rows, kLowest);
    fill(row_sum, rows, 0);
    fill(compensation, rows, 0);
    clear(sums, rows, width);
  }

  // Replaces a tile's scores by exp(score - row_max), given that none past the first kKeys is
  // visible. In a paired build those are paired, in the first half of each row. `rescale` receives,
  // for each row, what brings its sums to the new row_max.
  template <int kKeys>
  void update(Matrix scores, int rows, Real* rescale) const {
    // Three passes: within one, rows are independent, and the processor overlaps them.
    for (int first = 0; first < rows; first += kLanes) {
      const Vec before = load(row_max + first);
      const auto lanes = [&](int r) { return max_lanes<kKeys>(scores[r]); };
      const Vec after = larger(reduce_rows<Max>(first, rows, lanes), before);
      store(row_max + first, after);
      store(rescale + first, exponential(before - after));
    }
    Vec added[kTile];
    for (int r = 0; r < rows; ++r) added[r] = exponentiate<kKeys>(scores[r], row_max[r]);
    for (int first = 0; first < rows; first += kLanes) {
      add_to_row_sum(first, load(rescale + first),
                     reduce_rows<Sum>(first, rows, [&](int r) { return added[r]; }));
    }
  }

  // Takes in the same rows' softmax over other keys.
  void merge(const RunningSoftmax& other, int rows, Index width) const {
    for (int first = 0; first < rows; first += kLanes) {
      const Vec both = larger(load(row_max + first), load(other.row_max + first));
      const Vec mine = exponential(load(row_max + first) - both);
      const Vec theirs = exponential(load(other.row_max + first) - both);
      store(row_max + first, both);
      add_to_row_sum(first, mine, load(other.row_sum + first) * theirs);
      for (int n = 0; n < smaller(kLanes, rows - first); ++n) {
        Real* row = sums[first + n];
        for (Index at = 0; at < width; at += kLanes) {
          store(row + at, load(row + at) * mine[n] + load(other.sums[first + n] + at) * theirs[n]);
        }
      }
    }
  }

  // row_sum = row_sum * factor + added, by Kahan's summation.
  FASTERATTN_INLINE void add_to_row_sum(int first, Vec factor, Vec added) const {
    const Vec before = load(row_sum + first) * factor;
    const Vec step = multiply_add(load(compensation + first), factor, added), after = before + step;
    store(row_sum + first, after);
    store(compensation + first, step - (after - before));
  }

 private:
  template <int kKeys>
  static FASTERATTN_INLINE Vec exponentiate(Real* row, Real row_max_so_far) {
    Vec sum;
#if defined(FASTERATTN_BFLOAT16)
    constexpr int kWays = kKeys / kLanes;
    Vec weights[kWays];
    FASTERATTN_UNROLL
    for (int n = 0; n < kWays; ++n) weights[n] = load(row + n * kLanes) - row_max_so_far;
    coarse_exponential(weights);
    FASTERATTN_UNROLL
    for (int n = 0; n < kWays; n += 2) {
      const Vec next = n + 1 < kWays ? weights[n + 1] : Vec{};
      store(row + n / 2 * kLanes, pair_in_order(weights[n], next));
      sum = n == 0 ? weights[n] + next : sum + (weights[n] + next);
    }
#else
    exponentiate_tile_row<kKeys>(row, row_max_so_far, [&](int at, Vec weight) {
      store(row + at, weight);
      sum = at == 0 ? weight : sum + weight;
    });
#endif
    return sum;
  }
};

}  // namespace
}  // namespace fasterattn

// The expected squared error of each row of a strip, if all its roundings are independent.
//
// An error d in the score of a key with the weight p and the value v moves the output o by
// p d (v - o). Its square counts as p^2 d^2 (v . v + o . o).
#pragma once

#include "rounded/softmax.h"

namespace fasterattn {
namespace {

constexpr float kRoundingVariance = 1.0f / 12;  // of a number that is rounded to a whole one

// Of one score. The arguments are squares, of the centred rows' steps and norms.
template <class Query>
FASTERATTN_INLINE Query score_variance(Query query_step, Query query_norm, float key_step,
                                       float key_norm, float scale) {
  return (query_step * key_norm + query_norm * key_step) * (scale * scale * kRoundingVariance);
}

class RowErrors {
 public:
  void reset() {
    fill(row_max_, kTile, kLowest);
    fill(of_values_, kTile, 0);
    fill(of_output_, kTile, 0);
  }

  // After the tile's step of the softmax. `variance(first)` is that of the scores of kLanes rows.
  template <class Variance>
  FASTERATTN_INLINE void add(int rows, const Variance& variance, const WeightMoments& moments,
                             const RoundedWeights& weights, const RoundedValues& values,
                             const RunningSoftmax& running) {
    const float longest = values.longest_squared();
    const float of_each_value = kRoundingVariance * static_cast<float>(values.width());
    const float of_all_weights = 2 * kRoundingVariance * kTile * longest;  // with a dither
    for (int first = 0; first < rows; first += kLanes) {
      const Vec of_score = variance(first), gain = load(weights.gains + first);
      const Vec squares = load(moments.squares + first);
      const Vec in_steps = squares * (of_score * longest + of_each_value) + of_all_weights;
      // Two bounds on the norm of the weights without their values' steps.
      const Vec mass = smaller(load(moments.masses + first),
                               square_root(squares) * values.largest_inverse_step()) *
                       gain;
      const Vec row_max = load(running.row_max + first), decay = decay_to(row_max, first);
      store(row_max_ + first, row_max);
      store(of_values_ + first, load(of_values_ + first) * decay + in_steps * gain * gain);
      store(of_output_ + first, load(of_output_ + first) * decay + of_score * mass * mass);
    }
  }

  // Of the row that `factor` makes of its sums at `row_max`, and whose norm that makes.
  double variance(int r, float row_max, float factor, double squared_norm) const {
    const double to_output = double{factor} * exponential(row_max_[r] - row_max);
    return (of_values_[r] + of_output_[r] * squared_norm) * to_output * to_output;
  }

 private:
  // Tiles of floats move a row's row_max too.
  FASTERATTN_INLINE Vec decay_to(Vec row_max, int first) const {
    return exponential((load(row_max_ + first) - row_max) * 2);
  }

  float row_max_[kTile];
  float of_values_[kTile], of_output_[kTile];  // the second, for each unit of o . o
};

}  // namespace
}  // namespace fasterattn

// Errors are expected as if all roundings were independent, and those of repeated keys or of evenly
// faint weights are not. So a few rows of each head are also computed with floats.
#pragma once

#include "plan/guard.h"
#include "rounded/row_errors.h"

namespace fasterattn {
namespace {

class Witness {
 public:
  Witness() = default;
  Witness(const Problem& problem, Scratch& scratch)
      : width_(problem.value_features()),
        // Closer where a strip may have keys that distant ones do not see.
        strips_apart_(
            problem.has_mask_or_bias() || problem.alibi_slopes || problem.left != kUnbounded ? 4
                                                                                             : 16),
        softmax_(RunningSoftmax::take(scratch, 1, kRows, width_)) {}

  // Takes up the first rows of `host`, if it is one of the chosen, where its softmax has got to.
  void start(const Strip& host, const RunningSoftmax& so_far) {
    // Padding may take either end, and under a causal mask the first strip rounds nothing.
    const Index index = host.first_row / kTile, last_whole = host.sequence.queries / kTile - 1;
    is_present_ = index == last_whole || (index < last_whole && index % strips_apart_ == 1);
    if (!is_present_) return;
    strip_ = host;
    strip_.rows_per_head = kRows;
    softmax_.reset(kRows, width_);
    softmax_.merge(so_far, kRows, width_);
  }

  bool is_present() const { return is_present_; }
  const Strip& strip() const { return strip_; }
  const RunningSoftmax& softmax() const { return softmax_; }

 private:
  // One register tile, which takes a sixth of a strip's time.
  static constexpr int kRows = kProductRows;

  Index width_ = 0, strips_apart_ = 0;
  RunningSoftmax softmax_{};
  bool is_present_ = false;
  Strip strip_{};
};

// Of a finished strip. With no `errors`, nothing in it was rounded.
inline Evidence weigh_evidence(const Problem& problem, const Strip& strip,
                               const RunningSoftmax& softmax, const RowErrors* errors,
                               const Witness& witness) {
  // What may have been flushed to zero, in a row's sums or in its expected error.
  constexpr double kLeastVariance = 0x1p-100;
  // Of a row's squared norm: what two orders of summing floats may differ by.
  constexpr double kOfFloats = 1e-11;
  const auto squared_norm = [&](const auto& numbers) {
    Vec sum{};
    for (Index at = 0; at < problem.value_features(); at += kLanes) {
      sum = multiply_add(numbers(at), numbers(at), sum);
    }
    return double{reduce<Sum>(sum)};
  };
  Evidence evidence;
  strip.for_each_row([&](int r, Index head, Index row) {
    const auto factor_in = [&](const RunningSoftmax& each) {
      return finish_row(problem, {}, strip, head, row, {each.row_max[r], each.row_sum[r]});
    };
    const float factor = factor_in(softmax);
    if (factor == 0) return;
    const auto output = [&](Index at) { return load(softmax.sums[r] + at) * factor; };
    const double norm = squared_norm(output);
    evidence.output += norm;
    if (!errors) return;
    const double expected = errors->variance(r, softmax.row_max[r], factor, norm) + kLeastVariance;
    evidence.expected += expected;
    evidence.worst_expected = larger(evidence.worst_expected, expected);
    evidence.squared_expected += expected * expected;
    if (!witness.is_present() || r >= witness.strip().rows()) return;
    const float exact_factor = factor_in(witness.softmax());
    const double error = squared_norm(
        [&](Index at) { return output(at) - load(witness.softmax().sums[r] + at) * exact_factor; });
    evidence.witnessed += larger(0.0, error - kOfFloats * norm);
    evidence.witnessed_expected += expected;
  });
  return evidence;
}

}  // namespace
}  // namespace fasterattn

#include "plan/guard.h"

#include <algorithm>
#include <cmath>
#include <new>

namespace fasterattn {
namespace {

struct Promise {
  // Of a head's output: the norm of its error over its own. A little under what is promised.
  float tolerance;
  // For scores. With the first, an output in which nothing cancels is nearly always cleared.
  float first_budget, second_budget;
};
constexpr Promise kHigh{1.6e-3f, 7.5e-4f, 0}, kLow{5.6e-2f, 3.5e-2f, 2e-3f};

// The exponent in Laurent and Massart's bound on a sum of squared Gaussians. If one row has all the
// error, it allows for 4.2 deviations.
constexpr double kSurprise = 6;
// How much more squared error than its witnesses a head is taken to have, at most.
constexpr double kMostUnseen = 64;
// With no witness, the roundings of a few thousand keys may all agree.
constexpr double kUnwitnessedMargin = 64;
// A strip that misses the tolerance by this factor condemns its head.
constexpr double kHopelessTolerances = 8;

// Measured with AVX2, and enough for two strips with witnesses. The keys are those that an average
// query sees in whole tiles.
constexpr Index kLeastKeys = 120, kLeastFeatures = 16;

std::atomic<float> leniency{1};

const Promise& promise_of(const Problem& problem) {
  return problem.precision == Precision::kLow ? kLow : kHigh;
}

float first_budget(const Problem& problem, const Sequence& sequence) {
  if (!repays_rounding(problem, sequence)) return 0;
  // Chance counts for more among few rows, and a second pass would cost more than 16 bits do.
  const auto rows = static_cast<float>(sequence.queries);
  return promise_of(problem).first_budget * std::sqrt(rows / (rows + 2 * kTile)) * leniency;
}

}  // namespace

void scale_guard(float factor) { leniency = factor; }

bool repays_rounding(const Problem& problem, const Sequence& sequence) {
  const Index middle = sequence.query_offset + sequence.queries / 2;
  const Index first = middle > problem.left ? middle - problem.left + kTile : 0;
  // A tensor may well be a causal mask.
  const Index edge = std::min(middle + problem.right + 1,
                              problem.has_mask_or_bias() ? first + sequence.keys / 2 : kUnbounded);
  const Index keys = (edge < sequence.keys ? edge - kTile / 2 : sequence.keys) - first;
  return sequence.queries >= kLeastRoundedQueries && keys >= kLeastKeys &&
         std::min(problem.features(), problem.value_features()) >= kLeastFeatures;
}

void Evidence::include(const Evidence& other) {
  output += other.output;
  expected += other.expected;
  worst_expected = std::max(worst_expected, other.worst_expected);
  squared_expected += other.squared_expected;
  witnessed += other.witnessed;
  witnessed_expected += other.witnessed_expected;
}

bool Evidence::shows_error_within(double tolerance) const {
  if (expected == 0) return true;  // nothing was rounded
  // Roundings that agree, as those of repeated keys do, show in the witnesses. Each witness is then
  // little more than one draw, so the other rows may be far worse.
  const double seen = witnessed <= witnessed_expected ? 1 : witnessed / witnessed_expected;
  const double excess = seen * std::min(seen, kMostUnseen);
  const double bound =
      expected + 2 * std::sqrt(kSurprise * squared_expected) + 2 * kSurprise * worst_expected;
  if (std::isinf(tolerance)) return true;
  return std::isfinite(output) && excess * bound <= tolerance * tolerance * output;
}

Guard::Guard(const Problem& problem)
    : problem_(problem),
      tolerance_(promise_of(problem).tolerance * leniency),
      heads_(scratch_.take<Head>(sequence_count(problem) * problem.heads())),
      // Each packed sequence may end in a strip that is not full.
      strips_of_batch_entry_(problem.queries() / kTile +
                             (problem.query_starts ? sequence_count(problem) : 1)),
      evidence_(scratch_.take<Evidence>(problem.query.size[0] * problem.heads() *
                                        strips_of_batch_entry_)) {
  for (Index n = 0; n < sequence_count(problem); ++n) {
    const float budget = first_budget(problem, sequence_at(problem, n));
    for (Index h = 0; h < problem.heads(); ++h) {
      new (heads_ + n * problem.heads() + h) Head{budget};
    }
  }
}

bool Guard::is_wanted(const Strip& strip) const {
  return !head_of(strip).is_done && !head_of(strip).is_hopeless;
}

Evidence* Guard::evidence_of(const Sequence& sequence, Index head) const {
  const Index earlier = problem_.query_starts ? sequence.query_start / kTile + sequence.index : 0;
  return evidence_ + (sequence.batch * problem_.heads() + head) * strips_of_batch_entry_ + earlier;
}

void Guard::report(const Strip& strip, const Evidence& evidence) const {
  evidence_of(strip.sequence, strip.first_head)[strip.first_row / kTile] = evidence;
  if (!evidence.shows_error_within(tolerance_ * kHopelessTolerances)) {
    head_of(strip).is_hopeless = true;
  }
}

bool Guard::is_cleared(const Sequence& sequence, Index head) const {
  Evidence all;
  for (Index n = 0; n < ceil_div(sequence.queries, kTile); ++n) {
    all.include(evidence_of(sequence, head)[n]);
  }
  const bool is_unwitnessed = all.witnessed_expected == 0;
  return all.shows_error_within(is_unwitnessed ? tolerance_ / kUnwitnessedMargin : tolerance_);
}

bool Guard::needs_another_pass() {
  const float second = promise_of(problem_).second_budget;
  bool are_all_done = true;
  for (Index n = 0; n < sequence_count(problem_); ++n) {
    const Sequence sequence = sequence_at(problem_, n);
    for (Index h = 0; h < problem_.heads(); ++h) {
      Head& head = heads_[n * problem_.heads() + h];
      const bool is_hopeless = head.is_hopeless.exchange(false);
      head.is_done = head.is_done || head.budget == 0 || (!is_hopeless && is_cleared(sequence, h));
      head.budget = head.budget > second && !is_hopeless ? second : 0;
      are_all_done &= head.is_done;
    }
  }
  return !are_all_done;
}

}  // namespace fasterattn

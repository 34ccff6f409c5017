#include "plan/guard.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstdio>
#include <cstdlib>

namespace fasterattn {
namespace {

// Of a head's output: the norm of its error over its own.
constexpr float kHighTolerance = 2e-3f, kLowTolerance = 6e-2f;
// Of the tolerance. With scores this good, an output that nothing cancels in is cleared.
constexpr float kFirstBudget = 0.6f;
// A second budget is the first divided by this, if 16 bits can meet it.
constexpr float kSecondDivisor = 16, kLeastBudget = 1e-3f;
// The exponent in Laurent and Massart's bound on a sum of squared Gaussians. If one row has all the
// error, it allows for 4.2 deviations.
constexpr double kSurprise = 6;

constexpr Index kLeastQueries = 2 * kTile, kLeastKeys = kTile, kLeastFeatures = 16;

std::atomic<float> leniency{1};

}  // namespace

void scale_guard(float factor) { leniency = factor; }

bool repays_rounding(const Problem& problem, const Sequence& sequence) {
  return sequence.queries >= kLeastQueries && sequence.keys >= kLeastKeys &&
         std::min(problem.features(), problem.value_features()) >= kLeastFeatures;
}

Guard::Guard(const Problem& problem)
    : problem_(problem),
      tolerance_((problem.precision == Precision::kLow ? kLowTolerance : kHighTolerance) *
                 leniency),
      heads_(scratch_.take<Head>(sequence_count(problem) * problem.heads())),
      // Each packed sequence may end in a strip that is not full.
      strips_of_batch_entry_(problem.queries() / kTile +
                             (problem.query_starts ? sequence_count(problem) : 1)),
      evidence_(scratch_.take<Evidence>(problem.query.size[0] * problem.heads() *
                                        strips_of_batch_entry_)) {
  const float budget = tolerance_ * kFirstBudget;
  for (Index n = 0; n < sequence_count(problem); ++n) {
    const Head head{repays_rounding(problem, sequence_at(problem, n)) ? budget : 0, true};
    std::fill_n(heads_ + n * problem.heads(), problem.heads(), head);
  }
}

Evidence* Guard::evidence_of(const Sequence& sequence, Index head) const {
  const Index earlier = problem_.query_starts ? sequence.query_start / kTile + sequence.index : 0;
  return evidence_ + (sequence.batch * problem_.heads() + head) * strips_of_batch_entry_ + earlier;
}

void Guard::report(const Strip& strip, const Evidence& evidence) const {
  evidence_of(strip.sequence, strip.first_head)[strip.first_row / kTile] = evidence;
}

bool Guard::is_cleared(const Sequence& sequence, Index head) const {
  const Evidence* const strips = evidence_of(sequence, head);
  Evidence all;
  for (Index n = 0; n < ceil_div(sequence.queries, kTile); ++n) {
    all = {all.output + strips[n].output, all.expected + strips[n].expected,
           std::max(all.worst_expected, strips[n].worst_expected),
           all.squared_expected + strips[n].squared_expected,
           all.witnessed + strips[n].witnessed,
           all.witnessed_expected + strips[n].witnessed_expected};
  }
  if (all.expected == 0) return true;  // nothing was rounded
  // Roundings that agree, as those of repeated keys do, show in the witnesses.
  const double excess =
      all.witnessed <= all.witnessed_expected ? 1 : all.witnessed / all.witnessed_expected;
  const double error = std::sqrt(excess * (all.expected + 2 * kSurprise * all.worst_expected +
                                           2 * std::sqrt(kSurprise * all.squared_expected)));
  if (std::getenv("GUARD"))
    std::printf("G %g %g %g %g\n", std::sqrt(all.expected / all.output),
                std::sqrt(all.worst_expected / all.output),
                std::sqrt(all.witnessed / all.witnessed_expected), error / std::sqrt(all.output)),
        std::fflush(stdout);
  return error <= tolerance_ * std::sqrt(all.output);
}

bool Guard::needs_another_pass() {
  bool any_is_pending = false;
  for (Index n = 0; n < sequence_count(problem_); ++n) {
    const Sequence sequence = sequence_at(problem_, n);
    for (Index h = 0; h < problem_.heads(); ++h) {
      Head& head = heads_[n * problem_.heads() + h];
      head.is_pending = head.is_pending && head.budget > 0 && !is_cleared(sequence, h);
      const float finer = head.budget / kSecondDivisor;
      head.budget = finer >= kLeastBudget && std::isfinite(finer) ? finer : 0;
      any_is_pending |= head.is_pending;
    }
  }
  return any_is_pending;
}

}  // namespace fasterattn

// Keeps the promise of `Problem::precision`, for each head of each sequence. A pass with rounded
// products leaves evidence of its error. Each head that this does not clear is then run again, with
// finer rounding or with none. No verdict depends on the threads or on other sequences.
#pragma once

#include <atomic>

#include "plan/strips.h"
#include "runtime/scratch.h"

namespace fasterattn {

// Squared norms, summed over some rows of one head.
struct Evidence {
  double output = 0;
  // Of a row's error, if all roundings are independent; and the largest and the squares of those.
  double expected = 0, worst_expected = 0, squared_expected = 0;
  // Of the few rows that were also computed with floats: their real error, and the expected.
  double witnessed = 0, witnessed_expected = 0;

  void include(const Evidence& other);
  // Whether the rows' error is all but certain to be within this share of their norm.
  bool shows_error_within(double tolerance) const;
};

class Guard {
 public:
  explicit Guard(const Problem& problem);

  // Whether this pass must compute the strip.
  bool is_wanted(const Strip& strip) const;
  // The most that the error of a score may deviate in this pass; 0 if nothing may be rounded.
  float budget(const Strip& strip) const { return head_of(strip).budget; }
  // For each strip that was computed with a budget. Any thread may call it.
  void report(const Strip& strip, const Evidence& evidence) const;

  // After a pass. False once every head is done.
  bool needs_another_pass();

 private:
  struct Head {
    float budget;
    bool is_done = false;
    // One strip was so far out that the head will be exact, and the rest of this pass can spare it.
    std::atomic<bool> is_hopeless{false};
  };

  Head& head_of(const Strip& strip) const {
    return heads_[strip.sequence.index * problem_.heads() + strip.first_head];
  }
  Evidence* evidence_of(const Sequence& sequence, Index head) const;
  bool is_cleared(const Sequence& sequence, Index head) const;

  const Problem& problem_;
  const float tolerance_;
  Scratch scratch_;
  Head* const heads_;
  const Index strips_of_batch_entry_;  // for one head, at most
  Evidence* const evidence_;
};

constexpr Index kLeastRoundedQueries = 3 * kTile;

// Whether rounding its operands takes less time than the cheaper products save.
bool repays_rounding(const Problem& problem, const Sequence& sequence);

// For tests: multiplies all that the guard allows, so that infinity turns it off.
void scale_guard(float factor);

}  // namespace fasterattn

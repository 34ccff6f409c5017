// Keeps the promise of `Problem::precision`, for each head of each sequence. A pass with rounded
// products leaves evidence of its error. Each head that this does not clear is then run again, with
// finer rounding or with none. Nothing here depends on the threads or on other sequences.
#pragma once

#include "plan/strips.h"
#include "runtime/scratch.h"

namespace fasterattn {

// Squared norms, over the rows of one strip.
struct Evidence {
  double output = 0;
  // Of the error, if all roundings are independent: the rows' sum, the largest, and the sum of their
  // squares.
  double expected = 0, worst_expected = 0, squared_expected = 0;
  // Of the few rows that were also computed with floats: their real error, and the expected.
  double witnessed = 0, witnessed_expected = 0;
};

class Guard {
 public:
  explicit Guard(const Problem& problem);

  // Whether this pass must compute the strip.
  bool is_pending(const Strip& strip) const { return heads_[place_of(strip)].is_pending; }
  // The most that the error of a score may deviate in this pass; 0 if nothing may be rounded.
  float budget(const Strip& strip) const { return heads_[place_of(strip)].budget; }
  // For each pending strip with a budget.
  void report(const Strip& strip, const Evidence& evidence) const;

  // After a pass. False once no head is pending.
  bool needs_another_pass();

 private:
  struct Head {
    float budget;
    bool is_pending;
  };

  Index place_of(const Strip& strip) const {
    return strip.sequence.index * problem_.heads() + strip.first_head;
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

// Whether rounding its operands takes less time than the cheaper products save.
bool repays_rounding(const Problem& problem, const Sequence& sequence);

// For tests: multiplies all that the guard allows, so that infinity turns it off.
void scale_guard(float factor);

}  // namespace fasterattn

// One build of the dense pass under a `precision`. build_plan.py compiles this file for each
// instruction set that has integer products, and names the result with FASTERATTN_BUILD, the only
// symbol that it exports.
#include "kernel/dense.h"
#include "kernel/entry_points.h"
#include "rounded/rounded_products.h"

namespace fasterattn {
namespace {

template <class Exp>
void guarded_forward(const Problem& problem, const Results& results) {
  const Visibility visibility(problem);
  Guard guard(problem);
  do {
    dense_forward<RoundedProducts<Exp>>(problem, results, visibility, guard);
    // The careful pass will do it all again.
    if (!problem.is_careful && problem.has_spoiled_sums && *problem.has_spoiled_sums) return;
  } while (guard.needs_another_pass());
}

void forward(const Problem& problem, const Results& results) {
  const bool is_coarse = problem.precision == Precision::kLow;
  (is_coarse ? guarded_forward<CoarseExp> : guarded_forward<FineExp>)(problem, results);
}

}  // namespace

extern const RoundedForward FASTERATTN_BUILD;
const RoundedForward FASTERATTN_BUILD = forward;

}  // namespace fasterattn

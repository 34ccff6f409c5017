// One build of the kernels. build_plan.py compiles this file once for each instruction set and
// precision, and names the result with FASTERATTN_BUILD, the only symbol that it exports.
#include "kernel/backward.h"
#include "kernel/dense.h"
#include "kernel/entry_points.h"
#include "kernel/top_k.h"
#include "kernel/weights.h"

namespace fasterattn {
namespace {

void forward(const Problem& problem, const Results& results) {
  if (problem.top_k) return run_row_pass<TopKWorker>(problem, results);
  dense_forward(problem, results);
}

double saturate(int threads, Index steps) {
  constexpr int kChains = kProductRows * kProductVectors;
  const auto spin = [steps](Index) {
    volatile Real opaque = 0;  // keeps the compiler from working out or merging the chains
    Vec sums[kChains];
    FASTERATTN_UNROLL
    for (int n = 0; n < kChains; ++n) sums[n] = splat(opaque);
    for (Index step = 0; step < steps; ++step) {
      const Vec operand = splat(opaque);
      FASTERATTN_UNROLL
      for (int n = 0; n < kChains; ++n) sums[n] = product_step(operand, operand, sums[n]);
    }
    FASTERATTN_UNROLL
    for (int n = 0; n < kChains; ++n) opaque = reduce<Sum>(sums[n]);
  };
  run_tasks(threads, threads, [&] { return spin; });
  return 2.0 * kPack * kLanes * kChains * threads * static_cast<double>(steps);
}

}  // namespace

extern const Kernels FASTERATTN_BUILD;
const Kernels FASTERATTN_BUILD = {forward, run_row_pass<WeightsWorker>, backward, saturate};

}  // namespace fasterattn

// One build of the kernels. build_plan.py compiles this file once for each instruction set and
// precision, and names the result with FASTERATTN_BUILD, the only symbol that it exports.
#include "kernel/backward.h"
#include "kernel/dense.h"
#include "kernel/entry_points.h"
#include "kernel/listed_backward.h"
#include "kernel/sparse_forward.h"
#include "kernel/top_k_indices.h"
#include "kernel/weights.h"

namespace fasterattn {
namespace {

void forward(const Problem& problem, const Results& results, MakeScreen make_screen) {
  if (problem.index_block_size) return run_row_pass<IndexedWorker>(problem, results, nullptr);
  if (problem.top_k) return run_row_pass<TopKWorker>(problem, results, make_screen);
  dense_forward<FloatProducts>(problem, results, Visibility(problem));
}

void top_k_indices(const Problem& problem, const Results& results, MakeScreen make_screen) {
  if (problem.index_block_size) {
    return run_row_pass<TopKIndicesWorker<IndexChooser<true>>>(problem, results, nullptr);
  }
  run_row_pass<TopKIndicesWorker<TopKChooser>>(problem, results, make_screen);
}

void weights(const Problem& problem, const Results& results) {
  if (problem.index_block_size) return run_row_pass<ListedWeightsWorker>(problem, results, nullptr);
  run_row_pass<WeightsWorker>(problem, results, nullptr);
}

void backward(const Problem& problem, const Results& results, const Gradients& gradients) {
  const bool has_saved_keys = problem.top_k && SavedKeys::room(results.statistics);
  if (problem.index_block_size || has_saved_keys) listed_backward(problem, results, gradients);
  if (!problem.index_block_size) tiled_backward(problem, results, gradients);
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
const Kernels FASTERATTN_BUILD = {forward, top_k_indices, weights, backward, saturate};

}  // namespace fasterattn

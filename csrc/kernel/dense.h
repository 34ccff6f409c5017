// The dense forward pass: each strip walks its visible tiles, and `Products` adds each of them to
// its running softmax.
#pragma once

#include "kernel/faint_tiles.h"
#include "kernel/float_products.h"
#include "plan/schedule.h"
#include "runtime/parallel.h"

namespace fasterattn {
namespace {

// A block's own rows should take no more of a second-level cache than this.
constexpr Index kBlockBytes = 256 << 10;

inline BlockShape block_that_fits(Index reals_per_row) {
  const Index strips = kBlockBytes / (kTile * sizeof(Real) * larger<Index>(reals_per_row, 1));
  return {static_cast<int>(smaller<Index>(larger<Index>(strips, 2), kMostStrips)), kTile};
}

inline void write_output(const Problem& problem, const Results& results, const Strip& strip,
                         const RunningSoftmax& softmax) {
  const Real keep_scale = Dropout::keep_scale(problem);
  report_unless_finite(problem, softmax.sums, strip.rows(), problem.value_features());
  strip.for_each_row([&](int r, Index head, Index row) {
    const Real factor =
        finish_row(problem, results, strip, head, row, {softmax.row_max[r], softmax.row_sum[r]});
    store_row(softmax.sums[r], factor * keep_scale, problem.value_features(), results.output.dtype,
              query_row(results.output, strip, head, row));
  });
}

template <class Products>
class DenseWorker {
 public:
  // If the schedule splits the keys, each strip of each task leaves its softmax in `pieces`.
  template <class... ForProducts>
  DenseWorker(const Problem& problem, const Results& results, const Visibility& visibility,
              const ForwardSchedule& schedule, const RunningSoftmax& pieces,
              const ForProducts&... for_products)
      : problem_(problem),
        results_(results),
        visibility_(visibility),
        schedule_(schedule),
        shape_(schedule.shape()),
        softmaxes_(schedule.splits_keys()
                       ? pieces
                       : RunningSoftmax::take(scratch_, shape_.strips, shape_.rows,
                                              problem.value_features())),
        products_(problem, shape_, scratch_, prefetcher_, for_products...) {}

  void operator()(Index task) {
    Block block;
    schedule_.describe(task, block);
    const bool whole = !schedule_.splits_keys();
    const auto softmax = [&](int s) {
      return softmaxes_.nth(whole ? s : task * shape_.strips + s, shape_.rows);
    };
    products_.start(block);
    for (int s = 0; s < block.count; ++s) {
      softmax(s).reset(block.strips[s].rows(), problem_.value_features());
    }
    // Faint tiles come last, when the rows' maxima can show that they add nothing.
    bool met_faint = false, is_second_walk = false;
    RowBounds bounds[kMostStrips];
    const auto is_wanted = [&](int s, const VisibleTile& tile) {
      if (!faint_.is_faint(block.strips[s], tile)) return !is_second_walk;
      met_faint = true;
      return is_second_walk && !faint_.adds_nothing(block.strips[s], tile, bounds[s]);
    };
    while (true) {
      walk_tiles(
          problem_, visibility_, block,
          [&](const Strip& strip, Index column) {
            products_.enter(block, strip, column);
            prefetch_past(strip, column, block, task);
          },
          [&](int s, const VisibleTile& tile, TileBits& bits) {
            products_.add(s, block.strips[s], tile, bits, softmax(s));
          },
          [](Index) {}, is_wanted);
      if (!met_faint || std::exchange(is_second_walk, true)) break;
      for (int s = 0; s < block.count; ++s) {
        bounds[s] = RowBounds::of(products_.queries(s), softmax(s).row_max, block.strips[s].rows(),
                                  problem_.features());
      }
    }
    for (int s = 0; s < block.count && whole; ++s) {
      products_.finish(s, block.strips[s], softmax(s));
      write_output(problem_, results_, block.strips[s], softmax(s));
    }
  }

 private:
  // Threads take runs of tasks, so the next one is likely to be this worker's.
  void prefetch_past(const Strip& entered, Index column, const Block& block, Index task) {
    if (!prefetcher_.worthwhile()) return;
    if (products_.fetches_as_it_goes()) {
      if (&entered != block.strips) return;
      prefetcher_.next_keys.start(problem_.key, entered, block.count, column + 1);
      return prefetcher_.next_values.start(problem_.value, entered, block.count, column + 1);
    }
    prefetcher_.drop_requests();
    const auto request_tile = [&](const Strip& strip, Index tile_column) {
      prefetcher_.request_keys(problem_.key, strip, tile_column);
      prefetcher_.request_keys(problem_.value, strip, tile_column);
    };
    if (column + 1 < block.columns.end) request_tile(entered, column + 1);
    if (column + 2 == block.columns.end || block.columns.end == 1) {
      for (int s = 0; s < block.count; ++s)
        prefetcher_.request_rows(results_.output, block.strips[s]);
    }
    if (column + 1 == block.columns.end && task + 1 < schedule_.tasks()) {
      Block next;
      schedule_.describe(task + 1, next);
      request_tile(next.strips[0], next.columns.first);
      for (int s = 0; s < next.count; ++s) prefetcher_.request_rows(problem_.query, next.strips[s]);
    }
  }

  const Problem& problem_;
  const Results& results_;
  const Visibility& visibility_;
  const ForwardSchedule& schedule_;
  const BlockShape shape_;
  Scratch scratch_;
  Prefetcher prefetcher_{problem_};
  const RunningSoftmax softmaxes_;
  FaintTiles faint_{problem_, scratch_};
  Products products_;
};

template <class Products, class... ForProducts>
void dense_forward(const Problem& problem, const Results& results, const Visibility& visibility,
                   const ForProducts&... for_products) {
  const Index width = problem.value_features();
  const ForwardSchedule schedule(
      problem, block_that_fits((problem.features() + width) / Products::kBlockStretch),
      Products::kMixesKeyHeads ? Freedom::kSplitKeysAndMixHeads : Freedom::kSplitKeys);
  const int threads = useful_threads(problem);
  const int strips = schedule.shape().strips, rows = schedule.shape().rows;
  Scratch scratch;
  const RunningSoftmax pieces =
      schedule.splits_keys() ? RunningSoftmax::take(scratch, schedule.tasks() * strips, rows, width)
                             : RunningSoftmax{};
  run_tasks(threads, schedule.tasks(), [&] {
    return DenseWorker<Products>(problem, results, visibility, schedule, pieces, for_products...);
  });
  if (!schedule.splits_keys()) return;

  const auto merge_pieces = [&](Index strip) {
    const auto [first, count, s] =
        schedule.pieces_of(strip / problem.key_heads(), strip % problem.key_heads());
    Block block;
    schedule.describe(first, block);
    const RunningSoftmax merged = pieces.nth(first * strips + s, rows);
    for (Index n = 1; n < count; ++n) {
      merged.merge(pieces.nth((first + n) * strips + s, rows), block.strips[s].rows(), width);
    }
    write_output(problem, results, block.strips[s], merged);
  };
  run_tasks(threads, sequence_count(problem) * problem.key_heads(), [&] { return merge_pieces; });
}

}  // namespace
}  // namespace fasterattn

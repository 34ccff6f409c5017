// The dense forward pass: for each visible tile, score, update the softmax, add the values.
#pragma once

#include "kernel/careful_sums.h"
#include "kernel/dropout.h"
#include "kernel/faint_tiles.h"
#include "kernel/scores.h"
#include "kernel/softmax.h"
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

class DenseWorker {
 public:
  // If the schedule splits the keys, each task leaves its softmax in its entry of `pieces`.
  DenseWorker(const Problem& problem, const Results& results, const Visibility& visibility,
              const ForwardSchedule& schedule, const RunningSoftmax& pieces)
      : problem_(problem),
        results_(results),
        visibility_(visibility),
        schedule_(schedule),
        shape_(schedule.shape()),
        softmaxes_(schedule.splits_keys()
                       ? pieces
                       : RunningSoftmax::take(scratch_, shape_.strips, shape_.rows,
                                              problem.value_features())),
        scorer_(problem, scratch_, prefetcher_),
        values_(scratch_, problem.value_features()),
        weights_(take_matrix(scratch_, shape_.rows, kTile)) {
    for (int s = 0; s < shape_.strips; ++s)
      queries_[s] = {scratch_, shape_.rows, problem.features()};
  }

  void operator()(Index task) {
    Block block;
    schedule_.describe(task, block);
    const bool whole = !schedule_.splits_keys();
    const auto softmax = [&](int s) { return softmaxes_.nth(whole ? s : task, shape_.rows); };
    for (int s = 0; s < block.count; ++s) {
      queries_[s].load(problem_.query, block.strips[s]);
      dropouts_[s].start(problem_, block.strips[s]);
      softmax(s).reset(block.strips[s].rows(), problem_.value_features());
    }
    const Strip& first = block.strips[0];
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
          [&](Index column) {
            const KeyRows values = tile_rows(problem_.value, first, column);
            scorer_.enter(first, column, values);
            values_.load(values, block.count == 1 && first.rows() <= kProductRows);
            prefetch_past(column, block, task);
          },
          [&](int s, const VisibleTile& tile, TileBits& bits) {
            scorer_.score(block.strips[s], queries_[s], tile, bits, weights_);
            if (problem_.is_careful) clear_hidden_bits(weights_, bits);
            accumulate(softmax(s), dropouts_[s], tile.column * kTile, bits);
          },
          [](Index) {}, is_wanted);
      if (!met_faint || std::exchange(is_second_walk, true)) break;
      for (int s = 0; s < block.count; ++s) {
        bounds[s] = RowBounds::of(queries_[s].plain(), softmax(s).row_max, block.strips[s].rows(),
                                  problem_.features());
      }
    }
    for (int s = 0; s < block.count && whole; ++s) {
      write_output(problem_, results_, block.strips[s], softmax(s));
    }
  }

 private:
  // Threads take runs of tasks, so the next one is likely to be this worker's.
  void prefetch_past(Index column, const Block& block, Index task) {
    if (!prefetcher_.worthwhile()) return;
    const auto request_tile = [&](const Strip& strip, Index tile_column) {
      prefetcher_.request_keys(problem_.key, strip, tile_column);
      prefetcher_.request_keys(problem_.value, strip, tile_column);
    };
    if (column + 1 < block.columns.end && !scorer_.fetches_as_it_goes()) {
      request_tile(block.strips[0], column + 1);
    }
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

  void accumulate(const RunningSoftmax& softmax, const Dropout& dropout, Index first_key,
                  const TileBits& bits) {
    Real rescale[kTile];
    // Short sequences, and the ends of others, would otherwise exponentiate mostly hidden keys.
    const std::uint64_t seen = bits.full ? kAllKeys : bits.any_of(0, bits.count);
    if (seen >> kTile / 4 == 0) {
      softmax.update<kTile / 4>(weights_, bits.count, rescale);
    } else if (seen >> kTile / 2 == 0) {
      softmax.update<kTile / 2>(weights_, bits.count, rescale);
    } else {
      softmax.update<kTile>(weights_, bits.count, rescale);
    }
    for (int r = 0; r < bits.count && problem_.dropout_p != 0; ++r) {
      dropout.apply_to_operand(r, first_key, weights_[r]);
    }
    sums_.add<Update::kRescale>(as_is(weights_), values_.rows(), problem_.value_features(), bits,
                                softmax.sums, prefetcher_, rescale);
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
  const CarefulSums sums_{problem_, scratch_, problem_.value_features()};
  Scorer scorer_;
  StackedTile values_;
  const Matrix weights_;
  StripRows queries_[kMostStrips];
  Dropout dropouts_[kMostStrips];
};

inline void dense_forward(const Problem& problem, const Results& results) {
  const Index width = problem.value_features();
  const Visibility visibility(problem);
  const ForwardSchedule schedule(problem, block_that_fits(problem.features() + width), true);
  const int threads = useful_threads(problem), rows = schedule.shape().rows;
  Scratch scratch;
  const RunningSoftmax pieces = schedule.splits_keys()
                                    ? RunningSoftmax::take(scratch, schedule.tasks(), rows, width)
                                    : RunningSoftmax{};
  run_tasks(threads, schedule.tasks(),
            [&] { return DenseWorker(problem, results, visibility, schedule, pieces); });
  if (!schedule.splits_keys()) return;

  const auto merge_pieces = [&](Index strip) {
    const auto [first, count] =
        schedule.pieces_of(strip / problem.key_heads(), strip % problem.key_heads());
    Block block;
    schedule.describe(first, block);
    const RunningSoftmax merged = pieces.nth(first, rows);
    for (Index n = 1; n < count; ++n) {
      merged.merge(pieces.nth(first + n, rows), block.strips[0].rows(), width);
    }
    write_output(problem, results, block.strips[0], merged);
  };
  run_tasks(threads, sequence_count(problem) * problem.key_heads(), [&] { return merge_pieces; });
}

}  // namespace
}  // namespace fasterattn

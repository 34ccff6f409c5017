// The frame of a pass that needs all of a query's scores at once, as top-k and the weights do.
#pragma once

#include "kernel/entry_points.h"
#include "kernel/scores.h"
#include "kernel/selection.h"
#include "plan/schedule.h"
#include "runtime/parallel.h"

namespace fasterattn {
namespace {

// What the workers of one call share.
struct RowPass {
  const Problem& problem;
  const Results& results;
  const MakeScreen make_screen;
  const Visibility visibility{problem};
  const ForwardSchedule schedule{problem, {1, kTile, true}, Freedom::kNone};
};

// Scores the strip of one task against all of its visible tiles.
class StripScores {
 public:
  StripScores(const RowPass& pass, Scratch& scratch)
      : pass_(pass),
        scorer_(pass.problem, scratch, prefetcher_),
        queries_(scratch, pass.schedule.shape().rows, pass.problem.features()),
        scores_{scratch.take<Real>(most_scores(pass)), 0},
        columns_(scratch.take<Index>(ceil_div(pass.problem.keys(), kTile))) {}

  const Strip& start(Index task) {
    pass_.schedule.describe(task, block_);
    queries_.load(pass_.problem.query, block_.strips[0]);
    scores_.stride = stride_for(block_.strips[0].sequence.columns() * kTile);
    return block_.strips[0];
  }

  void compute() {
    const Strip& strip = block_.strips[0];
    tiles_ = 0;
    walk_tiles(
        pass_.problem, pass_.visibility, block_,
        [&](const Strip&, Index column) {
          scorer_.enter(strip, column);
          if (!scorer_.fetches_as_it_goes()) {
            prefetcher_.request_keys(pass_.problem.key, strip, column + 1);
          } else if (prefetcher_.worthwhile()) {
            prefetcher_.next_keys.start(pass_.problem.key, strip, 1, column + 1);
          }
        },
        [&](int, const VisibleTile& tile, const TileBits& bits) {
          scorer_.score(strip, queries_, tile, bits,
                        {scores_.data + tiles_ * kTile, scores_.stride});
        },
        [&](Index column) { columns_[tiles_++] = column; });
  }

  const Block& block() const { return block_; }
  const StripRows& queries() const { return queries_; }
  ScoreRow row(int r) const { return {scores_[r], columns_, tiles_}; }

 private:
  // Of any one sequence, with the padding of its rows.
  static Index most_scores(const RowPass& pass) {
    const Index keys = pass.problem.keys(), rows = pass.schedule.shape().rows;
    return smaller(rows * keys, larger(kMostScores, kFewestWholeRows * keys)) + rows * 2 * kTile;
  }

  const RowPass& pass_;
  Prefetcher prefetcher_{pass_.problem};
  Scorer scorer_;
  StripRows queries_;
  Matrix scores_;
  Index* const columns_;
  Index tiles_ = 0;
  Block block_;
};

template <class Worker>
void run_row_pass(const Problem& problem, const Results& results, MakeScreen make_screen) {
  const RowPass pass{problem, results, make_screen};
  run_tasks(useful_threads(problem), pass.schedule.tasks(), [&] { return Worker(pass); });
}

}  // namespace
}  // namespace fasterattn

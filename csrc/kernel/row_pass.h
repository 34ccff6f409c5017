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
  const ForwardSchedule schedule{problem, {1, strip_rows(problem)}, false};

  // Fewer rows repay transposing the keys less well, but bound each thread's scratch.
  static int strip_rows(const Problem& problem) {
    constexpr Index kMostScores = 2 << 20;
    int rows = kTile;
    while (rows > 8 && rows * problem.keys() > kMostScores) rows /= 2;
    return rows;
  }
};

// Scores the strip of one task against all of its visible tiles.
class StripScores {
 public:
  StripScores(const RowPass& pass, Scratch& scratch)
      : pass_(pass),
        scorer_(pass.problem, scratch, prefetcher_),
        queries_(scratch, pass.schedule.shape().rows, pass.problem.features()),
        scores_(
            take_matrix(scratch, pass.schedule.shape().rows, round_up(pass.problem.keys(), kTile))),
        columns_(scratch.take<Index>(ceil_div(pass.problem.keys(), kTile))) {}

  const Strip& start(Index task) {
    pass_.schedule.describe(task, block_);
    queries_.load(pass_.problem.query, block_.strips[0]);
    return block_.strips[0];
  }

  void compute() {
    const Strip& strip = block_.strips[0];
    tiles_ = 0;
    walk_tiles(
        pass_.problem, pass_.visibility, block_,
        [&](Index column) {
          scorer_.enter(strip, column);
          prefetcher_.request_keys(pass_.problem.key, strip, column + 1);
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
  const RowPass& pass_;
  Prefetcher prefetcher_{pass_.problem};
  Scorer scorer_;
  StripRows queries_;
  const Matrix scores_;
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

// The passes that need all of a query's scores at once: top-k attention, and the weights.
#pragma once

#include "kernel/dropout.h"
#include "kernel/scores.h"
#include "kernel/selection.h"
#include "kernel/softmax.h"
#include "kernel/sparse_products.h"
#include "parallel.h"
#include "schedule.h"

namespace fasterattn {
namespace {

// What the workers of one call share.
struct RowPass {
  const Problem& problem;
  const Results& results;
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
        scorer_(pass.problem, scratch, lookahead_),
        queries_(scratch, pass.schedule.shape().rows, pass.problem.features()),
        scores_(
            take_matrix(scratch, pass.schedule.shape().rows, round_up(pass.problem.keys(), kTile))),
        columns_(scratch.take<Index>(ceil_div(pass.problem.keys(), kTile))) {}

  const Strip& compute(Index task) {
    pass_.schedule.describe(task, block_);
    const Strip& strip = block_.strips[0];
    queries_.load(pass_.problem.query, strip);
    tiles_ = 0;
    walk_tiles(
        pass_.problem, pass_.visibility, block_,
        [&](Index column) {
          scorer_.enter(strip, column);
          lookahead_.want_keys(pass_.problem.key, strip, column + 1);
        },
        [&](int, const VisibleTile& tile, const TileBits& bits) {
          scorer_.score(strip, queries_, tile, bits,
                        {scores_.data + tiles_ * kTile, scores_.stride});
        },
        [&](Index column) { columns_[tiles_++] = column; });
    return strip;
  }

  ScoreRow row(int r) const { return {scores_[r], columns_, tiles_}; }

 private:
  const RowPass& pass_;
  Lookahead lookahead_{pass_.problem};
  Scorer scorer_;
  StripRows queries_;
  const Matrix scores_;
  Index* const columns_;
  Index tiles_ = 0;
  Block block_;
};

class TopKWorker {
 public:
  explicit TopKWorker(const RowPass& pass)
      : problem_(pass.problem),
        results_(pass.results),
        scores_(pass, scratch_),
        selector_(scratch_, problem_.keys(), problem_.top_k),
        sum_(take_matrix(scratch_, 1, problem_.value_features()).data) {}

  void operator()(Index task) {
    const Strip& strip = scores_.compute(task);
    const KeyRows values = key_rows(problem_.value, strip, 0, strip.sequence.keys);
    dropout_.start(problem_, strip);
    strip.for_each_row([&](int r, Index head, Index row) {
      const KeptKeys& kept = selector_.select(scores_.row(r));
      const RowStatistics statistics = exponentiate_row(kept.scores, kept.count, kept.threshold);
      if (problem_.dropout_p != 0) drop(r, kept);
      with_operand_type(values.dtype, [&](auto element) {
        gathered_sum<decltype(element)>(kept.scores, kept.keys, kept.count, values, sum_);
      });
      const Real factor = finish_row(problem_, results_, strip, head, row, statistics);
      store_row(sum_, factor * Dropout::keep_scale(problem_), values.width, results_.output.dtype,
                query_row(results_.output, strip, head, row));
    });
  }

 private:
  void drop(int r, const KeptKeys& kept) const {
    for (Index at = 0; at < kept.count; at += kLanes) {
      store(kept.scores + at,
            dropout_.keeps(r, load_words(kept.keys + at)) ? load(kept.scores + at) : Vec{});
    }
  }

  const Problem& problem_;
  const Results& results_;
  Scratch scratch_;
  StripScores scores_;
  Selector selector_;
  Real* const sum_;
  Dropout dropout_;
};

class WeightsWorker {
 public:
  explicit WeightsWorker(const RowPass& pass)
      : problem_(pass.problem),
        results_(pass.results),
        scores_(pass, scratch_),
        selector_(scratch_, problem_.top_k ? problem_.keys() : 0, problem_.top_k) {}

  void operator()(Index task) {
    const Strip& strip = scores_.compute(task);
    const View& weights = results_.output;
    strip.for_each_row([&](int r, Index head, Index row) {
      const ScoreRow scores = scores_.row(r);
      const Real threshold = problem_.top_k ? selector_.select(scores).threshold : kLowest;
      const Real factor =
          finish_row(problem_, results_, strip, head, row,
                     exponentiate_row(scores.scores, scores.tiles * kTile, threshold));
      for (Index column = 0, tile = 0; column < strip.sequence.columns(); ++column) {
        const bool visible = tile < scores.tiles && scores.columns[tile] == column;
        store_row(scores.scores + tile * kTile, visible ? factor : 0,
                  strip.sequence.keys_in(column), weights.dtype,
                  weights.at(strip.sequence.batch, head, row, column * kTile));
        tile += visible;
      }
    });
  }

 private:
  const Problem& problem_;
  const Results& results_;
  Scratch scratch_;
  StripScores scores_;
  Selector selector_;
};

template <class Worker>
void run_row_pass(const Problem& problem, const Results& results) {
  const RowPass pass{problem, results};
  run_tasks(useful_threads(problem), pass.schedule.tasks(), [&] { return Worker(pass); });
}

}  // namespace
}  // namespace fasterattn

// The pass that writes the weights [B, H, L, S], dense, top-k or of listed keys, before any
// dropout.
#pragma once

#include "kernel/key_choice.h"
#include "kernel/softmax.h"

namespace fasterattn {
namespace {

class WeightsWorker {
 public:
  explicit WeightsWorker(const RowPass& pass)
      : problem_(pass.problem),
        results_(pass.results),
        scores_(pass, scratch_),
        selector_(scratch_, problem_.top_k ? problem_.keys() : 0, problem_.top_k) {}

  void operator()(Index task) {
    const Strip& strip = scores_.start(task);
    scores_.compute();
    const View& weights = results_.output;
    strip.for_each_row([&](int r, Index head, Index row) {
      const ScoreRow scores = scores_.row(r);
      const Real threshold = problem_.top_k ? selector_.threshold(scores) : kLowest;
      const Real factor = finish_row(problem_, results_, strip, head, row,
                                     exponentiate_row(scores.scores, scores.length(), threshold));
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

class ListedWeightsWorker {
 public:
  explicit ListedWeightsWorker(const RowPass& pass)
      : problem_(pass.problem),
        results_(pass.results),
        chooser_(pass, scratch_),
        whole_row_(take_matrix(scratch_, 1, problem_.keys()).data) {}

  void operator()(Index task) {
    const Strip& strip = chooser_.start(task);
    strip.for_each_row([&](int r, Index head, Index row) {
      const KeyList& kept = chooser_.choose(r, head, row);
      const Real factor = finish_row(problem_, results_, strip, head, row,
                                     exponentiate_row(kept.scores, kept.count, kept.threshold));
      fill(whole_row_, problem_.keys(), 0);
      for (Index n = 0; n < kept.count; ++n) whole_row_[kept.keys[n]] = kept.scores[n];
      store_row(whole_row_, factor, problem_.keys(), results_.output.dtype,
                query_row(results_.output, strip, head, row));
    });
  }

 private:
  const Problem& problem_;
  const Results& results_;
  Scratch scratch_;
  IndexChooser<false> chooser_;
  Real* const whole_row_;
};

}  // namespace
}  // namespace fasterattn

// The first step of a sparse pass: for each row, the list of keys to attend to, with their scores.
// The two choosers have the same methods. Rows are asked for in order.
#pragma once

#include "kernel/listed_keys.h"
#include "kernel/row_pass.h"

namespace fasterattn {
namespace {

// The top k of all visible keys, by rising key. It scores only what the screen lets through, if
// that serves, and whole tiles otherwise. Both give each score the same bits.
class TopKChooser {
 public:
  TopKChooser(const RowPass& pass, Scratch& scratch)
      : problem_(pass.problem),
        screen_(pass.make_screen ? pass.make_screen(problem_, pass.visibility) : nullptr),
        scores_(pass, scratch),
        selector_(scratch, problem_.keys(), problem_.top_k),
        kept_(scratch, problem_.keys()) {}

  const Strip& start(Index task) {
    const Strip& strip = scores_.start(task);
    is_screening_ = screen_ && screen_->start(scores_.block());
    if (!is_screening_) scores_.compute();
    return strip;
  }

  KeyList& choose(int r, Index, Index) {
    if (is_screening_ && !choose_by_screen(r)) {
      is_screening_ = false;
      scores_.compute();
    }
    if (!is_screening_) selector_.list_best(scores_.row(r), kept_);
    return kept_;
  }

  // Whether `kept` keys are so many that a row is better served by whole tiles, for which it has
  // `whole_row` and `threshold`. The screen gives up before a row keeps as many.
  bool is_crowded(Index kept) const {
    return !is_screening_ && scores_.block().strips[0].rows() > kFewRows &&
           kept * kLeastKeysForEachListed > scores_.row(0).length();
  }

  ScoreRow whole_row(int r) const { return scores_.row(r); }
  Real threshold(int r) { return selector_.threshold(scores_.row(r)); }
  Index kept_by(int r, Real threshold) const {
    return ThresholdSearch::count_from(scores_.row(r).scores, scores_.row(r).length(), threshold);
  }

 private:
  bool choose_by_screen(int r) {
    const Strip& strip = scores_.block().strips[0];
    const KeyRows keys = key_rows(problem_.key, strip, 0, strip.sequence.keys);
    do {
      const Index count = screen_->list_candidates(r, kept_.keys);
      if (count < 0) return false;
      pad_keys(kept_.keys, count);
      with_stored_type(keys.dtype, [&](auto element) {
        gathered_dots_as_in_tiles<decltype(element)>(scores_.queries().operand()[r], kept_.keys,
                                                     count, keys, static_cast<Real>(problem_.scale),
                                                     kept_.scores);
      });
      kept_.end_at(count);
      selector_.keep_best(kept_);
      // Keys that were never scored may lie anywhere under the k-th.
      kept_.threshold = kept_.count < problem_.top_k ? kLowest : kept_.least_score();
    } while (!screen_->proves(static_cast<float>(kept_.threshold)));
    return true;
  }

  const Problem& problem_;
  const std::unique_ptr<Screen> screen_;
  StripScores scores_;
  Selector selector_;
  KeyList kept_;
  bool is_screening_ = false;
};

// The visible keys that the indices list, or the top k of those.
template <bool kRising>
class IndexChooser {
 public:
  IndexChooser(const RowPass& pass, Scratch& scratch)
      : pass_(pass),
        problem_(pass.problem),
        reader_(problem_, scratch),
        queries_(take_matrix(scratch, pass.schedule.shape().rows, problem_.features())),
        selector_(scratch, IndexReader::most_keys(problem_), problem_.top_k),
        kept_(scratch, IndexReader::most_keys(problem_)) {}

  const Strip& start(Index task) {
    pass_.schedule.describe(task, block_);
    load_strip(problem_.query, block_.strips[0], queries_);
    return block_.strips[0];
  }

  KeyList& choose(int r, Index head, Index row) {
    const Strip& strip = block_.strips[0];
    reader_.read(strip.sequence, head, row, kRising, kept_);
    score_list(problem_, strip, head, row, queries_[r], kept_.keys, kept_.count, kept_.scores);
    if (problem_.top_k) selector_.keep_best(kept_);
    return kept_;
  }

 private:
  const RowPass& pass_;
  const Problem& problem_;
  const IndexReader reader_;
  const Matrix queries_;
  const Selector selector_;
  KeyList kept_;
  Block block_;
};

}  // namespace
}  // namespace fasterattn

// The top-k forward pass: for each row, select the best keys, and sum only their values.
#pragma once

#include "kernel/dropout.h"
#include "kernel/row_pass.h"
#include "kernel/softmax.h"
#include "kernel/sparse_products.h"

namespace fasterattn {
namespace {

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

}  // namespace
}  // namespace fasterattn

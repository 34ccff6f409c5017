// The forward pass of top-k and of indices: choose each row's keys, then attend to those alone.
#pragma once

#include "kernel/careful_sums.h"
#include "kernel/dropout.h"
#include "kernel/key_choice.h"
#include "kernel/softmax.h"

namespace fasterattn {
namespace {

// Softmax over a list of keys, and the sum of their values.
class ListAttention {
 public:
  ListAttention(const RowPass& pass, Scratch& scratch)
      : problem_(pass.problem),
        results_(pass.results),
        sum_(take_matrix(scratch, 1, problem_.value_features()).data) {}

  void operator()(const Strip& strip, int r, Index head, Index row, const Dropout& dropout,
                  const KeyList& kept) const {
    const KeyRows values = key_rows(problem_.value, strip, 0, strip.sequence.keys);
    with_stored_type(values.dtype, [&](auto element) {
      using Element = decltype(element);
      for (Index n = 0; n < smaller(kRowsAhead, kept.count); ++n) {
        fetch_row(values, kept.keys[n]);
      }
      const RowStatistics statistics = exponentiate_row(kept.scores, kept.count, kept.threshold);
      for (Index at = 0; at < kept.count && problem_.dropout_p != 0; at += kLanes) {
        store(kept.scores + at,
              dropout.keeps(r, load_words(kept.keys + at)) ? load(kept.scores + at) : Vec{});
      }
      gathered_sum<Element>(kept.scores, kept.keys, kept.count, values, sum_);
      const Real factor = finish_row(problem_, results_, strip, head, row, statistics);
      store_row(sum_, factor * Dropout::keep_scale(problem_), values.width, results_.output.dtype,
                query_row(results_.output, strip, head, row));
    });
  }

 private:
  const Problem& problem_;
  const Results& results_;
  Real* const sum_;
};

class IndexedWorker {
 public:
  explicit IndexedWorker(const RowPass& pass)
      : problem_(pass.problem), chooser_(pass, scratch_), attend_(pass, scratch_) {}

  void operator()(Index task) {
    const Strip& strip = chooser_.start(task);
    dropout_.start(problem_, strip);
    strip.for_each_row([&](int r, Index head, Index row) {
      attend_(strip, r, head, row, dropout_, chooser_.choose(r, head, row));
    });
  }

 private:
  const Problem& problem_;
  Scratch scratch_;
  IndexChooser<false> chooser_;
  const ListAttention attend_;
  Dropout dropout_;
};

// A row that keeps much of what it sees, through a large k or through ties, is crowded. Its other
// keys get a weight of 0, and it takes the dense product with the values.
class TopKWorker {
 public:
  explicit TopKWorker(const RowPass& pass)
      : problem_(pass.problem),
        results_(pass.results),
        chooser_(pass, scratch_),
        attend_(pass, scratch_),
        values_(scratch_, problem_.value_features()),
        paired_weights_(scratch_, kTile),
        sums_(take_matrix(scratch_, pass.schedule.shape().rows, problem_.value_features())) {}

  void operator()(Index task) {
    const Strip& strip = chooser_.start(task);
    dropout_.start(problem_, strip);
    crowded_rows_ = 0;
    strip.for_each_row([&](int r, Index head, Index row) {
      const SavedKeys saved(results_.statistics, strip.sequence, head, row);
      Real threshold = kLowest;
      bool is_crowded = chooser_.is_crowded(problem_.top_k);
      // After a row that was crowded by ties, this one is counted before its keys are listed.
      if (is_crowded || crowded_rows_ << 1 >> r & 1) {
        threshold = chooser_.threshold(r);
        is_crowded = is_crowded || chooser_.is_crowded(chooser_.kept_by(r, threshold));
      }
      if (!is_crowded) {
        const KeyList& kept = chooser_.choose(r, head, row);
        threshold = kept.threshold;
        if (!chooser_.is_crowded(kept.count)) {
          saved.write(kept);
          return attend_(strip, r, head, row, dropout_, kept);
        }
      }
      saved.forgo();
      weigh_crowded_row(strip, r, head, row, threshold);
    });
    if (crowded_rows_) sum_crowded_rows(strip);
  }

 private:
  void weigh_crowded_row(const Strip& strip, int r, Index head, Index row, Real threshold) {
    const ScoreRow whole = chooser_.whole_row(r);
    for (Index tile = 0; tile < whole.tiles && problem_.is_careful; ++tile) {
      kept_[tile * kTile + r] = keys_that_reach(whole.scores + tile * kTile, threshold);
    }
    factors_[r] = finish_row(problem_, results_, strip, head, row,
                             exponentiate_row(whole.scores, whole.length(), threshold));
    for (Index tile = 0; tile < whole.tiles && problem_.dropout_p != 0; ++tile) {
      dropout_.apply(r, whole.columns[tile] * kTile, whole.scores + tile * kTile);
    }
    crowded_rows_ |= std::uint64_t{1} << r;
  }

  void sum_crowded_rows(const Strip& strip) {
    const Index width = problem_.value_features();
    const ScoreRow first = chooser_.whole_row(0);
    const Index stride = chooser_.whole_row(1).scores - first.scores;
    clear(sums_, strip.rows(), width);
    for (Index tile = 0; tile < first.tiles; ++tile) {
      const KeyRows values = tile_rows(problem_.value, strip, first.columns[tile]);
      if (tile + 1 < first.tiles) {
        prefetcher_.request_keys(problem_.value, strip, first.columns[tile + 1]);
      }
      TileBits bits{{}, strip.rows(), false};
      for (int r = 0; r < bits.count; ++r) {
        if (!(crowded_rows_ >> r & 1)) continue;
        bits.rows[r] = problem_.is_careful ? kept_[tile * kTile + r] : keys_before(values.count);
      }
      values_.load(values, false);
      const Matrix weights{first.scores + tile * kTile, stride};
      products_.add<Update::kAdd>(as_is(paired_weights_.along_rows(weights, bits.count)),
                                  values_.rows(), width, bits, sums_, prefetcher_);
    }
    strip.for_each_row([&](int r, Index head, Index row) {
      if (!(crowded_rows_ >> r & 1)) return;
      report_unless_finite(problem_, {sums_[r], 0}, 1, width);
      store_row(sums_[r], factors_[r] * Dropout::keep_scale(problem_), width, results_.output.dtype,
                query_row(results_.output, strip, head, row));
    });
  }

  const Problem& problem_;
  const Results& results_;
  Scratch scratch_;
  TopKChooser chooser_;
  const ListAttention attend_;
  Dropout dropout_;

  Prefetcher prefetcher_{problem_};
  StackedTile values_;
  const Pairs paired_weights_;
  const Matrix sums_;
  const CarefulSums products_{problem_, scratch_, problem_.value_features()};
  // In a careful pass, for each tile, the keys that each crowded row keeps.
  std::uint64_t* const kept_ =
      scratch_.take<std::uint64_t>(problem_.is_careful ? round_up(problem_.keys(), kTile) : 0);
  std::uint64_t crowded_rows_ = 0;
  Real factors_[kTile];
};

}  // namespace
}  // namespace fasterattn

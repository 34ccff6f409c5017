// What the dense pass does with a tile by default: score, update the softmax, add the values.
#pragma once

#include "kernel/careful_sums.h"
#include "kernel/dropout.h"
#include "kernel/scores.h"
#include "kernel/softmax.h"
#include "plan/schedule.h"

namespace fasterattn {
namespace {

class FloatProducts {
 public:
  static constexpr int kBlockStretch = 1;       // of the bytes that a block may take
  static constexpr bool kMixesKeyHeads = true;  // in one block

  FloatProducts(const Problem& problem, BlockShape shape, Scratch& scratch, Prefetcher& prefetcher)
      : problem_(problem),
        prefetcher_(prefetcher),
        sums_(problem, scratch, problem.value_features()),
        scorer_(problem, scratch, prefetcher),
        values_(scratch, problem.value_features()),
        weights_(take_matrix(scratch, shape.rows, kTile)) {
    for (int s = 0; s < shape.strips; ++s) queries_[s] = {scratch, shape.rows, problem.features()};
  }

  // Other products may drop strips from the block.
  void start(Block& block) {
    for (int s = 0; s < block.count; ++s) {
      queries_[s].load(problem_.query, block.strips[s]);
      dropouts_[s].start(problem_, block.strips[s]);
    }
  }

  // `first` is the first of the block's strips that read this column's keys.
  void enter(const Block& block, const Strip& first, Index column) {
    const KeyRows values = tile_rows(problem_.value, first, column);
    scorer_.enter(first, column);
    values_.load(values, block.count == 1 && first.rows() <= kProductRows);
  }

  // `strip` is the block's s-th, or its first rows.
  void add(int s, const Strip& strip, const VisibleTile& tile, TileBits& bits,
           const RunningSoftmax& softmax) {
    scorer_.score(strip, queries_[s], tile, bits, weights_);
    if (problem_.is_careful) clear_hidden_bits(weights_, bits);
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
      dropouts_[s].apply_to_operand(r, tile.column * kTile, weights_[r]);
    }
    const bool needs_care = problem_.is_careful && problem_.value.dtype != Dtype::kCodes;
    if (!kPaired && fetches_as_it_goes() && !needs_care) {
      return with_stored_type(problem_.value.dtype, [&](auto element) {
        with_constant<kFewRows>(bits.count, [&](auto rows) {
          sum_in_place<decltype(element), rows()>(weights_, values_.stored(), bits, softmax.sums,
                                                  rescale, prefetcher_.next_values);
        });
      });
    }
    sums_.add<Update::kRescale>(as_is(weights_), values_.rows(), problem_.value_features(), bits,
                                softmax.sums, prefetcher_, rescale);
  }

  // After the strip's last tile.
  void finish(int, const Strip&, const RunningSoftmax&) {}

  Matrix queries(int s) const { return queries_[s].plain(); }
  bool fetches_as_it_goes() const { return scorer_.fetches_as_it_goes(); }

 protected:
  const Problem& problem_;
  Prefetcher& prefetcher_;
  const CarefulSums sums_;
  Scorer scorer_;
  StackedTile values_;
  const Matrix weights_;

 private:
  StripRows queries_[kMostStrips];
  Dropout dropouts_[kMostStrips];
};

}  // namespace
}  // namespace fasterattn

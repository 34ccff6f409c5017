// The backward pass, dense and top-k. For each visible tile, with W the weights after dropout:
//
//   P  = exp(S - row_max) / row_sum   recomputed from the scores and the saved statistics
//   dS = W * (dO . V) - P * delta + P * dlse, where delta = dO . O
//   dV += W' dO      dK += dS' Q      dQ += dS K
//
// Top-k only clears the bits of the scores below each row's threshold. A tile with few bits left
// takes the sparse products. Rows whose keys were saved are left to listed_backward.h.
#pragma once

#include "kernel/dense.h"
#include "kernel/sparse_products.h"
#include "kernel/strip_gradient.h"

namespace fasterattn {
namespace {

class BackwardWorker {
 public:
  BackwardWorker(const Problem& problem, const Results& results, const Gradients& gradients,
                 const Visibility& visibility, const BackwardSchedule& schedule, Index round)
      : problem_(problem),
        results_(results),
        gradients_(gradients),
        visibility_(visibility),
        schedule_(schedule),
        round_(round) {
    for (int s = 0; s < schedule.shape().strips; ++s) strips_[s].allocate(problem, scratch_, rows_);
  }

  void operator()(Index task) {
    schedule_.for_each_block(round_, task, [&](const Block& block) { run(block); });
  }

 private:
  // Below one score in this many, visiting the kept keys one by one is faster than a dense product.
  static constexpr int kSparseRatio = 4;

  void run(Block block) {
    if (problem_.top_k) drop_saved_strips(block);
    for (int s = 0; s < block.count; ++s) strips_[s].started = false;
    walk_tiles(
        problem_, visibility_, block,
        [&](const Strip& strip, Index column) { enter(strip, column); },
        [&](int s, const VisibleTile& tile, TileBits& bits) {
          visit(block.strips[s], started(block, s), tile, bits);
        },
        [&](Index column) { leave(block.strips[0], column); },
        [&](int s, const VisibleTile& tile) {
          const Strip& strip = block.strips[s];
          return !faint_.is_faint(strip, tile) ||
                 !faint_.adds_nothing(strip, tile,
                                      started(block, s).bounds(problem_, strip.rows()));
        });
    for (int s = 0; s < block.count; ++s) {
      if (!strips_[s].started) continue;
      report_unless_finite(problem_, strips_[s].query_grads, block.strips[s].rows(), features_);
      block.strips[s].for_each_row([&](int r, Index head, Index row) {
        add_row(strips_[s].query_grads[r], scale_, features_,
                query_row<Real>(gradients_.query, block.strips[s], head, row));
      });
    }
  }

  StripGradient& started(const Block& block, int s) {
    if (strips_[s].started) return strips_[s];
    strips_[s].start(problem_, results_, gradients_, block.strips[s], outputs_);
    if (s + 1 < block.count) {
      for (const View* rows : {&problem_.query, &gradients_.output, &results_.output}) {
        prefetcher_.request_rows(*rows, block.strips[s + 1]);
      }
    }
    return strips_[s];
  }

  void drop_saved_strips(Block& block) const {
    const int count = std::exchange(block.count, 0);
    for (int s = 0; s < count; ++s) {
      if (unsaved_rows(results_, block.strips[s])) block.strips[block.count++] = block.strips[s];
    }
  }

  void enter(const Strip& strip, Index column) {
    scorer_.enter(strip, column);
    keys_.load(tile_rows(problem_.key, strip, column), has_few_rows(problem_, strip.sequence));
    values_.load(problem_, strip.sequence, tile_rows(problem_.value, strip, column));
    prefetcher_.request_keys(gradients_.key, strip, column);
    prefetcher_.request_keys(gradients_.value, strip, column);
    prefetcher_.request_keys(problem_.key, strip, column + schedule_.rounds());
    prefetcher_.request_keys(problem_.value, strip, column + schedule_.rounds());
    clear(key_grads_, strip.sequence.keys_in(column), features_);
    clear(value_grads_, strip.sequence.keys_in(column), value_features_);
  }

  void leave(const Strip& strip, Index column) {
    const Sequence& sequence = strip.sequence;
    if (std::exchange(column_hides_, false)) {
      report_unless_finite(problem_, key_grads_, sequence.keys_in(column), features_);
      report_unless_finite(problem_, value_grads_, sequence.keys_in(column), value_features_);
    }
    for (int j = 0; j < sequence.keys_in(column); ++j) {
      const Index key = sequence.key_start + column * kTile + j;
      add_row(key_grads_[j], scale_, features_,
              gradients_.key.at<Real>(sequence.batch, strip.key_head, key));
      add_row(value_grads_[j], 1, value_features_,
              gradients_.value.at<Real>(sequence.batch, strip.key_head, key));
    }
  }

  void visit(const Strip& strip, const StripGradient& held, const VisibleTile& tile,
             TileBits& bits) {
    scorer_.score(strip, held.queries, tile, bits, weights_, softcap_derivative_);
    if (problem_.top_k && !keep_top_k(held, bits)) return;
    if (gradients_.bias) prefetcher_.request_scores(gradients_.bias, strip, tile.column);
    const bool sparse =
        !kPaired && !bits.full && bits.population() * kSparseRatio < bits.count * kTile;
    column_hides_ |= tile.biased || !(bits.full || sparse);
    if (problem_.is_careful) clear_hidden_bits(weights_, bits);

    if (sparse) {
      with_operand_type(problem_.value.dtype, [&](auto element) {
        sparse_dots<decltype(element)>(held.output_grads.plain(), values_.keys(), bits,
                                       score_grads_);
      });
    } else {
      dot_with_keys(held.output_grads.operand(), values_, bits, 1, score_grads_, prefetcher_);
    }
    if (problem_.dropout_p != 0) {
      differentiate_softmax<true>(held, tile.column * kTile, bits.count);
    } else {
      differentiate_softmax<false>(held, tile.column * kTile, bits.count);
    }
    // A row that is NaN has that for the weights of its hidden keys too.
    if (problem_.is_careful) Scorer::hide(bits, weights_, 0);
    if (gradients_.bias) add_bias_grads(strip, tile.column);
    if (softcap_derivative_.data) differentiate_softcap(bits.count);

    const auto add = [&](Scalars weights, Matrix rows, Index width, const TileBits& seen,
                         Matrix sums) {
      if (sparse) return sparse_weighted_sums(weights, rows, width, seen, sums);
      sums_.add<Update::kAdd>(weights, rows, width, seen, sums, prefetcher_);
    };
    const TileBits by_key = bits.transposed(strip.sequence.keys_in(tile.column));
    add(flipped(pairs_.down_columns(weights_, bits.count)), held.stacked_output_grads,
        value_features_, by_key, value_grads_);
    add(flipped(pairs_.down_columns(score_grads_, bits.count)), held.stacked_queries, features_,
        by_key, key_grads_);
    add(as_is(pairs_.along_rows(score_grads_, bits.count)), keys_.rows(), features_, bits,
        held.query_grads);
  }

  // False if the tile has no key left.
  bool keep_top_k(const StripGradient& held, TileBits& bits) const {
    for (int r = 0; r < bits.count; ++r) {
      const std::uint64_t kept = keys_that_reach(weights_[r], held.threshold[r]);
      bits.rows[r] &= held.unsaved >> r & 1 ? kept : 0;
    }
    bits.full = false;
    Scorer::hide(bits, weights_);
    return bits.any_of(0, bits.count) != 0;
  }

  // Turns the scores into W, and dO . V into dS.
  template <bool kDropout>
  void differentiate_softmax(const StripGradient& held, Index first_key, int rows) const {
    const Real keep_scale = Dropout::keep_scale(problem_);
    for (int r = 0; r < rows; ++r) {
      const Real row_max = held.row_max[r], inverse_row_sum = held.inverse_row_sum[r];
      const Real delta = held.delta[r], lse_grad = held.lse_grad[r];
      Real *const weights = weights_[r], *const grads = score_grads_[r];
      exponentiate_tile_row(weights, row_max, [&](int at, Vec exponential) {
        const Vec score = load(weights + at), weight = exponential * inverse_row_sum;
        Vec dropped = weight, weight_grad = load(grads + at);
        if constexpr (kDropout) {
          const Vec factor = held.dropout.keeps(r, first_key + at) ? splat(keep_scale) : Vec{};
          dropped *= factor;
          weight_grad *= factor;
        }
        store(weights + at, dropped);
        // A row's only key is its mean, and has a gradient of exactly 0. The two sums differ by
        // rounding alone, which must not be taken for a gradient.
        Vec excess = weight_grad - delta;
        const Integers only_rounding = (weight == 1) & (magnitude(excess) <= held.rounding[r]);
        excess = only_rounding ? Vec{} : excess;
        // For a hidden key, dO . V is undefined.
        store(grads + at, score == -kInfinity ? Vec{} : weight * (excess + lse_grad));
      });
    }
  }

  void differentiate_softcap(int rows) const {
    for (int r = 0; r < rows; ++r) {
      for (int at = 0; at < kTile; at += kLanes) {
        const Vec grad = load(score_grads_[r] + at);
        store(score_grads_[r] + at, grad == 0 ? grad : grad * load(softcap_derivative_[r] + at));
      }
    }
  }

  void add_bias_grads(const Strip& strip, Index column) const {
    const View& bias = gradients_.bias;
    const Index copy = strip.sequence.batch % bias.size[0];
    Real shared[kTile];
    strip.for_each_row([&](int r, Index head, Index row) {
      const Real* grads = score_grads_[r];
      // Rows that share the bias are summed apart first: one long chain would round too much.
      if (bias.size[2] == 1) {
        if (row == strip.first_row) fill(shared, kTile, 0);
        add_row(std::exchange(grads, shared), 1, kTile, shared);
        if (row + 1 < strip.first_row + strip.rows_per_head) return;
      }
      add_row(grads, 1, strip.sequence.keys_in(column),
              bias.at<Real>(copy, head, row, column * kTile));
    });
  }

  const Problem& problem_;
  const Results& results_;
  const Gradients& gradients_;
  const Visibility& visibility_;
  const BackwardSchedule& schedule_;
  const Index round_;
  const Index features_ = problem_.features(), value_features_ = problem_.value_features();
  const Real scale_ = static_cast<Real>(problem_.scale);
  const int rows_ = schedule_.shape().rows;

  Scratch scratch_;
  Prefetcher prefetcher_{problem_};
  Scorer scorer_{problem_, scratch_, prefetcher_};
  FaintTiles faint_{problem_, scratch_};
  const CarefulSums sums_{problem_, scratch_, larger(features_, value_features_)};
  StackedTile keys_{scratch_, features_};
  DottedTile values_{scratch_, value_features_};
  const Matrix outputs_ = take_matrix(scratch_, rows_, value_features_);
  const Matrix weights_ = take_matrix(scratch_, rows_, kTile);
  const Matrix score_grads_ = take_matrix(scratch_, rows_, kTile);
  const Matrix softcap_derivative_ =
      problem_.softcap != 0 ? take_matrix(scratch_, rows_, kTile) : Matrix{};
  const Matrix key_grads_ = take_matrix(scratch_, kTile, features_);
  const Matrix value_grads_ = take_matrix(scratch_, kTile, value_features_);
  const Pairs pairs_{scratch_, kTile};
  StripGradient strips_[kMostStrips];
  bool column_hides_ = false;  // whether a product for its keys has had hidden pairs
};

inline void tiled_backward(const Problem& problem, const Results& results,
                           const Gradients& gradients) {
  const Visibility visibility(problem);
  const BackwardSchedule schedule(problem, gradients.bias,
                                  block_that_fits(problem.features() + problem.value_features()));
  for (Index round = 0; round < schedule.rounds(); ++round) {
    run_tasks(useful_threads(problem), schedule.tasks(), [&] {
      return BackwardWorker(problem, results, gradients, visibility, schedule, round);
    });
  }
}

}  // namespace
}  // namespace fasterattn

// The scores of one tile. Forward, backward, dense and top-k all get theirs here, so this is the
// one place for a new score option.
#pragma once

#include "kernel/products.h"
#include "simd/math.h"

namespace fasterattn {
namespace {

// A strip's rows of the query, or of the output's gradient, as the left operand of dot products.
class StripRows {
 public:
  StripRows() = default;
  StripRows(Scratch& scratch, int rows, Index width)
      : copy_(take_matrix(scratch, rows, width)), pairs_(scratch, width) {}

  void load(const View& tensor, const Strip& strip) {
    rows_ = copy_;
    Real* const first = query_row<Real>(tensor, strip, strip.first_head, strip.first_row);
    if (strip.heads == 1 && tensor.stride[3] == sizeof(Real) &&
        is_whole_vectors(tensor.dtype, tensor.size[3]) &&
        lies_like(copy_, first, tensor.stride[2])) {
      rows_.data = first;
    } else {
      load_strip(tensor, strip, copy_);
    }
    operand_ = pairs_.along_rows(rows_, strip.rows());
  }

  Matrix plain() const { return rows_; }
  Matrix operand() const { return operand_; }

 private:
  Matrix copy_{}, rows_{}, operand_{};
  Pairs pairs_;
};

class Scorer {
 public:
  Scorer(const Problem& problem, Scratch& scratch, Prefetcher& prefetcher)
      : problem_(problem), prefetcher_(prefetcher), keys_(scratch, problem.features()) {}

  // Makes the keys of `column` the ones to score against. The caller will read `values` next.
  void enter(const Strip& strip, Index column, const KeyRows& values = {}) {
    keys_.load(problem_, strip.sequence, tile_rows(problem_.key, strip, column), values);
  }

  // If so, the next column's keys and values need no prefetching.
  bool fetches_as_it_goes() const { return keys_.in_place(); }

  // Fills kTile columns of `scores`, with -inf for hidden keys. Under a softcap,
  // `softcap_derivative` (if given) receives the derivative of each capped score.
  void score(const Strip& strip, const StripRows& queries, const VisibleTile& tile,
             const TileBits& bits, Matrix scores, Matrix softcap_derivative = {}) {
    if (tile.biased) prefetcher_.request_scores(problem_.bias, strip, tile.column);
    dot_with_keys(queries.operand(), keys_, bits, static_cast<Real>(problem_.scale), scores,
                  prefetcher_);
    if (problem_.softcap != 0) cap(bits.count, scores, softcap_derivative);
    if (problem_.alibi_slopes) subtract_distances(strip, tile.column * kTile, scores);
    if (tile.biased) {
      with_floating_type(problem_.bias.dtype, [&](auto element) {
        add_bias<decltype(element)>(strip, tile.column, scores);
      });
    }
    if (!bits.full) hide(bits, scores);
  }

  static void hide(const TileBits& bits, Matrix scores) {
    for (int r = 0; r < bits.count; ++r) {
      FASTERATTN_UNROLL
      for (int at = 0; at < kTile; at += kLanes) {
        const auto seen = static_cast<LaneBits>(bits.rows[r] >> at);
        store(scores[r] + at, select(seen, load(scores[r] + at), splat(-kInfinity)));
      }
    }
  }

 private:
  void cap(int rows, Matrix scores, Matrix softcap_derivative) const {
    const auto softcap = static_cast<Real>(problem_.softcap);
    for (int r = 0; r < rows; ++r) {
      for (int at = 0; at < kTile; at += kLanes) {
        const Vec score = load(scores[r] + at), squashed = tanh(score / softcap);
        // Under a huge cap the quotient underflows, and the score is unchanged.
        const Integers negligible = magnitude(squashed) < std::numeric_limits<Real>::epsilon();
        store(scores[r] + at, negligible ? score : squashed * softcap);
        if (softcap_derivative.data)
          store(softcap_derivative[r] + at, multiply_add(-squashed, squashed, splat(1)));
      }
    }
  }

  void subtract_distances(const Strip& strip, Index first_key, Matrix scores) const {
    strip.for_each_row([&](int r, Index head, Index row) {
      const Real alibi_slope = *problem_.alibi_slopes.at<Real>(head);
      const auto ahead = static_cast<Real>(first_key - row - strip.sequence.query_offset);
      FASTERATTN_UNROLL
      for (int at = 0; at < kTile; at += kLanes) {
        const Vec distance = magnitude(lane_numbers<Real>() + static_cast<Real>(at) + ahead);
        store(scores[r] + at, load(scores[r] + at) - alibi_slope * distance);
      }
    });
  }

  template <class T>
  void add_bias(const Strip& strip, Index column, Matrix scores) const {
    const int keys = strip.sequence.keys_in(column);
    const Index stride = problem_.bias.stride[3];
    strip.for_each_row([&](int r, Index head, Index row) {
      const char* from = problem_.bias.at(strip.sequence.batch, head, row, column * kTile);
      for (int at = 0; at < keys; at += kLanes) {
        const Vec bias = load_strided<T>(from + at * stride, stride, keys - at);
        // A bias of -inf hides the key, even one whose score is NaN.
        store(scores[r] + at, bias == -kInfinity ? bias : load(scores[r] + at) + bias);
      }
    });
  }

  const Problem& problem_;
  Prefetcher& prefetcher_;
  DottedTile keys_;
};

}  // namespace
}  // namespace fasterattn

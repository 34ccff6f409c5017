// The scores of one tile, and of one row's list of keys. Every pass gets them here, so this is the
// one place for a new score option.
#pragma once

#include "kernel/gathered_products.h"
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

// `derivative`, if given, receives that of each capped score.
inline void cap(const Problem& problem, Real* scores, Index count, Real* derivative) {
  const auto softcap = static_cast<Real>(problem.softcap);
  for (Index at = 0; at < count; at += kLanes) {
    const Vec score = load(scores + at), squashed = tanh(score / softcap);
    // Under a huge cap the quotient underflows, and the score is unchanged.
    const Integers negligible = magnitude(squashed) < std::numeric_limits<Real>::epsilon();
    store(scores + at, negligible ? score : squashed * softcap);
    if (derivative) store(derivative + at, multiply_add(-squashed, squashed, splat(1)));
  }
}

// For visible keys. Pads the keys, and the scores with -inf, to whole vectors.
inline void score_list(const Problem& problem, const Strip& strip, Index head, Index row,
                       const Real* query, std::uint32_t* keys, Index count, Real* scores,
                       Real* softcap_derivative = nullptr) {
  const Sequence& sequence = strip.sequence;
  pad_keys(keys, count);
  with_stored_type(problem.key.dtype, [&](auto element) {
    gathered_dots<decltype(element)>(query, keys, count,
                                     key_rows(problem.key, strip, 0, sequence.keys),
                                     static_cast<Real>(problem.scale), scores);
  });
  if (problem.softcap != 0) cap(problem, scores, count, softcap_derivative);
  for (Index n = 0; n < count && problem.alibi_slopes; ++n) {
    const Index ahead = keys[n] - row - sequence.query_offset;
    scores[n] -= *problem.alibi_slopes.at<Real>(head, sequence.index) *
                 static_cast<Real>(larger(ahead, -ahead));
  }
  for (Index n = 0; n < count && problem.bias; ++n) {
    scores[n] += element_of(problem.bias, sequence.batch, head, row, keys[n]);
  }
  store(scores + count, splat(-kInfinity));
}

class Scorer {
 public:
  Scorer(const Problem& problem, Scratch& scratch, Prefetcher& prefetcher)
      : problem_(problem), prefetcher_(prefetcher), keys_(scratch, problem.features()) {}

  // Makes the keys of `column` the ones to score against.
  void enter(const Strip& strip, Index column) {
    keys_.load(problem_, strip.sequence, tile_rows(problem_.key, strip, column),
               has_interleaved_chains(problem_, strip.sequence));
  }

  // If so, the products fetch the prefetcher's streams, and not its queue.
  bool fetches_as_it_goes() const { return keys_.in_place(); }

  // Fills kTile columns of `scores`, with -inf for hidden keys. Under a softcap,
  // `softcap_derivative` (if given) receives the derivative of each capped score.
  void score(const Strip& strip, const StripRows& queries, const VisibleTile& tile,
             const TileBits& bits, Matrix scores, Matrix softcap_derivative = {}) {
    if (tile.biased) prefetcher_.request_scores(problem_.bias, strip, tile.column);
    dot_with_keys(queries.operand(), keys_, bits, static_cast<Real>(problem_.scale), scores,
                  prefetcher_);
    apply_options(strip, tile, bits, scores, softcap_derivative);
  }

  // For a caller that makes the scaled dot products itself.
  DottedTile& keys() { return keys_; }
  bool changes_scores(const VisibleTile& tile) const {
    return problem_.softcap != 0 || problem_.alibi_slopes || tile.biased;
  }
  void apply_options(const Strip& strip, const VisibleTile& tile, const TileBits& bits,
                     Matrix scores, Matrix softcap_derivative = {}) const {
    for (int r = 0; r < bits.count && problem_.softcap != 0; ++r) {
      cap(problem_, scores[r], kTile, softcap_derivative.data ? softcap_derivative[r] : nullptr);
    }
    if (problem_.alibi_slopes) subtract_distances(strip, tile.column * kTile, scores);
    if (tile.biased) {
      with_floating_type(problem_.bias.dtype, [&](auto element) {
        add_bias<decltype(element)>(strip, tile.column, scores);
      });
    }
    if (!bits.full) hide(bits, scores);
  }

  static void hide(const TileBits& bits, Matrix scores, Real hidden = -kInfinity) {
    for (int r = 0; r < bits.count; ++r) {
      FASTERATTN_UNROLL
      for (int at = 0; at < kTile; at += kLanes) {
        const auto seen = static_cast<LaneBits>(bits.rows[r] >> at);
        store(scores[r] + at, select(seen, load(scores[r] + at), splat(hidden)));
      }
    }
  }

 private:
  void subtract_distances(const Strip& strip, Index first_key, Matrix scores) const {
    strip.for_each_row([&](int r, Index head, Index row) {
      const Real alibi_slope = *problem_.alibi_slopes.at<Real>(head, strip.sequence.index);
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
    const auto add = [](Real* to, Vec bias) {
      // A bias of -inf hides the key, even one whose score is NaN.
      store(to, bias == -kInfinity ? bias : load(to) + bias);
    };
    strip.for_each_row([&](int r, Index head, Index row) {
      const char* from = problem_.bias.at(strip.sequence.batch, head, row, column * kTile);
      Real* const to = scores[r];
      if (keys == kTile && stride == sizeof(T)) {
        FASTERATTN_UNROLL
        for (int at = 0; at < kTile; at += kLanes)
          add(to + at, load(reinterpret_cast<const T*>(from) + at));
        return;
      }
      for (int at = 0; at < keys; at += kLanes) {
        add(to + at, load_strided<T>(from + at * stride, stride, keys - at));
      }
    });
  }

  const Problem& problem_;
  Prefetcher& prefetcher_;
  DottedTile keys_;
};

}  // namespace
}  // namespace fasterattn

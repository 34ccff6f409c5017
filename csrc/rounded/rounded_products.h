// What the dense pass does with a tile under a `precision`: the cheapest products that the guard's
// budget allows, which are of bytes, of 16-bit integers or of floats.
#pragma once

#include <optional>

#include "kernel/float_products.h"
#include "plan/guard.h"
#include "rounded/row_errors.h"
#include "rounded/witness.h"

namespace fasterattn {
namespace {

template <class Exp>
class RoundedProducts : public FloatProducts {
 public:
  // Rounding a column costs more than transposing it, so more strips share it.
  static constexpr int kBlockStretch = 2;
  static constexpr bool kMixesKeyHeads = false;

  RoundedProducts(const Problem& problem, BlockShape shape, Scratch& scratch,
                  Prefetcher& prefetcher, const Guard& guard)
      : FloatProducts(problem, shape, scratch, prefetcher),
        guard_(guard),
        scale_(static_cast<float>(problem.scale)),
        query_centres_(take_matrix(scratch, shape.strips, problem.features())),
        key_terms_(take_matrix(scratch, shape.strips, kTile)),
        keys_(scratch, problem.features(), take_matrix(scratch, 1, problem.features()).data),
        rounded_values_(scratch, problem.value_features()) {
    for (int s = 0; s < shape.strips; ++s) {
      strips_[s].transposed = scratch.take<float>(padded(problem.features()) * kTile);
      strips_[s].queries = {scratch, problem.features(), query_centres_[s]};
      strips_[s].witness = {problem, scratch};
    }
  }

  void start(Block& block) {
    const auto is_spared = [&](const Strip& strip) { return !guard_.is_wanted(strip); };
    block.count = static_cast<int>(
        std::remove_if(block.strips, block.strips + block.count, is_spared) - block.strips);
    FloatProducts::start(block);
    strip_count_ = block.count;
    span_ = -1;
    for (int s = 0; s < block.count; ++s) {
      StripState& state = strips_[s];
      state.budget = guard_.budget(block.strips[s]);
      state.has_rounded = false;
      if (state.budget == 0) {
        fill(query_centres_[s], problem_.features(), 0);
        continue;
      }
      const KeyRows rows = as_key_rows(queries(s), block.strips[s].rows(), problem_.features());
      transpose_keys<float>(rows, state.transposed);
      state.queries.centre_on(rows);
      state.queries.measure(state.transposed, rows.count);
      state.terms_span = -1;
    }
  }

  void enter(const Block& block, const Strip& first, Index column) {
    FloatProducts::enter(block, first, column);
    are_keys_measured_ = false;
    are_values_rounded_.reset();
  }

  void add(int s, const Strip& strip, const VisibleTile& tile, TileBits& bits,
           const RunningSoftmax& softmax) {
    StripState& state = strips_[s];
    const Choice choice = choose(state, strip, tile, bits);
    if (choice != Choice::kFloats && !std::exchange(state.has_rounded, true)) {
      state.errors.reset();
      state.witness.start(strip, softmax);
    }
    if (state.has_rounded && state.witness.is_present()) {
      TileBits few = bits;
      few.count = state.witness.strip().rows();
      FloatProducts::add(s, state.witness.strip(), tile, few, state.witness.softmax());
    }
    if (choice == Choice::kBytes) return add_rounded<ByteForm>(s, strip, tile, bits, softmax);
    if constexpr (WideForm::kCount > 1) {
      if (choice == Choice::kWide) return add_rounded<WideForm>(s, strip, tile, bits, softmax);
    }
    FloatProducts::add(s, strip, tile, bits, softmax);
  }

  void finish(int s, const Strip& strip, const RunningSoftmax& softmax) {
    const StripState& state = strips_[s];
    if (state.budget == 0) return;
    guard_.report(
        strip, weigh_evidence(problem_, strip, softmax, state.has_rounded ? &state.errors : nullptr,
                              state.witness));
  }

 private:
  // Columns that share the centre of their first. Keys drift under a rotary embedding, but each
  // centre costs a strip 3% of a tile. No later key has a say, as a causal mask may hide it.
  static constexpr Index kSpan = 4;

  struct StripState {
    float budget;
    float* transposed;
    CentredTile<true> queries;
    float query_terms[kTile];  // see centred_tile.h
    Index terms_span;
    bool has_rounded;  // any tile; the next two begin with the first
    RowErrors errors;
    Witness witness;
  };

  enum class Choice { kBytes, kWide, kFloats };  // for a tile's scores

  Choice choose(const StripState& state, const Strip& strip, const VisibleTile& tile,
                const TileBits& bits) {
    if (state.budget == 0 || !is_dense_enough(bits)) return Choice::kFloats;
    const TileSizes& keys = measured_keys(strip, tile.column);
    const bool bytes_do = is_within_budget<ByteForm>(state, keys);
    const bool any_does =
        bytes_do || (WideForm::kCount > 1 && is_within_budget<WideForm>(state, keys));
    if (!any_does || !round_values()) return Choice::kFloats;
    return bytes_do ? Choice::kBytes : Choice::kWide;
  }

  // Products of floats skip the ends of rows that the bits hide, as under a causal mask.
  static bool is_dense_enough(const TileBits& bits) {
    constexpr int kLeastKeys = kTile * 5 / 8;
    if (bits.full) return true;
    int pairs = 0;
    for (const RowGroups::Group& group : RowGroups(bits)) {
      pairs += group.rows * (group.end_key - group.first_key);
    }
    return pairs >= kLeastKeys * bits.count;
  }

  const TileSizes& measured_keys(const Strip& strip, Index column) {
    if (std::exchange(are_keys_measured_, true)) return keys_.sizes();
    if (std::exchange(span_, column / kSpan) != column / kSpan) {
      keys_.centre_on(tile_rows(problem_.key, strip, span_ * kSpan));
    }
    keys_.measure(scorer_.keys().transposed(), scorer_.keys().keys().count);
    return keys_.sizes();
  }

  // False too if a query or a key is not finite.
  template <class Form>
  bool is_within_budget(const StripState& state, const TileSizes& key) const {
    const TileSizes& query = state.queries.sizes();
    // Floats round too, and otherwise than in the exact pass. That counts under huge centres.
    constexpr float kOfFloats = 0x1p-21f;
    const float of_floats = (query.norm + query.centre) * (scale_ * kOfFloats) *
                            (key.norm + key.centre) * (scale_ * kOfFloats);
    const float variance =
        score_variance(query.step<Form>(), query.norm, key.step<Form>(), key.norm, scale_);
    return variance + of_floats < state.budget * state.budget;
  }

  // With them comes the rest of what a column's strips share.
  bool round_values() {
    if (!are_values_rounded_) {
      are_values_rounded_ = rounded_values_.round(values_.rows(), keys_.count());
      TileBits every;
      every.count = strip_count_;
      every.full = true;
      dot_with_keys(query_centres_, scorer_.keys(), every, scale_, key_terms_, prefetcher_);
    }
    return *are_values_rounded_;
  }

  template <class Form>
  void add_rounded(int s, const Strip& strip, const VisibleTile& tile, const TileBits& bits,
                   const RunningSoftmax& softmax) {
    CentredTile<true>& queries = strips_[s].queries;
    const ShiftedScores shifted{weights_, score<Form>(s, strip, tile, bits), bits.count};
    WeightMoments moments;
    RoundedSoftmax<Exp>::update(shifted, rounded_values_, softmax, rounded_weights_, moments);
    const auto variance = [&](int first) {
      const Vec step = load(queries.steps<Form>() + first);
      return score_variance(step * step, load(queries.squared_norms() + first),
                            keys_.sizes().step<Form>(), keys_.sizes().norm, scale_) +
             Exp::kVariance;
    };
    strips_[s].errors.add(bits.count, variance, moments, rounded_weights_, rounded_values_,
                          softmax);
    add_rounded_values(rounded_weights_, bits.count, rounded_values_, softmax.sums, prefetcher_);
  }

  // Leaves `ShiftedScores` in `weights_`, and returns their offsets.
  template <class Form>
  const float* score(int s, const Strip& strip, const VisibleTile& tile, const TileBits& bits) {
    const bool is_plain = !scorer_.changes_scores(tile);
    const float* const log_steps = rounded_values_.log_steps();
    float* const key_terms = key_terms_[s];
    for (int at = 0; at < kTile && is_plain; at += kLanes) {
      store(key_terms + at, load(key_terms + at) + load(log_steps + at));
    }
    if (tile.biased) prefetcher_.request_scores(problem_.bias, strip, tile.column);
    StripState& state = strips_[s];
    if (std::exchange(state.terms_span, span_) != span_) {
      state.queries.dot_with(keys_.centre(), scale_, state.query_terms);
    }
    rounded_scores<Form>(state.queries, keys_, problem_.features(), scale_, key_terms, weights_,
                         prefetcher_);
    if (is_plain) {
      scorer_.apply_options(strip, tile, bits, weights_);
      return state.query_terms;
    }

    // The options need true scores. The steps join only once those are near 0 again, as a huge
    // bias would swallow them.
    const auto change_rows = [&](const float* offsets, const auto& change) {
      const Matrix scores = weights_;
      for (int r = 0; r < bits.count; ++r) {
        const float offset = offsets[r];
        FASTERATTN_UNROLL
        for (int at = 0; at < kTile; at += kLanes) {
          store(scores[r] + at, change(load(scores[r] + at), offset, at));
        }
      }
    };
    change_rows(state.query_terms, [](Vec scores, float term, int) { return scores + term; });
    scorer_.apply_options(strip, tile, bits, weights_);
    find_peaks(weights_, bits.count, peaks_);
    change_rows(peaks_, [&](Vec scores, float peak, int at) {
      return scores - peak + load(log_steps + at);
    });
    return peaks_;
  }

  const Guard& guard_;
  const float scale_;
  const Matrix query_centres_;
  const Matrix key_terms_;  // of the column, for each strip; see centred_tile.h
  StripState strips_[kMostStrips];
  int strip_count_ = 0;

  CentredTile<false> keys_;
  Index span_ = -1;  // whose centre `keys_` has
  bool are_keys_measured_ = false;
  RoundedValues rounded_values_;
  std::optional<bool> are_values_rounded_;  // none until that is tried
  float peaks_[kTile];
  RoundedWeights rounded_weights_;
};

}  // namespace
}  // namespace fasterattn

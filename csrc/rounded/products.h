// The two products of attention, on rounded operands. Neither skips what a tile's bits hide, and
// both may write rows past the strip's last, up to a whole register tile.
#pragma once

#include "kernel/products.h"
#include "rounded/centred_tile.h"
#include "rounded/values.h"

namespace fasterattn {
namespace {

// Of a register tile. Fewer than for floats: without VNNI, each product needs a register too.
constexpr int kRoundedRows = 4;
// Cache lines that each register tile fetches ahead. The loops have no slots to spare for more.
constexpr int kLinesAhead = 4;

template <class Form, int kVectors>
struct RoundedSums {
  typename Form::Sums sums[kRoundedRows][kVectors];

  template <class Visit>
  FASTERATTN_INLINE void for_each(const Visit& visit) {
    FASTERATTN_UNROLL
    for (int r = 0; r < kRoundedRows; ++r) {
      FASTERATTN_UNROLL
      for (int v = 0; v < kVectors; ++v) visit(r, v, sums[r][v]);
    }
  }

  // Row r's n-th word is left[r * kRowStride + n * kDepthStride], and `right` is [depth, kPanel].
  template <int kRowStride, int kDepthStride>
  FASTERATTN_INLINE void add(const std::uint32_t* left, const std::uint32_t* right, Index depth) {
    const auto step = [&] {
      Words lanes[kVectors];
      FASTERATTN_UNROLL
      for (int v = 0; v < kVectors; ++v) lanes[v] = load_words(right + v * kLanes);
      FASTERATTN_UNROLL
      for (int r = 0; r < kRoundedRows; ++r)
        Form::add(sums[r], lanes, Words{} + left[r * kRowStride]);
      left += kDepthStride;
      right += kPanel;
    };
    constexpr int kSteps = 8;
    for (; depth >= kSteps; depth -= kSteps) {
      FASTERATTN_UNROLL
      for (int n = 0; n < kSteps; ++n) step();
    }
    for (; depth > 0; --depth) step();
  }
};

FASTERATTN_INLINE void fetch_ahead(Prefetcher& prefetcher) {
  if (prefetcher.is_idle()) return;
  Lines lines = prefetcher.take(kLinesAhead);
  FASTERATTN_UNROLL
  for (int n = 0; n < kLinesAhead; ++n) lines.fetch_one();
}

// scores[r][j] = scale * (centred query r) . (centred key j) + key_terms[j]
template <class Form>
void rounded_scores(CentredTile<true>& queries, CentredTile<false>& keys, Index width, float scale,
                    const float* key_terms, Matrix scores, Prefetcher& prefetcher) {
  constexpr bool kHasRuns = std::is_same_v<Form, ByteForm> && (kHasShortSums || kKeyOffset);
  const Index words = words_for<Form>(width), run_words = kHasRuns ? kRunWords : words;
  const std::uint32_t *const left = queries.words<Form>(), *const right = keys.words<Form>();
  const float* const query_steps = queries.steps<Form>();
  const int rows = queries.count();
  for (int panel = 0; panel < keys.count(); panel += kPanel) {
    Vec key_steps[kProductVectors];
    for (int v = 0; v < kProductVectors; ++v) {
      key_steps[v] = load(keys.steps<Form>() + panel + v * kLanes) * scale;
    }
    for (Index start = 0; start < words; start += run_words) {
      const Index depth = smaller(run_words, words - start);
      const std::uint32_t* const first_sums = queries.first_sums(start / kRunWords);
      const float* const earlier = (start == 0 ? key_terms : scores.data) + panel;
      const Index earlier_stride = start == 0 ? 0 : scores.stride;
      for (int first = 0; first < rows; first += kRoundedRows) {
        fetch_ahead(prefetcher);
        RoundedSums<Form, kProductVectors> tile{};
        if constexpr (kHasRuns) {
          tile.for_each([&](int r, int, Integers& sum) {
            sum = bit_cast<Integers>(Words{} + first_sums[first + r]);
          });
        }
        tile.template add<1, kPanel>(words_from(left, words, first) + start * kPanel,
                                     words_from(right, words, panel) + start * kPanel, depth);
        tile.for_each([&](int r, int v, auto sum) {
          store(scores[first + r] + panel + v * kLanes,
                multiply_add(Form::total(sum) * query_steps[first + r], key_steps[v],
                             load(earlier + (first + r) * earlier_stride + v * kLanes)));
        });
      }
    }
  }
}

// What a tile's softmax leaves for its product with the values.
struct RoundedWeights {
  static constexpr int kWords = kTile / WideForm::kCount;

  alignas(kCacheLine) std::uint32_t words[kTile][kWords];
  float gains[kTile];  // of a row's product, to the units of its running sums
};

// sums[r] += gains[r] * (weights[r] . values)
inline void add_rounded_values(const RoundedWeights& weights, int rows, const RoundedValues& values,
                               Matrix sums, Prefetcher& prefetcher) {
  const Index depth = values.words_in_use();
  for (Index at = 0; at < values.width(); at += kPanel) {
    with_constant<kProductVectors>(ceil_div(values.width() - at, kLanes), [&](auto vectors) {
      for (int first = 0; first < rows; first += kRoundedRows) {
        fetch_ahead(prefetcher);
        RoundedSums<WideForm, vectors()> tile{};
        tile.template add<RoundedWeights::kWords, 1>(weights.words[first], values.words(at), depth);
        tile.for_each([&](int r, int v, auto sum) {
          float* const to = sums[first + r] + at + v * kLanes;
          store(to, multiply_add(WideForm::total(sum), splat(weights.gains[first + r]), load(to)));
        });
      }
    });
  }
}

}  // namespace
}  // namespace fasterattn

// Rounds keys or queries, one to a lane, so that nothing is summed across lanes. Each becomes
// step * (integers + errors), with a step that keeps any dot product of two of them in range.
#pragma once

#include "kernel/operands.h"
#include "rounded/forms.h"

namespace fasterattn {
namespace {

// Bytes are summed in runs. Half of a run's features, the first or the second pair of each word,
// have a norm below 2^(kHalfSumBits / 2), so by Cauchy-Schwarz their sum of products fits as many
// bits and a sign. kHalfNorm leaves room for what rounding may add to it, sqrt(32) / 2.
constexpr int kRunWords = 16;
constexpr int kHalfSumBits = kHasShortSums ? 15 : 17;
constexpr float kHalfNorm = kHasShortSums ? 178 : 359;
// The same for the whole of a row of 16-bit numbers, and 31 bits.
constexpr float kWideNorm = 46000;
// Keeps the reciprocal finite, for a row of zeros.
constexpr float kLeastStep = 0x1p-40f;

template <class Form>
constexpr Index words_for(Index width) {
  return ceil_div(width, Form::kCount);
}

// Words lie as transposed keys do: [kTile / kPanel, words, kPanel].
template <class Word>
Word* words_from(Word* tile, Index words, Index row) {
  return tile + row / kPanel * (words * kPanel) + row % kPanel;
}

FASTERATTN_INLINE Vec square_root(Vec x) {
  return from_lanes<Vec>([&](int n) { return __builtin_sqrtf(x[n]); });
}

struct LaneSteps {
  Vec of_bytes, wide;
  Vec squared_norm;  // not finite unless the row is
};

// `feature(n)` is the n-th feature of each row, and zero up to a whole word.
template <bool kIsQuery, class Feature>
FASTERATTN_INLINE LaneSteps find_steps(Index width, const Feature& feature) {
  const Index words = words_for<ByteForm>(width);
  Vec largest{}, largest_half{}, squared_norm{};
  for (Index run = 0; run < words; run += kRunWords) {
    Vec halves[2] = {};
    for (Index word = run; word < smaller<Index>(run + kRunWords, words); ++word) {
      FASTERATTN_UNROLL
      for (int half = 0; half < 2; ++half) {
        const Vec a = feature(word * ByteForm::kCount + 2 * half);
        const Vec b = feature(word * ByteForm::kCount + 2 * half + 1);
        halves[half] += multiply_add(a, a, b * b);
        // A pair of at most 128 in all, times key bytes of at most 255, fits an int16.
        const bool by_pair = kIsQuery && kHasShortSums;
        largest = larger(
            largest, by_pair ? magnitude(a) + magnitude(b) : larger(magnitude(a), magnitude(b)));
      }
    }
    largest_half = larger(largest_half, larger(halves[0], halves[1]));
    squared_norm += halves[0] + halves[1];
  }
  const auto step = [&](float most, Vec squares, float longest) {
    return larger(larger(largest / most, square_root(squares) / longest), splat(kLeastStep));
  };
  return {step(127, largest_half, kHalfNorm), step(32767, squared_norm, kWideNorm), squared_norm};
}

// Writes the rows' words kPanel apart, and returns their squared errors in steps. The bytes of keys
// get their offset. For those of queries, `first_sums` [runs, kTile] receives what each run's sums
// must start from to cancel it.
template <class Form, bool kIsQuery, class Feature>
FASTERATTN_INLINE Vec round_lanes(Index width, const Feature& feature, Vec step, std::uint32_t* to,
                                  std::uint32_t* first_sums = nullptr) {
  typedef std::uint8_t Bytes __attribute__((vector_size(kVectorBytes)));
  constexpr bool kAreBytes = std::is_same_v<Form, ByteForm>;
  constexpr std::uint32_t kOffsets = kAreBytes ? kKeyOffset * 0x01010101 : 0;
  const Vec to_steps = 1 / step;
  Vec squared_error{};
  Integers offsets{};
  for (Index word = 0; word < words_for<Form>(width); ++word) {
    Vec exact[Form::kCount], error{};
    FASTERATTN_UNROLL
    for (int n = 0; n < Form::kCount; ++n) {
      exact[n] = feature(word * Form::kCount + n) * to_steps;
      const Vec lost = exact[n] - (exact[n] + kRounder - kRounder);
      error = multiply_add(lost, lost, error);
    }
    squared_error += error;
    const Words words = to_word(exact);
    store_words(to + word * kPanel, kIsQuery ? words : words ^ kOffsets);
    if constexpr (kIsQuery && kAreBytes) {
      if (word % kRunWords == 0) offsets = Integers{};
      offsets = add_products(offsets, Words{} + kOffsets, bit_cast<Words>(-bit_cast<Bytes>(words)));
      store_words(first_sums + word / kRunWords * kTile, bit_cast<Words>(offsets));
    }
  }
  return squared_error;
}

}  // namespace
}  // namespace fasterattn

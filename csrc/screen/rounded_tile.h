// Up to kTile keys or queries, rounded to 8-bit integers. Each is step * (integers + errors).
#pragma once

#include <utility>

#include "kernel/operands.h"
#include "simd/bytes.h"

namespace fasterattn {
namespace {

constexpr int kWordFeatures = 4;
// Features are summed in runs. Half of a run's features, the first or the second pair of each word,
// have a norm below 2^(kHalfSumBits / 2), so by Cauchy-Schwarz their sum of products fits as many
// bits and a sign. kHalfNorm leaves room for what rounding may add to it, sqrt(32) / 2.
constexpr int kRunWords = 16;
constexpr int kHalfSumBits = kHasShortSums ? 15 : 17;
constexpr float kHalfNorm = kHasShortSums ? 178 : 359;
// Keeps the reciprocal finite, for a row of zeros.
constexpr float kLeastStep = 0x1p-40f;

constexpr Index words_for(Index width) { return ceil_div(width, kWordFeatures); }

// The largest of each over some rows. The last two are Euclidean lengths, in steps.
struct Extent {
  float step = 0, norm = 0, error = 0;

  // NaN stays.
  void include(const Extent& other) {
    const auto most = [](float a, float b) { return a > b || a != a ? a : b; };
    *this = {most(step, other.step), most(norm, other.norm), most(error, other.error)};
  }
};

// Words lie as transposed keys do: [kTile / kPanel, words, kPanel].
template <class Word>
Word* words_from(Word* tile, Index words, Index row) {
  return tile + row / kPanel * (words * kPanel) + row % kPanel;
}

// kLanes rows, one to a lane, so that nothing is summed across lanes.
struct RoundedLanes {
  Vec step, squared_norm, squared_error;  // the last is NaN unless the row is finite
};

// `feature(n)` is the n-th feature of each row, and zero up to a whole word. Calls
// `write(word, bytes)` with the signed bytes of each word.
template <bool kIsQuery, class Feature, class Write>
RoundedLanes round_lanes(Index words, const Feature& feature, const Write& write) {
  Vec largest{}, largest_half{};
  for (Index run = 0; run < words; run += kRunWords) {
    Vec halves[2] = {};
    for (Index word = run; word < smaller<Index>(run + kRunWords, words); ++word) {
      FASTERATTN_UNROLL
      for (int half = 0; half < 2; ++half) {
        const Vec a = feature(word * kWordFeatures + 2 * half);
        const Vec b = feature(word * kWordFeatures + 2 * half + 1);
        halves[half] += multiply_add(a, a, b * b);
        // A pair of at most 128 in all, times key bytes of at most 255, fits an int16.
        const bool by_pair = kIsQuery && kHasShortSums;
        largest = larger(
            largest, by_pair ? magnitude(a) + magnitude(b) : larger(magnitude(a), magnitude(b)));
      }
    }
    largest_half = larger(largest_half, larger(halves[0], halves[1]));
  }
  const Vec half_norm = from_lanes<Vec>([&](int n) { return __builtin_sqrtf(largest_half[n]); });
  RoundedLanes lanes{
      larger(larger(largest / 127, half_norm / kHalfNorm), splat(kLeastStep)), {}, {}};

  // Adding this rounds to a whole number, and leaves that in the lowest bits.
  constexpr float kRounder = 0x1.8p23f;
  const Vec to_steps = 1 / lanes.step;
  for (Index word = 0; word < words; ++word) {
    Words bytes{};
    Vec norm{}, error{};
    FASTERATTN_UNROLL
    for (int n = 0; n < kWordFeatures; ++n) {
      const Vec exact = feature(word * kWordFeatures + n) * to_steps, rounded = exact + kRounder;
      const Vec lost = exact - (rounded - kRounder);
      norm = multiply_add(exact, exact, norm);
      error = multiply_add(lost, lost, error);
      bytes |= (bit_cast<Words>(rounded) & 0xff) << 8 * n;
    }
    lanes.squared_norm += norm;
    lanes.squared_error += error;
    write(word, bytes);
  }
  return lanes;
}

// One sequence's keys for one head, less a centre, which changes no ranking and shrinks the steps.
// Each tile is rounded when it is first wanted.
class RoundedKeys {
 public:
  RoundedKeys(const Problem& problem, Scratch& scratch)
      : key_(problem.key),
        words_(words_for(problem.features())),
        columns_(ceil_div(problem.keys(), kTile)),
        centre_(scratch.take<float>(padded(problem.features()))),
        transposed_(scratch.take<float>(padded(problem.features()) * kTile)),
        bytes_(scratch.take<std::uint32_t>(columns_ * words_ * kTile)),
        steps_(scratch.take<float>(columns_ * kTile)),
        extents_(scratch.take<Extent>(columns_)) {}

  // Forgets the tiles, unless the strip reads the same keys as the one before.
  void start(const Strip& strip) {
    const Sequence& sequence = strip.sequence;
    const Owner owner{sequence.index, strip.key_head};
    if (owner == owner_) return;
    owner_ = owner;
    for (Index column = 0; column < sequence.columns(); ++column) extents_[column] = {};
    find_centre(key_rows(key_, strip, 0, sequence.keys));
  }

  const Extent& round(const Strip& strip, Index column) {
    Extent& extent = extents_[column];
    if (extent.step != 0) return extent;
    const KeyRows keys = tile_rows(key_, strip, column);
    with_operand_type(keys.dtype,
                      [&](auto element) { transpose_keys<decltype(element)>(keys, transposed_); });
    for (int first = 0; first < kTile; first += kLanes) {
      // Past the last key, any will do.
      const Matrix from = from_key(transposed_, keys.width, first < keys.count ? first : 0);
      std::uint32_t* const to = words_from(bytes_ + column * words_ * kTile, words_, first);
      const RoundedLanes lanes = round_lanes<false>(
          words_, [&](Index n) { return load(from[n]) - centre_[n]; },
          [&](Index word, Words bytes) {
            store_words(to + word * kPanel, bytes ^ kKeyOffset * 0x01010101);
          });
      store(steps_ + column * kTile + first, lanes.step);
      const bool is_finite = !not_below(lanes.squared_error, splat(kInfinity));
      extent.include({is_finite ? reduce<Max>(lanes.step) : kInfinity,
                      __builtin_sqrtf(reduce<Max>(lanes.squared_norm)),
                      __builtin_sqrtf(reduce<Max>(lanes.squared_error))});
    }
    return extent;
  }

  const float* centre() const { return centre_; }
  const std::uint32_t* bytes(Index column) const { return bytes_ + column * words_ * kTile; }
  const float* steps(Index column) const { return steps_ + column * kTile; }

 private:
  using Owner = std::pair<Index, Index>;  // a sequence and a key head

  // Any centre is sound, so the mean of a sample serves.
  void find_centre(const KeyRows& keys) {
    constexpr Index kSampleSize = 64;
    const Index apart = keys.count / kSampleSize | 1;
    const auto share = 1 / static_cast<float>(ceil_div(keys.count, apart));
    fill(centre_, keys.width, 0);
    for (Index key = 0; key < keys.count; key += apart) {
      with_operand_type(keys.dtype, [&](auto element) {
        load_row<decltype(element)>(keys.row<char>(key), sizeof(element), keys.width, transposed_);
      });
      add_row(transposed_, share, padded(keys.width), centre_);
    }
  }

  const View& key_;
  const Index words_, columns_;
  float *const centre_, *const transposed_;
  std::uint32_t* const bytes_;
  float* const steps_;
  Extent* const extents_;  // with a step of 0 until the tile is rounded
  Owner owner_{-1, 0};
};

// A strip's queries, negated if the scale is negative. Rows up to a whole vector repeat the last.
class RoundedQueries {
 public:
  RoundedQueries(const Problem& problem, Scratch& scratch)
      : problem_(problem),
        words_(words_for(problem.features())),
        rows_(take_matrix(scratch, kTile, problem.features())),
        transposed_(scratch.take<float>(padded(problem.features()) * kTile)),
        bytes_(scratch.take<std::uint32_t>(words_ * kTile)),
        first_sums_(scratch.take<std::uint32_t>(ceil_div(words_, kRunWords) * kTile)) {}

  void round(const Strip& strip, const float* centre) {
    const Index width = problem_.features();
    const float sign = problem_.scale < 0 ? -1 : 1;
    load_strip(problem_.query, strip, rows_);
    transpose_keys<float>(as_key_rows(rows_, strip.rows(), width), transposed_);
    for (int first = 0; first < strip.rows(); first += kLanes) {
      const Matrix from = from_key(transposed_, width, first);
      const auto feature = [&](Index n) { return load(from[n]) * sign; };
      Integers offsets{};
      const RoundedLanes lanes = round_lanes<true>(words_, feature, [&](Index word, Words bytes) {
        store_words(words_from(bytes_, words_, first) + word * kPanel, bytes);
        if (word % kRunWords == 0) offsets = Integers{};
        offsets = add_products(offsets, Words{} + kKeyOffset * 0x01010101, negated(bytes));
        store_words(first_sums_ + word / kRunWords * kTile + first, bit_cast<Words>(offsets));
      });
      Vec dot{};
      for (Index n = 0; n < width; ++n) dot = multiply_add(feature(n), splat(centre[n]), dot);
      store(dots_with_centre_ + first, dot);
      for (int n = 0; n < kLanes; ++n) {
        extents_[first + n] = {lanes.step[n], __builtin_sqrtf(lanes.squared_norm[n]),
                               __builtin_sqrtf(lanes.squared_error[n])};
      }
    }
  }

  const std::uint32_t* bytes(int r) const { return words_from(bytes_, words_, r); }
  // What a run's sums start from, which cancels the keys' offset.
  const std::uint32_t* first_sums(Index run) const { return first_sums_ + run * kTile; }
  const Extent& extent(int r) const { return extents_[r]; }
  float dot_with_centre(int r) const { return dots_with_centre_[r]; }

 private:
  static Words negated(Words bytes) {
    typedef std::uint8_t Bytes __attribute__((vector_size(kVectorBytes)));
    return bit_cast<Words>(-bit_cast<Bytes>(bytes));
  }

  const Problem& problem_;
  const Index words_;
  const Matrix rows_;
  float* const transposed_;
  std::uint32_t *const bytes_, *const first_sums_;
  Extent extents_[kTile];
  float dots_with_centre_[kTile];
};

}  // namespace
}  // namespace fasterattn

// One tile's step of the running softmax, which leaves its weights rounded. They count from the
// tile's own largest, so that a faint tile loses no more digits than any other.
#pragma once

#include "kernel/softmax.h"
#include "rounded/products.h"

namespace fasterattn {
namespace {

// 2^r for |r| <= 1/2, fitted for the least relative error, and that error's mean square. Each is as
// short as its tolerance allows.
struct CoarseExp {
  static constexpr float kFit[] = {1.00044314f, 0.703448042f, 0.238428943f};
  static constexpr float kVariance = 1.5e-6f;
  static constexpr bool kDithers = false;
};
struct FineExp {
  static constexpr float kFit[] = {0.999928073f, 0.693260986f, 0.242611128f, 0.0551716701f};
  static constexpr float kVariance = 2.8e-9f;
  // Evenly faint weights would all round one way, and err by up to 4e-3 of their tile's largest.
  static constexpr bool kDithers = true;
};

// What each key's weight gets before it is rounded. The golden ratio spreads these evenly over any
// run of keys. They are within a half, so a hidden key keeps its 0.
struct Dither {
  alignas(kCacheLine) float offsets[kTile] = {};

  constexpr Dither() {
    for (int j = 0; j < kTile; ++j) {
      const double turns = j * 0.6180339887;
      offsets[j] = static_cast<float>(0.99 * (turns - static_cast<int>(turns) - 0.5));
    }
  }
};
constexpr Dither kDither;

// A tile's scores. The true one is scores[r][j] - values.log_steps()[j] + offsets[r].
struct ShiftedScores {
  Matrix scores;
  const float* offsets;
  int rows;
};

// What the guard needs of each row's weights, in the units of `RoundedWeights::words`.
struct WeightMoments {
  float squares[kTile];
  float masses[kTile];  // without the values' steps
};

// Each row's largest score; kLowest if it has none.
inline void find_peaks(Matrix scores, int rows, float* peaks) {
  for (int first = 0; first < rows; first += kLanes) {
    const auto lanes = [&](int r) { return max_lanes<kTile>(scores[r]); };
    store(peaks + first, larger(splat(kLowest), reduce_rows<Max>(first, rows, lanes)));
  }
}

template <class Exp>
class RoundedSoftmax {
 public:
  static void update(const ShiftedScores& tile, const RoundedValues& values,
                     const RunningSoftmax& running, RoundedWeights& weights,
                     WeightMoments& moments) {
    const int rows = tile.rows;
    float peaks[kTile];
    find_peaks(tile.scores, rows, peaks);
    Vec masses[kTile], squares[kTile];
    for (int r = 0; r < rows; ++r) {
      exponentiate(tile.scores[r], peaks[r], values.inverse_steps(), weights.words[r], masses[r],
                   squares[r]);
    }
    for (int first = 0; first < rows; first += kLanes) {
      const Vec mass = reduce_rows<Sum>(first, rows, [&](int r) { return masses[r]; });
      const Vec offset = load(tile.offsets + first), peak = load(peaks + first);
      const Vec before = load(running.row_max + first);
      // Any row_max serves that keeps the sums in range, so it seldom needs to move.
      constexpr float kSlack = 8;
      const Vec level = offset + (peak + rough_log(mass * (1 / kTop)));
      const Vec after = mass != 0 && level - before > kSlack ? level : before;
      const Vec gain = mass == 0 ? Vec{} : exponential(offset - after + peak) * (1 / kTop);
      const Vec rescale = exponential(before - after);
      for (LaneBits moved = ~not_below(before, after) & keys_before(kLanes); moved;
           moved &= moved - 1) {
        float* const sums = running.sums[first + lowest_bit(moved)];
        for (Index at = 0; at < values.width(); at += kLanes) {
          store(sums + at, load(sums + at) * rescale[lowest_bit(moved)]);
        }
      }
      store(running.row_max + first, after);
      running.add_to_row_sum(first, rescale, mass * gain);
      store(weights.gains + first, gain);
      store(moments.masses + first, mass);
      store(moments.squares + first,
            reduce_rows<Sum>(first, rows, [&](int r) { return squares[r]; }));
    }
  }

 private:
  static constexpr float kTop = kTopWeight / Exp::kFit[0];  // the weight of a row's peak
  static constexpr int kTerms = sizeof(Exp::kFit) / sizeof(float);

  struct ScaledFit {
    float terms[kTerms] = {};

    constexpr ScaledFit() {
      for (int n = 0; n < kTerms; ++n) terms[n] = Exp::kFit[n] * kTop;
    }
  };
  static constexpr ScaledFit kScaledFit{};

  static FASTERATTN_INLINE void exponentiate(const float* scores, float peak,
                                             const float* inverse_steps, std::uint32_t* words,
                                             Vec& mass, Vec& square) {
    Vec masses{}, squares{};
    FASTERATTN_UNROLL
    for (int at = 0; at < kTile; at += kExpWays * kLanes) {
      Vec weights[kExpWays];
      FASTERATTN_UNROLL
      for (int n = 0; n < kExpWays; ++n) weights[n] = load(scores + at + n * kLanes) - peak;
      exp_by_fit(kScaledFit.terms, weights);
      FASTERATTN_UNROLL
      for (int n = 0; n < kExpWays; ++n) {
        masses = multiply_add(weights[n], load(inverse_steps + at + n * kLanes), masses);
        squares = multiply_add(weights[n], weights[n], squares);
        if (Exp::kDithers) weights[n] += load(kDither.offsets + at + n * kLanes);
      }
      FASTERATTN_UNROLL
      for (int n = 0; n < kExpWays; n += WideForm::kCount) {
        store_words(words + (at + n * kLanes) / WideForm::kCount, WideForm::pack(weights + n));
      }
    }
    mass = masses;
    square = squares;
  }
};

}  // namespace
}  // namespace fasterattn

// Exact top-k selection among one query's scores.
//
// 1. Guess a bound a little below the k-th score, from the mean and spread of a sample.
// 2. Copy out the candidates that reach it; if they are too few, lower it and repeat.
// 3. Find the threshold among them, and drop the rest.
// A list of keys needs only the last step. Guesses affect only the time.
#pragma once

#include <cmath>

#include "kernel/threshold.h"

namespace fasterattn {
namespace {

// A strip's scores for one query: the visible tiles, side by side. Hidden keys are -inf.
struct ScoreRow {
  Real* scores;
  const Index* columns;  // of each tile
  Index tiles;

  Index length() const { return tiles * kTile; }
};

// Some keys of one query, and their scores, which are padded with -inf to whole vectors.
struct KeyList {
  Real* scores;
  std::uint32_t* keys;
  Index count = 0;
  Real threshold = kLowest;  // of top-k: exactly the scores that reach it are kept; never -inf

  // Vectors are stored whole, and so run past the last key.
  KeyList(Scratch& scratch, Index most)
      : scores(scratch.take<Real>(most + 2 * kTile)),
        keys(scratch.take<std::uint32_t>(most + 2 * kTile)) {}

  void end_at(Index end) {
    count = end;
    store(scores + end, splat(-kInfinity));
  }

  // Keeps the order, and NaN.
  void keep_from(Real least) {
    Real* const all_scores = scores;
    std::uint32_t* const all_keys = keys;
    Index kept = 0;
    for (Index at = 0, end = count; at < end; at += kLanes) {
      const Vec score = load(all_scores + at);
      const Words key = load_words(all_keys + at);
      const LaneBits chosen = not_below(score, splat(least));
      store_chosen(all_scores + kept, score, chosen);
      store_chosen(all_keys + kept, key, chosen);
      kept += count_bits(chosen);
    }
    end_at(kept);
    threshold = least;
  }

  // NaN ranks as +inf.
  Real least_score() const {
    Vec negated = splat(-kInfinity);
    for (Index at = 0; at < count; at += kLanes) {
      const Vec score = load(scores + at);
      negated = score > -kInfinity ? larger(negated, -score) : negated;
    }
    return -reduce<Max>(negated);
  }
};

// A row with NaN or +inf keeps that score, and so comes out as NaN.
class Selector {
 public:
  Selector(Scratch& scratch, Index most_keys, Index top_k)
      : k_(top_k), search_(scratch, most_keys, top_k) {}

  void keep_best(KeyList& list) const {
    list.keep_from(search_.threshold(list.scores, list.count, {}));
  }

  // Lists the row's best, by rising key.
  void list_best(const ScoreRow& row, KeyList& list) {
    const Guess guess = guess_kth(row);
    Real bound = larger(guess.kth - kMargin * guess.spread, kLowest);
    for (Real step = kFirstRetreat; collect(row, bound, list) < k_ && bound > kLowest; step *= 4) {
      bound = step > kLastRetreat ? kLowest : larger(bound - step * guess.spread, kLowest);
    }
    list.threshold = bound;
    if (list.count > k_) list.keep_from(search_.threshold(list.scores, list.count, guess));
  }

  // With no copy, which would not pay if much of the row is kept.
  Real threshold(const ScoreRow& row) {
    return k_ < row.length() ? search_.threshold(row.scores, row.length(), guess_kth(row))
                             : kLowest;
  }

 private:
  static constexpr Index kSampleSize = 256;  // puts the guess within about 0.1 standard deviations
  static constexpr Real kMargin = 0.25;      // below the expected k-th score, in deviations
  static constexpr Real kFirstRetreat = 0.4, kLastRetreat = 2;

  // How many deviations above the mean a normal distribution has `share` of its mass left. This
  // logistic approximation is good to about 0.1 down to a share of 0.001.
  Real deviations_for(Real share) {
    if (share != last_share_) {
      const double odds = std::log(double{(1 - share) / share});
      last_share_ = share;
      last_deviations_ = static_cast<Real>(odds / (1.55 + 0.1 * std::abs(odds)));
    }
    return last_deviations_;
  }

  Guess guess_kth(const ScoreRow& row) {
    const Index length = row.length();
    // An odd number of vectors apart, so that the sample does not keep to one part of each tile.
    const Index step = (length / kSampleSize | 1) * kLanes;
    Vec seen{}, sum{}, squares{};
    Index sampled = 0;
    for (Index at = 0; at < length; at += step, sampled += kLanes) {
      const Vec score = load(row.scores + at);
      // Additive masks such as -1e9 would swamp the moments, so they count as hidden.
      const Integers ordinary = score > Real{-5e3};
      const Vec value = ordinary ? score : Vec{};
      seen += ordinary ? splat(1) : Vec{};
      sum += value;
      squares = multiply_add(value, value, squares);
    }
    const Real count = reduce<Sum>(seen), mean = reduce<Sum>(sum) / count;
    const Real spread = static_cast<Real>(
        std::sqrt(double{larger<Real>(0, reduce<Sum>(squares) / count - mean * mean)}));
    const Real share =
        static_cast<Real>(k_) * static_cast<Real>(sampled) / (count * static_cast<Real>(length));
    if (!(share < 1)) return {};
    const Real kth = mean + deviations_for(share) * spread;
    return kth > kLowest && kth < kInfinity ? Guess{kth, spread} : Guess{};
  }

  static Index collect(const ScoreRow& row, Real bound, KeyList& list) {
    Real* const scores = list.scores;
    std::uint32_t* const keys = list.keys;
    Index count = 0;
    for (Index tile = 0; tile < row.tiles; ++tile) {
      const Real* from = row.scores + tile * kTile;
      Words key =
          lane_numbers<std::uint32_t>() + static_cast<std::uint32_t>(row.columns[tile] * kTile);
      FASTERATTN_UNROLL
      for (int at = 0; at < kTile; at += kLanes, key += kLanes) {
        const Vec score = load(from + at);
        const LaneBits chosen = not_below(score, splat(bound));
        store_chosen(scores + count, score, chosen);
        store_chosen(keys + count, key, chosen);
        count += count_bits(chosen);
      }
    }
    list.end_at(count);
    return count;
  }

  const Index k_;
  const ThresholdSearch search_;
  Real last_share_ = 0, last_deviations_ = 0;
};

}  // namespace
}  // namespace fasterattn

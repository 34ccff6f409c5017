// Exact top-k selection in one row of scores.
//
// 1. Guess a bound a little below the k-th score, from the mean and spread of a sample.
// 2. Copy out the candidates that reach it; if they are too few, lower it and repeat.
// 3. Narrow a bracket around the k-th candidate by counting, then rank the few inside.
// Guesses affect only the time, and each loop has a fixed limit after which an exact method ends
// it.
#pragma once

#include <algorithm>
#include <cmath>

#include "kernel/matrix.h"

namespace fasterattn {
namespace {

// A strip's scores for one query: the visible tiles, side by side. Hidden keys are -inf.
struct ScoreRow {
  Real* scores;
  const Index* columns;  // of each tile
  Index tiles;
};

// Scores and their keys, by rising key. The scores are padded with -inf to whole vectors.
struct KeptKeys {
  Real* scores;
  std::uint32_t* keys;
  Index count;
  Real threshold;  // exactly the scores that reach it are kept; never -inf
};

class Selector {
 public:
  Selector(Scratch& scratch, Index keys, Index top_k)
      : k_(top_k),
        kept_{scratch.take<Real>(keys + 2 * kLanes), scratch.take<std::uint32_t>(keys + 2 * kLanes),
              0, 0},
        bracketed_(scratch.take<Real>(keys + 2 * kLanes)) {}

  // A row with NaN or +inf keeps at least that score, and so comes out as NaN.
  const KeptKeys& select(const ScoreRow& row) {
    const Guess guess = guess_bound(row);
    Real bound = guess.bound;
    for (Real step = kFirstRetreat; collect(row, bound) < k_ && bound > kLowest; step *= 4) {
      bound = step > kLastRetreat ? kLowest : larger(bound - step * guess.spread, kLowest);
    }
    kept_.threshold = bound;
    if (kept_.count > k_) keep_from(find_threshold(bound, guess.spread));
    return kept_;
  }

 private:
  static constexpr Index kSampleSize = 256;  // puts the guess within about 0.1 standard deviations
  static constexpr Real kMargin = 0.25;      // below the expected k-th score, in deviations
  static constexpr Real kFirstRetreat = 0.4, kLastRetreat = 2;
  static constexpr int kMostCounts = 10;  // smooth scores need about three
  static constexpr Index kFewToRank = 16;

  struct Guess {
    Real bound, spread;
  };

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

  Guess guess_bound(const ScoreRow& row) {
    const Index length = row.tiles * kTile;
    if (length < 2 * k_) return {kLowest, 0};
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
    const Real share = static_cast<Real>(k_ * sampled) / (count * static_cast<Real>(length));
    if (!(share < Real{0.6})) return {kLowest, spread};
    const Real bound = mean + (deviations_for(share) - kMargin) * spread;
    return {bound > kLowest && bound < kInfinity ? bound : kLowest, spread};
  }

  Index collect(const ScoreRow& row, Real bound) {
    Real* const scores = kept_.scores;
    std::uint32_t* const keys = kept_.keys;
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
    store(scores + count, splat(-kInfinity));
    return kept_.count = count;
  }

  void keep_from(Real threshold) {
    const KeptKeys all = kept_;
    Index count = 0;
    for (Index at = 0; at < all.count; at += kLanes) {
      const Vec score = load(all.scores + at);
      const Words key = load_words(all.keys + at);
      const LaneBits chosen = not_below(score, splat(threshold));
      store_chosen(all.scores + count, score, chosen);
      store_chosen(all.keys + count, key, chosen);
      count += count_bits(chosen);
    }
    store(all.scores + count, splat(-kInfinity));
    kept_.count = count;
    kept_.threshold = threshold;
  }

  Index count_from(Real pivot) const {
    Index count = 0;
    for (Index at = 0; at < kept_.count; at += kLanes) {
      count += count_bits(not_below(load(kept_.scores + at), splat(pivot)));
    }
    return count;
  }

  // A value that exactly the top k candidates and their ties reach. All of them reach `low`.
  Real find_threshold(Real low, Real spread) {
    Vec max_lanes = splat(kLowest), negated_least = max_lanes;
    LaneBits unrankable = 0;
    for (Index at = 0; at < kept_.count; at += kLanes) {
      const Vec score = load(kept_.scores + at);
      max_lanes = larger(max_lanes, score);
      negated_least = larger(negated_least, score == -kInfinity ? score : -score);
      unrankable |= not_below(score, splat(kInfinity));
    }
    if (unrankable) return low;
    low = -reduce<Max>(negated_least);
    Real high = reduce<Max>(max_lanes);
    if (low == high) return low;

    // `reach_low` candidates reach `low`, at least k; `reach_high`, fewer, reach `ceiling`.
    Real ceiling = kInfinity;
    Index reach_low = kept_.count, reach_high = 0;
    for (int round = 0; round < kMostCounts && reach_low - reach_high > kFewToRank; ++round) {
      Real pivot = low + (high - low) * share_below_kth(reach_low, reach_high);
      // Until the bracket has a real top, an outlier could put the pivot far too high.
      if (reach_high == 0 && spread > 0)
        pivot = smaller(pivot, low + spread * kMargin * (round + 1));
      if (!(pivot > low && pivot <= high)) break;
      const Index reach = count_from(pivot);
      if (reach == k_) return pivot;
      if (reach > k_) {
        low = pivot;
        reach_low = reach;
      } else {
        high = ceiling = pivot;
        reach_high = reach;
      }
    }
    return rank_between(low, ceiling, k_ - reach_high);
  }

  // Where in the bracket to count next: just past the k-th, seen from the nearer end, so that the
  // other end moves too.
  Real share_below_kth(Index reach_low, Index reach_high) const {
    const auto inside = static_cast<Real>(reach_low - reach_high);
    const auto below = static_cast<Real>(reach_low - k_);
    constexpr Real kOvershoot = kFewToRank / 4;
    return (2 * below < inside ? below + kOvershoot : below - kOvershoot) / inside;
  }

  // The `rank`-th largest of the candidates from `low` up to, but not including, `ceiling`.
  Real rank_between(Real low, Real ceiling, Index rank) const {
    Real* const inside = bracketed_;
    Index count = 0;
    for (Index at = 0; at < kept_.count; at += kLanes) {
      const Vec score = load(kept_.scores + at);
      const LaneBits chosen = not_below(score, splat(low)) & ~not_below(score, splat(ceiling));
      store_chosen(inside + count, score, chosen);
      count += count_bits(chosen);
    }
    if (count > kFewToRank) {
      std::nth_element(inside, inside + rank - 1, inside + count,
                       [](Real a, Real b) { return a > b; });
      return inside[rank - 1];
    }
    store(inside + count, splat(-kInfinity));
    Vec best = splat(-kInfinity);
    for (Index at = 0; at < count; at += kLanes) {
      const Vec score = load(inside + at);
      Integers reached_by{};
      for (Index n = 0; n < count; ++n) reached_by -= splat(inside[n]) >= score;
      best = larger(best, reached_by >= static_cast<Integer>(rank) ? score : splat(-kInfinity));
    }
    return reduce<Max>(best);
  }

  const Index k_;
  KeptKeys kept_;
  Real* const bracketed_;
  Real last_share_ = 0, last_deviations_ = 0;
};

}  // namespace
}  // namespace fasterattn

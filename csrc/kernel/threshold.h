// The top-k threshold of some scores: narrow a bracket around the k-th by counting, then rank the
// few inside. The counts have a fixed limit, after which an exact method ends the search.
#pragma once

#include <algorithm>

#include "kernel/matrix.h"

namespace fasterattn {
namespace {

// Where the k-th score is expected, and the scores' standard deviation; by default, unknown.
struct Guess {
  Real kth = kLowest, spread = 0;
};

class ThresholdSearch {
 public:
  ThresholdSearch(Scratch& scratch, Index most_scores, Index top_k)
      : k_(top_k), bracketed_(scratch.take<Real>(most_scores + 2 * kTile)) {}

  // A value that exactly the top k and their ties reach, with NaN as +inf; kLowest if all that are
  // above -inf stay. The scores are padded with -inf to whole vectors.
  Real threshold(const Real* scores, Index count, Guess guess) const {
    if (count <= k_) return kLowest;
    Vec most = splat(kLowest), least = splat(kInfinity);
    Integers hidden{}, rankable = Integers{} - 1;
    for (Index at = 0; at < count; at += kLanes) {
      const Vec score = load(scores + at);
      const Integers is_hidden = score == -kInfinity;
      most = larger(most, score);
      // Setting every bit makes a NaN, which `smaller` passes over.
      least = smaller(bit_cast<Vec>(bit_cast<Integers>(score) | is_hidden), least);
      hidden -= is_hidden;
      rankable &= score < kInfinity;
    }
    const Index visible = round_up(count, kLanes) - sum_lanes(hidden);
    if (visible <= k_) return kLowest;
    if (sum_lanes(rankable) != -kLanes) return rank_beside_nan(scores, count);
    return narrow_down(scores, count, {-reduce<Max>(-least), reduce<Max>(most), visible}, guess);
  }

  static Index count_from(const Real* scores, Index count, Real pivot) {
    Integers reach{};
#pragma GCC unroll 4
    for (Index at = 0; at < count; at += kLanes) reach -= load(scores + at) >= pivot;
    return sum_lanes(reach);
  }

 private:
  static constexpr int kMostCounts = 12;  // smooth scores need about four
  static constexpr Index kFewToRank = 16;

  // `reach_low` scores reach `low`, at least k; `reach_high`, fewer, reach `ceiling`.
  struct Bracket {
    Real low, high;
    Index reach_low, reach_high = 0;
    Real ceiling = kInfinity;  // `high`, once that is not the largest score

    Index inside() const { return reach_low - reach_high; }
  };

  static Index sum_lanes(Integers lanes) {
    Index sum = 0;
    for (int lane = 0; lane < kLanes; ++lane) sum += lanes[lane];
    return sum;
  }

  Real narrow_down(const Real* scores, Index count, Bracket bracket, Guess guess) const {
    if (bracket.low == bracket.high) return bracket.low;
    bool low_is_an_extreme = true;
    for (int round = 0; round < kMostCounts && bracket.inside() > kFewToRank; ++round) {
      Real pivot = bracket.low + (bracket.high - bracket.low) * share_below_kth(bracket);
      // An end that is still an extreme may be an outlier, and draw the pivot far towards it.
      const Real step = guess.spread * Real{0.125} * static_cast<Real>(1 << round >> 1);
      if (round == 0 && guess.kth > bracket.low && guess.kth <= bracket.high) {
        pivot = guess.kth;
      } else if (step > 0 && bracket.reach_high == 0) {
        pivot = smaller(pivot, bracket.low + step);
      } else if (step > 0 && low_is_an_extreme) {
        pivot = larger(pivot, bracket.high - step);
      }
      if (!(pivot > bracket.low && pivot <= bracket.high)) break;
      const Index reach = count_from(scores, count, pivot);
      if (reach == k_) return pivot;
      if (reach > k_) {
        bracket.low = pivot;
        bracket.reach_low = reach;
        low_is_an_extreme = false;
      } else {
        bracket.high = bracket.ceiling = pivot;
        bracket.reach_high = reach;
      }
    }
    return rank_inside(scores, count, bracket);
  }

  // Where in the bracket to count next: just past the k-th, seen from the nearer end, so that the
  // other end moves too.
  Real share_below_kth(const Bracket& bracket) const {
    const auto inside = static_cast<Real>(bracket.inside());
    const auto below = static_cast<Real>(bracket.reach_low - k_);
    constexpr Real kOvershoot = kFewToRank / 4;
    const Real share = (2 * below < inside ? below + kOvershoot : below - kOvershoot) / inside;
    // Candidates thin out towards the largest, roughly as an exponential's tail.
    return bracket.reach_high == 0 && share < Real{0.5} ? share / 4 : share;
  }

  Real rank_inside(const Real* scores, Index count, const Bracket& bracket) const {
    Real* const inside = bracketed_;
    const Index rank = k_ - bracket.reach_high;
    const Vec low = splat(bracket.low), ceiling = splat(bracket.ceiling);
    Index found = 0;
    for (Index at = 0; at < count; at += kLanes) {
      const Vec score = load(scores + at);
      const LaneBits chosen = not_below(score, low) & ~not_below(score, ceiling);
      store_chosen(inside + found, score, chosen);
      found += count_bits(chosen);
    }
    if (found > kFewToRank) return nth_largest(found, rank);
    fill(inside + found, kFewToRank, -kInfinity);
    Vec best = splat(-kInfinity);
    FASTERATTN_UNROLL
    for (Index at = 0; at < kFewToRank; at += kLanes) {
      const Vec score = load(inside + at);
      Integers reached_by{};
      FASTERATTN_UNROLL
      for (Index n = 0; n < kFewToRank; ++n) reached_by -= splat(inside[n]) >= score;
      best = larger(best, reached_by >= static_cast<Integer>(rank) ? score : splat(-kInfinity));
    }
    return reduce<Max>(best);
  }

  Real rank_beside_nan(const Real* scores, Index count) const {
    for (Index at = 0; at < count; at += kLanes) {
      store(bracketed_ + at, smaller(load(scores + at), splat(kInfinity)));
    }
    return nth_largest(count, k_);
  }

  Real nth_largest(Index count, Index rank) const {
    std::nth_element(bracketed_, bracketed_ + rank - 1, bracketed_ + count,
                     [](Real a, Real b) { return a > b; });
    return bracketed_[rank - 1];
  }

  const Index k_;
  Real* const bracketed_;
};

}  // namespace
}  // namespace fasterattn

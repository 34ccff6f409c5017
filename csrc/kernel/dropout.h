// Dropout as a hash of (seed, batch, head, query, key). `dropout_factors` in Python defines it.
#pragma once

#include <initializer_list>

#include "plan/strips.h"
#include "simd/memory.h"

namespace fasterattn {
namespace {

// The draws for the rows of one strip.
class Dropout {
 public:
  static Real keep_scale(const Problem& problem) {
    return problem.dropout_p < 1 ? static_cast<Real>(1 / (1 - problem.dropout_p)) : 0;
  }

  void start(const Problem& problem, const Strip& strip) {
    if (problem.dropout_p == 0) return;
    drop_threshold_ = static_cast<std::int32_t>(problem.dropout_p * (1 << kDrawBits));
    const Sequence& sequence = strip.sequence;
    strip.for_each_row([&](int r, Index head, Index row) {
      const auto row_word = [&](std::uint64_t seed) {
        std::uint32_t word = mix(static_cast<std::uint32_t>(seed));
        for (Index part : {sequence.batch, head, sequence.query_start + row}) {
          word = mix(word + static_cast<std::uint32_t>(part));
        }
        return word;
      };
      before_[r] =
          row_word(problem.seed) + static_cast<std::uint32_t>(sequence.key_start) * kKeyStep;
      after_[r] = row_word(problem.seed >> 32);
    });
  }

  // -1 in the lanes whose key row `r` keeps.
  FASTERATTN_INLINE Integers keeps(int r, Words keys) const {
    return keeps_steps(r, keys * kKeyStep);
  }

  // Zeroes the dropped weights in row `r` of a tile.
  FASTERATTN_INLINE void apply(int r, Index first_key, Real* weights) const {
    FASTERATTN_UNROLL
    for (int at = 0; at < kTile; at += kLanes) {
      store(weights + at, keeps(r, first_key + at) ? load(weights + at) : Vec{});
    }
  }

  // The same for a row that a paired build has paired.
  FASTERATTN_INLINE void apply_to_operand(int r, Index first_key, Real* weights) const {
#if defined(FASTERATTN_BFLOAT16)
    // All ones are a NaN, which stays all ones in bfloat16.
    const auto kept = [&](int at) { return bit_cast<Vec>(keeps(r, first_key + at)); };
    FASTERATTN_UNROLL
    for (int at = 0; at < kTile; at += 2 * kLanes) {
      const auto both = bit_cast<Words>(pair_in_order(kept(at), kept(at + kLanes)));
      store(weights + at / 2, bit_cast<Vec>(bit_cast<Words>(load(weights + at / 2)) & both));
    }
#else
    apply(r, first_key, weights);
#endif
  }

  // As the first, for consecutive keys.
  FASTERATTN_INLINE Integers keeps(int r, Index first_key) const {
    return keeps_steps(r, lane_numbers<std::uint32_t>() * kKeyStep +
                              static_cast<std::uint32_t>(first_key) * kKeyStep);
  }

 private:
  static constexpr int kDrawBits = 24;
  static constexpr std::uint32_t kKeyStep = 0x9e3779b9;
  static constexpr std::uint32_t kFirstMultiplier = 0x7feb352d, kSecondMultiplier = 0x846ca68b;

  template <class Word>
  static FASTERATTN_INLINE Word scramble(Word word) {
    word = (word ^ word >> 16) * kFirstMultiplier;
    return word ^ word >> 15;
  }

  static std::uint32_t mix(std::uint32_t word) {
    word = scramble(word) * kSecondMultiplier;
    return word ^ word >> 16;
  }

  FASTERATTN_INLINE Integers keeps_steps(int r, Words steps) const {
    const Words word = (scramble(steps + before_[r]) + after_[r]) * kSecondMultiplier;
    return __builtin_convertvector(word >> (32 - kDrawBits), Integers) >= drop_threshold_;
  }

  std::uint32_t before_[kTile], after_[kTile];
  std::int32_t drop_threshold_;
};

}  // namespace
}  // namespace fasterattn

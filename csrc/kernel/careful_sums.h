// A dense product gives a hidden key a weight of 0, which does not hide NaN or infinity. So a pass
// reports sums that are not finite, and is then run again with `Problem::is_careful`, which takes
// the product below. A sum that only hidden numbers spoiled gets the bits that finite ones give.
#pragma once

#include "kernel/products.h"

namespace fasterattn {
namespace {

FASTERATTN_INLINE void report_unless_finite(const Problem& problem, Matrix sums, int rows,
                                            Index width) {
  if (!problem.has_spoiled_sums) return;
  Integers is_nan{};
  for (int r = 0; r < rows; ++r) {
    for (Index at = 0; at < width; at += kLanes) is_nan |= load(sums[r] + at) * 0 != 0;
  }
  if (reduce<Sum>(is_nan ? splat(1) : Vec{}) != 0) *problem.has_spoiled_sums = true;
}

// Of one row of a tile: the keys whose score is not below `threshold`. NaN is not.
FASTERATTN_INLINE std::uint64_t keys_that_reach(const Real* scores, Real threshold) {
  std::uint64_t keys = 0;
  FASTERATTN_UNROLL
  for (int at = 0; at < kTile; at += kLanes) {
    keys |= std::uint64_t{not_below(load(scores + at), splat(threshold))} << at;
  }
  return keys;
}

// Leaves the bits of the scores above -inf: a bias hides keys without clearing theirs.
[[gnu::noinline]] inline void clear_hidden_bits(Matrix scores, TileBits& bits) {
  for (int r = 0; r < bits.count; ++r) bits.rows[r] = keys_that_reach(scores[r], kLowest);
  bits.full = false;
}

class CarefulSums {
 public:
  CarefulSums(const Problem& problem, Scratch& scratch, Index width)
      : finite_(problem.is_careful ? take_matrix(scratch, kTile / kPack, width) : Matrix{}) {}

  // `weighted_sums`, in which a row of `rows` reaches only the results whose bit is set.
  template <Update kUpdate>
  void add(Scalars weights, Matrix rows, Index width, const TileBits& bits, Matrix result,
           Prefetcher& prefetcher, const Real* factors = nullptr) const {
    if (finite_.data)
      return add_seen<kUpdate>(weights, rows, width, bits, result, prefetcher, factors);
    weighted_sums<kUpdate>(weights, rows, width, bits, result, prefetcher, factors);
  }

 private:
  template <Update kUpdate>
  [[gnu::noinline]] void add_seen(Scalars weights, Matrix rows, Index width, const TileBits& bits,
                                  Matrix result, Prefetcher& prefetcher,
                                  const Real* factors) const {
    const std::uint64_t spoiled = copy_finite(rows, bits.any_of(0, bits.count), width);
    weighted_sums<kUpdate>(weights, finite_, width, bits, result, prefetcher, factors);
    for (int r = 0; r < bits.count; ++r) {
      for (std::uint64_t rest = bits.rows[r] & spoiled; rest; rest &= rest - 1) {
        const int j = lowest_bit(rest);
        const Vec weight = unpaired(splat(*weights.at(r, j / kPack)), j % kPack);
        for (Index at = 0; at < width; at += kLanes) {
          const Vec term = unpaired(load(rows[j / kPack] + at), j % kPack);
          store(result[r] + at, load(result[r] + at) + (term * 0 == 0 ? Vec{} : weight * term));
        }
      }
    }
  }

  // Copies the rows up to the last that is `used`, with zeros for what is not finite. Returns those
  // that held any such number.
  std::uint64_t copy_finite(Matrix rows, std::uint64_t used, Index width) const {
    std::uint64_t spoiled = 0;
    for (int j = 0; used && j < past_highest_bit(used); j += kPack) {
      Vec probes[kPack] = {};
      for (Index at = 0; at < width; at += kLanes) {
        Vec parts[kPack];
        for (int n = 0; n < kPack; ++n) {
          const Vec part = unpaired(load(rows[j / kPack] + at), n);
          probes[n] += part * 0;
          parts[n] = part * 0 == 0 ? part : Vec{};
        }
        store(finite_[j / kPack] + at, paired(parts));
      }
      for (int n = 0; n < kPack; ++n) {
        spoiled |= std::uint64_t{reduce<Sum>(probes[n]) != 0} << (j + n);
      }
    }
    return spoiled;
  }

#if defined(FASTERATTN_BFLOAT16)
  static Vec unpaired(Vec pairs, int n) {
    const auto words = bit_cast<Words>(pairs);
    return bit_cast<Vec>(n == 0 ? words << 16 : words >> 16 << 16);
  }
  static Vec paired(const Vec (&parts)[2]) {
    return bit_cast<Vec>(bit_cast<Words>(parts[0]) >> 16 | bit_cast<Words>(parts[1]));
  }
#else
  static Vec unpaired(Vec numbers, int) { return numbers; }
  static Vec paired(const Vec (&parts)[1]) { return parts[0]; }
#endif

  const Matrix finite_;
};

}  // namespace
}  // namespace fasterattn

// The vector layer: this build's operations, and those across lanes that are built from them.
#pragma once

#if defined(FASTERATTN_AVX512)
#include "simd/avx512.h"
#elif defined(FASTERATTN_AVX2)
#include "simd/avx2.h"
#elif defined(FASTERATTN_NEON)
#include "simd/neon.h"
#endif
// Last, so that its templates see the overloads above.
#include "simd/portable.h"

namespace fasterattn {
namespace {

FASTERATTN_INLINE int count_bits(std::uint64_t bits) { return __builtin_popcountll(bits); }
// `bits` must not be 0.
FASTERATTN_INLINE int lowest_bit(std::uint64_t bits) { return __builtin_ctzll(bits); }
FASTERATTN_INLINE int past_highest_bit(std::uint64_t bits) { return 64 - __builtin_clzll(bits); }

FASTERATTN_INLINE Vec magnitude(Vec x) {
  return bit_cast<Vec>(bit_cast<Integers>(x) & std::numeric_limits<Integer>::max());
}

template <int kRun, int kSide, int... kLane>
FASTERATTN_INLINE Vec alternate_runs(Vec a, Vec b, std::integer_sequence<int, kLane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(
      a, b, ((kLane & kRun ? kLanes + kLane - kRun : kLane) + kSide * kRun)...);
#else
  return __builtin_shuffle(
      a, b, Integers{((kLane & kRun ? kLanes + kLane - kRun : kLane) + kSide * kRun)...});
#endif
}

// Cuts both vectors into runs of kRun lanes, and interleaves their even (kSide 0) or odd runs.
template <int kRun, int kSide>
FASTERATTN_INLINE Vec alternate_runs(Vec a, Vec b) {
  return alternate_runs<kRun, kSide>(a, b, std::make_integer_sequence<int, kLanes>{});
}

template <int kRun = kLanes / 2>
FASTERATTN_INLINE void transpose(Vec (&rows)[kLanes]) {
  FASTERATTN_UNROLL
  for (int n = 0; n < kLanes; ++n) {
    if (n & kRun) continue;
    const Vec a = rows[n], b = rows[n + kRun];
    rows[n] = alternate_runs<kRun, 0>(a, b);
    rows[n + kRun] = alternate_runs<kRun, 1>(a, b);
  }
  if constexpr (kRun > 1) transpose<kRun / 2>(rows);
}

struct Sum {
  FASTERATTN_INLINE Vec operator()(Vec a, Vec b) const { return a + b; }
};
struct Max {
  FASTERATTN_INLINE Vec operator()(Vec a, Vec b) const { return larger(a, b); }
};

// Lane n of the result combines the lanes of rows[n], in the same order for every n. It takes three
// operations a row, against 2 log2(kLanes) for reducing each alone. Overwrites `rows`.
template <class Combine, int kRun = kLanes / 2>
FASTERATTN_INLINE Vec reduce_each(Vec (&rows)[kLanes]) {
  FASTERATTN_UNROLL
  for (int n = 0; n < kRun; ++n) {
    const Vec a = rows[n], b = rows[n + kRun];
    rows[n] = Combine{}(alternate_runs<kRun, 0>(a, b), alternate_runs<kRun, 1>(a, b));
  }
  if constexpr (kRun > 1) return reduce_each<Combine, kRun / 2>(rows);
  return rows[0];
}

template <class Combine, int kRun = kLanes / 2>
FASTERATTN_INLINE Real reduce(Vec x) {
  x = Combine{}(x, alternate_runs<kRun, 1>(x, x));
  if constexpr (kRun > 1) return reduce<Combine, kRun / 2>(x);
  return x[0];
}

}  // namespace
}  // namespace fasterattn

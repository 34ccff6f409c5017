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

// On x86, a compiler would otherwise load it again for each multiply-add that uses it.
FASTERATTN_INLINE Vec in_register(Vec x) {
#if defined(FASTERATTN_AVX2) || defined(FASTERATTN_AVX512)
  asm("" : "+v"(x));
#endif
  return x;
}

FASTERATTN_INLINE Vec magnitude(Vec x) {
  return bit_cast<Vec>(bit_cast<Integers>(x) & std::numeric_limits<Integer>::max());
}

// Lane n of the result is lane `kSource(n)` of `a`, or counting on, of `b`.
template <int (*kSource)(int), int... kLane>
FASTERATTN_INLINE Vec shuffle(Vec a, Vec b, std::integer_sequence<int, kLane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, kSource(kLane)...);
#else
  constexpr Integers kSources{kSource(kLane)...};
  return __builtin_shuffle(a, b, kSources);
#endif
}

template <int kRun, int kSide>
constexpr int lane_of_alternate_run(int lane) {
  return (lane & kRun ? kLanes + lane - kRun : lane) + kSide * kRun;
}

// Cuts both vectors into runs of kRun lanes, and interleaves their even (kSide 0) or odd runs.
template <int kRun, int kSide>
FASTERATTN_INLINE Vec alternate_runs(Vec a, Vec b) {
  return shuffle<lane_of_alternate_run<kRun, kSide>>(a, b,
                                                     std::make_integer_sequence<int, kLanes>{});
}

template <int kSide>
constexpr int lane_of_zip(int lane) {
  return lane % 2 * kLanes + lane - lane % kNearLanes +
         (kSide * kNearLanes + lane % kNearLanes) / 2;
}

// Within each kNearLanes, interleaves the first (kSide 0) or second halves of both vectors.
template <int kSide>
FASTERATTN_INLINE Vec zip(Vec a, Vec b) {
  return shuffle<lane_of_zip<kSide>>(a, b, std::make_integer_sequence<int, kLanes>{});
}

// Transposes each square of kSide rows by as many lanes. Runs of kWhole lanes, which is 1 or
// kNearLanes, stay together: row kWhole a + j gets the a-th run of each row kWhole b + j.
template <int kSide, int kWhole = 1, int kRows>
FASTERATTN_INLINE void transpose(Vec (&rows)[kRows]) {
  if constexpr (kSide > kWhole) {
    constexpr int kRun = kSide / 2;
    FASTERATTN_UNROLL
    for (int n = 0; n < kRows; ++n) {
      if (n & kRun) continue;
      const Vec a = rows[n], b = rows[n + kRun];
      rows[n] = kRun < kNearLanes ? zip<0>(a, b) : alternate_runs<kRun, 0>(a, b);
      rows[n + kRun] = kRun < kNearLanes ? zip<1>(a, b) : alternate_runs<kRun, 1>(a, b);
    }
    transpose<kRun, kWhole>(rows);
  }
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

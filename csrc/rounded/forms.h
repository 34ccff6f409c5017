// The forms of a rounded product. A word is one lane of an operand, and holds kCount numbers that
// are neighbours along the summed axis.
#pragma once

#include "simd/bytes.h"
#include "simd/shorts.h"

namespace fasterattn {
namespace {

// Adding this rounds to a whole number, and leaves that in the lowest bits.
constexpr float kRounder = 0x1.8p23f;

template <int kCount>
FASTERATTN_INLINE Words to_word(const Vec (&numbers)[kCount]) {
  if constexpr (kCount == 1) {
    return bit_cast<Words>(numbers[0]);
  } else {
    constexpr int kBits = 32 / kCount;
    Words word = bit_cast<Words>(numbers[kCount - 1] + kRounder) << (32 - kBits);
    FASTERATTN_UNROLL
    for (int n = 0; n < kCount - 1; ++n) {
      word |= (bit_cast<Words>(numbers[n] + kRounder) & ((1u << kBits) - 1)) << kBits * n;
    }
    return word;
  }
}

// In each form, `add` takes the operand that lies along the lanes, and then the broadcast one.

struct ByteForm {
  static constexpr int kCount = 4;
  using Sums = Integers;

  template <int kVectors>
  static FASTERATTN_INLINE void add(Sums (&sums)[kVectors], const Words (&a)[kVectors], Words b) {
#if defined(FASTERATTN_AVX2)
    if constexpr (kVectors == 2) return add_products(sums, a, b);
#endif
    FASTERATTN_UNROLL
    for (int v = 0; v < kVectors; ++v) sums[v] = add_products(sums[v], a[v], b);
  }
  static FASTERATTN_INLINE Vec total(Sums sums) {
    return __builtin_convertvector(whole_sums(sums), Vec);
  }
};

// `WideForm` is that of weights and values, and of the scores that bytes would spoil.
#if defined(FASTERATTN_NEON)

struct WideForm {
  static constexpr int kCount = 1;
  using Sums = Vec;

  template <int kVectors>
  static FASTERATTN_INLINE void add(Sums (&sums)[kVectors], const Words (&a)[kVectors], Words b) {
    FASTERATTN_UNROLL
    for (int v = 0; v < kVectors; ++v)
      sums[v] = multiply_add(bit_cast<Vec>(a[v]), bit_cast<Vec>(b), sums[v]);
  }
  static FASTERATTN_INLINE Vec total(Sums sums) { return sums; }
  static FASTERATTN_INLINE Words pack(const Vec* numbers) { return bit_cast<Words>(numbers[0]); }
  static int packed_from(int word, int) { return word; }
};

#else

struct WideForm {
  static constexpr int kCount = 2;
  using Sums = Integers;

  template <int kVectors>
  static FASTERATTN_INLINE void add(Sums (&sums)[kVectors], const Words (&a)[kVectors], Words b) {
#if defined(FASTERATTN_AVX2)
    if constexpr (kVectors == 2) return add_short_products(sums, a, b);
#endif
    FASTERATTN_UNROLL
    for (int v = 0; v < kVectors; ++v) sums[v] = add_short_products(sums[v], a[v], b);
  }
  static FASTERATTN_INLINE Vec total(Sums sums) { return __builtin_convertvector(sums, Vec); }

  // kCount vectors of neighbours as one of words, in whatever order costs least.
  static FASTERATTN_INLINE Words pack(const Vec* numbers) {
    return round_to_shorts(numbers[0], numbers[1]);
  }
  // Of a row that was packed so: the place that the n-th number of a word came from.
  static int packed_from(int word, int n) {
    const Vec places[] = {lane_numbers<float>(), lane_numbers<float>() + float{kLanes}};
    return word / kLanes * kLanes * kCount + (pack(places)[word % kLanes] >> 16 * n & 0xffff);
  }
};

#endif

}  // namespace
}  // namespace fasterattn

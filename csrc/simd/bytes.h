// Products of 8-bit integers, and the 16-bit lanes of the top-k screen.
#pragma once

#include "simd/vector.h"

namespace fasterattn {
namespace {

constexpr int kShortLanes = 2 * kLanes;
typedef std::int16_t Shorts __attribute__((vector_size(kVectorBytes), may_alias));

// Each instruction set defines:
//
//   kKeyOffset          what each byte of a key is stored with, added to it
//   kHasShortSums       whether a lane of `add_products` is two wrapping 16-bit sums, one for each
//                       pair of bytes; a pair's two products must then add up to an int16
//   add_products        adds, in each lane, the four products of a key's bytes with a query's
//   whole_sums          those lanes as 32-bit numbers
//   narrow              two vectors of numbers that fit 16 bits, in order
//   times_share         x * share / 2^15, rounded to nearest
//   select              as for Vec
//   reaching            bit n is set if the n-th of 64 aligned numbers is at least `bar`

#if defined(FASTERATTN_AVX512)

constexpr std::uint32_t kKeyOffset = 128;

#if defined(__AVX512VNNI__)

constexpr bool kHasShortSums = false;

FASTERATTN_INLINE Integers add_products(Integers sums, Words keys, Words query) {
  // Given the intrinsic, GCC 12 keeps the sums in memory.
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(keys), "v"(query));
  return sums;
}

FASTERATTN_INLINE Integers whole_sums(Integers sums) { return sums; }

#else

constexpr bool kHasShortSums = true;  // as for AVX2

FASTERATTN_INLINE Integers add_products(Integers sums, Words keys, Words query) {
  const __m512i pairs = _mm512_maddubs_epi16(bit_cast<__m512i>(keys), bit_cast<__m512i>(query));
  sums = bit_cast<Integers>(_mm512_add_epi16(bit_cast<__m512i>(sums), pairs));
  asm("" : "+v"(sums));
  return sums;
}

FASTERATTN_INLINE Integers whole_sums(Integers sums) {
  return bit_cast<Integers>(_mm512_madd_epi16(bit_cast<__m512i>(sums), _mm512_set1_epi16(1)));
}

#endif

FASTERATTN_INLINE Shorts narrow(Integers a, Integers b) {
  const __m512i by_fours = _mm512_packs_epi32(bit_cast<__m512i>(a), bit_cast<__m512i>(b));
  const __m512i order = _mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7);
  return bit_cast<Shorts>(_mm512_maskz_permutexvar_epi64(0xff, order, by_fours));
}

FASTERATTN_INLINE Shorts times_share(Shorts x, Shorts share) {
  return bit_cast<Shorts>(_mm512_mulhrs_epi16(bit_cast<__m512i>(x), bit_cast<__m512i>(share)));
}

FASTERATTN_INLINE Shorts select(LaneBits bits, Shorts if_set, Shorts if_clear) {
  return bit_cast<Shorts>(
      _mm512_mask_blend_epi16(bits, bit_cast<__m512i>(if_clear), bit_cast<__m512i>(if_set)));
}

FASTERATTN_INLINE std::uint64_t reaching(const Shorts* numbers, Shorts bar) {
  const auto half = [&](int n) -> std::uint64_t {
    return _mm512_cmpge_epi16_mask(bit_cast<__m512i>(numbers[n]), bit_cast<__m512i>(bar));
  };
  return half(0) | half(1) << 32;
}

#elif defined(FASTERATTN_AVX2)

constexpr std::uint32_t kKeyOffset = 128;
// Widening each product would take a second multiplication, and halve the speed.
constexpr bool kHasShortSums = true;

FASTERATTN_INLINE Integers add_products(Integers sums, Words keys, Words query) {
  const __m256i pairs = _mm256_maddubs_epi16(bit_cast<__m256i>(keys), bit_cast<__m256i>(query));
  sums = bit_cast<Integers>(_mm256_add_epi16(bit_cast<__m256i>(sums), pairs));
  asm("" : "+x"(sums));  // or the compiler regroups the additions, and runs out of registers
  return sums;
}

// Two at once. Zen 3 spreads them better over its pipes if both products come first.
FASTERATTN_INLINE void add_products(Integers (&sums)[2], const Words (&keys)[2], Words query) {
  Integers first = sums[0], second = sums[1], first_product, second_product;
  asm("vpmaddubsw %6, %4, %2; vpmaddubsw %6, %5, %3; vpaddw %2, %0, %0; vpaddw %3, %1, %1"
      : "+x"(first), "+x"(second), "=&x"(first_product), "=&x"(second_product)
      : "x"(keys[0]), "x"(keys[1]), "x"(query));
  sums[0] = first;
  sums[1] = second;
}

FASTERATTN_INLINE Integers whole_sums(Integers sums) {
  return bit_cast<Integers>(_mm256_madd_epi16(bit_cast<__m256i>(sums), _mm256_set1_epi16(1)));
}

FASTERATTN_INLINE Shorts narrow(Integers a, Integers b) {
  const __m256i by_fours = _mm256_packs_epi32(bit_cast<__m256i>(a), bit_cast<__m256i>(b));
  return bit_cast<Shorts>(_mm256_permute4x64_epi64(by_fours, 0b11'01'10'00));
}

FASTERATTN_INLINE Shorts times_share(Shorts x, Shorts share) {
  return bit_cast<Shorts>(_mm256_mulhrs_epi16(bit_cast<__m256i>(x), bit_cast<__m256i>(share)));
}

FASTERATTN_INLINE Shorts select(LaneBits bits, Shorts if_set, Shorts if_clear) {
  constexpr Shorts kEach = {1,   2,   4,    8,    16,   32,   64,    128,
                            256, 512, 1024, 2048, 4096, 8192, 16384, -32768};
  return (kEach & static_cast<std::int16_t>(bits)) == kEach ? if_set : if_clear;
}

FASTERATTN_INLINE std::uint64_t reaching(const Shorts* numbers, Shorts bar) {
  const auto below_in_half = [&](int n) -> std::uint64_t {
    const __m256i by_eights = _mm256_packs_epi16(bit_cast<__m256i>(bar > numbers[n]),
                                                 bit_cast<__m256i>(bar > numbers[n + 1]));
    return static_cast<std::uint32_t>(
        _mm256_movemask_epi8(_mm256_permute4x64_epi64(by_eights, 0b11'01'10'00)));
  };
  return ~(below_in_half(0) | below_in_half(2) << 32);
}

#elif defined(FASTERATTN_NEON)

constexpr std::uint32_t kKeyOffset = 0;
constexpr bool kHasShortSums = false;

FASTERATTN_INLINE Integers add_products(Integers sums, Words keys, Words query) {
  return vdotq_s32(sums, bit_cast<int8x16_t>(keys), bit_cast<int8x16_t>(query));
}

FASTERATTN_INLINE Integers whole_sums(Integers sums) { return sums; }

FASTERATTN_INLINE Shorts narrow(Integers a, Integers b) {
  return vuzp1q_s16(bit_cast<int16x8_t>(a), bit_cast<int16x8_t>(b));
}

FASTERATTN_INLINE Shorts times_share(Shorts x, Shorts share) { return vqrdmulhq_s16(x, share); }

FASTERATTN_INLINE Shorts select(LaneBits bits, Shorts if_set, Shorts if_clear) {
  constexpr Shorts kEach = {1, 2, 4, 8, 16, 32, 64, 128};
  return (kEach & static_cast<std::int16_t>(bits)) == kEach ? if_set : if_clear;
}

FASTERATTN_INLINE std::uint64_t reaching(const Shorts* numbers, Shorts bar) {
  const auto quarter = [&](int n) {
    const uint8x16_t set = vuzp1q_u8(bit_cast<uint8x16_t>(numbers[n] >= bar),
                                     bit_cast<uint8x16_t>(numbers[n + 1] >= bar));
    return set & bit_cast<uint8x16_t>(vdupq_n_u64(0x8040201008040201));
  };
  const uint8x16_t by_fours =
      vpaddq_u8(vpaddq_u8(quarter(0), quarter(2)), vpaddq_u8(quarter(4), quarter(6)));
  return bit_cast<uint64x2_t>(vpaddq_u8(by_fours, by_fours))[0];
}

#endif

}  // namespace
}  // namespace fasterattn

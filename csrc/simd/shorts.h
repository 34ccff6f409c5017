// Products of 16-bit integers, two to a lane. NEON's are no faster than its products of floats.
#pragma once

#include "simd/vector.h"

namespace fasterattn {
namespace {

// Each instruction set that has them defines:
//
//   add_short_products  adds, in each lane, the two products of its pairs
//   round_to_shorts     the lanes of two vectors, rounded to nearest, in an order of its own

#if defined(FASTERATTN_AVX512)

FASTERATTN_INLINE Integers add_short_products(Integers sums, Words a, Words b) {
#if defined(__AVX512VNNI__)
  asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));  // see `add_products`
#else
  const __m512i products = _mm512_madd_epi16(bit_cast<__m512i>(a), bit_cast<__m512i>(b));
  sums = bit_cast<Integers>(_mm512_add_epi32(bit_cast<__m512i>(sums), products));
  asm("" : "+v"(sums));
#endif
  return sums;
}

FASTERATTN_INLINE Words round_to_shorts(Vec a, Vec b) {
  return bit_cast<Words>(_mm512_packs_epi32(_mm512_maskz_cvtps_epi32(kAllLanes, a),
                                            _mm512_maskz_cvtps_epi32(kAllLanes, b)));
}

#elif defined(FASTERATTN_AVX2)

FASTERATTN_INLINE Integers add_short_products(Integers sums, Words a, Words b) {
  const __m256i products = _mm256_madd_epi16(bit_cast<__m256i>(a), bit_cast<__m256i>(b));
  sums = bit_cast<Integers>(_mm256_add_epi32(bit_cast<__m256i>(sums), products));
  asm("" : "+x"(sums));  // see `add_products`
  return sums;
}

// Two at once. Zen 3 spreads them better over its pipes if both products come first.
FASTERATTN_INLINE void add_short_products(Integers (&sums)[2], const Words (&a)[2], Words b) {
  Integers first = sums[0], second = sums[1], first_product, second_product;
  asm("vpmaddwd %6, %4, %2; vpmaddwd %6, %5, %3; vpaddd %2, %0, %0; vpaddd %3, %1, %1"
      : "+x"(first), "+x"(second), "=&x"(first_product), "=&x"(second_product)
      : "x"(a[0]), "x"(a[1]), "x"(b));
  sums[0] = first;
  sums[1] = second;
}

FASTERATTN_INLINE Words round_to_shorts(Vec a, Vec b) {
  return bit_cast<Words>(_mm256_packs_epi32(_mm256_cvtps_epi32(a), _mm256_cvtps_epi32(b)));
}

#endif

}  // namespace
}  // namespace fasterattn

// AVX-512 F, BW, DQ and VL forms of the operations in portable.h.
#pragma once

#include <immintrin.h>

#include "simd/types.h"

namespace fasterattn {
namespace {

#if defined(FASTERATTN_FLOAT64)

FASTERATTN_INLINE Vec multiply_add(Vec a, Vec b, Vec c) { return _mm512_fmadd_pd(a, b, c); }
FASTERATTN_INLINE LaneBits not_below(Vec a, Vec b) { return _mm512_cmp_pd_mask(a, b, _CMP_NLT_UQ); }

#else

// The unmasked forms of some intrinsics make GCC 12 warn of its own uninitialised variable.
constexpr __mmask16 kAllLanes = 0xffff;

FASTERATTN_INLINE Vec multiply_add(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
FASTERATTN_INLINE Vec larger(Vec a, Vec b) { return _mm512_maskz_max_ps(kAllLanes, a, b); }
FASTERATTN_INLINE LaneBits not_below(Vec a, Vec b) { return _mm512_cmp_ps_mask(a, b, _CMP_NLT_UQ); }

FASTERATTN_INLINE SplitExponent split_exponent(Vec x) {
  const Vec exponent = x * kLog2e;
  const Vec rest =
      _mm512_maskz_reduce_ps(kAllLanes, exponent, _MM_FROUND_TO_NEAREST_INT);  // 0 for -inf
  return {exponent - rest, rest};
}

FASTERATTN_INLINE Vec times_power(Vec x, Vec whole) {
  return _mm512_maskz_scalef_ps(kAllLanes, x, whole);
}

FASTERATTN_INLINE Vec select(LaneBits bits, Vec if_set, Vec if_clear) {
  return _mm512_mask_blend_ps(static_cast<__mmask16>(bits), if_clear, if_set);
}

// Compressing straight to memory is microcoded on AMD processors.
FASTERATTN_INLINE void store_chosen(Real* to, Vec values, LaneBits bits) {
  const auto lanes = bit_cast<__m512i>(values);
  _mm512_storeu_si512(to, _mm512_mask_compress_epi32(lanes, static_cast<__mmask16>(bits), lanes));
}

FASTERATTN_INLINE void store_chosen(std::uint32_t* to, Words values, LaneBits bits) {
  store_chosen(reinterpret_cast<Real*>(to), bit_cast<Vec>(values), bits);
}

FASTERATTN_INLINE void load_first(Vec& to, const void* from, int bytes) {
  to = bit_cast<Vec>(_mm512_maskz_loadu_epi8(_bzhi_u64(~0ull, bytes), from));
}

FASTERATTN_INLINE void load_first(Halves& to, const void* from, int bytes) {
  to = bit_cast<Halves>(_mm256_maskz_loadu_epi8(_bzhi_u32(~0u, bytes), from));
}

FASTERATTN_INLINE void load_first(Codes& to, const void* from, int bytes) {
  to = bit_cast<Codes>(_mm_maskz_loadu_epi8(static_cast<__mmask16>(_bzhi_u32(~0u, bytes)), from));
}

FASTERATTN_INLINE Vec load_repeated(const Real* from) {
  return _mm512_maskz_broadcast_f32x4(kAllLanes, _mm_loadu_ps(from));
}

FASTERATTN_INLINE void load_halves(Halves& to, const void* first, const void* second) {
  to = bit_cast<Halves>(
      _mm256_loadu2_m128i(static_cast<const __m128i*>(second), static_cast<const __m128i*>(first)));
}

FASTERATTN_INLINE void store_first(void* to, Vec from, int bytes) {
  _mm512_mask_storeu_epi8(to, _bzhi_u64(~0ull, bytes), bit_cast<__m512i>(from));
}

FASTERATTN_INLINE void store_first(void* to, Halves from, int bytes) {
  _mm256_mask_storeu_epi8(to, _bzhi_u32(~0u, bytes), bit_cast<__m256i>(from));
}

FASTERATTN_INLINE Words widen(Halves halves) {
  return bit_cast<Words>(_mm512_maskz_cvtepu16_epi32(kAllLanes, bit_cast<__m256i>(halves)));
}

FASTERATTN_INLINE Integers widen_codes(Codes codes) {
  return bit_cast<Integers>(_mm512_maskz_cvtepi8_epi32(kAllLanes, bit_cast<__m128i>(codes)));
}

FASTERATTN_INLINE Vec from_float16(Halves halves) {
  return _mm512_maskz_cvtph_ps(kAllLanes, bit_cast<__m256i>(halves));
}

FASTERATTN_INLINE Halves to_float16(Vec values) {
  return bit_cast<Halves>(_mm512_maskz_cvtps_ph(kAllLanes, values, _MM_FROUND_TO_NEAREST_INT));
}

#endif

FASTERATTN_INLINE void load_halves(Vec& to, const void* first, const void* second) {
  const __m512 low = _mm512_castps256_ps512(_mm256_loadu_ps(static_cast<const float*>(first)));
  to =
      bit_cast<Vec>(_mm512_insertf32x8(low, _mm256_loadu_ps(static_cast<const float*>(second)), 1));
}

FASTERATTN_INLINE std::uint64_t nonzero_bytes(const char* bytes) {
  const __m512i loaded = _mm512_loadu_si512(bytes);
  return _mm512_test_epi8_mask(loaded, loaded);
}

#if defined(FASTERATTN_BFLOAT16)

// Each lane of `a` and `b` is two bfloat16; adds both products to `c`.
FASTERATTN_INLINE Vec multiply_add_pairs(Vec a, Vec b, Vec c) {
  return _mm512_dpbf16_ps(c, bit_cast<__m512bh>(a), bit_cast<__m512bh>(b));
}

// The lanes of `first` and then of `second`, rounded to bfloat16.
FASTERATTN_INLINE Vec pair_in_order(Vec first, Vec second) {
  return bit_cast<Vec>(_mm512_cvtne2ps_pbh(second, first));
}

// Each holds 2 kLanes bfloat16. Lane n of the result holds the (kFrom + n)-th of both.
template <int kFrom>
FASTERATTN_INLINE Vec pair_by_position(Vec first, Vec second) {
  const Words order = (lane_numbers<std::uint32_t>() + kFrom) * 0x10001 + (2 * kLanes << 16);
  return bit_cast<Vec>(_mm512_permutex2var_epi16(bit_cast<__m512i>(first), bit_cast<__m512i>(order),
                                                 bit_cast<__m512i>(second)));
}

// x - floor(x), and 0 for -inf. `times_power` takes the floor itself.
FASTERATTN_INLINE Vec fraction(Vec x) {
  return _mm512_maskz_reduce_ps(kAllLanes, x, _MM_FROUND_TO_NEG_INF);
}

// Lane n holds lane n of `first` and of `second`, rounded to bfloat16.
FASTERATTN_INLINE Vec pair_by_lane(Vec first, Vec second) {
  const Words order = lane_numbers<std::uint32_t>() * 0x10001 + (kLanes << 16);
  return bit_cast<Vec>(_mm512_permutexvar_epi16(bit_cast<__m512i>(order),
                                                bit_cast<__m512i>(pair_in_order(first, second))));
}

#endif

}  // namespace
}  // namespace fasterattn

// AVX2, FMA and F16C forms of the operations in portable.h.
#pragma once

#include <immintrin.h>

#include "simd/types.h"

namespace fasterattn {
namespace {

#if defined(FASTERATTN_FLOAT64)

FASTERATTN_INLINE Vec multiply_add(Vec a, Vec b, Vec c) { return _mm256_fmadd_pd(a, b, c); }

FASTERATTN_INLINE LaneBits not_below(Vec a, Vec b) {
  return _mm256_movemask_pd(_mm256_cmp_pd(a, b, _CMP_NLT_UQ));
}

#else

FASTERATTN_INLINE Vec multiply_add(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
FASTERATTN_INLINE Vec larger(Vec a, Vec b) { return _mm256_max_ps(a, b); }

FASTERATTN_INLINE LaneBits not_below(Vec a, Vec b) {
  return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_NLT_UQ));
}

// For each choice of lanes, their numbers in order, a byte each.
struct ChosenLanes {
  std::uint64_t numbers[1 << kLanes] = {};

  constexpr ChosenLanes() {
    for (int bits = 0; bits < 1 << kLanes; ++bits) {
      for (int lane = kLanes - 1; lane >= 0; --lane) {
        if (bits >> lane & 1) numbers[bits] = numbers[bits] << 8 | lane;
      }
    }
  }
};
constexpr ChosenLanes kChosenLanes;

FASTERATTN_INLINE void store_chosen(Real* to, Vec values, LaneBits bits) {
  const __m256i order = _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(kChosenLanes.numbers[bits]));
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to),
                      _mm256_permutevar8x32_epi32(bit_cast<__m256i>(values), order));
}

FASTERATTN_INLINE void store_chosen(std::uint32_t* to, Words values, LaneBits bits) {
  store_chosen(reinterpret_cast<Real*>(to), bit_cast<Vec>(values), bits);
}

FASTERATTN_INLINE Vec load_repeated(const Real* from) {
  const __m128 once = _mm_loadu_ps(from);
  return _mm256_set_m128(once, once);
}

FASTERATTN_INLINE void load_halves(Halves& to, const void* first, const void* second) {
  to = bit_cast<Halves>(_mm_unpacklo_epi64(_mm_loadl_epi64(static_cast<const __m128i*>(first)),
                                           _mm_loadl_epi64(static_cast<const __m128i*>(second))));
}

FASTERATTN_INLINE Words widen(Halves halves) {
  return bit_cast<Words>(_mm256_cvtepu16_epi32(bit_cast<__m128i>(halves)));
}

FASTERATTN_INLINE Integers widen_codes(Codes codes) {
  return bit_cast<Integers>(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(bit_cast<std::int64_t>(codes))));
}

FASTERATTN_INLINE Vec from_float16(Halves halves) {
  return _mm256_cvtph_ps(bit_cast<__m128i>(halves));
}

FASTERATTN_INLINE Halves to_float16(Vec values) {
  return bit_cast<Halves>(_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

#endif

FASTERATTN_INLINE void load_halves(Vec& to, const void* first, const void* second) {
  to = bit_cast<Vec>(
      _mm256_loadu2_m128(static_cast<const float*>(second), static_cast<const float*>(first)));
}

FASTERATTN_INLINE std::uint64_t nonzero_bytes(const char* bytes) {
  const auto zeros_in = [](const char* half) -> std::uint64_t {
    const __m256i loaded = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(half));
    return static_cast<std::uint32_t>(_mm256_movemask_epi8(_mm256_cmpeq_epi8(loaded, __m256i{})));
  };
  return ~(zeros_in(bytes) | zeros_in(bytes + 32) << 32);
}

}  // namespace
}  // namespace fasterattn

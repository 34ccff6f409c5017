// exp and tanh, to about one unit in the last place, and cheaper functions for rounded operands.
#pragma once

#include "simd/vector.h"

namespace fasterattn {
namespace {

constexpr bool kSingle = std::is_same_v<Real, float>;

// Taylor coefficients from the kFirst-th on, of 2^r or of (2^r - 1) / r: enough for |r| <= 1/2.
template <int kFirst>
struct PowerSeries {
  Real terms[(kSingle ? 8 : 14) - kFirst] = {};

  constexpr PowerSeries() {
    long double term = 1;
    for (int order = 0; order < (kSingle ? 8 : 14); term *= 0.693147180559945309417L / ++order) {
      if (order >= kFirst) terms[order - kFirst] = term;
    }
  }
};
constexpr PowerSeries<0> kPowerSeries;
constexpr PowerSeries<1> kLessOneSeries;

// 2^r, fitted for the least relative error (9e-8). It saves two multiply-adds on every score, but
// is not accurate enough in 2^r - 1 for tanh.
constexpr float kPowerFit[] = {
    1, 0.693147004f, 0.240222424f, 0.0555073358f, 0.00967151299f, 0.00132647273f};

// Evaluates kWays polynomials a step at a time. Each is one long chain, and a processor finds too
// few of them to overlap if they are written one after another.
template <class T, int kCount, int kWays>
FASTERATTN_INLINE void polynomial(const T (&coefficients)[kCount], const Vec (&x)[kWays],
                                  Vec (&sums)[kWays]) {
  FASTERATTN_UNROLL
  for (int way = 0; way < kWays; ++way) sums[way] = splat(coefficients[kCount - 1]);
  FASTERATTN_UNROLL
  for (int n = kCount - 2; n >= 0; --n) {
    FASTERATTN_UNROLL
    for (int way = 0; way < kWays; ++way)
      sums[way] = multiply_add(sums[way], x[way], splat(coefficients[n]));
  }
}

// Vectors to exponentiate together: as many as leave their temporaries in registers.
constexpr int kExpWays = kProductVectors;

// In place, for x <= 80 or NaN, given a polynomial for 2^r. Exactly 0 at -inf.
template <class T, int kCount, int kWays>
FASTERATTN_INLINE void exp_by_fit(const T (&fit)[kCount], Vec (&x)[kWays]) {
  Vec wholes[kWays], rests[kWays];
  FASTERATTN_UNROLL
  for (int way = 0; way < kWays; ++way) {
    const SplitExponent split = split_exponent(x[way]);
    wholes[way] = split.whole;
    rests[way] = split.rest;
  }
  polynomial(fit, rests, x);
  FASTERATTN_UNROLL
  for (int way = 0; way < kWays; ++way) x[way] = times_power(x[way], wholes[way]);
}

// Exactly 1 at 0.
template <int kWays>
FASTERATTN_INLINE void exponential(Vec (&x)[kWays]) {
  if constexpr (kSingle) {
    exp_by_fit(kPowerFit, x);
  } else {
    exp_by_fit(kPowerSeries.terms, x);
  }
}

FASTERATTN_INLINE Vec exponential(Vec x) {
  Vec one[] = {x};
  exponential(one);
  return one[0];
}

FASTERATTN_INLINE Real exponential(Real x) { return exponential(splat(x))[0]; }

#if defined(FASTERATTN_BFLOAT16)

// As `exponential`, with two operations fewer and a relative error of 3e-6. One term fewer
// would still do for bfloat16 weights, but their sum gives the lse, which is float32.
template <int kWays>
FASTERATTN_INLINE void coarse_exponential(Vec (&x)[kWays]) {
  static constexpr float kFit[] = {0.693044841f, 0.241280213f, 0.052242469f,
                                   0.0134266866f};  // r in [0, 1]
  Vec exponents[kWays], rests[kWays];
  FASTERATTN_UNROLL
  for (int way = 0; way < kWays; ++way) rests[way] = fraction(exponents[way] = x[way] * kLog2e);
  polynomial(kFit, rests, x);
  FASTERATTN_UNROLL
  for (int way = 0; way < kWays; ++way)
    x[way] = times_power(multiply_add(x[way], rests[way], splat(1)), exponents[way]);
}

#endif

#if !defined(FASTERATTN_FLOAT64)

// For positive x: under its natural logarithm, by no more than kRoughLogShortfall.
constexpr float kRoughLogShortfall = 0.06f;
FASTERATTN_INLINE Vec rough_log(Vec x) {
  return __builtin_convertvector(bit_cast<Integers>(x) - (127 << 23), Vec) * (0x1p-23f / kLog2e);
}

#endif

// From e^(-2|x|) - 1, which is computed without cancellation near 0.
FASTERATTN_INLINE Vec tanh(Vec x) {
  const auto [whole, rest] = split_exponent(magnitude(x) * -2);
  const Vec power = times_power(splat(1), whole);
  Vec series[1];
  polynomial(kLessOneSeries.terms, {rest}, series);
  const Vec less_one = multiply_add(series[0] * rest, power, power - 1);
  const Vec negative = less_one / (less_one + 2);
  return x < 0 ? negative : -negative;
}

}  // namespace
}  // namespace fasterattn

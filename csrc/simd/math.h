// exp and tanh, to about one unit in the last place, and a cheaper exp for bfloat16.
#pragma once

#include "simd/vector.h"

namespace fasterattn {
namespace {

constexpr bool kSingle = std::is_same_v<Real, float>;

// Taylor coefficients of (2^r - 1) / r, enough of them for |r| <= 1/2.
struct PowerSeries {
  Real terms[kSingle ? 7 : 13] = {};

  constexpr PowerSeries() {
    long double term = 1;
    int order = 0;
    for (Real& coefficient : terms) coefficient = term *= 0.693147180559945309417L / ++order;
  }
};
constexpr PowerSeries kPowerSeries;

// The same function, fitted for the least relative error in 2^r (9e-8). It saves two multiply-adds
// on every score, but is not accurate enough in 2^r - 1 for tanh.
constexpr float kPowerFit[] = {0.693147004f, 0.240222424f, 0.0555073358f, 0.00967151299f,
                               0.00132647273f};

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

// In place, for x <= 0 or NaN. Exactly 1 at 0, and exactly 0 at -inf.
template <int kWays>
FASTERATTN_INLINE void exp_nonpositive(Vec (&x)[kWays]) {
  Vec wholes[kWays], rests[kWays];
  FASTERATTN_UNROLL
  for (int way = 0; way < kWays; ++way) {
    const SplitExponent split = split_exponent(x[way]);
    wholes[way] = split.whole;
    rests[way] = split.rest;
  }
  if constexpr (kSingle) {
    polynomial(kPowerFit, rests, x);
  } else {
    polynomial(kPowerSeries.terms, rests, x);
  }
  FASTERATTN_UNROLL
  for (int way = 0; way < kWays; ++way) x[way] = multiply_add(x[way], rests[way], splat(1));
  FASTERATTN_UNROLL
  for (int way = 0; way < kWays; ++way) x[way] = times_power(x[way], wholes[way]);
}

FASTERATTN_INLINE Vec exp_nonpositive(Vec x) {
  Vec one[] = {x};
  exp_nonpositive(one);
  return one[0];
}

FASTERATTN_INLINE Real exp_nonpositive(Real x) { return exp_nonpositive(splat(x))[0]; }

#if defined(FASTERATTN_BFLOAT16)

// As `exp_nonpositive`, with two operations fewer and a relative error of 3e-6. One term fewer
// would still do for bfloat16 weights, but their sum gives the lse, which is float32.
template <int kWays>
FASTERATTN_INLINE void coarse_exp_nonpositive(Vec (&x)[kWays]) {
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

// From e^(-2|x|) - 1, which is computed without cancellation near 0.
FASTERATTN_INLINE Vec tanh(Vec x) {
  const auto [whole, rest] = split_exponent(magnitude(x) * -2);
  const Vec power = times_power(splat(1), whole);
  Vec series[1];
  polynomial(kPowerSeries.terms, {rest}, series);
  const Vec less_one = multiply_add(series[0] * rest, power, power - 1);
  const Vec negative = less_one / (less_one + 2);
  return x < 0 ? negative : -negative;
}

}  // namespace
}  // namespace fasterattn

// exp and tanh, to about one unit in the last place.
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

template <class T, int kCount>
FASTERATTN_INLINE Vec polynomial(const T (&coefficients)[kCount], Vec x) {
  Vec sum = splat(coefficients[kCount - 1]);
  FASTERATTN_UNROLL
  for (int n = kCount - 2; n >= 0; --n) sum = multiply_add(sum, x, splat(coefficients[n]));
  return sum;
}

// e^x = power * 2^rest, with |rest| <= 1/2. `power` is exactly 0 where it would be subnormal.
struct SplitExponent {
  Vec power, rest;
};

FASTERATTN_INLINE SplitExponent split_exponent(Vec x) {
  constexpr int kFractionBits = std::numeric_limits<Real>::digits - 1;
  constexpr int kExponentBias = std::numeric_limits<Real>::max_exponent - 1;
  constexpr Real kLog2e = 1.44269504088896340736;
  // Adding this rounds to a whole number, and leaves the biased exponent in the lowest bits.
  constexpr Real kRounder = Real{1.5} * (Integer{1} << kFractionBits) + kExponentBias;
  x = larger(splat(-kExponentBias / kLog2e), x);
  const Vec rounded = multiply_add(x, splat(kLog2e), splat(kRounder));
  return {bit_cast<Vec>(bit_cast<Lanes<std::make_unsigned_t<Integer>>>(rounded) << kFractionBits),
          multiply_add(x, splat(kLog2e), kRounder - rounded)};
}

// For x <= 0 or NaN. Exactly 1 at 0, and exactly 0 at -inf.
FASTERATTN_INLINE Vec exp_nonpositive(Vec x) {
  const auto [power, rest] = split_exponent(x);
  const Vec slope = kSingle ? polynomial(kPowerFit, rest) : polynomial(kPowerSeries.terms, rest);
  return multiply_add(slope, rest, splat(1)) * power;
}

FASTERATTN_INLINE Real exp_nonpositive(Real x) { return exp_nonpositive(splat(x))[0]; }

// From e^(-2|x|) - 1, which is computed without cancellation near 0.
FASTERATTN_INLINE Vec tanh(Vec x) {
  const auto [power, rest] = split_exponent(magnitude(x) * -2);
  const Vec less_one = multiply_add(polynomial(kPowerSeries.terms, rest) * rest, power, power - 1);
  const Vec negative = less_one / (less_one + 2);
  return x < 0 ? negative : -negative;
}

}  // namespace
}  // namespace fasterattn

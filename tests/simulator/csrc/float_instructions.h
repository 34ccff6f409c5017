// Instructions on floating-point numbers. Build without contraction, so that each rounds once.
#pragma once

#include "instruction_set.h"

namespace simulator {

// A GPU's is within 2 units of the last place. This one is off by up to one more than rounding
// makes it, by a hash of `x`, so that no kernel can come to rely on a better one.
inline float approximate_exp2(float x) {
  const float nearest = flushed(std::exp2(static_cast<double>(flushed(x))));
  const auto bits = std::bit_cast<uint32_t>(nearest);
  if (!std::isnormal(nearest) || (bits & 0x7fffff) == 0) return nearest;  // as is a power of two
  const uint32_t hash = std::bit_cast<uint32_t>(x) * 2654435761u >> 16;
  return std::bit_cast<float>(bits + hash % 3 - 1);
}

// By a reciprocal, as on a GPU, which first scales a divisor whose reciprocal would be subnormal.
inline float approximate_quotient(float a, float b) {
  const float scale = std::abs(b) > 0x1p126f ? 0.25f : std::abs(b) < 0x1p-126f ? 0x1p24f : 1.0f;
  return (a * scale) * (1 / (b * scale));
}

// NaN loses to any number, and -0 is less than +0.
inline float larger(float a, float b) {
  return std::isnan(b) || a > b || (a == b && std::signbit(b)) ? a : b;
}

inline bool are_equal(float a, float b) { return a == b; }
inline bool are_unequal(float a, float b) { return a != b; }
inline bool are_other_numbers(float a, float b) { return a < b || a > b; }

template <class T>
void add_comparisons(InstructionSet& set, const std::string& type) {
  set.add_function("setp.eq" + type, [](T a, T b) { return are_equal(a, b); });
  set.add_function("setp.ne" + type, [](T a, T b) { return are_other_numbers(a, b); });
  set.add_function("setp.lt" + type, [](T a, T b) { return a < b; });
  set.add_function("setp.le" + type, [](T a, T b) { return a <= b; });
  set.add_function("setp.gt" + type, [](T a, T b) { return a > b; });
  set.add_function("setp.ge" + type, [](T a, T b) { return a >= b; });
  set.add_function("setp.num" + type, [](T a, T b) { return a == a && b == b; });
  // These hold for NaN.
  set.add_function("setp.nan" + type, [](T a, T b) { return a != a || b != b; });
  set.add_function("setp.neu" + type, [](T a, T b) { return are_unequal(a, b); });
}

template <class T, bool (*kHolds)(float, float)>
void compare_pairs(const Step& step) {
  step.for_each_lane([&](int lane) {
    const auto a = from_register<Pair<T>>(step[2][lane]), b = from_register<Pair<T>>(step[3][lane]);
    step[0][lane] = kHolds(a.low, b.low);
    step[1][lane] = kHolds(a.high, b.high);
  });
}

template <class T>
void add_16_bit_type(InstructionSet& set, const std::string& type) {
  add_comparisons<T>(set, type);
  set.add("setp.eq" + type + "x2", 4, compare_pairs<T, are_equal>);
  set.add("setp.ne" + type + "x2", 4, compare_pairs<T, are_other_numbers>);
  set.add("setp.neu" + type + "x2", 4, compare_pairs<T, are_unequal>);
  set.add_function("abs" + type, [](uint16_t a) { return static_cast<uint16_t>(a & 0x7fff); });
  set.add_function("abs" + type + "x2", [](uint32_t a) { return a & 0x7fff7fff; });
  set.add_function("cvt.f32" + type, [](T a) { return float{a}; });
  set.add_function("cvt.rn" + type + ".f32", [](float a) { return T::nearest(a); });
  set.add_function("cvt.rn" + type + "x2.f32", [](float high, float low) {
    return Pair<T>{T::nearest(low), T::nearest(high)};
  });
}

inline void add_float_instructions(InstructionSet& set) {
  set.add_function("add.rn.f32", [](float a, float b) { return a + b; });
  set.add_function("sub.rn.f32", [](float a, float b) { return a - b; });
  set.add_function("mul.rn.f32", [](float a, float b) { return a * b; });
  set.add_function("fma.rn.f32", [](float a, float b, float c) { return std::fma(a, b, c); });
  set.add_function("fma.rn.ftz.f32", [](float a, float b, float c) {
    return flushed(std::fma(flushed(a), flushed(b), flushed(c)));
  });
  set.add_function("div.rn.f32", [](float a, float b) { return a / b; });
  set.add_function("div.full.f32", [](float a, float b) { return approximate_quotient(a, b); });
  set.add_function("ex2.approx.ftz.f32", [](float a) { return approximate_exp2(a); });
  set.add_function("sqrt.approx.ftz.f32", [](float a) { return std::sqrt(flushed(a)); });
  set.add_function("abs.f32", [](float a) { return std::abs(a); });
  set.add_function("neg.f32", [](float a) { return -a; });
  set.add_function("max.f32", [](float a, float b) { return larger(a, b); });
  set.add_function("min.f32", [](float a, float b) { return -larger(-a, -b); });
  add_comparisons<float>(set, ".f32");

  add_16_bit_type<Half>(set, ".f16");
  add_16_bit_type<BFloat>(set, ".bf16");
  set.add_function("cvt.rna.tf32.f32", [](float a) { return TensorFloat::nearest_away(a); });
  set.add_function("cvt.rn.f32.f64", [](double a) { return static_cast<float>(a); });
  set.add_function("cvt.f64.f32", [](float a) { return double{a}; });
  set.add_function("cvt.rn.f32.s16", [](int16_t a) { return static_cast<float>(a); });
  set.add_function("cvt.rn.f32.s32", [](int32_t a) { return static_cast<float>(a); });
  set.add_function("cvt.rn.f32.u32", [](uint32_t a) { return static_cast<float>(a); });
  set.add_function("cvt.rzi.u32.f32", [](float a) {
    return static_cast<uint32_t>(std::fmin(std::fmax(double{a}, 0.0), double{UINT32_MAX}));
  });
}

}  // namespace simulator

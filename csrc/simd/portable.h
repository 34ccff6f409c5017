// The operations that an instruction set may do better, in plain C++. They are templates, so an
// ordinary overload in avx512.h, avx2.h or neon.h takes precedence.
#pragma once

#include "simd/types.h"

namespace fasterattn {
namespace {

// a * b + c
template <class V>
FASTERATTN_INLINE V multiply_add(V a, V b, V c) {
  return a * b + c;
}

// NaN if `b` is. Also for scalars, as std::max would be a symbol shared between builds.
template <class V>
FASTERATTN_INLINE V larger(V a, V b) {
  return a > b ? a : b;
}

template <class V>
FASTERATTN_INLINE V smaller(V a, V b) {
  return a < b ? a : b;
}

// For x <= 80 or NaN. Here `whole` is the power itself, and exactly 0 where that would be
// subnormal.
template <class V>
FASTERATTN_INLINE SplitExponent split_exponent(V x) {
  constexpr int kFractionBits = std::numeric_limits<Real>::digits - 1;
  constexpr int kExponentBias = std::numeric_limits<Real>::max_exponent - 1;
  // Adding this rounds to a whole number, and leaves the biased exponent in the lowest bits.
  constexpr Real kRounder = Real{1.5} * (Integer{1} << kFractionBits) + kExponentBias;
  x = larger(splat(-kExponentBias / kLog2e), x);
  const Vec rounded = multiply_add(x, splat(kLog2e), splat(kRounder));
  return {bit_cast<Vec>(bit_cast<Lanes<std::make_unsigned_t<Integer>>>(rounded) << kFractionBits),
          multiply_add(x, splat(kLog2e), kRounder - rounded)};
}

template <class V>
FASTERATTN_INLINE V times_power(V x, V whole) {
  return x * whole;
}

// The lanes where a >= b, or either is NaN.
template <class V>
FASTERATTN_INLINE LaneBits not_below(V a, V b) {
  LaneBits bits = 0;
  FASTERATTN_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) bits |= LaneBits{!(a[lane] < b[lane])} << lane;
  return bits;
}

// Bits past the last lane are ignored.
template <class V>
FASTERATTN_INLINE V select(LaneBits bits, V if_set, V if_clear) {
  const auto each = from_lanes<Integers>([](int lane) { return Integer{1} << lane; });
  return (each & static_cast<Integer>(bits)) == each ? if_set : if_clear;
}

// Writes the chosen lanes next to each other, and may write anything up to a whole vector.
template <class T, class V>
FASTERATTN_INLINE void store_chosen(T* to, V values, LaneBits bits) {
  FASTERATTN_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) {
    *to = values[lane];
    to += bits >> lane & 1;
  }
}

// Bit n is set if the n-th of 64 bytes is not 0.
template <class Byte>
FASTERATTN_INLINE std::uint64_t nonzero_bytes(const Byte* bytes) {
  constexpr std::uint64_t kLowSeven = 0x7f7f7f7f7f7f7f7f, kGatherTopBits = 0x0002040810204081;
  std::uint64_t bits = 0;
  for (int at = 0; at < 64; at += 8) {
    std::uint64_t word;
    std::memcpy(&word, bytes + at, sizeof(word));
    const std::uint64_t top_bits = (((word & kLowSeven) + kLowSeven) | word) & ~kLowSeven;
    bits |= (top_bits * kGatherTopBits >> 56) << at;
  }
  return bits;
}

// Copy the first `bytes` of a vector, touching no memory past them. Loading zeroes the rest.
template <class V>
FASTERATTN_INLINE void load_first(V& to, const void* from, int bytes) {
  to = V{};
  std::memcpy(&to, from, bytes);
}

// kNearLanes numbers, over and over.
template <class T>
FASTERATTN_INLINE Vec load_repeated(const T* from) {
  return from_lanes<Vec>([=](int lane) { return from[lane % kNearLanes]; });
}

// Each half of the vector from its own address.
template <class V>
FASTERATTN_INLINE void load_halves(V& to, const void* first, const void* second) {
  std::memcpy(&to, first, sizeof(to) / 2);
  std::memcpy(reinterpret_cast<char*>(&to) + sizeof(to) / 2, second, sizeof(to) / 2);
}

template <class V>
FASTERATTN_INLINE void store_first(void* to, V from, int bytes) {
  std::memcpy(to, &from, bytes);
}

template <class H>
FASTERATTN_INLINE Words widen(H halves) {
  return __builtin_convertvector(halves, Words);
}

template <class C>
FASTERATTN_INLINE Lanes<std::int32_t> widen_codes(C codes) {
  return __builtin_convertvector(codes, Lanes<std::int32_t>);
}

template <class H>
FASTERATTN_INLINE Lanes<float> from_float16(H halves) {
  const Words bits = widen(halves), magnitude = bits & 0x7fff;
  const auto subnormal = bit_cast<Words>(
      __builtin_convertvector(bit_cast<Lanes<std::int32_t>>(magnitude), Lanes<float>) * 0x1p-24f);
  const Words normal = (magnitude << 13) + ((127 - 15) << 23);
  const Words finite = magnitude < 0x400 ? subnormal : normal;
  return bit_cast<Lanes<float>>((magnitude < 0x7c00 ? finite : normal | 0x7f800000) |
                                (bits & 0x8000) << 16);
}

// Rounds to nearest, ties to even.
template <class F>
FASTERATTN_INLINE Halves to_float16(F values) {
  const Words bits = bit_cast<Words>(values), magnitude = bits & 0x7fffffff;
  // Adding 0.5 leaves the last place at 2^-24, the spacing of float16's subnormals.
  const Words subnormal = bit_cast<Words>(bit_cast<F>(magnitude) + 0.5f) - 0x3f000000;
  const Words normal = (magnitude - ((127 - 15) << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  const Words finite = magnitude < (127 - 14) << 23 ? subnormal : normal;
  const Words special = magnitude > 0x7f800000 ? Words{} + 0x7e00 : Words{} + 0x7c00;
  const Words half = magnitude < (127 + 16) << 23 ? finite : special;
  return __builtin_convertvector(half | (bits >> 16 & 0x8000), Halves);
}

}  // namespace
}  // namespace fasterattn

// The vector types of one build. They are the compiler's own, so arithmetic, comparison and
// `condition ? a : b` work lane by lane.
//
// Everything under simd/ and kernel/ is in an unnamed namespace. Otherwise the linker could keep
// one build's copy of a function for all, and hand AVX-512 code to a processor without it.
#pragma once

#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#define FASTERATTN_INLINE inline __attribute__((always_inline))
#define FASTERATTN_UNROLL _Pragma("GCC unroll 64")

namespace fasterattn {
namespace {

// The register tile of a matrix product is kProductRows x kProductVectors accumulators. With one
// row of the right operand and a broadcast, that fills the register file.
#if defined(FASTERATTN_AVX512)
constexpr int kVectorBytes = 64, kProductRows = 6, kProductVectors = 4;
#elif defined(FASTERATTN_AVX2)
constexpr int kVectorBytes = 32, kProductRows = 6, kProductVectors = 2;
#elif defined(FASTERATTN_NEON)
constexpr int kVectorBytes = 16, kProductRows = 5, kProductVectors = 4;
#else
constexpr int kVectorBytes = 16, kProductRows = 4, kProductVectors = 2;
#endif

// The type of scores and accumulators.
#if defined(FASTERATTN_FLOAT64)
using Real = double;
#else
using Real = float;
#endif

// Whether products take bfloat16 operands, two to a Real.
#if defined(FASTERATTN_BFLOAT16)
constexpr bool kPaired = true;
#else
constexpr bool kPaired = false;
#endif

constexpr int kLanes = kVectorBytes / sizeof(Real);
constexpr int kNearLanes = 16 / sizeof(Real);  // shuffles within so many are the cheapest
constexpr Real kInfinity = std::numeric_limits<Real>::infinity();
constexpr Real kLowest = std::numeric_limits<Real>::lowest();

template <class T>
struct LanesOf {
  typedef T type __attribute__((vector_size(kLanes * sizeof(T))));
};
template <class T>
using Lanes = typename LanesOf<T>::type;

using Vec = Lanes<Real>;
using Words = Lanes<std::uint32_t>;
using Halves = Lanes<std::uint16_t>;
using Codes = Lanes<std::int8_t>;
using Integer = std::conditional_t<sizeof(Real) == 4, std::int32_t, std::int64_t>;
using Integers = Lanes<Integer>;  // also what comparing two Vec gives: -1 or 0
using LaneBits = std::uint32_t;   // bit n stands for lane n

constexpr Real kLog2e = 1.44269504088896340736;

// e^x = 2^(whole + rest), with |rest| <= 1/2. Only `times_power` knows the form of `whole`.
struct SplitExponent {
  Vec whole, rest;
};

template <class To, class From>
FASTERATTN_INLINE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof(to));
  return to;
}

template <class V, class Lane, int... kLane>
FASTERATTN_INLINE V from_lanes(const Lane& lane, std::integer_sequence<int, kLane...>) {
  return V{lane(kLane)...};
}

// The vector whose n-th lane is `lane(n)`.
template <class V, class Lane>
FASTERATTN_INLINE V from_lanes(const Lane& lane) {
  return from_lanes<V>(lane, std::make_integer_sequence<int, kLanes>{});
}

FASTERATTN_INLINE Vec splat(Real value) {
  return from_lanes<Vec>([=](int) { return value; });
}

// 0, 1, 2, ...
template <class T>
FASTERATTN_INLINE Lanes<T> lane_numbers() {
  return from_lanes<Lanes<T>>([](int lane) { return static_cast<T>(lane); });
}

}  // namespace
}  // namespace fasterattn

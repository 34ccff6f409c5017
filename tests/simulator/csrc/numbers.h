// The floating types of PTX, and a register's bits as any type.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <type_traits>

namespace simulator {

#ifdef __aarch64__
using Float16 = __fp16;  // g++ has the standard name there only from release 13
#else
using Float16 = _Float16;
#endif

// Each has the bits of a register, and says below which exponent its numbers are subnormal.
struct Half {
  static constexpr int kLeastExponent = -14;
  uint16_t bits;

  static Half nearest(float x) { return {std::bit_cast<uint16_t>(static_cast<Float16>(x))}; }
  operator float() const { return std::bit_cast<Float16>(bits); }
};

struct BFloat {
  static constexpr int kLeastExponent = -126;
  uint16_t bits;

  static BFloat nearest(float x) {
    const auto wide = std::bit_cast<uint32_t>(x);
    const uint32_t to_even = 0x7fff + (wide >> 16 & 1);
    return {static_cast<uint16_t>(std::isnan(x) ? 0x7fff : (wide + to_even) >> 16)};
  }
  operator float() const { return std::bit_cast<float>(uint32_t{bits} << 16); }
};

// A float32 of which the matrix units ignore the last 13 bits.
struct TensorFloat {
  static constexpr int kLeastExponent = -126;
  static constexpr uint32_t kKept = 0xffffe000;
  uint32_t bits;

  static TensorFloat nearest_away(float x) {
    const auto wide = std::bit_cast<uint32_t>(x);
    return {std::isfinite(x) ? (wide + 0x1000) & kKept : wide};
  }
  operator float() const { return std::bit_cast<float>(bits & kKept); }
};

// Two 16-bit numbers in one register.
template <class T>
struct Pair {
  T low, high;
};

inline float flushed(float x) { return std::abs(x) < 0x1p-126f ? std::copysign(0.0f, x) : x; }

// The low bits of a register.
template <class T>
T from_register(uint64_t bits) {
  if constexpr (std::is_same_v<T, bool>) {
    return bits & 1;
  } else if constexpr (std::is_integral_v<T>) {
    return static_cast<T>(bits);
  } else if constexpr (sizeof(T) == 8) {
    return std::bit_cast<T>(bits);
  } else {
    using Bits = std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>;
    return std::bit_cast<T>(static_cast<Bits>(bits));
  }
}

// A signed integer extends its sign, for a register that is wider than it. Arithmetic gives one
// NaN, whatever NaN it took.
template <class T>
uint64_t to_register(T value) {
  if constexpr (std::is_integral_v<T>) {
    return static_cast<uint64_t>(value);
  } else if constexpr (std::is_same_v<T, float>) {
    return std::isnan(value) ? 0x7fffffff : std::bit_cast<uint32_t>(value);
  } else if constexpr (sizeof(T) == 8) {
    return std::bit_cast<uint64_t>(value);
  } else {
    return std::bit_cast<std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>>(value);
  }
}

}  // namespace simulator

// How a matrix unit rounds. It takes the terms of a dot product in groups. The products are exact;
// they and the running sum are aligned to the largest of them, and cut there, toward zero. Their
// sum is then cut to float32.
#pragma once

#include <array>

#include "numbers.h"

namespace simulator {

struct MatrixUnit {
  int terms_at_once;  // of 16 bits each; half as many in TF32
  int fraction_bits;  // what a term keeps below the largest exponent
};

// A warp's part of a product is always 16 rows tall, and 32 bytes deep.
constexpr int kProductRows = 16;
template <class T>
constexpr int kProductDepth = 32 / sizeof(T);

template <int kRows, int kColumns>
using Matrix = std::array<std::array<float, kColumns>, kRows>;

namespace detail {

// A zero never decides the alignment, even as a factor of the largest number.
inline int exponent_of(float x, int least) {
  const int stored = std::bit_cast<uint32_t>(x) >> 23 & 0xff;
  return x == 0 ? -400 : std::max(stored - 127, least);
}

inline double power_of_two(int exponent) {
  return std::bit_cast<double>(static_cast<uint64_t>(exponent + 1023) << 52);
}

inline float toward_zero(double x) {
  const auto nearest = static_cast<float>(x);
  const bool grew = std::abs(nearest) > std::abs(x) && std::abs(x) < 0x1p128;
  return std::bit_cast<float>(std::bit_cast<uint32_t>(nearest) - grew);
}

}  // namespace detail

// `sums += left * right`, for operands that hold numbers of type T.
template <class T, int kColumns>
void multiply_add(const MatrixUnit& unit, const Matrix<kProductRows, kProductDepth<T>>& left,
                  const Matrix<kProductDepth<T>, kColumns>& right,
                  Matrix<kProductRows, kColumns>& sums) {
  using namespace detail;
  const int group = unit.terms_at_once * 2 / sizeof(T);
  for (int row = 0; row < kProductRows; ++row) {
    for (int first = 0; first < kProductDepth<T>; first += group) {
      int largest[kColumns];
      for (int n = 0; n < kColumns; ++n) largest[n] = exponent_of(sums[row][n], -126);
      for (int k = first; k < first + group; ++k) {
        const int of_left = exponent_of(left[row][k], T::kLeastExponent);
        for (int n = 0; n < kColumns; ++n) {
          largest[n] = std::max(largest[n], of_left + exponent_of(right[k][n], T::kLeastExponent));
        }
      }
      double to_units[kColumns], units[kColumns];  // a unit is the last bit that is kept
      for (int n = 0; n < kColumns; ++n) {
        to_units[n] = power_of_two(unit.fraction_bits - largest[n]);
        units[n] = std::trunc(sums[row][n] * to_units[n]);
      }
      for (int k = first; k < first + group; ++k) {
        const double factor = left[row][k];
        for (int n = 0; n < kColumns; ++n)
          units[n] += std::trunc(factor * right[k][n] * to_units[n]);
      }
      for (int n = 0; n < kColumns; ++n) sums[row][n] = toward_zero(units[n] / to_units[n]);
    }
  }
}

}  // namespace simulator

// The inner loop of every dense product: a few rows of the result, held in registers.
//
// With AVX-512, each step loads 4 vectors and broadcasts 6 scalars for 24 multiply-adds. The right
// operand of a 64 x 64 x 64 product is 16 KB, and stays in the first-level cache.
#pragma once

#include "kernel/matrix.h"
#include "kernel/prefetcher.h"

namespace fasterattn {
namespace {

// An operand whose elements are broadcast, and which may therefore be a transposed matrix.
struct Scalars {
  const Real* data;
  Index row_stride, depth_stride;

  const Real* at(Index row, Index step) const {
    return data + row * row_stride + step * depth_stride;
  }
};

inline Scalars as_is(Matrix matrix) { return {matrix.data, matrix.stride, 1}; }
inline Scalars flipped(Matrix matrix) { return {matrix.data, 1, matrix.stride}; }

enum class Update {
  kScale,        // result = factors[0] * product
  kAdd,          // result += product
  kAddAndScale,  // result = factors[0] * (result + product)
  kRescale,      // result = factors[row] * result + product
};

struct Product {
  Scalars left;
  Matrix right, result;
  Index depth;
  const Real* factors;
  Lines ahead;
};

FASTERATTN_INLINE Vec product_step(Vec a, Vec b, Vec sum) {
#if defined(FASTERATTN_BFLOAT16)
  return multiply_add_pairs(a, b, sum);
#else
  return multiply_add(a, b, sum);
#endif
}

// Every element is one chain of multiply-adds in the order of the depth, whatever the tile's shape.
// So equal keys score equally, and the backward pass repeats the forward's scores bit for bit. A
// sequence with few rows does not come here, in either pass.
template <Update kUpdate, int kRows, int kVectors>
void multiply_in_registers(const Product& product) {
  Vec sums[kRows][kVectors] = {};
  const Scalars left = product.left;
  const Matrix right = product.right, result = product.result;
  Lines ahead = product.ahead;
#pragma GCC unroll 2
  for (Index step = 0; step < product.depth; ++step) {
    ahead.fetch_one();
    Vec row[kVectors];
    FASTERATTN_UNROLL
    for (int v = 0; v < kVectors; ++v) row[v] = load(right[step] + v * kLanes);
    FASTERATTN_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Vec scalar = splat(*left.at(r, step));
      FASTERATTN_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[r][v] = product_step(scalar, row[v], sums[r][v]);
    }
  }
  FASTERATTN_UNROLL
  for (int r = 0; r < kRows; ++r) {
    const Vec factor = kUpdate == Update::kAdd
                           ? Vec{}
                           : splat(product.factors[kUpdate == Update::kRescale ? r : 0]);
    FASTERATTN_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      Real* to = result[r] + v * kLanes;
      if constexpr (kUpdate == Update::kScale) store(to, sums[r][v] * factor);
      if constexpr (kUpdate == Update::kAdd) store(to, load(to) + sums[r][v]);
      if constexpr (kUpdate == Update::kAddAndScale) store(to, (load(to) + sums[r][v]) * factor);
      if constexpr (kUpdate == Update::kRescale)
        store(to, multiply_add(load(to), factor, sums[r][v]));
    }
  }
}

template <Update kUpdate, int... kShape>
FASTERATTN_INLINE void multiply(const Product& product, int shape,
                                std::integer_sequence<int, kShape...>) {
  static constexpr void (*kByShape[])(const Product&) = {
      multiply_in_registers<kUpdate, kShape / kProductVectors + 1,
                            kShape % kProductVectors + 1>...};
  kByShape[shape](product);
}

// For 1 to kProductRows rows and 1 to kProductVectors vectors of the result.
template <Update kUpdate>
FASTERATTN_INLINE void multiply(const Product& product, int rows, int vectors) {
  multiply<kUpdate>(product, (rows - 1) * kProductVectors + vectors - 1,
                    std::make_integer_sequence<int, kProductRows * kProductVectors>{});
}

}  // namespace
}  // namespace fasterattn

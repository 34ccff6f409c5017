// The products of products.h for a tile with few bits set. Their work follows those bits.
#pragma once

#include "kernel/products.h"

namespace fasterattn {
namespace {

// Calls `use(at, vectors)` for panels that cover `count` vectors; `vectors` is a constant.
template <class Use>
FASTERATTN_INLINE void for_each_panel(Index count, const Use& use) {
  constexpr int kMostVectors = 8;  // accumulators that leave room in any register file
  for (Index first = 0; first < count; first += kMostVectors) {
    with_constant<kMostVectors>(count - first, [&](auto vectors) { use(first * kLanes, vectors); });
  }
}

// result[r][j] = dot(rows[r], key j), where the bit is set.
template <class T>
void sparse_dots(Matrix rows, const KeyRows keys, const TileBits& bits, Matrix result) {
  std::uint32_t pairs[kTile * kTile + kLanes];  // r * kTile + j
  int count = 0;
  for (int r = 0; r < bits.count; ++r)
    count += store_set_bits(pairs + count, bits.rows[r], r * kTile);
  for (int n = count; n % kLanes != 0; ++n) pairs[n] = pairs[0];
  for (int first = 0; first < count; first += kLanes) {
    const std::uint32_t* pair = pairs + first;
    const Vec dots = dot_each([&](int n) { return rows[pair[n] / kTile]; },
                              [&](int n) { return keys.row<T>(pair[n] % kTile); }, keys.width);
    FASTERATTN_UNROLL
    for (int n = 0; n < kLanes; ++n) result[pair[n] / kTile][pair[n] % kTile] = dots[n];
  }
}

// result[r] += the sum of weights(r, j) * rows[j] over the set bits.
inline void sparse_weighted_sums(Scalars weights, Matrix rows, Index width, const TileBits& bits,
                                 Matrix result) {
  for_each_panel(ceil_div(width, kLanes), [&](Index at, auto vectors) {
    constexpr int kVectors = vectors;
    for (int r = 0; r < bits.count; ++r) {
      if (!bits.rows[r]) continue;
      Vec sums[kVectors] = {};
      for (std::uint64_t rest = bits.rows[r]; rest; rest &= rest - 1) {
        const int j = lowest_bit(rest);
        const Vec weight = splat(*weights.at(r, j));
        FASTERATTN_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          sums[v] = multiply_add(weight, load(rows[j] + at + v * kLanes), sums[v]);
        }
      }
      FASTERATTN_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        Real* to = result[r] + at + v * kLanes;
        store(to, load(to) + sums[v]);
      }
    }
  });
}

}  // namespace
}  // namespace fasterattn

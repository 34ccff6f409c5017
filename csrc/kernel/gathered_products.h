// The products of one row with a list of keys or values. Only the listed rows are read.
#pragma once

#include "kernel/sparse_products.h"

namespace fasterattn {
namespace {

// Scattered rows defeat the processor's own prefetching.
constexpr Index kRowsAhead = 16;

// Repeats the first key up to a whole vector.
inline void pad_keys(std::uint32_t* keys, Index count) {
  if (count > 0) store_words(keys + count, Words{} + keys[0]);
}

// result[n] = scale * dot(row, row keys[n] of `rows`), for padded keys. The sums run in one order
// wherever a key stands in the list, but not in a tile's order.
template <class T>
void gathered_dots(const Real* row, const std::uint32_t* keys, Index count, const KeyRows rows,
                   Real scale, Real* result) {
  for (Index first = 0; first < count; first += kLanes) {
    for (Index n = first + kLanes; n < smaller(first + 2 * kLanes, count); ++n) {
      fetch_row(rows, keys[n]);
    }
    Row<T> each[kLanes];
    FASTERATTN_UNROLL
    for (int n = 0; n < kLanes; ++n) each[n] = rows.row<T>(keys[first + n]);
    const Vec dots = dot_each([&](int) { return row; }, [&](int n) { return each[n]; }, rows.width);
    store(result + first, dots * scale);
  }
}

// The same, with the very bits that `dot_with_keys` gives in interleaved chains. `row` is an
// operand of that product. Prefetching only slows this down.
template <class T>
void gathered_dots_as_in_tiles(const Real* row, const std::uint32_t* keys, Index count,
                               const KeyRows rows, Real scale, Real* result) {
  constexpr Index kSquare = kLanes * kPack;
  for (Index first = 0; first < count; first += kLanes) {
    Row<T> each[kLanes];
    FASTERATTN_UNROLL
    for (int n = 0; n < kLanes; ++n) each[n] = rows.row<T>(keys[first + n]);
    Vec chains[kNearLanes] = {};  // a key's chains are in neighbouring lanes, until transposed
    const auto add_square = [&](Index at, Index width) {
      Vec square[kLanes];
      load_transposed<kNearLanes>(square, [&](int n) { return each[n] + at; }, width);
      FASTERATTN_UNROLL
      for (int n = 0; n < kLanes; ++n) {
        const int j = n % kNearLanes;
        chains[j] = product_step(load_repeated(row + at / kPack + n - j), square[n], chains[j]);
      }
    };
    Index at = 0;
    for (; at + kSquare <= rows.width; at += kSquare) add_square(at, kSquare);
    if (at < rows.width) add_square(at, rows.width - at);
    transpose<kNearLanes>(chains);
    FASTERATTN_UNROLL
    for (int n = 1; n < kNearLanes; ++n) chains[0] += chains[n];
    store(result + first, chains[0] * scale);
  }
}

// result = the sum of weights[n] * (row keys[n] of `rows`).
template <class T>
void gathered_sum(const Real* weights, const std::uint32_t* keys, Index count, const KeyRows rows,
                  Real* result) {
  // Short runs, each summed from zero, keep the rounding error of a long list down.
  constexpr Index kRun = 256;
  if (count == 0) fill(result, rows.width, 0);
  for (Index first = 0; first < count; first += kRun) {
    const Index end = smaller(first + kRun, count);
    const auto add_panel = [&](Index at, auto vectors, Index lanes) {
      constexpr int kVectors = vectors;
      Vec sums[kVectors] = {};
      for (Index n = first; n < end; ++n) {
        const Row<T> row = rows.row<T>(keys[n]) + at;
        const T* ahead = rows.stored<T>(keys[smaller(n + kRowsAhead, count - 1)]) + at;
        FASTERATTN_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          if (v * kLanes * sizeof(T) % kCacheLine == 0) __builtin_prefetch(ahead + v * kLanes);
          sums[v] = multiply_add(splat(weights[n]), load(row + v * kLanes, lanes), sums[v]);
        }
      }
      FASTERATTN_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        Real* const to = result + at + v * kLanes;
        store(to, first == 0 ? sums[v] : load(to) + sums[v]);
      }
    };
    const Index tail = rows.width % kLanes;
    for_each_panel(rows.width / kLanes,
                   [&](Index at, auto vectors) { add_panel(at, vectors, kLanes); });
    if (tail) add_panel(rows.width - tail, std::integral_constant<int, 1>{}, tail);
  }
}

}  // namespace
}  // namespace fasterattn

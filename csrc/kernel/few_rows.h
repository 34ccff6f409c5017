// The two products for a few rows, as in decoding. They are bound by memory, so keys and values are
// read once, where they lie and as they are stored, and widened in registers.
#pragma once

#include <algorithm>

#include "kernel/operands.h"
#include "kernel/prefetcher.h"
#include "kernel/tile_bits.h"

namespace fasterattn {
namespace {

// Accumulators that leave room for the operands in this build's registers.
constexpr int kMostChains = kProductRows * kProductVectors >= 20 ? 16 : 8;

// Accumulators for each of so many rows: a power of two. Five or six rows take half as many again
// as kMostChains, which leaves just enough registers.
constexpr int chains_each(int rows) {
  if (rows > 6) return kMostChains / 8;
  return rows > 2 ? kMostChains / 4 : std::min(8, kMostChains / rows);
}

// Each loop fetches as much of the next tile as it reads of this one, so many bytes at a time.
// Longer bursts stall it, above all where a token's heads lie side by side.
constexpr int kBytesAtOnce = 4 * kCacheLine;

// result[r][j] = scale * dot(rows[r], key j). A code's step multiplies the sum, not each term.
template <class T, int kRows>
void dot_in_place(Matrix rows, const DottedTile& tile, const TileBits& bits, Real scale,
                  Matrix result, Stream& next) {
  constexpr int kKeys = std::min(kLanes, chains_each(kRows));
  const KeyRows keys = tile.keys();
  const Index lines = ceil_div(kKeys * row_bytes(keys.dtype, keys.width), kCacheLine);
  const std::uint64_t seen = bits.any_of(0, kRows);
  for (Index first = 0; first < keys.count; first += kLanes) {
    if (!(seen >> first & keys_before(kLanes))) continue;
    Vec sums[kRows][kLanes];
    Real steps[kLanes];
    for (int lane = 0; lane < kLanes; lane += kKeys) {
      const T* each[kKeys];
      FASTERATTN_UNROLL
      for (int n = 0; n < kKeys; ++n) {
        each[n] = keys.stored<T>(smaller(first + lane + n, keys.count - 1));
        if constexpr (kIsCode<T>) steps[lane + n] = step_after(each[n] + keys.width);
      }
      Vec chains[kKeys][kRows] = {};
      const auto step = [&](Index at, Index count) {
        Vec key[kKeys];
        FASTERATTN_UNROLL
        for (int n = 0; n < kKeys; ++n) key[n] = load(each[n] + at, count);
        FASTERATTN_UNROLL
        for (int r = 0; r < kRows; ++r) {
          const Vec query = in_register(load(rows[r] + at));
          FASTERATTN_UNROLL
          for (int n = 0; n < kKeys; ++n) chains[n][r] = multiply_add(query, key[n], chains[n][r]);
        }
      };
      Index at = 0;
      constexpr int kRun = std::max<int>(kLanes, kBytesAtOnce / (kKeys * sizeof(T)));  // features
      for (; at + kRun <= keys.width; at += kRun) {
        next.fetch(kRun * kKeys * sizeof(T) / kCacheLine);
        FASTERATTN_UNROLL
        for (int n = 0; n < kRun; n += kLanes) step(at + n, kLanes);
      }
      next.fetch(lines - at * kKeys * sizeof(T) / kCacheLine);
      for (; at + kLanes <= keys.width; at += kLanes) step(at, kLanes);
      if (at < keys.width) step(at, keys.width - at);
      FASTERATTN_UNROLL
      for (int n = 0; n < kKeys * kRows; ++n)
        sums[n % kRows][lane + n / kRows] = chains[n / kRows][n % kRows];
    }
    FASTERATTN_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Vec dots = reduce_each<Sum>(sums[r]);
      store(result[r] + first, (kIsCode<T> ? dots * load(steps) : dots) * scale);
    }
  }
}

// result[r] = factors[r] * result[r] + the sum of weights[r][j] * (value j), in the order in which
// `weighted_sums` adds. A code's step multiplies its weights, which change. Codes are finite, so
// a row of them reaches only the results whose bit is set.
template <class T, int kRows>
void sum_in_place(Matrix weights, const KeyRows values, const TileBits& bits, Matrix result,
                  const Real* factors, Stream& next) {
  const std::uint64_t seen = bits.any_of(0, kRows);
  const int first = seen ? lowest_bit(seen) : 0, end = seen ? past_highest_bit(seen) : 0;
  const T* each[kTile];
  Real steps[kTile] = {};
  for (int j = first; j < end; ++j) {
    each[j] = values.stored<T>(j);
    if constexpr (kIsCode<T>) steps[j] = step_after(each[j] + values.width);
  }
  for (int at = first & -kLanes; at < end && kIsCode<T>; at += kLanes) {
    for (int r = 0; r < kRows; ++r) {
      const auto is_seen = static_cast<LaneBits>(bits.rows[r] >> at);
      store(weights[r] + at, select(is_seen, load(weights[r] + at) * load(steps + at), Vec{}));
    }
  }
  const auto add_panel = [&](Index at, auto vectors, Index lanes) {
    constexpr int kVectors = vectors;
    constexpr int kRun =
        std::clamp<int>(kBytesAtOnce / (kVectors * kLanes * sizeof(T)), 1, kTile);  // keys
    Vec sums[kRows][kVectors] = {};
    for (int run = first; run < end; run += kRun) {
      next.fetch(kRun * kVectors * kLanes * sizeof(T) / kCacheLine + kIsCode<T>);
      for (int j = run; j < smaller(run + kRun, end); ++j) {
        Vec value[kVectors];
        FASTERATTN_UNROLL
        for (int v = 0; v < kVectors; ++v) value[v] = load(each[j] + at + v * kLanes, lanes);
        FASTERATTN_UNROLL
        for (int r = 0; r < kRows; ++r) {
          const Vec weight = splat(weights[r][j]);
          FASTERATTN_UNROLL
          for (int v = 0; v < kVectors; ++v)
            sums[r][v] = multiply_add(weight, value[v], sums[r][v]);
        }
      }
    }
    FASTERATTN_UNROLL
    for (int n = 0; n < kRows * kVectors; ++n) {
      const int r = n / kVectors, v = n % kVectors;
      Real* const to = result[r] + at + v * kLanes;
      store(to, multiply_add(load(to), splat(factors[r]), sums[r][v]));
    }
  };
  constexpr int kVectors = std::min(4, chains_each(kRows));
  Index at = 0;
  for (; at + kVectors * kLanes <= values.width; at += kVectors * kLanes) {
    add_panel(at, std::integral_constant<int, kVectors>{}, kLanes);
  }
  for (; at < values.width; at += kLanes) {
    add_panel(at, std::integral_constant<int, 1>{}, values.width - at);
  }
}

}  // namespace
}  // namespace fasterattn

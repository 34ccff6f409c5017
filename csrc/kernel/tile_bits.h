// Which keys of a tile each row of a strip sees, and the walk over a block's visible tiles.
#pragma once

#include "plan/visibility.h"
#include "simd/memory.h"

namespace fasterattn {
namespace {

constexpr std::uint64_t kAllKeys = ~std::uint64_t{0};

struct TileBits {
  std::uint64_t rows[kTile];  // bit j of rows[r]: whether row r sees the tile's j-th key
  int count;                  // of rows
  bool full;                  // if set, every bit of those rows is

  std::uint64_t any_of(int first, int number) const {
    std::uint64_t any = 0;
    for (int r = first; r < first + number; ++r) any |= rows[r];
    return any;
  }

  int population() const {
    int set_bits = 0;
    for (int r = 0; r < count; ++r) set_bits += count_bits(rows[r]);
    return set_bits;
  }

  // For each of the first `keys` keys, the rows that see it.
  TileBits transposed(int keys) const {
    TileBits result;
    result.count = keys;
    result.full = full && count == kTile;
    for (int r = 0; r < kTile; ++r) result.rows[r] = r < count ? rows[r] : 0;
    // Swap the off-diagonal halves of ever smaller squares.
    std::uint64_t low = kAllKeys >> kTile / 2;
    for (int half = kTile / 2; half > 0 && !result.full; half /= 2, low ^= low << half) {
      for (int r = 0; r < kTile; r = (r + half + 1) & ~half) {
        const std::uint64_t differing = (result.rows[r] >> half ^ result.rows[r + half]) & low;
        result.rows[r] ^= differing << half;
        result.rows[r + half] ^= differing;
      }
    }
    return result;
  }
};

// The keys of a tile before the `end`-th, which may lie outside it.
FASTERATTN_INLINE std::uint64_t keys_before(Index end) {
  return end <= 0 ? 0 : end >= kTile ? kAllKeys : ~(kAllKeys << end);
}

inline std::uint64_t mask_bits(const char* mask, Index stride, int keys) {
  if (stride == 1 && keys == kTile) return nonzero_bytes(mask);
  std::uint64_t bits = 0;
  for (int j = 0; j < keys; ++j) bits |= std::uint64_t{mask[j * stride] != 0} << j;
  return bits;
}

// Applies the end of the sequence, the window and the mask. False if nothing is left.
inline bool find_bits(const Problem& problem, const Visibility& visibility, const Strip& strip,
                      const VisibleTile& tile, TileBits& bits) {
  const int keys = strip.sequence.keys_in(tile.column);
  const Index first_key = tile.column * kTile;
  const Index shift = strip.sequence.query_offset - first_key;  // from a row to its position here
  const bool inside_window = strip.first_row + strip.rows_per_head + shift - problem.left <= 1 &&
                             strip.first_row + shift + problem.right >= keys - 1;
  bits.count = strip.rows();
  bits.full = inside_window && !tile.masked && keys == kTile;
  for (std::uint64_t& row : bits.rows) row = keys_before(keys);
  if (inside_window && !tile.masked) return true;

  const std::uint64_t* pattern = nullptr;
  strip.for_each_row([&](int r, Index head, Index row) {
    std::uint64_t& seen = bits.rows[r];
    if (!inside_window) {
      seen &=
          keys_before(row + shift + problem.right + 1) & ~keys_before(row + shift - problem.left);
    }
    if (!tile.masked) return;
    if (problem.mask) {
      const View& mask = problem.mask;
      seen &= mask_bits(mask.at(strip.sequence.batch, head, row, first_key), mask.stride[3], keys);
    } else {
      if (row == strip.first_row) pattern = visibility.pattern(strip, head, tile.column);
      if (pattern) seen &= pattern[row % kTile];
    }
  });
  return bits.any_of(0, bits.count) != 0;
}

struct EveryTile {
  bool operator()(int, const VisibleTile&) const { return true; }
};

// Column by column, calls `visit(s, tile, bits)` for each strip s of the block that sees any of
// that column's keys, then `leave(column)`. `enter(strip, column)` comes before the first strip of
// each key head. A tile counts only if `is_wanted(s, tile)`.
template <class Enter, class Visit, class Leave, class IsWanted = EveryTile>
void walk_tiles(const Problem& problem, const Visibility& visibility, const Block& block,
                const Enter& enter, const Visit& visit, const Leave& leave,
                const IsWanted& is_wanted = {}) {
  VisibleTile next[kMostStrips];
  for (int s = 0; s < block.count; ++s)
    next[s] = visibility.next(block.strips[s], block.columns, 0);
  while (true) {
    Index column = kUnbounded;
    for (int s = 0; s < block.count; ++s) column = smaller(column, next[s].column);
    if (column == kUnbounded) return;
    Index entered = -1;  // a key head
    for (int s = 0; s < block.count; ++s) {
      if (next[s].column != column) continue;
      TileBits bits;
      if (is_wanted(s, next[s]) && find_bits(problem, visibility, block.strips[s], next[s], bits)) {
        const Index key_head = block.strips[s].key_head;
        if (std::exchange(entered, key_head) != key_head) enter(block.strips[s], column);
        visit(s, next[s], bits);
      }
      next[s] = visibility.next(block.strips[s], block.columns, column + 1);
    }
    if (entered >= 0) leave(column);
  }
}

}  // namespace
}  // namespace fasterattn

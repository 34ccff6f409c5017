// The two products of attention, for one tile: rows dotted with keys, and weighted sums of rows.
// Both take the tile's bits, and leave out what they can of the work that those hide.
#pragma once

#include "kernel/few_rows.h"
#include "kernel/register_tile.h"

namespace fasterattn {
namespace {

// Calls `use` with `count`, from 1 up to at most kMost, as a constant.
template <int kMost, class Use>
FASTERATTN_INLINE void with_constant(Index count, const Use& use) {
  if constexpr (kMost > 1) {
    if (count < kMost) return with_constant<kMost - 1>(count, use);
  }
  use(std::integral_constant<int, kMost>{});
}

// Cuts a tile's rows into register tiles, and notes which keys each of those sees.
struct RowGroups {
  struct Group {
    int first, rows;
    int first_key, end_key;  // both 0 if it sees none
  };
  Group groups[kTile];
  int count = 0;

  explicit RowGroups(const TileBits& bits) {
    for (int first = 0; first < bits.count; ++count) {
      // A last group of one or two rows would be bound by latency, so the last two share evenly.
      const int rest = bits.count - first;
      const int rows = rest <= kProductRows ? rest : smaller(kProductRows, (rest + 1) / 2);
      const std::uint64_t seen = bits.full ? kAllKeys : bits.any_of(first, rows);
      groups[count] = {first, rows, seen ? lowest_bit(seen) : 0, seen ? past_highest_bit(seen) : 0};
      first += rows;
    }
  }

  const Group* begin() const { return groups; }
  const Group* end() const { return groups + count; }
};

// Lane n is the dot product of `left(n)`, which is padded, with `right(n)`.
template <class Left, class Right>
FASTERATTN_INLINE Vec dot_each(const Left& left, const Right& right, Index width) {
  constexpr int kChains = kLanes < 4 ? kLanes : 4;  // enough to hide a multiply-add's latency
  Vec sums[kLanes];
  FASTERATTN_UNROLL
  for (int first = 0; first < kLanes; first += kChains) {
    Vec chains[kChains] = {};
    const auto step = [&](Index at, Index count) {
      FASTERATTN_UNROLL
      for (int n = 0; n < kChains; ++n) {
        chains[n] =
            multiply_add(load(left(first + n) + at), load(right(first + n) + at, count), chains[n]);
      }
    };
    Index at = 0;
    for (; at + kLanes <= width; at += kLanes) step(at, kLanes);
    if (at < width) step(at, width - at);
    FASTERATTN_UNROLL
    for (int n = 0; n < kChains; ++n) sums[first + n] = chains[n];
  }
  return reduce_each<Sum>(sums);
}

// result[r][j] = scale * dot(rows[r], key j). Where the bit is clear, the result is undefined.
inline void dot_with_keys(Matrix rows, DottedTile& tile, const TileBits& bits, Real scale,
                          Matrix result, Prefetcher& prefetcher) {
  if (tile.in_place()) {
    return with_stored_type(tile.keys().dtype, [&](auto element) {
      with_constant<kFewRows>(bits.count, [&](auto count) {
        dot_in_place<decltype(element), count()>(rows, tile, bits, scale, result,
                                                 prefetcher.next_keys);
      });
    });
  }
  const Index width = tile.keys().width, depth = ceil_div(width, kPack);
  const RowGroups groups(bits);
  const bool interleaved = tile.interleaved();
  const Index longest = tile.longest_chain(), step = interleaved ? kNearLanes : 1;
  const Index chains = interleaved ? kNearLanes : depth <= longest ? 1 : ceil_div(depth, longest);
  for (int panel = 0; panel < kTile; panel += kPanel) {
    for (const RowGroups::Group& group : groups) {
      const int first = larger(panel, group.first_key & -kLanes);
      const int end = smaller(panel + kPanel, group.end_key);
      if (first >= end) continue;
      const int vectors = (end - first + kLanes - 1) / kLanes;
      const Matrix keys = from_key(tile.transposed(), width, first);
      for (Index chain = 0; chain < chains; ++chain) {
        const Index start = interleaved ? chain : chain * longest;
        const Index count =
            interleaved ? ceil_div(depth - start, kNearLanes) : smaller(longest, depth - start);
        const Real factor = chain + 1 == chains ? scale : 1;
        const Product product{{rows[group.first] + start, rows.stride, step},
                              {keys[start], step * kPanel},
                              {result[group.first] + first, result.stride},
                              count,
                              &factor,
                              prefetcher.take(count)};
        if (chain == 0) {
          multiply<Update::kScale>(product, group.rows, vectors);
        } else {
          multiply<Update::kAddAndScale>(product, group.rows, vectors);
        }
      }
    }
  }
}

// Updates result[r] with the sum over j of weights(r, j) * rows[j]. Where the bit is clear, the
// weight must be 0.
template <Update kUpdate>
void weighted_sums(Scalars weights, Matrix rows, Index width, const TileBits& bits, Matrix result,
                   Prefetcher& prefetcher, const Real* factors = nullptr) {
  const RowGroups groups(bits);
  for (Index at = 0; at < width; at += kPanel) {
    const int vectors = static_cast<int>(ceil_div(smaller<Index>(width - at, kPanel), kLanes));
    for (const RowGroups::Group& group : groups) {
      const Index first = group.first_key / kPack, depth = ceil_div(group.end_key, kPack) - first;
      const Product product{
          {weights.at(group.first, first), weights.row_stride, weights.depth_stride},
          {rows[first] + at, rows.stride},
          {result[group.first] + at, result.stride},
          depth,
          factors ? factors + group.first : nullptr,
          prefetcher.take(depth)};
      multiply<kUpdate>(product, group.rows, vectors);
    }
  }
}

}  // namespace
}  // namespace fasterattn

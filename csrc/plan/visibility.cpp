#include "plan/visibility.h"

#include <algorithm>

namespace fasterattn {
namespace {

// The first tile that any of the strip's heads sees; mixed unless they all agree about it.
Tile seek(const TileList& list, const Strip& strip, Index column) {
  const Index batch = strip.sequence.batch, tile_row = strip.first_row / kTile;
  Tile first = list.seek(batch, strip.first_head, tile_row, column);
  for (int h = 1; h < strip.heads && list.differs_by_head(); ++h) {
    const Tile tile = list.seek(batch, strip.first_head + h, tile_row, column);
    if (tile.column != first.column || tile.kind != first.kind) first.kind = kMixedTile;
    if (tile.column < first.column) first = {tile.column, kMixedTile, tile.ceiling};
    if (tile.column == first.column) first.ceiling = std::max(first.ceiling, tile.ceiling);
  }
  return first;
}

}  // namespace

Visibility::Visibility(const Problem& problem) : problem_(problem) {
  if (problem.index_block_size) return;  // no tile will be visited
  mask_ = TileList::of_mask(problem, scratch_);
  bias_ = TileList::of_bias(problem, scratch_);
}

VisibleTile Visibility::next(const Strip& strip, const Columns& columns, Index column) const {
  const Columns window = window_columns(problem_, strip);
  const Index end = std::min(columns.end, window.end);
  column = std::max({column, columns.first, window.first});
  while (true) {
    if (columns.step > 1) column = columns.first + round_up(column - columns.first, columns.step);
    if (column >= end) return {kUnbounded, false, false, 0};
    const Tile mask = seek(mask_, strip, column), bias = seek(bias_, strip, column);
    if (mask.column == column && bias.column == column) {
      return {column, mask.kind != kFullTile, bias.kind != kFullTile, bias.ceiling};
    }
    column = std::max(mask.column, bias.column);
  }
}

const std::uint64_t* Visibility::pattern(const Strip& strip, Index head, Index column) const {
  static constexpr std::uint64_t kNothing[kTile] = {};
  const Tile tile = mask_.seek(strip.sequence.batch, head, strip.first_row / kTile, column);
  if (tile.column != column) return kNothing;
  return tile.kind == kFullTile ? nullptr : problem_.tile_patterns.at<std::uint64_t>(tile.kind);
}

}  // namespace fasterattn

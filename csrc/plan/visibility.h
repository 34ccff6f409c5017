// Finds the tiles that a strip must visit, given the window, the mask and the bias together.
#pragma once

#include "plan/strips.h"
#include "plan/tile_list.h"

namespace fasterattn {

struct VisibleTile {
  Index column;        // kUnbounded if there is none
  bool masked;         // whether the mask may hide some of it
  bool biased;         // whether the bias may change some of it
  float bias_ceiling;  // negative if the tile is faint; see Tile
};

class Visibility {
 public:
  explicit Visibility(const Problem& problem);

  // The first tile among `columns`, at or after `column`, that is not known to be hidden.
  VisibleTile next(const Strip& strip, const Columns& columns, Index column) const;

  // The SparseMask's words for one head's tile: null if the tile is full, zeros if it is empty.
  const std::uint64_t* pattern(const Strip& strip, Index head, Index column) const;

 private:
  const Problem& problem_;
  Scratch scratch_;
  TileList mask_, bias_;
};

}  // namespace fasterattn

// The tiles that a mask or bias leaves visible. A SparseMask arrives in this form; a tensor is
// classified into it, once for all the batch entries, heads and rows that share it.
#pragma once

#include "runtime/scratch.h"

namespace fasterattn {

// A tile's kind is one of these, or the index of its pattern of bits. Full and empty have the same
// numbers in Python and in the Triton kernels.
constexpr std::int32_t kFullTile = -1;   // hides nothing and adds nothing
constexpr std::int32_t kEmptyTile = -2;  // hides everything, and so is never listed
constexpr std::int32_t kMixedTile = -3;  // the tensor must be read

// A mixed tile of a bias is faint if no element is above this.
constexpr float kFaint = -8192;

struct Tile {
  Index column;  // kUnbounded if there is none
  std::int32_t kind;
  float ceiling = 0;  // minus a power of two that no element exceeds if it is faint; or else 0
};

class TileList {
 public:
  // With no tensor, every tile is full.
  static TileList of_mask(const Problem& problem, Scratch& scratch);
  static TileList of_bias(const Problem& problem, Scratch& scratch);

  bool differs_by_head() const { return begins_.stride[1] != 0; }

  // The first visible tile at or after `column`.
  Tile seek(Index batch, Index head, Index tile_row, Index column) const;

 private:
  static TileList classify(const Problem& problem, const View& tensor, Scratch& scratch);

  View begins_, ends_;  // Index [B, H, rows of tiles]: each row's range in the arrays below
  const std::int32_t* columns_ = nullptr;
  const std::int32_t* kinds_ = nullptr;
  const float* ceilings_ = nullptr;  // a SparseMask has none
};

}  // namespace fasterattn

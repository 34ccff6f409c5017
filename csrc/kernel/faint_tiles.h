// Masks are mostly written with a huge negative number, and not with -inf. Such a number hides
// nothing by definition: a row made wholly of it still has weights, and a NaN behind it still
// shows. A tile of it is left out only when every weight is certain to be exactly zero, and all
// that those zeros would multiply is finite.
#pragma once

#include <cmath>

#include "kernel/matrix.h"
#include "plan/visibility.h"

namespace fasterattn {
namespace {

// NaN if any element is. As integers, magnitudes are in order, with NaN above infinity.
template <class T>
Real largest_magnitude(const KeyRows rows) {
  Integers most{};
  for (Index j = 0; j < rows.count; ++j) {
    const Row<T> row = rows.row<T>(j);
    for (Index at = 0; at < rows.width; at += kLanes) {
      most = larger(most, bit_cast<Integers>(magnitude(load(row + at, rows.width - at))));
    }
  }
  Integer largest = 0;
  for (int lane = 0; lane < kLanes; ++lane) largest = larger<Integer>(largest, most[lane]);
  return bit_cast<Real>(largest);
}

// What must be known of a strip's rows. NaN in any of these keeps every tile.
struct RowBounds {
  Real query;  // the largest magnitude
  Real least_row_max;
  Real output_grad = 0;  // the largest magnitude, in the backward pass

  static RowBounds of(Matrix queries, const Real* row_max, int rows, Index width) {
    Real least = kInfinity;
    for (int r = 0; r < rows; ++r)
      least = row_max[r] >= least || least != least ? least : row_max[r];
    return {largest_magnitude<Real>(as_key_rows(queries, rows, width)), least};
  }
};

class FaintTiles {
 public:
  FaintTiles(const Problem& problem, Scratch& scratch)
      : problem_(problem),
        columns_(problem.bias ? ceil_div(problem.keys(), kTile) : 0),
        sizes_(scratch.take<Sizes>(columns_)) {}

  // For a few rows, reading the tile is all the cost, so the proof would save nothing.
  bool is_faint(const Strip& strip, const VisibleTile& tile) const {
    return tile.bias_ceiling < 0 && !problem_.alibi_slopes && strip.rows() > kFewRows;
  }

  // Of a faint tile.
  bool adds_nothing(const Strip& strip, const VisibleTile& tile, const RowBounds& rows) {
    constexpr Real kUnderflow = -1024;  // exp of this is zero, even in float64
    constexpr Real kRounding = 1.01;
    const Sizes& sizes = sizes_of(strip, tile.column);
    const Real dot = rows.query * sizes.key * static_cast<Real>(problem_.features()) * kRounding;
    const Real score = dot * static_cast<Real>(std::abs(problem_.scale));
    const Real weight_grad =
        rows.output_grad * sizes.value * static_cast<Real>(problem_.value_features());
    return score + tile.bias_ceiling / kRounding < rows.least_row_max + kUnderflow &&
           is_far_from_overflow(weight_grad);
  }

  // With room for a few additions, and for dropout's factor.
  static bool is_far_from_overflow(Real size) { return size < Real{0x1p64}; }

 private:
  struct Sizes {
    Real key, value;  // the largest magnitudes in a tile; negative until they are measured
  };

  const Sizes& sizes_of(const Strip& strip, Index column) {
    const Index owner = strip.sequence.index * problem_.key_heads() + strip.key_head;
    if (std::exchange(owner_, owner) != owner) {
      for (Index n = 0; n < columns_; ++n) sizes_[n].key = -1;
    }
    if (sizes_[column].key < 0) {
      const auto measure = [&](const View& tensor, Real& size) {
        with_stored_type(tensor.dtype, [&](auto element) {
          size = largest_magnitude<decltype(element)>(tile_rows(tensor, strip, column));
        });
      };
      measure(problem_.key, sizes_[column].key);
      measure(problem_.value, sizes_[column].value);
    }
    return sizes_[column];
  }

  const Problem& problem_;
  const Index columns_;
  Sizes* const sizes_;
  Index owner_ = -1;  // the sequence and key head that `sizes_` describe
};

}  // namespace
}  // namespace fasterattn

#include "plan/tile_list.h"

#include <algorithm>
#include <cstring>
#include <limits>

#include "runtime/parallel.h"

namespace fasterattn {
namespace {

// Fewer elements than this are classified before a second thread would start.
constexpr Index kLeastParallelElements = 1 << 17;

// What a tile's elements have shown so far.
struct Evidence {
  bool hides_all = true, changes_none = true;
  float ceiling = -std::numeric_limits<float>::max();  // as in Tile

  bool is_settled() const { return !hides_all && !changes_none && ceiling == 0; }
};

// Elements are examined as unsigned integers. Those of negative numbers rise as the numbers fall,
// up to kHides, which is -inf; NaN lies above that, or below every negative number.
template <class Unsigned, int kFractionBits>
struct Floating {
  using Bits = Unsigned;
  static constexpr int kExponentBits = 8 * sizeof(Bits) - 1 - kFractionBits;
  static constexpr Bits kSign = Bits{1} << (kExponentBits + kFractionBits);
  static constexpr Bits kHides = static_cast<Bits>(~std::uint64_t{0} << kFractionBits);

  // `any` is the union of some elements' bits, and `least` and `most` are their extremes.
  static void note(Bits any, Bits least, Bits most, Evidence& evidence) {
    evidence.hides_all &= least == kHides && most == kHides;
    evidence.changes_none &= (any | kSign) == kSign;  // a mask times finfo.min leaves -0
    if (evidence.ceiling == 0) return;
    // The power of two at or under the least magnitude, within what a float holds.
    const int exponent = ((least & ~kSign) >> kFractionBits) - ((1 << (kExponentBits - 1)) - 1);
    const auto float_bits = static_cast<std::uint32_t>(std::clamp(exponent, 0, 127) + 127) << 23;
    float size;
    std::memcpy(&size, &float_bits, sizeof(size));
    const bool is_faint = least >= kSign && most <= kHides && -size <= kFaint;
    evidence.ceiling = is_faint ? std::max(evidence.ceiling, -size) : 0;
  }
};

struct Boolean {
  using Bits = std::uint8_t;

  static void note(Bits, Bits least, Bits most, Evidence& evidence) {
    evidence = {evidence.hides_all && most == 0, evidence.changes_none && least != 0, 0};
  }
};

template <class Element>
void examine(const char* elements, Index stride, Index count, Evidence& evidence) {
  using Bits = typename Element::Bits;
  const auto bits_at = [&](Index j) {
    Bits bits;
    std::memcpy(&bits, elements + j * stride, sizeof(bits));
    return bits;
  };
  const Bits first = bits_at(0);
  if (stride == sizeof(Bits) && count == kTile) {
    const std::uint64_t repeated = first * (~std::uint64_t{0} / static_cast<Bits>(~Bits{0}));
    std::uint64_t unlike = 0;
    for (std::size_t at = 0; at < kTile * sizeof(Bits); at += sizeof(unlike)) {
      std::uint64_t word;
      std::memcpy(&word, elements + at, sizeof(word));
      unlike |= word ^ repeated;
    }
    if (!unlike) return Element::note(first, first, first, evidence);
  }
  Bits any = first, least = first, most = first;
  for (Index j = 1; j < count; ++j) {
    any |= bits_at(j);
    least = std::min(least, bits_at(j));
    most = std::max(most, bits_at(j));
  }
  Element::note(any, least, most, evidence);
}

// Adds the evidence of `rows` rows to that of each tile. Row by row, to read memory in order; a
// tile that is known to be plainly mixed is not read further.
template <class Element>
void examine_rows(const View& tensor, const char* first, Index rows, Index keys,
                  Evidence* evidence) {
  for (Index i = 0; i < rows; ++i) {
    for (Index column = 0; column * kTile < keys; ++column) {
      if (evidence[column].is_settled()) continue;
      examine<Element>(first + i * tensor.stride[2] + column * kTile * tensor.stride[3],
                       tensor.stride[3], std::min<Index>(kTile, keys - column * kTile),
                       evidence[column]);
    }
  }
}

auto examiner_for(Dtype dtype) {
  switch (dtype) {
    case Dtype::kBFloat16:
      return examine_rows<Floating<std::uint16_t, 7>>;
    case Dtype::kFloat16:
      return examine_rows<Floating<std::uint16_t, 10>>;
    case Dtype::kFloat32:
      return examine_rows<Floating<std::uint32_t, 23>>;
    case Dtype::kFloat64:
      return examine_rows<Floating<std::uint64_t, 52>>;
    default:
      return examine_rows<Boolean>;
  }
}

}  // namespace

TileList TileList::of_mask(const Problem& problem, Scratch& scratch) {
  if (!problem.tile_offsets) return classify(problem, problem.mask, scratch);
  TileList list;
  list.begins_ = list.ends_ = problem.tile_offsets;
  list.ends_.data += problem.tile_offsets.stride[2];
  list.columns_ = problem.tile_columns.at<std::int32_t>(0);
  list.kinds_ = problem.tile_kinds.at<std::int32_t>(0);
  return list;
}

TileList TileList::of_bias(const Problem& problem, Scratch& scratch) {
  return classify(problem, problem.bias, scratch);
}

TileList TileList::classify(const Problem& problem, const View& tensor, Scratch& scratch) {
  TileList list;
  if (!tensor) return list;
  const auto distinct = [&](int axis) { return tensor.stride[axis] ? tensor.size[axis] : 1; };
  const Index heads = distinct(1), rows = distinct(2), tile_rows = ceil_div(rows, kTile);
  const Index lines = distinct(0) * heads * tile_rows, width = ceil_div(problem.keys(), kTile);

  auto* bounds = scratch.take<Index[2]>(lines);
  auto* columns = scratch.take<std::int32_t>(lines * width);
  auto* kinds = scratch.take<std::int32_t>(lines * width);
  auto* ceilings = scratch.take<float>(lines * width);
  auto* all_evidence = scratch.take<Evidence>(lines * width);
  const auto classify_line = [&, examiner = examiner_for(tensor.dtype)](Index line) {
    const Index first_row = line % tile_rows * kTile, matrix = line / tile_rows;
    const Index begin = line * width;
    Evidence* const evidence = all_evidence + begin;
    std::fill_n(evidence, width, Evidence{});
    examiner(tensor, tensor.at(matrix / heads, matrix % heads, first_row),
             std::min<Index>(kTile, rows - first_row), problem.keys(), evidence);
    Index end = begin;
    for (Index column = 0; column < width; ++column) {
      if (evidence[column].hides_all) continue;
      kinds[end] = evidence[column].changes_none ? kFullTile : kMixedTile;
      ceilings[end] = evidence[column].ceiling;
      columns[end++] = static_cast<std::int32_t>(column);
    }
    bounds[line][0] = begin;
    bounds[line][1] = end;
  };
  const bool large = distinct(0) * heads * rows * problem.keys() >= kLeastParallelElements;
  run_tasks(large ? problem.threads : 1, lines, [&] { return classify_line; });

  const Index lines_per_step[3] = {heads * tile_rows, tile_rows, 1};
  list.begins_.data = reinterpret_cast<char*>(bounds);
  for (int axis = 0; axis < 3; ++axis) {
    list.begins_.stride[axis] = tensor.stride[axis] ? lines_per_step[axis] * sizeof(*bounds) : 0;
  }
  list.ends_ = list.begins_;
  list.ends_.data += sizeof(Index);
  list.columns_ = columns;
  list.kinds_ = kinds;
  list.ceilings_ = ceilings;
  return list;
}

Tile TileList::seek(Index batch, Index head, Index tile_row, Index column) const {
  if (!begins_) return {column, kFullTile};
  const std::int32_t* end = columns_ + *ends_.at<Index>(batch, head, tile_row);
  const std::int32_t* found =
      std::lower_bound(columns_ + *begins_.at<Index>(batch, head, tile_row), end, column);
  if (found == end) return {kUnbounded, kEmptyTile};
  return {*found, kinds_[found - columns_], ceilings_ ? ceilings_[found - columns_] : 0};
}

}  // namespace fasterattn

#include "plan/tile_list.h"

#include <algorithm>
#include <cstring>

#include "runtime/parallel.h"

namespace fasterattn {
namespace {

// Fewer elements than this are classified before a second thread would start.
constexpr Index kLeastParallelElements = 1 << 17;

// What a tile's elements have ruled out so far.
enum Evidence : std::int32_t { kNotEmpty = 1, kNotFull = 2, kMixed = kNotEmpty | kNotFull };

// Elements are compared as integers, with the bits of the values that hide and that change nothing.
// Any other value, such as -0, only makes its tile mixed.
template <class Bits, Bits kHides, Bits kNeutral>
std::int32_t examine(const char* elements, Index stride, Index count) {
  Bits unlike_hiding = 0, unlike_neutral = 0;
  if (stride == sizeof(Bits) && count == kTile) {
    constexpr std::uint64_t kEach = ~std::uint64_t{0} / static_cast<Bits>(~Bits{0});
    std::uint64_t any = 0, all = ~std::uint64_t{0};
    for (std::size_t at = 0; at < kTile * sizeof(Bits); at += sizeof(any)) {
      std::uint64_t word;
      std::memcpy(&word, elements + at, sizeof(word));
      any |= word;
      all &= word;
    }
    unlike_hiding = any != all || any != kHides * kEach;
    unlike_neutral = any != all || any != kNeutral * kEach;
  } else {
    for (Index j = 0; j < count; ++j) {
      Bits bits;
      std::memcpy(&bits, elements + j * stride, sizeof(bits));
      unlike_hiding |= bits ^ kHides;
      unlike_neutral |= bits ^ kNeutral;
    }
  }
  return (unlike_hiding ? kNotEmpty : 0) | (unlike_neutral ? kNotFull : 0);
}

// Adds the evidence of `rows` rows to that of each tile. Row by row, to read memory in order; a
// tile that is known to be mixed is not read further.
template <class Bits, Bits kHides, Bits kNeutral>
void examine_rows(const View& tensor, const char* first, Index rows, Index keys,
                  std::int32_t* evidence) {
  for (Index i = 0; i < rows; ++i) {
    for (Index column = 0; column * kTile < keys; ++column) {
      if (evidence[column] == kMixed) continue;
      evidence[column] |= examine<Bits, kHides, kNeutral>(
          first + i * tensor.stride[2] + column * kTile * tensor.stride[3], tensor.stride[3],
          std::min<Index>(kTile, keys - column * kTile));
    }
  }
}

auto examiner_for(Dtype dtype) {
  switch (dtype) {
    case Dtype::kBFloat16:
      return examine_rows<std::uint16_t, 0xff80, 0>;
    case Dtype::kFloat16:
      return examine_rows<std::uint16_t, 0xfc00, 0>;
    case Dtype::kFloat32:
      return examine_rows<std::uint32_t, 0xff800000, 0>;
    case Dtype::kFloat64:
      return examine_rows<std::uint64_t, 0xfff0000000000000, 0>;
    default:
      return examine_rows<std::uint8_t, 0, 1>;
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
  const auto classify_line = [&, examiner = examiner_for(tensor.dtype)](Index line) {
    const Index first_row = line % tile_rows * kTile, matrix = line / tile_rows;
    const Index begin = line * width;
    std::int32_t* evidence = kinds + begin;  // each entry is read before it is overwritten
    std::fill_n(evidence, width, 0);
    examiner(tensor, tensor.at(matrix / heads, matrix % heads, first_row),
             std::min<Index>(kTile, rows - first_row), problem.keys(), evidence);
    Index end = begin;
    for (Index column = 0; column < width; ++column) {
      if (!(evidence[column] & kNotEmpty)) continue;
      kinds[end] = evidence[column] == kMixed ? kMixedTile : kFullTile;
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
  return list;
}

Tile TileList::seek(Index batch, Index head, Index tile_row, Index column) const {
  if (!begins_) return {column, kFullTile};
  const std::int32_t* end = columns_ + *ends_.at<Index>(batch, head, tile_row);
  const std::int32_t* found =
      std::lower_bound(columns_ + *begins_.at<Index>(batch, head, tile_row), end, column);
  return found == end ? Tile{kUnbounded, kEmptyTile} : Tile{*found, kinds_[found - columns_]};
}

}  // namespace fasterattn

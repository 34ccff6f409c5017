// Lists of one row's keys: from the caller's indices, and as the forward pass saves them.
#pragma once

#include <algorithm>

#include "kernel/selection.h"
#include "plan/refusals.h"
#include "plan/tile_list.h"

namespace fasterattn {
namespace {

// Turns a row of the indices into its visible keys. It reads a mask or bias at those keys alone.
class IndexReader {
 public:
  IndexReader(const Problem& problem, Scratch& scratch)
      : problem_(problem),
        blocks_(ceil_div(problem.keys(), problem.index_block_size)),
        entries_(scratch.take<std::uint32_t>(problem.indices.size[3])),
        is_listed_(scratch.take<bool>(blocks_)),
        tiles_(problem.tile_offsets ? TileList::of_mask(problem, scratch) : TileList{}) {
    std::memset(is_listed_, 0, blocks_);
  }

  static Index most_keys(const Problem& problem) {
    const Index entries = smaller(problem.indices.size[3], problem.keys());
    return smaller(entries * smaller(problem.index_block_size, problem.keys()), problem.keys());
  }

  // Sets the list's keys and count. Throws std::invalid_argument for a stray or repeated entry.
  void read(const Sequence& sequence, Index head, Index row, bool rising, KeyList& list) const {
    const Index entries = problem_.indices.dtype == Dtype::kInt32
                              ? read_entries<std::int32_t>(sequence.batch, head, row)
                              : read_entries<std::int64_t>(sequence.batch, head, row);
    if (rising) std::sort(entries_, entries_ + entries, [](auto a, auto b) { return a < b; });
    const Index position = row + sequence.query_offset, size = problem_.index_block_size;
    const Index first_seen = position - problem_.left;
    const Index end_seen = smaller(position + problem_.right + 1, sequence.keys);
    const bool may_hide = problem_.mask || problem_.bias || problem_.tile_offsets;
    Index count = 0;
    for (Index n = 0; n < entries; ++n) {
      const Index first = entries_[n] * size, end = smaller(first + size, end_seen);
      for (Index key = larger(first, first_seen); key < end; ++key) {
        list.keys[count] = static_cast<std::uint32_t>(key);
        count += !may_hide || is_visible(sequence.batch, head, row, key);
      }
    }
    list.count = count;
  }

 private:
  template <class Entry>
  Index read_entries(Index batch, Index head, Index row) const {
    const View& indices = problem_.indices;
    const Index own_head = head / (problem_.heads() / indices.size[1]);
    Index count = 0;
    for (Index n = 0; n < indices.size[3]; ++n) {
      const Index entry = *indices.at<Entry>(batch, own_head, row, n);
      if (entry == kPadding) continue;
      if (entry < 0 || entry >= blocks_ || is_listed_[entry]) refuse_entry(entry, blocks_);
      is_listed_[entry] = true;
      entries_[count++] = static_cast<std::uint32_t>(entry);
    }
    for (Index n = 0; n < count; ++n) is_listed_[entries_[n]] = false;
    return count;
  }

  bool is_visible(Index batch, Index head, Index row, Index key) const {
    if (problem_.mask && !*problem_.mask.at(batch, head, row, key)) return false;
    if (problem_.tile_offsets) {
      const Tile tile = tiles_.seek(batch, head, row / kTile, key / kTile);
      if (tile.column != key / kTile) return false;
      if (tile.kind != kFullTile) {
        const auto* pattern = problem_.tile_patterns.at<std::uint64_t>(tile.kind);
        if (!(pattern[row % kTile] >> key % kTile & 1)) return false;
      }
    }
    return !problem_.bias || element_of(problem_.bias, batch, head, row, key) != -kInfinity;
  }

  const Problem& problem_;
  const Index blocks_;
  std::uint32_t* const entries_;
  bool* const is_listed_;  // for each block; all false between rows
  const TileList tiles_;
};

// The kept keys of one row, in the statistics' entries past the third, which are read as [L, room].
// They are numbers like the rest, so that any faithful copy of the tensor keeps them.
class SavedKeys {
 public:
  SavedKeys(const View& statistics, const Sequence& sequence, Index head, Index row)
      : room_(room(statistics)),
        keys_(room_ ? statistics.at<Real>(sequence.batch, head, kStatistics) +
                          (sequence.query_start + row) * room_
                    : nullptr) {}

  static Index room(const View& statistics) {
    return statistics ? statistics.size[2] - kStatistics : 0;
  }

  // If not, the backward pass finds the row's keys by its threshold.
  bool exist() const { return room_ && keys_[0] != kNotSaved; }

  void write(const KeyList& list) const {
    constexpr Index kMostExact = Index{1} << std::numeric_limits<float>::digits;
    if (!room_) return;
    if (list.count > room_ || (list.count && list.keys[list.count - 1] > kMostExact))
      return forgo();
    for (Index n = 0; n < list.count; ++n) keys_[n] = static_cast<std::int32_t>(list.keys[n]);
    for (Index n = list.count; n < room_; ++n) keys_[n] = kPadding;
  }

  void forgo() const {
    for (Index n = 0; n < room_; ++n) keys_[n] = kNotSaved;
  }

  // Sets the list's keys and count. The statistics of another call cause no stray access.
  void read(const Sequence& sequence, KeyList& list) const {
    const auto end = static_cast<double>(sequence.keys);
    Index count = 0;
    for (; count < room_ && keys_[count] >= 0 && keys_[count] < end; ++count) {
      list.keys[count] = static_cast<std::uint32_t>(keys_[count]);
    }
    list.count = count;
  }

 private:
  static constexpr Real kNotSaved = -2;

  const Index room_;
  Real* const keys_;
};

}  // namespace
}  // namespace fasterattn

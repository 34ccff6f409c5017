#include "plan/cache.h"

#include <algorithm>
#include <stdexcept>
#include <string>

#include "plan/strips.h"

namespace fasterattn {
namespace {

struct Range {
  Index first, end;
};

Range range_of(const Problem& problem, Index sequence) {
  const Range range{*problem.key_ranges.at<std::int32_t>(sequence, 0),
                    *problem.key_ranges.at<std::int32_t>(sequence, 1)};
  const Index room = problem.page_table.size[1] * problem.key.size[2];
  if (range.first < 0 || range.first > range.end || range.end > room) {
    throw std::invalid_argument("sequence " + std::to_string(sequence) + " has the keys " +
                                std::to_string(range.first) + " to " + std::to_string(range.end) +
                                ", but its pages hold " + std::to_string(room));
  }
  return range;
}

Index page_of(const Problem& problem, Index sequence, Index entry) {
  const Index page = *problem.page_table.at<std::int32_t>(sequence, entry);
  if (page < 0 || page >= problem.key.size[0]) {
    throw std::invalid_argument("sequence " + std::to_string(sequence) + " names page " +
                                std::to_string(page) + ", but the cache has " +
                                std::to_string(problem.key.size[0]));
  }
  return page;
}

// One offset for each key of each sequence in turn, and a tile more for loops that fetch ahead.
const Index* list_rows(const Problem& problem, const View& tensor, Index keys, Scratch& scratch) {
  Index* const offsets = scratch.take<Index>(keys + kTile);
  Index* next = offsets;
  const Index page_size = tensor.size[2], stride = tensor.stride[2];
  for (Index sequence = 0; sequence < sequence_count(problem); ++sequence) {
    const auto [first, end] = range_of(problem, sequence);
    for (Index at = first, entry = first / page_size; at < end; ++entry) {
      const Index page = page_of(problem, sequence, entry) * tensor.stride[0];
      const Index start = entry * page_size, stop = std::min(start + page_size, end);
      for (; at < stop; ++at) *next++ = page + (at - start) * stride;
    }
  }
  std::fill_n(next, kTile, 0);
  return offsets;
}

}  // namespace

void locate_cached_keys(Problem& problem, Scratch& scratch) {
  const bool spans_pages = problem.page_table.size[1] > 1;
  CachedKeys* const cached = scratch.take<CachedKeys>(sequence_count(problem));
  Index total = 0, most = 0;
  for (Index sequence = 0; sequence < sequence_count(problem); ++sequence) {
    const auto [first, end] = range_of(problem, sequence);
    cached[sequence] = spans_pages || first == end
                           ? CachedKeys{0, total, end - first}
                           : CachedKeys{page_of(problem, sequence, 0), first, end - first};
    total += end - first;
    most = std::max(most, end - first);
  }
  if (spans_pages && total > 0) {
    View &key = problem.key, &value = problem.value;
    const bool alike = key.stride[0] == value.stride[0] && key.stride[2] == value.stride[2];
    key.row_offsets = list_rows(problem, key, total, scratch);
    value.row_offsets = alike ? key.row_offsets : list_rows(problem, value, total, scratch);
  }
  problem.cached_keys = cached;
  problem.key.size[2] = problem.value.size[2] = most;
}

}  // namespace fasterattn

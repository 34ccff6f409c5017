#include "plan/strips.h"

#include <algorithm>

namespace fasterattn {

Index sequence_count(const Problem& problem) {
  return problem.query_starts ? problem.query_starts.size[0] - 1 : problem.query.size[0];
}

Sequence sequence_at(const Problem& problem, Index index) {
  Sequence sequence{
      index, index, 0, problem.queries(), index, 0, problem.keys(), problem.query_offset};
  if (!problem.query_starts && !problem.cached_keys) return sequence;
  if (problem.query_starts) {
    const Index* query = problem.query_starts.at<Index>(index);
    sequence.batch = 0;
    sequence.query_start = query[0];
    sequence.queries = query[1] - query[0];
  }
  const auto packed_keys = [&]() -> CachedKeys {
    const Index* key = problem.key_starts.at<Index>(index);
    return {0, key[0], key[1] - key[0]};
  };
  const CachedKeys keys = problem.cached_keys ? problem.cached_keys[index] : packed_keys();
  sequence.key_batch = keys.page;
  sequence.key_start = keys.start;
  sequence.keys = keys.count;
  sequence.query_offset = sequence.keys - sequence.queries;
  return sequence;
}

bool has_few_rows(const Problem& problem, const Sequence& sequence) {
  return sequence.queries * problem.heads() <= kFewRows * problem.key_heads();
}

Columns window_columns(const Problem& problem, const Strip& strip) {
  const Index position = strip.first_row + strip.sequence.query_offset;
  const Index first_key = std::max<Index>(position - problem.left, 0);
  const Index end_key = std::max<Index>(position + strip.rows_per_head + problem.right, 0);
  return {first_key / kTile, ceil_div(end_key, kTile), 1};
}

Strips::Strips(const Problem& problem, Index queries, int most_rows)
    : group_(problem.group()), most_rows_(most_rows) {
  heads_each_ = std::clamp<Index>(most_rows / std::max<Index>(queries, 1), 1, group_);
  head_chunks_ = ceil_div(group_, heads_each_);
  count_ = head_chunks_ * ceil_div(queries, most_rows);
}

Strip Strips::at(const Sequence& sequence, Index key_head, Index index) const {
  // Heads run fastest: neighbouring strips then see the same tiles under a causal mask or window.
  const Index head = pop_digit(index, head_chunks_) * heads_each_;
  const Index row = index * most_rows_;
  return {sequence,
          key_head,
          key_head * group_ + head,
          row,
          static_cast<int>(std::min(heads_each_, group_ - head)),
          static_cast<int>(std::min(most_rows_, sequence.queries - row))};
}

}  // namespace fasterattn

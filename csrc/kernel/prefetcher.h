// Fetches what the next tiles will need while the products run.
//
// Copying a tile from main memory is otherwise pure waiting: a quarter of the time for short
// sequences. The products' inner loop has load slots to spare, so each step prefetches one line.
#pragma once

#include "kernel/matrix.h"

namespace fasterattn {
namespace {

// Evenly spaced cache lines. Addresses are integers: they may run past a tensor, and are never
// read.
struct Lines {
  std::uintptr_t address;
  Index stride;

  FASTERATTN_INLINE void fetch_one() {
    __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
    address += stride;
  }
};

// Into the first-level cache, for a loop that is bound by memory and will want the row very soon.
// The key may lie up to a tile past the last of `rows`.
FASTERATTN_INLINE void fetch_row(const KeyRows& rows, Index key) {
  const auto first = reinterpret_cast<std::uintptr_t>(rows.data) + rows.offset_of(key);
  for (Index at = 0; at < row_bytes(rows.dtype, rows.width); at += kCacheLine) {
    __builtin_prefetch(reinterpret_cast<const void*>(first + at));
  }
}

// One tile of keys or values for some key heads, fetched in the order of memory by a loop that is
// bound by it.
class Stream {
 public:
  void start(const View& tensor, const Strip& first, Index heads, Index column) {
    run_ = runs_ = 0;
    address_ = end_ = 0;
    if (column >= first.sequence.columns()) return;
    rows_ = tile_rows(tensor, first, column);
    run_bytes_ = (heads - 1) * tensor.stride[1] + row_bytes(rows_.dtype, rows_.width);
    runs_ = rows_.count;
    if (!rows_.offsets && rows_.stride == run_bytes_) run_bytes_ *= std::exchange(runs_, 1);
  }

  FASTERATTN_INLINE void fetch(Index lines) {
    std::uintptr_t address = address_;
    for (; lines > 0; --lines, address += kCacheLine) {
      if (address >= end_) {
        if (run_ == runs_) break;
        address = reinterpret_cast<std::uintptr_t>(rows_.stored<char>(run_++));
        end_ = address + run_bytes_;
        address -= address % kCacheLine;
      }
      __builtin_prefetch(reinterpret_cast<const void*>(address));
    }
    address_ = address;
  }

 private:
  KeyRows rows_{};
  Index run_ = 0, runs_ = 0, run_bytes_ = 0;
  std::uintptr_t address_ = 0, end_ = 0;
};

class Prefetcher {
 public:
  explicit Prefetcher(const Problem& problem)
      : worthwhile_(
            problem.query.size[0] *
                (problem.heads() * problem.queries() + problem.key_heads() * problem.keys()) *
                problem.features() * Index{sizeof(Real)} >
            kNearBytes) {}

  Stream next_keys, next_values;  // for few_rows.h

  // Whether the operands may be beyond the second-level cache.
  bool worthwhile() const { return worthwhile_; }

  // Queues `rows` runs of `bytes` each, `stride` bytes apart. A full queue drops its oldest.
  void request(const void* first, Index stride, Index rows, Index bytes) {
    if (rows <= 0 || bytes <= 0) return;
    const auto address = reinterpret_cast<std::uintptr_t>(first);
    const Index lines = ceil_div(bytes, kCacheLine);
    if (end_ - next_ == kCapacity) ++next_;
    Request& entry = queue_[end_++ % kCapacity];
    if (stride <= bytes) {
      entry = {address, kCacheLine, ceil_div(stride * (rows - 1) + bytes, kCacheLine), 0, 1, 0};
    } else if (lines >= kTile / 2) {
      entry = {address, kCacheLine, lines, stride, rows, 0};
    } else {
      entry = {address, stride, rows, kCacheLine, lines, 0};
    }
  }

  // A tile's rows of a tensor that is indexed like the keys, if the sequence has that column.
  // Pages make runs too short for the products to fetch.
  void request_keys(const View& tensor, const Strip& strip, Index column) {
    if (column >= strip.sequence.columns() || tensor.row_offsets) return;
    const KeyRows rows = tile_rows(tensor, strip, column);
    request(rows.data, rows.stride, rows.count, row_bytes(rows.dtype, rows.width));
  }

  // The strip's rows of a tensor that is indexed like the query.
  void request_rows(const View& tensor, const Strip& strip) {
    const Sequence& sequence = strip.sequence;
    request(tensor.at(sequence.batch, strip.first_head, sequence.query_start + strip.first_row),
            tensor.stride[2], strip.rows_per_head, tensor.size[3] * tensor.stride[3]);
  }

  // A tile of a tensor that is indexed like the scores.
  void request_scores(const View& tensor, const Strip& strip, Index column) {
    const char* const first = tensor.at(strip.sequence.batch % tensor.size[0], strip.first_head,
                                        strip.first_row, column * kTile);
    const Index bytes = smaller<Index>(tensor.stride[3], kCacheLine) * kTile;
    if (tensor.stride[3] > bytes_of(tensor.dtype)) {
      return request(first, tensor.stride[2], strip.rows_per_head, bytes);
    }
    // Its rows are short and far apart. A processor drops most such prefetches if they come in one
    // burst, so each register tile fetches only as many scores as it makes.
    score_rows_ = {reinterpret_cast<std::uintptr_t>(first), tensor.stride[2]};
    score_rows_left_ = tensor.stride[2] ? strip.rows_per_head : 1;
    score_row_bytes_ = bytes;
  }

  // A queue that once falls behind would go on fetching what has been read already.
  void drop_requests() { next_ = end_; }

  bool is_idle() const { return next_ == end_ && score_rows_left_ == 0; }

  // The next `count` lines to fetch; with nothing queued, one that is in the cache already.
  Lines take(Index count) {
    if (score_rows_left_ > 0) fetch_score_rows();
    if (next_ == end_) return {reinterpret_cast<std::uintptr_t>(this), 0};
    Request& entry = queue_[next_ % kCapacity];
    const Lines lines{entry.address + entry.done * entry.stride, entry.stride};
    if ((entry.done += count) >= entry.length) {
      entry.done = 0;
      entry.address += entry.run_stride;
      if (--entry.runs == 0) ++next_;
    }
    return lines;
  }

 private:
  static constexpr Index kNearBytes = 256 << 10;
  static constexpr unsigned kCapacity = 32;

  // `runs` runs of `length` lines, along whichever axis makes them long.
  struct Request {
    std::uintptr_t address;
    Index stride, length;
    Index run_stride, runs;
    Index done;
  };

  void fetch_score_rows() {
    constexpr int kRows = ceil_div(kProductRows * kProductVectors * kLanes, kTile);
    for (int n = 0; n < kRows && score_rows_left_ > 0; ++n, --score_rows_left_) {
      for (Index at = 0; at < score_row_bytes_; at += kCacheLine) {
        Lines{score_rows_.address + at, 0}.fetch_one();
      }
      score_rows_.address += score_rows_.stride;
    }
  }

  const bool worthwhile_;
  Lines score_rows_{};
  Index score_rows_left_ = 0, score_row_bytes_ = 0;
  Request queue_[kCapacity];
  unsigned next_ = 0, end_ = 0;
};

}  // namespace
}  // namespace fasterattn

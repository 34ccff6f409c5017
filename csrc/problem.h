// What one attention call consists of. Mirrors Python's Problem, which is validated already.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

namespace fasterattn {

using Index = std::int64_t;

// Queries and keys in a tile. One row of a tile's visibility is one 64-bit word.
constexpr int kTile = 64;
// A side of the window that hides nothing. Sums of it and a position still fit an Index.
constexpr Index kUnbounded = Index{1} << 61;

constexpr Index ceil_div(Index count, Index unit) { return (count + unit - 1) / unit; }
constexpr Index round_up(Index count, Index unit) { return ceil_div(count, unit) * unit; }

// The screen leaves about 1.5 k candidates, each of which costs what five keys of a whole tile do.
// Few keys do not repay its work for each row.
constexpr Index fewest_screened_keys(Index top_k) { return 12 * (top_k > 32 ? top_k : 32); }

// Steps and scales between these keep every product clear of overflow and of flushing to zero.
constexpr bool is_moderate(double size) { return size >= 0x1p-30 && size <= 0x1p30; }

// A row of kCodes is signed bytes, and then the float32 step that they count, in kStepBytes that
// the view's size leaves out. Only keys and values may be so, and only in a forward pass.
enum class Dtype { kBool, kBFloat16, kFloat16, kFloat32, kFloat64, kInt32, kInt64, kCodes };
constexpr Index kStepBytes = sizeof(float);

// A permission to round; plan/guard.h keeps its promise.
enum class Precision { kHighest, kHigh, kLow };

constexpr bool is_floating(Dtype dtype) {
  return dtype >= Dtype::kBFloat16 && dtype <= Dtype::kFloat64;
}

constexpr Index bytes_of(Dtype dtype) {
  constexpr Index kBytes[] = {1, 2, 2, 4, 8, 4, 8, 1};
  return kBytes[static_cast<int>(dtype)];
}

constexpr Index row_bytes(Dtype dtype, Index width) {
  return width * bytes_of(dtype) + (dtype == Dtype::kCodes ? kStepBytes : 0);
}

// A tensor of rank 4; one of lower rank fills the first axes. An absent tensor is false.
struct View {
  char* data = nullptr;
  Dtype dtype = Dtype::kFloat32;
  Index size[4] = {1, 1, 1, 1};
  Index stride[4] = {};  // in bytes; 0 along an axis of size 1, which therefore broadcasts
  // Of keys or values in pages: stands in for the first and third strides. See CachedKeys.
  const Index* row_offsets = nullptr;

  explicit operator bool() const { return data != nullptr; }

  template <class T = char>
  T* at(Index a, Index b = 0, Index c = 0, Index d = 0) const {
    return reinterpret_cast<T*>(data + a * stride[0] + b * stride[1] + c * stride[2] +
                                d * stride[3]);
  }
};

// Where a sequence's keys are in a cache: `count` rows from the `start`-th of one page, or if the
// key has `row_offsets`, from the `start`-th of those.
struct CachedKeys {
  Index page, start, count;
};

struct Problem {
  View query;       // [B, H, L, E]
  View key, value;  // [B, Hkv, S, E] and [B, Hkv, S, Ev], with adjacent features; perhaps narrower
  View mask, bias;  // broadcast to [B, H, L, S]
  View sinks;       // [H]
  View alibi_slopes;                                           // [H, sequences or 1]
  View tile_offsets, tile_columns, tile_kinds, tile_patterns;  // a SparseMask
  View query_starts, key_starts;                               // packed sequences
  View indices;  // [B, H or a divisor of it, L, n]; absent if n is 0
  // A KV cache, whose first axis is the page and whose third is the place in it.
  View page_table, key_ranges;
  const CachedKeys* cached_keys = nullptr;  // of each sequence, worked out from those two

  Index left = kUnbounded, right = kUnbounded;
  Index query_offset = 0;
  Index top_k = 0;             // 0 is dense
  Index index_block_size = 0;  // 0 if there are no indices
  double scale = 1;
  double softcap = 0;  // 0 is none
  double dropout_p = 0;
  std::uint64_t seed = 0;
  Precision precision = Precision::kHighest;
  int threads = 1;
  bool may_screen = false;  // whether the processor and the options let top-k use a screen
  float screen_margin = 1;  // for tests: the share of its proven margin that the screen allows
  // See kernel/careful_sums.h.
  bool is_careful = false;
  std::atomic<bool>* has_spoiled_sums = nullptr;  // null if no key is hidden

  bool has_one_dtype() const { return key.dtype == query.dtype && value.dtype == query.dtype; }
  bool has_mask_or_bias() const { return mask || bias || tile_offsets; }
  Index heads() const { return query.size[1]; }
  Index key_heads() const { return key.size[1]; }
  Index group() const { return heads() / key_heads(); }
  Index queries() const { return query.size[2]; }
  Index keys() const { return key.size[2]; }
  Index features() const { return query.size[3]; }
  Index value_features() const { return value.size[3]; }
};

constexpr int kPadding = -1;  // among indices

// The third axis of the statistics [B, H, 3 + n, L]. If n is not 0 they are contiguous, and have
// room for n kept keys of each row.
enum Statistic { kRowMax, kRowSum, kThreshold, kStatistics };

// Of the forward pass. `output` is [B, H, L, Ev], or else the weights or the top-k indices.
struct Results {
  View output;      // with adjacent features, in the operands' dtype or the scores'
  View statistics;  // optional
};

// Of the backward pass, in the scores' dtype. The outgoing ones are dense, with adjacent features.
struct Gradients {
  View output, lse;  // the incoming ones, in any layout; `lse` is optional
  View query, key, value;
  // Optional, and never broadcast over the keys. Batch entry b adds to entry b % size[0]: several
  // copies of a shared bias's gradient let several threads work, and the caller sums them.
  View bias;
};

}  // namespace fasterattn

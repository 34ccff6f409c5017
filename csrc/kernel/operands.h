// The forms that the products take their operands in.
//
// A paired build multiplies two bfloat16 at a time along the summed axis, so its operands have
// neighbours along that axis packed into one Real. In other builds, pairing does nothing.
#pragma once

#include "kernel/matrix.h"

namespace fasterattn {
namespace {

constexpr int kPanel = kProductVectors * kLanes;  // columns of one register tile

// Of multiply-adds in one dot product; a longer one would round more than the tolerance allows. For
// a few wide queries torch's BLAS sums lane by lane, with a third of the error, and the tolerance
// is that much tighter.
inline Index longest_chain_for(const Sequence& sequence, Index width, Dtype dtype) {
  const bool few_and_wide = sequence.queries * 16 <= width;
  return few_and_wide && bytes_of(dtype) == sizeof(Real) ? 32 : 256;
}

inline bool repays_screen(const Problem& problem, Index keys) {
  return keys >= fewest_screened_keys(problem.top_k);
}

// A candidate must get the very score that its tile would give. So where there may be candidates,
// each dot product is kNearLanes chains that take the features in turn: gathered keys then need
// half the shuffles, and a tile pays a few additions.
inline bool has_interleaved_chains(const Problem& problem, const Sequence& sequence) {
  const Index width = problem.features();
  return problem.may_screen && repays_screen(problem, sequence.keys) && width >= kNearLanes * 2 &&
         width <= kNearLanes * longest_chain_for(sequence, width, problem.key.dtype);
}

// Whether a product can read such rows where they are, with no conversion or padding.
inline bool is_whole_vectors(Dtype dtype, Index width) {
  return !kPaired && bytes_of(dtype) == sizeof(Real) && width == padded(width);
}

// Whether rows that are `stride` bytes apart suit the cache as well as their copy would.
inline bool lies_like(Matrix copy, const void* first, Index stride) {
  return stride == copy.stride * Index{sizeof(Real)} &&
         reinterpret_cast<std::uintptr_t>(first) % kVectorBytes == 0;
}

// Holds a matrix of up to kTile rows once it has been paired.
class Pairs {
 public:
  Pairs() = default;
#if defined(FASTERATTN_BFLOAT16)
  Pairs(Scratch& scratch, Index width)
      : width_(width), pairs_(take_matrix(scratch, kTile, width)) {}

  // For a product that sums along each row.
  Matrix along_rows(Matrix from, int rows) const {
    for (int r = 0; r < rows; ++r) {
      for (Index at = 0; at < width_; at += 2 * kLanes) {
        store(pairs_[r] + at / 2, pair_in_order(load(from[r] + at), load(from[r] + at + kLanes)));
      }
    }
    return pairs_;
  }

  // For a product that sums down each column.
  Matrix down_columns(Matrix from, int rows) const {
    for (int r = 0; r < rows; r += 2) {
      for (Index at = 0; at < width_; at += kLanes) {
        const Vec below = r + 1 < rows ? load(from[r + 1] + at) : Vec{};
        store(pairs_[r / 2] + at, pair_by_lane(load(from[r] + at), below));
      }
    }
    return pairs_;
  }

 private:
  Index width_ = 0;
  Matrix pairs_{};
#else
  Pairs(Scratch&, Index) {}
  Matrix along_rows(Matrix from, int) const { return from; }
  Matrix down_columns(Matrix from, int) const { return from; }
#endif
};

// The right operand of a weighted sum of `keys`. A paired build pairs them down each column.
inline void stack_keys(const KeyRows keys, Matrix to) {
#if defined(FASTERATTN_BFLOAT16)
  for (Index j = 0; j < keys.count; j += 2) {
    for (Index at = 0; at < keys.width; at += 2 * kLanes) {
      const int bytes = static_cast<int>(smaller<Index>(keys.width - at, 2 * kLanes) * 2);
      Vec above, below{};
      load_first(above, keys.row<BFloat16>(j) + at, bytes);
      if (j + 1 < keys.count) load_first(below, keys.row<BFloat16>(j + 1) + at, bytes);
      store(to[j / 2] + at, pair_by_position<0>(above, below));
      store(to[j / 2] + at + kLanes, pair_by_position<kLanes>(above, below));
    }
  }
#else
  load_keys(keys, to);
#endif
}

// A tile of keys or values, one to a row: the right operand of a weighted sum of them.
class StackedTile {
 public:
  StackedTile(Scratch& scratch, Index width) : copy_(take_matrix(scratch, kTile / kPack, width)) {}

  // A tile that will be read only `once` is not worth copying for the cache's sake.
  void load(const KeyRows& keys, bool once) {
    keys_ = keys;
    ready_ = is_whole_vectors(keys.dtype, keys.width) && !keys.offsets &&
             (once || lies_like(copy_, keys.data, keys.stride));
    if (ready_) rows_ = {const_cast<Real*>(keys.row<Real>(0)), keys.stride / Index{sizeof(Real)}};
  }

  const KeyRows& stored() const { return keys_; }

  // A copy is made on first use, by when scoring has fetched the rows.
  Matrix rows() {
    if (!std::exchange(ready_, true)) {
      stack_keys(keys_, copy_);
      rows_ = copy_;
    }
    return rows_;
  }

 private:
  KeyRows keys_{};
  bool ready_ = false;
  Matrix copy_, rows_{};
};

// Transposed keys lie panel by panel, [kTile / kPanel, depth, kPanel], so that a register tile
// reads consecutive memory. This is the matrix that starts at the `key`-th.
inline Matrix from_key(Real* transposed, Index width, Index key) {
  return {transposed + key / kPanel * (padded(width) / kPack * kPanel) + key % kPanel, kPanel};
}

// Loading by halves does the first round of the transposition.
template <int kWhole, class RowAt>
FASTERATTN_INLINE void load_whole_transposed(Vec (&square)[kLanes], const RowAt& row) {
  using T = std::decay_t<decltype(*row(0))>;
  constexpr int kHalf = kLanes / 2;
  FASTERATTN_UNROLL
  for (int n = 0; n < kLanes; ++n) {
    const int at = n / kHalf * kHalf * kPack;
    std::conditional_t<kPaired, Vec, Stored<T>> stored;
    load_halves(stored, row(n % kHalf) + at, row(n % kHalf + kHalf) + at);
    square[n] = decode<std::conditional_t<kPaired, Real, T>>(stored);
  }
  transpose<kHalf, kWhole>(square);
}

// Lane n of square[d] is the d-th Real of `row(n)`, of which `width` elements are read. For
// kWhole, see `transpose`.
template <int kWhole = 1, class RowAt>
FASTERATTN_INLINE void load_transposed(Vec (&square)[kLanes], const RowAt& row, Index width) {
  if constexpr (kLanes > kNearLanes && std::is_pointer_v<decltype(row(0))>) {
    if (width == kLanes * kPack) return load_whole_transposed<kWhole>(square, row);
  }
  FASTERATTN_UNROLL
  for (int n = 0; n < kLanes; ++n) {
    const auto from = row(n);
    if constexpr (kPaired) {
      load_first(square[n], from, static_cast<int>(width * sizeof(*from)));
    } else {
      square[n] = load(from, width);
    }
  }
  transpose<kLanes, kWhole>(square);
}

// Columns up to the next whole vector repeat the last key.
template <class T>
void transpose_keys(const KeyRows keys, Real* to) {
  for (Index first = 0; first < keys.count; first += kLanes) {
    Row<T> each[kLanes];
    for (int n = 0; n < kLanes; ++n) each[n] = keys.row<T>(smaller(first + n, keys.count - 1));
    for (Index at = 0; at < keys.width; at += kLanes * kPack) {
      Vec square[kLanes];
      const auto row = [&](int n) { return each[n] + at; };
      if (keys.width - at >= kLanes * kPack) {
        load_transposed(square, row, kLanes * kPack);
      } else {
        load_transposed(square, row, keys.width - at);
      }
      FASTERATTN_UNROLL
      for (int n = 0; n < kLanes; ++n)
        store(from_key(to, keys.width, first)[at / kPack + n], square[n]);
    }
  }
}

// A tile of keys or values as the right operand of dot products with them.
class DottedTile {
 public:
  DottedTile(Scratch& scratch, Index width)
      : transposed_(scratch.take<Real>(padded(width) / kPack * kTile)) {}

  // For a sequence with few rows the keys are read where they are.
  void load(const Problem& problem, const Sequence& sequence, const KeyRows& keys,
            bool interleaved = false) {
    keys_ = keys;
    interleaved_ = interleaved;
    in_place_ = has_few_rows(problem, sequence) && !kPaired;
    longest_chain_ = longest_chain_for(sequence, keys.width, keys.dtype);
    ready_ = false;
  }

  const KeyRows& keys() const { return keys_; }
  bool in_place() const { return in_place_; }
  bool interleaved() const { return interleaved_; }
  Index longest_chain() const { return longest_chain_; }  // of multiply-adds, in one dot product

  // Made on first use: sparse gradients never ask for it.
  Real* transposed() {
    if (!ready_) {
      with_stored_type(keys_.dtype, [&](auto element) {
        transpose_keys<decltype(element)>(keys_, transposed_);
      });
    }
    ready_ = true;
    return transposed_;
  }

 private:
  Real* transposed_;
  KeyRows keys_{};
  Index longest_chain_ = 0;
  bool in_place_ = false, interleaved_ = false, ready_ = false;
};

}  // namespace
}  // namespace fasterattn

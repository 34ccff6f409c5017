// Matrices of Real in scratch, and the copies between them and the caller's tensors.
#pragma once

#include "plan/strips.h"
#include "runtime/scratch.h"
#include "simd/memory.h"

namespace fasterattn {
namespace {

// Operand elements in one Real.
constexpr int kPack = kPaired ? 2 : 1;

// Rows are padded with zeros to this, so that no loop over features has a tail.
constexpr Index padded(Index width) { return round_up(width, kLanes * kPack); }

struct Matrix {
  Real* data;
  Index stride;

  Real* operator[](Index row) const { return data + row * stride; }
};

// Rows that are a multiple of 512 bytes apart would use only some of the cache's sets.
constexpr Index stride_for(Index width) {
  constexpr Index kLine = kCacheLine / sizeof(Real);
  return padded(width) + (padded(width) % (8 * kLine) == 0 ? kLine : 0);
}

inline Matrix take_matrix(Scratch& scratch, Index rows, Index width) {
  return {scratch.take<Real>(rows * stride_for(width)), stride_for(width)};
}

inline void fill(Real* row, Index width, Real value) {
  for (Index at = 0; at < width; at += kLanes) store(row + at, splat(value));
}

inline void clear(Matrix matrix, int rows, Index width) {
  fill(matrix.data, width ? rows * matrix.stride : 0, 0);
}

template <class T>
using Row = std::conditional_t<kIsCode<T>, CodedRow, const T*>;

// Consecutive keys or values, where the caller keeps them. Every read of those goes through here.
struct KeyRows {
  const char* data;
  Index stride;  // in bytes
  Index count, width;
  Dtype dtype;
  const Index* offsets = nullptr;  // of each row from `data`, in place of the stride, if in pages

  Index offset_of(Index key) const { return offsets ? offsets[key] : key * stride; }

  template <class T>
  const T* stored(Index key) const {
    return reinterpret_cast<const T*>(data + offset_of(key));
  }

  // For `load`, which then gives the numbers that the row stands for.
  template <class T>
  FASTERATTN_INLINE Row<T> row(Index key) const {
    if constexpr (kIsCode<T>) {
      return {stored<T>(key), step_after(stored<T>(key) + width)};
    } else {
      return stored<T>(key);
    }
  }
};

inline KeyRows as_key_rows(Matrix matrix, Index rows, Index width) {
  return {reinterpret_cast<const char*>(matrix.data), matrix.stride * Index{sizeof(Real)}, rows,
          width, sizeof(Real) == 4 ? Dtype::kFloat32 : Dtype::kFloat64};
}

inline KeyRows key_rows(const View& tensor, const Strip& strip, Index first, Index count) {
  const Index start = strip.sequence.key_start + first;
  const Index* const offsets = tensor.row_offsets ? tensor.row_offsets + start : nullptr;
  return {tensor.at(strip.sequence.key_batch, strip.key_head, offsets ? 0 : start),
          tensor.stride[2],
          count,
          tensor.size[3],
          tensor.dtype,
          offsets};
}

inline KeyRows tile_rows(const View& tensor, const Strip& strip, Index column) {
  return key_rows(tensor, strip, column * kTile, strip.sequence.keys_in(column));
}

// A row of a tensor that is indexed like the query.
template <class T = char>
T* query_row(const View& tensor, const Strip& strip, Index head, Index row) {
  return tensor.at<T>(strip.sequence.batch, head, strip.sequence.query_start + row);
}

// Of a tensor of any floating dtype.
inline Real element_of(const View& tensor, Index a, Index b, Index c, Index d) {
  Real value;
  with_floating_type(tensor.dtype, [&](auto element) {
    using Element = decltype(element);
    Stored<Element> stored{};
    std::memcpy(&stored, tensor.at(a, b, c, d), sizeof(Element));
    value = decode<Element>(stored)[0];
  });
  return value;
}

template <class T>
FASTERATTN_INLINE void load_row(const char* from, Index stride, Index width, Real* to) {
  Index at = 0;
  if (stride == sizeof(T)) {
    for (; at + kLanes <= width; at += kLanes) {
      store(to + at, load(reinterpret_cast<const T*>(from) + at));
    }
  }
  for (; at < padded(width); at += kLanes) {
    store(to + at, at < width ? load_strided<T>(from + at * stride, stride, width - at) : Vec{});
  }
}

inline void load_strip(const View tensor, const Strip strip, Matrix to) {
  with_result_type(tensor.dtype, [&](auto element) {
    strip.for_each_row([&](int r, Index head, Index row) {
      load_row<decltype(element)>(query_row(tensor, strip, head, row), tensor.stride[3],
                                  tensor.size[3], to[r]);
    });
  });
}

inline void load_keys(const KeyRows keys, Matrix to, Index first = 0, Index count = kUnbounded) {
  with_stored_type(keys.dtype, [&](auto element) {
    for (Index j = 0; j < smaller(count, keys.count); ++j) {
      const auto row = keys.row<decltype(element)>(first + j);
      Index at = 0;
      for (; at + kLanes <= keys.width; at += kLanes) store(to[j] + at, load(row + at));
      for (; at < padded(keys.width); at += kLanes) {
        store(to[j] + at, at < keys.width ? load(row + at, keys.width - at) : Vec{});
      }
    }
  });
}

// to = from * factor, in `dtype`. A factor of 0 gives zeros whatever `from` holds.
inline void store_row(const Real* from, Real factor, Index width, Dtype dtype, char* to) {
  with_result_type(dtype, [&](auto element) {
    for (Index at = 0; at < width; at += kLanes) {
      const Vec values = factor == 0 ? Vec{} : load(from + at) * factor;
      store(reinterpret_cast<decltype(element)*>(to) + at, values, width - at);
    }
  });
}

// to += from * factor
FASTERATTN_INLINE void add_row(const Real* from, Real factor, Index width, Real* to) {
  for (Index at = 0; at < width; at += kLanes) {
    const Vec sum = multiply_add(load(from + at), splat(factor), load(to + at, width - at));
    store(to + at, sum, width - at);
  }
}

}  // namespace
}  // namespace fasterattn

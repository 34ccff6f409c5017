// Where the elements of a matrix lie: among a warp's registers, or in shared memory for wgmma.
//
// In registers, a matrix is made of blocks of 8 lines by 16 bytes, one register each. Four lanes
// share a line, and hold 4 bytes of it each.
#pragma once

#include "warp.h"

namespace simulator {

// Calls `put(line, depth, value)` for the block in `source`, whose first element is at (0, 0).
template <class T>
void read_block(const Register& source, auto put) {
  constexpr int kEach = 4 / sizeof(T);
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int n = 0; n < kEach; ++n) {
      put(lane / 4, lane % 4 * kEach + n, from_register<T>(source[lane] >> 16 * n));
    }
  }
}

// From four operands: top left, bottom left, top right and bottom right.
template <class T>
auto left_fragment(const Step& step, int first) {
  Matrix<kProductRows, kProductDepth<T>> left;
  for (int block = 0; block < 4; ++block) {
    read_block<T>(step[first + block], [&](int row, int depth, float value) {
      left[block % 2 * 8 + row][block / 2 * kProductDepth<T> / 2 + depth] = value;
    });
  }
  return left;
}

// From two operands, whose lines are its 8 columns.
template <class T>
auto right_fragment(const Step& step, int first) {
  Matrix<kProductDepth<T>, 8> right;
  for (int block = 0; block < 2; ++block) {
    read_block<T>(step[first + block], [&](int column, int depth, float value) {
      right[block * kProductDepth<T> / 2 + depth][column] = value;
    });
  }
  return right;
}

// Calls `visit(element, bits)` for each float32 sum and its place in the operands from `first`.
// For each 8 columns, a lane holds two neighbours in the upper 8 rows, and then two in the lower.
template <int kColumns>
void for_each_sum(const Step& step, int first, Matrix<kProductRows, kColumns>& sums, auto visit) {
  for (int n = 0; n < kColumns / 2; ++n) {
    Register& held = step[first + n];
    for (int lane = 0; lane < kLanes; ++lane) {
      visit(sums[n / 2 % 2 * 8 + lane / 4][n / 4 * 8 + lane % 4 * 2 + n % 2], held[lane]);
    }
  }
}

// An operand of wgmma in shared memory. Its lines are the rows of a left operand, or the columns of
// a right one. It is made of atoms, each 8 runs of adjacent bytes.
class Descriptor {
 public:
  // A run lies along the depth; or, if `is_transposed`, across the lines.
  Descriptor(uint64_t bits, bool is_transposed)
      : start_(field(bits, 0)),
        leading_offset_(field(bits, 16)),
        stride_offset_(field(bits, 32)),
        run_bytes_(256 >> (bits >> 62)),
        is_transposed_(is_transposed) {
    require(bits >> 62 != 0, "unknown instruction: wgmma on memory that is not swizzled");
    require((bits >> 49 & 7) == 0, "unknown instruction: wgmma with a base offset");
  }

  // Calls `put(line, depth, value)` for `lines` from `first` on, counting them from 0.
  template <class T>
  void read(const Step& step, int first, int lines, auto put) const {
    constexpr int kEach = kChunkBytes / sizeof(T);
    for (int line = 0; line < lines; line += is_transposed_ ? kEach : 1) {
      for (int depth = 0; depth < kProductDepth<T>; depth += is_transposed_ ? 1 : kEach) {
        const uint32_t address = swizzled(start_ + offset(first + line, depth, sizeof(T)));
        T chunk[kEach];
        step.shared.start_product_read(address, chunk);
        step.warp.product_reads.add(address);
        for (int n = 0; n < kEach; ++n) {
          is_transposed_ ? put(line + n, depth, chunk[n]) : put(line, depth + n, chunk[n]);
        }
      }
    }
  }

 private:
  static uint32_t field(uint64_t bits, int first) { return (bits >> first & 0x3fff) * kChunkBytes; }

  uint32_t offset(int line, int depth, int element_bytes) const {
    const uint32_t run = is_transposed_ ? depth : line;
    const uint32_t along = (is_transposed_ ? line : depth) * element_bytes;
    const uint32_t atom = run / 8 * stride_offset_ + along / run_bytes_ * leading_offset_;
    return atom + run % 8 * run_bytes_ + along % run_bytes_;
  }

  // The number of a chunk within its run is mixed with the number of its 128 bytes.
  uint32_t swizzled(uint32_t address) const {
    return address ^ (address / 128 * kChunkBytes % run_bytes_);
  }

  uint32_t start_, leading_offset_, stride_offset_, run_bytes_;
  bool is_transposed_;
};

}  // namespace simulator

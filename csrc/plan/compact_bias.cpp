#include "plan/compact_bias.h"

#include <algorithm>

#include "runtime/parallel.h"

namespace fasterattn {
namespace {

// A smaller bias stays in the cache whatever its layout. A larger one is read in place, more
// slowly, so that scratch never grows with L x S.
constexpr Index kLeastBytes = 256 << 10, kMostBytes = 24 << 20;
// One task's rows, and the keys that it copies at a time: together they fit a second-level cache.
constexpr Index kRows = 16, kKeys = 512;

template <class Bits>
void copy_rows(const View& from, const View& to, Index batch, Index first_row) {
  const Index stride = from.stride[3];
  for (Index first = 0; first < to.size[3]; first += kKeys) {
    const Index keys = std::min(kKeys, to.size[3] - first);
    for (Index row = first_row; row < std::min(first_row + kRows, to.size[2]); ++row) {
      for (Index head = 0; head < to.size[1]; ++head) {
        const char* source = from.at(batch, head, row, first);
        Bits* target = to.at<Bits>(batch, head, row, first);
#pragma GCC unroll 8
        for (Index j = 0; j < keys; ++j) {
          target[j] = *reinterpret_cast<const Bits*>(source + j * stride);
        }
      }
    }
  }
}

}  // namespace

View compact_bias(const Problem& problem, Scratch& scratch) {
  const View& bias = problem.bias;
  const Index element = bytes_of(bias.dtype);
  if (bias.stride[3] <= element) return bias;
  View copy = bias;
  Index bytes = element;
  for (int axis = 3; axis >= 0; --axis) {
    if (bias.stride[axis] == 0) {
      copy.size[axis] = 1;
    } else {
      copy.stride[axis] = bytes;
      bytes *= bias.size[axis];
    }
  }
  if (bytes < kLeastBytes || bytes > kMostBytes) return bias;

  copy.data = scratch.take<char>(bytes);
  const auto copy_task = element == 2   ? copy_rows<std::uint16_t>
                         : element == 4 ? copy_rows<std::uint32_t>
                                        : copy_rows<std::uint64_t>;
  const Index chunks = ceil_div(copy.size[2], kRows);
  run_tasks(problem.threads, copy.size[0] * chunks, [&] {
    return [&](Index task) { copy_task(bias, copy, task / chunks, task % chunks * kRows); };
  });
  return copy;
}

}  // namespace fasterattn

#include "plan/quantise.h"

#include <algorithm>
#include <cstring>
#include <limits>

namespace fasterattn {
namespace {

constexpr float kPerCode = 1.0 / 127, kLargestStep = 0x1.020406p121f;
constexpr float kRounder = 0x1.8p23f;  // adding this rounds to a whole number

// NaN if any element is. As integers, magnitudes are in order, with NaN above infinity.
float largest_magnitude(const float* row, Index width) {
  std::int32_t most = 0;
  for (Index at = 0; at < width; ++at) {
    std::int32_t bits;
    std::memcpy(&bits, row + at, sizeof(bits));
    most = std::max(most, bits & std::numeric_limits<std::int32_t>::max());
  }
  float largest;
  std::memcpy(&largest, &most, sizeof(largest));
  return largest;
}

void quantise_row(const float* row, Index width, std::int8_t* codes) {
  const float largest = largest_magnitude(row, width);
  const float least = std::min(largest, std::numeric_limits<float>::denorm_min());
  const float step = std::min(largest * kPerCode, kLargestStep) + (least + largest * 0);
  std::memcpy(codes + width, &step, sizeof(step));
  if (!(step > 0)) return static_cast<void>(std::memset(codes, 0, width));
  for (Index at = 0; at < width; ++at) {
    codes[at] = static_cast<std::int8_t>(row[at] / step + kRounder - kRounder);
  }
}

}  // namespace

// On the calling thread, as the workers would flush a subnormal step to zero.
void quantise(const View& rows, const View& codes) {
  for (Index a = 0; a < rows.size[0]; ++a) {
    for (Index b = 0; b < rows.size[1]; ++b) {
      for (Index c = 0; c < rows.size[2]; ++c) {
        quantise_row(rows.at<float>(a, b, c), rows.size[3], codes.at<std::int8_t>(a, b, c));
      }
    }
  }
}

}  // namespace fasterattn

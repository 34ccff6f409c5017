// As much of DLPack's C exchange interface, major version 1, as reading a tensor takes.
#pragma once

#include <cstdint>

namespace fasterattn::dlpack {

constexpr std::uint32_t kMajorVersion = 1;
constexpr std::int32_t kCpu = 1;
enum Kind : std::uint8_t { kInt = 0, kUnsigned = 1, kFloat = 2, kBFloat = 4, kBool = 6 };

// It points into the tensor, and so lasts only until Python runs again.
struct Tensor {
  char* data;
  std::int32_t device_type, device_number;
  std::int32_t rank;
  Kind kind;
  std::uint8_t bits;
  std::uint16_t lanes;
  const std::int64_t *sizes, *strides;  // in elements
  std::uint64_t byte_offset;
};

struct Exchange {
  std::uint32_t major_version, minor_version;
  const void* unused[4];  // the earlier version, and three functions that pass ownership
  int (*describe)(void* python_tensor, Tensor*);  // 0; or else -1, with a Python error set
};

}  // namespace fasterattn::dlpack

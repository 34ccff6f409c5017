// The tensors of a launch, which stay where the host has them.
#pragma once

#include <array>
#include <cstring>
#include <unordered_map>
#include <utility>
#include <vector>

#include "races.h"

namespace simulator {

// The top bits of a pointer count from 1 the argument that it came from. So an access that leaves
// its own tensor is caught even if it lands in another.
constexpr int kTagShift = 48;

using Extent = std::pair<uint64_t, uint64_t>;  // an argument's first byte and its end, untagged

class GlobalMemory {
 public:
  GlobalMemory(std::vector<Extent> arguments, const Clock& clock)
      : arguments_(std::move(arguments)), clock_(clock) {}

  void read(uint64_t pointer, void* target, size_t size) {
    const char* source = find(pointer, size, "stray read of global memory");
    clock_.note_read(history(source, size));
    std::memcpy(target, source, size);
  }

  void write(uint64_t pointer, const void* source, size_t size) {
    char* target = find(pointer, size, "stray write to global memory");
    clock_.note_write(history(target, size), std::memcmp(target, source, size) != 0);
    std::memcpy(target, source, size);
  }

  float* atomic_floats(uint64_t pointer, size_t count) {
    char* target = find(pointer, count * sizeof(float), "stray write to global memory");
    clock_.note_atomic_addition(history(target, count * sizeof(float)));
    return reinterpret_cast<float*>(target);
  }

 private:
  // Histories are kept by page, since a tensor may span gigabytes of which a test touches little.
  static constexpr uint64_t kPageBytes = 1024;

  char* find(uint64_t pointer, size_t size, const char* if_stray) const {
    const uint64_t argument = (pointer >> kTagShift) - 1;
    const uint64_t address = pointer & ((uint64_t{1} << kTagShift) - 1);
    require(argument < arguments_.size(), if_stray);
    const auto [first, end] = arguments_[argument];
    require(first <= address && address + size <= end, if_stray);
    require(address % size == 0, "misaligned access to global memory");
    return reinterpret_cast<char*>(address);
  }

  std::span<History> history(const char* first, size_t size) {
    const auto address = reinterpret_cast<uint64_t>(first);
    return {&pages_[address / kPageBytes][address % kPageBytes], size};
  }

  std::vector<Extent> arguments_;
  const Clock& clock_;
  std::unordered_map<uint64_t, std::array<History, kPageBytes>> pages_;
};

}  // namespace simulator

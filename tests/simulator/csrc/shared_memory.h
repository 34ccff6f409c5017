// One program's shared memory, and the asynchronous operations that have a claim on parts of it.
#pragma once

#include <algorithm>
#include <cstring>
#include <vector>

#include "races.h"

namespace simulator {

constexpr uint32_t kSharedBase = 1024;  // so that an address of 0 is stray
constexpr uint32_t kChunkBytes = 16;    // the widest access, and the unit in which wgmma reads

// What cp.async has read, and will write when its thread waits for it.
struct Copy {
  uint32_t address;
  uint32_t size;
  char bytes[kChunkBytes] = {};
};

class SharedMemory {
 public:
  // It starts as NaN in every floating type.
  SharedMemory(size_t size, const Clock& clock)
      : bytes_(size, '\xff'),
        history_(size),
        is_awaited_(size),
        products_reading_(size / kChunkBytes + 1),
        clock_(clock) {}

  void read(uint32_t address, void* target, size_t size) {
    const size_t at = find(address, size, "stray read of shared memory");
    require_no_copy(at, size);
    clock_.note_read({&history_[at], size});
    std::memcpy(target, &bytes_[at], size);
  }

  void write(uint32_t address, const void* source, size_t size) {
    const size_t at = find(address, size, "stray write to shared memory");
    if (note_write(at, source, size)) require_no_copy(at, size);
    std::memcpy(&bytes_[at], source, size);
  }

  // The bytes may land at any time from the start of a copy to its end, so both count as writes.
  void start_copy(const Copy& copy) {
    const size_t at = find(copy.address, copy.size, "stray write to shared memory");
    if (note_write(at, copy.bytes, copy.size)) std::fill_n(&is_awaited_[at], copy.size, true);
  }
  void end_copy(const Copy& copy) {
    std::fill_n(&is_awaited_[copy.address - kSharedBase], copy.size, false);
    write(copy.address, copy.bytes, copy.size);
  }

  // Likewise, wgmma may read a chunk at any time until its warp has waited for it.
  void start_product_read(uint32_t address, void* target) {
    read(address, target, kChunkBytes);
    ++products_reading_[(address - kSharedBase) / kChunkBytes];
  }
  void end_product_read(uint32_t address) {
    clock_.note_read({&history_[address - kSharedBase], kChunkBytes});
    --products_reading_[(address - kSharedBase) / kChunkBytes];
  }

 private:
  size_t find(uint32_t address, size_t size, const char* if_stray) const {
    require(address >= kSharedBase && address - kSharedBase + size <= bytes_.size(), if_stray);
    require(address % size == 0, "misaligned access to shared memory");
    return address - kSharedBase;
  }

  void require_no_copy(size_t at, size_t size) const {
    require(!std::memchr(&is_awaited_[at], true, size), "missing wait for an asynchronous copy");
  }

  // Returns whether the write changes anything.
  bool note_write(size_t at, const void* source, size_t size) {
    const bool changes = std::memcmp(&bytes_[at], source, size) != 0;
    require(!changes || !products_reading_[at / kChunkBytes], "missing wait for a wgmma");
    clock_.note_write({&history_[at], size}, changes);
    return changes;
  }

  std::vector<char> bytes_;
  std::vector<History> history_;
  std::vector<char> is_awaited_;       // by byte
  std::vector<int> products_reading_;  // by chunk
  const Clock& clock_;
};

}  // namespace simulator

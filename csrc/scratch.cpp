#include "scratch.h"

#include <atomic>
#include <cstdlib>
#include <cstring>
#include <new>

namespace fasterattn {
namespace {

constexpr std::size_t kCacheLine = 64;
std::atomic<bool> poisoned{false};

}  // namespace

void poison_scratch(bool enabled) { poisoned = enabled; }

Scratch::~Scratch() {
  while (newest_) {
    void* previous = *static_cast<void**>(newest_);
    std::free(newest_);
    newest_ = previous;
  }
}

void* Scratch::take_bytes(Index count, std::size_t size) {
  std::size_t bytes;
  if (__builtin_mul_overflow(count, size, &bytes) || bytes > SIZE_MAX / 2) throw std::bad_alloc();
  // malloc and an offset, as aligned_alloc takes several times as long.
  auto* block = static_cast<char*>(std::malloc(bytes + kCacheLine));
  if (!block) throw std::bad_alloc();
  *reinterpret_cast<void**>(block) = newest_;
  newest_ = block;
  char* aligned = block + kCacheLine - reinterpret_cast<std::uintptr_t>(block) % kCacheLine;
  if (poisoned) std::memset(aligned, 0xff, bytes);
  return aligned;
}

}  // namespace fasterattn

#include "runtime/scratch.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <new>
#include <utility>

namespace fasterattn {
namespace {

// Small buffers share a chunk, which spares a small call most of its allocations. Under
// AddressSanitizer each has its own, so that overruns show.
#if defined(__SANITIZE_ADDRESS__)
constexpr std::size_t kLeastChunk = 0;
#else
constexpr std::size_t kLeastChunk = 64 << 10;
#endif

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
  bytes = round_up(static_cast<Index>(bytes), kCacheLine);
  if (bytes > spare_bytes_ || !newest_) {
    // malloc and an offset, as aligned_alloc takes several times as long.
    spare_bytes_ = std::max(bytes, kLeastChunk);
    auto* chunk = static_cast<char*>(std::malloc(spare_bytes_ + kCacheLine));
    if (!chunk) throw std::bad_alloc();
    *reinterpret_cast<void**>(chunk) = newest_;
    newest_ = chunk;
    spare_ = chunk + kCacheLine - reinterpret_cast<std::uintptr_t>(chunk) % kCacheLine;
  }
  if (poisoned.load(std::memory_order_relaxed)) std::memset(spare_, 0xff, bytes);
  spare_bytes_ -= bytes;
  return std::exchange(spare_, spare_ + bytes);
}

}  // namespace fasterattn

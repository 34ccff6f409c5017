// Working memory that lives as long as one thread's share of one call.
#pragma once

#include "problem.h"

namespace fasterattn {

constexpr Index kCacheLine = 64;  // bytes

class Scratch {
 public:
  Scratch() = default;
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch();

  // Uninitialised and aligned to a cache line. Throws std::bad_alloc.
  template <class T>
  T* take(Index count) {
    return static_cast<T*>(take_bytes(count, sizeof(T)));
  }

 private:
  void* take_bytes(Index count, std::size_t size);

  void* newest_ = nullptr;  // each chunk starts with a pointer to the one before
  char* spare_ = nullptr;
  std::size_t spare_bytes_ = 0;
};

// For tests: fill fresh scratch with NaN, so that reading it before writing it shows.
void poison_scratch(bool enabled);

}  // namespace fasterattn

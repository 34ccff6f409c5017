#include "runtime/fresh_results.h"

#include <algorithm>
#include <cstring>

#include "runtime/parallel.h"

#if defined(__linux__)
#include <sys/mman.h>
#endif

namespace fasterattn {
namespace {

Index bytes_in(const View& tensor) {
  Index bytes = tensor ? bytes_of(tensor.dtype) : 0;
  for (Index size : tensor.size) bytes *= size;
  return bytes;
}

}  // namespace

void prefer_huge_pages([[maybe_unused]] const View& tensor) {
#if defined(MADV_HUGEPAGE)
  constexpr Index kLeastBytes = 32 << 20;  // from here on, glibc never reuses freed memory
  constexpr Index kHugePage = 2 << 20;
  const Index bytes = bytes_in(tensor);
  if (bytes < kLeastBytes) return;
  const Index skipped = -reinterpret_cast<std::uintptr_t>(tensor.data) % kHugePage;
  madvise(tensor.data + skipped, (bytes - skipped) / kHugePage * kHugePage, MADV_HUGEPAGE);
#endif
}

void start_from_zero(const View& tensor, int threads) {
  constexpr Index kTaskBytes = 256 << 10;  // less would not repay waking a thread
  const Index bytes = bytes_in(tensor);
  const auto zero = [&](Index task) {
    const Index first = task * kTaskBytes;
    std::memset(tensor.data + first, 0, std::min(kTaskBytes, bytes - first));
  };
  prefer_huge_pages(tensor);
  run_tasks(threads, ceil_div(bytes, kTaskBytes), [&] { return zero; });
}

}  // namespace fasterattn

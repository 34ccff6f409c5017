#include "runtime/parallel.h"

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <exception>

#include "runtime/threads.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace fasterattn {

struct TaskQueue {
  Index count;
  int threads;
  void (*drain)(const void*, TaskQueue&);
  const void* context;
  std::atomic<Index> next{0};
  std::atomic<bool> failed{false};
  std::exception_ptr failure{};
};

namespace {

// Subnormal weights would slow some processors a hundredfold. Setting the whole state, rounding
// included, also keeps the bits from depending on which thread ran a task.
class KernelFloatingPoint {
#if defined(__x86_64__)
 public:
  KernelFloatingPoint() { _mm_setcsr(_MM_MASK_MASK | _MM_FLUSH_ZERO_ON); }
  ~KernelFloatingPoint() { _mm_setcsr(saved_); }

 private:
  unsigned saved_ = _mm_getcsr();
#else
 public:
  KernelFloatingPoint() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
#if defined(__aarch64__)
    constexpr std::uint64_t kFlushToZero = 1 << 24;
    asm volatile("msr fpcr, %0" : : "r"(kFlushToZero));
#endif
  }
  ~KernelFloatingPoint() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_;
#endif
};

void guarded_drain(void* task_queue) noexcept {
  TaskQueue& queue = *static_cast<TaskQueue*>(task_queue);
  KernelFloatingPoint state;
  try {
    queue.drain(queue.context, queue);
  } catch (...) {
    if (!queue.failed.exchange(true)) queue.failure = std::current_exception();
  }
}

}  // namespace

bool take_tasks(TaskQueue& queue, Index& first, Index& end) {
  constexpr Index kRunsPerThread = 8;  // small enough runs even if the first tasks are the dearest
  const Index left = queue.count - queue.next.load(std::memory_order_relaxed);
  const Index run =
      std::max<Index>(queue.threads == 1 ? left : left / (kRunsPerThread * queue.threads), 1);
  first = queue.next.fetch_add(run, std::memory_order_relaxed);
  end = std::min(first + run, queue.count);
  return first < end && !queue.failed.load(std::memory_order_relaxed);
}

void drain_in_parallel(int threads, Index tasks, void (*drain)(const void*, TaskQueue&),
                       const void* context) {
  TaskQueue queue{tasks, threads, drain, context};
  // One thread must stay clear of OpenMP, whose pool does not survive a fork.
  if (threads == 1 || tasks <= 1) {
    guarded_drain(&queue);
  } else {
    share_among_threads(threads, guarded_drain, &queue);
  }
  if (queue.failure) std::rethrow_exception(queue.failure);
}

}  // namespace fasterattn

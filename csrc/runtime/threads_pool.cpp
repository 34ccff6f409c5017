// Threads for a build without OpenMP: one pool for the process, as large as any call has asked for.
//
// A caller offers its job to the pool, works on it, and then waits only for the workers that have
// joined it. It never waits for one to become free, so concurrent and nested calls cannot deadlock,
// and a worker that wakes late delays nobody. Idle workers sleep and do not spin, because torch's
// threads need the cores between calls.
#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

#include "runtime/threads.h"

namespace fasterattn {
namespace {

// Lives on its caller's stack. The pool's mutex guards the counts.
struct Offer {
  Work work;
  void* job;
  int vacancies;    // workers that may still join
  int working = 0;  // workers that have joined, and not yet returned
  std::condition_variable finished{};
};

class Pool {
 public:
  // Throws std::system_error, before any work is done, if a worker cannot be started.
  void share(int helpers, Work work, void* job) {
    Offer offer{work, job, helpers};
    std::unique_lock lock(mutex_);
    while (workers_ < helpers) start_worker();
    offers_.push_back(&offer);
    lock.unlock();
    for (int n = 0; n < helpers; ++n) offered_.notify_one();

    work(job);

    lock.lock();
    withdraw(offer);
    offer.finished.wait(lock, [&] { return offer.working == 0; });
  }

 private:
  void start_worker() try {
    std::thread worker([this] { serve(); });
#if defined(__linux__)
    pthread_setname_np(worker.native_handle(), "fasterattn");
#endif
    worker.detach();
    ++workers_;
  } catch (const std::system_error& error) {
    throw std::system_error(error.code(),
                            "fasterattn cannot start another thread; ask for fewer with "
                            "torch.set_num_threads");
  }

  [[noreturn]] void serve() {
    std::unique_lock lock(mutex_);
    while (true) {
      offered_.wait(lock, [&] { return !offers_.empty(); });
      Offer& offer = *offers_.front();
      ++offer.working;
      if (--offer.vacancies == 0) withdraw(offer);
      lock.unlock();
      offer.work(offer.job);
      lock.lock();
      withdraw(offer);  // it has nothing left to start
      // Under the lock: once that is released, the caller may return and destroy the offer.
      if (--offer.working == 0) offer.finished.notify_one();
    }
  }

  void withdraw(const Offer& offer) {
    offers_.erase(std::remove(offers_.begin(), offers_.end(), &offer), offers_.end());
  }

  std::mutex mutex_;
  std::condition_variable offered_;
  std::vector<Offer*> offers_;  // those with vacancies, oldest first
  int workers_ = 0;
};

// Never destroyed: its workers, and callers on other threads, may outlive the static destructors.
std::atomic<Pool*> process_pool{nullptr};

// A forked child has none of the workers, and may have the mutex locked, so it abandons the pool.
// Both this and `pool` do without a local static, whose guard a fork could also copy locked.
const int fork_handler_error = pthread_atfork(nullptr, nullptr, [] { process_pool = nullptr; });

Pool& pool() {
  Pool* existing = process_pool;
  if (existing) return *existing;
  if (fork_handler_error) {
    throw std::system_error(fork_handler_error, std::generic_category(), "pthread_atfork");
  }
  auto fresh = std::make_unique<Pool>();
  return process_pool.compare_exchange_strong(existing, fresh.get()) ? *fresh.release() : *existing;
}

}  // namespace

void share_among_threads(int threads, Work work, void* job) {
  if (threads <= 1) return work(job);
  pool().share(threads - 1, work, job);
}

bool built_with_openmp() { return false; }

}  // namespace fasterattn

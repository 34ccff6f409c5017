// Situations that the thread pool must get through, and that Python cannot set up exactly.
// test_thread_pool.py runs the one that the argument names. A deadlock ends at the alarm.
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <cstdio>
#include <cstdlib>
#include <limits>
#include <map>
#include <mutex>
#include <set>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include "runtime/parallel.h"

#define REQUIRE(condition)                                                \
  if (!(condition)) {                                                     \
    std::fprintf(stderr, "line %d: %s is false\n", __LINE__, #condition); \
    std::_Exit(1);                                                        \
  }

namespace fasterattn {
namespace {

constexpr unsigned kDeadlockSeconds = 120;

// Calls `visit` once on each of `threads` threads. No task ends until all have begun, so this
// returns only if that many threads really run at once.
template <class Visit>
void on_each_thread(int threads, const Visit& visit) {
  std::atomic<int> arrived{0};
  const auto task = [&](Index) {
    for (++arrived; arrived < threads;) std::this_thread::yield();
    visit();
  };
  run_tasks(threads, threads, [&] { return task; });
}

// The counts are not atomic, so ThreadSanitizer sees it if a call returns too soon.
template <class Inside>
void require_each_task_once(int threads, Index tasks, const Inside& inside) {
  std::vector<int> runs(tasks);
  const auto task = [&](Index number) {
    inside();
    ++runs[number];
  };
  run_tasks(threads, tasks, [&] { return task; });
  REQUIRE(std::count(runs.begin(), runs.end(), 1) == tasks);
}

void require_each_task_once(int threads, Index tasks) {
  require_each_task_once(threads, tasks, std::this_thread::yield);
}

// A thread that makes calls without end, and has finished its first.
void start_busy_caller() {
  static std::atomic<bool> started{false};
  std::thread([] {
    for (;; started = true) require_each_task_once(3, 20);
  }).detach();
  while (!started) std::this_thread::yield();
}

void threads_persist() {
  std::atomic<int> distinct{0};
  for (int threads : {2, 5, 3, 5, 1, 4}) {
    on_each_thread(threads, [&] {
      thread_local bool seen = false;
      if (!seen) ++distinct;
      seen = true;
    });
  }
  REQUIRE(distinct == 5);
}

void fewer_threads() {
  on_each_thread(8, [] {});
  start_busy_caller();  // its workers come free at any moment, and look for more to do
  for (int call = 0; call < 100; ++call) {
    const unsigned threads = 1 + call % 3;
    std::mutex mutex;
    std::set<std::thread::id> used;
    require_each_task_once(threads, 30, [&] {
      std::this_thread::yield();
      const std::lock_guard lock(mutex);
      used.insert(std::this_thread::get_id());
    });
    REQUIRE(used.size() <= threads);
  }
}

void concurrent_callers() {
  std::vector<std::thread> callers;
  for (int n = 0; n < 6; ++n) {
    callers.emplace_back([n] {
      for (int call = 0; call < 100; ++call) require_each_task_once(2 + (n + call) % 4, call % 20);
    });
  }
  for (std::thread& caller : callers) caller.join();
}

void nested_calls() {
  for (int call = 0; call < 10; ++call) {
    on_each_thread(3, [] { require_each_task_once(3, 5, [] { require_each_task_once(4, 5); }); });
  }
}

void exceptions() {
  const std::thread::id caller = std::this_thread::get_id();
  for (const bool from_caller : {false, true}) {
    std::atomic<int> visits{0};
    std::string caught;
    try {
      on_each_thread(4, [&] {
        ++visits;
        if ((std::this_thread::get_id() == caller) == from_caller) throw std::range_error("task");
      });
    } catch (const std::range_error& error) {
      caught = error.what();
    }
    REQUIRE(caught == "task" && visits == 4);
  }
  on_each_thread(4, [] {});
}

// A new thread inherits its creator's state, so the workers are made under an odd one.
void floating_point_state() {
  static volatile float one = 1, tiny = 1e-10f, least_normal = std::numeric_limits<float>::min();
  std::fesetround(FE_UPWARD);
  on_each_thread(4, [] {
    REQUIRE(one + tiny == 1);
#if defined(__x86_64__) || defined(__aarch64__)
    REQUIRE(least_normal / 2 == 0);
#endif
  });
  REQUIRE(one + tiny > 1 && least_normal / 2 > 0);
}

void forks() {
  start_busy_caller();  // so that some children are born with the pool locked
  for (int n = 0; n < 30; ++n) {
    const pid_t child = fork();
    if (child == 0) {
      alarm(kDeadlockSeconds);
      on_each_thread(3, [] {});
      std::_Exit(0);
    }
    int status = -1;
    REQUIRE(child > 0 && waitpid(child, &status, 0) == child && status == 0);
  }
}

// Handlers run in reverse order, so this one follows any destructor that the first call registers.
void exit_while_busy() {
  std::atexit([] { require_each_task_once(4, 200); });
  start_busy_caller();
}

}  // namespace
}  // namespace fasterattn

int main(int, char** arguments) {
  using namespace fasterattn;
  const std::map<std::string, void (*)()> scenarios = {
      {"threads_persist", threads_persist},
      {"fewer_threads", fewer_threads},
      {"concurrent_callers", concurrent_callers},
      {"nested_calls", nested_calls},
      {"exceptions", exceptions},
      {"floating_point_state", floating_point_state},
      {"forks", forks},
      {"exit_while_busy", exit_while_busy}};
  alarm(kDeadlockSeconds);
  scenarios.at(arguments[1])();
}

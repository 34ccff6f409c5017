// Spreads numbered tasks over threads.
#pragma once

#include "problem.h"

namespace fasterattn {

struct TaskQueue;

// Takes a run of consecutive tasks, which shrinks as the queue does: neighbours share their keys,
// and the threads still end together. False once none is left, or one has thrown.
bool take_tasks(TaskQueue& queue, Index& first, Index& end);

// Calls `drain(context, queue)` on each of up to `threads` threads, with subnormal results flushed
// to zero, and then restores the floating-point state. Rethrows the first exception.
void drain_in_parallel(int threads, Index tasks, void (*drain)(const void*, TaskQueue&),
                       const void* context);

// Each thread makes one worker, with its scratch, and calls it on the tasks that it takes.
template <class MakeWorker>
void run_tasks(int threads, Index tasks, const MakeWorker& make_worker) {
  const auto drain = [](const void* context, TaskQueue& queue) {
    Index task, end;
    if (!take_tasks(queue, task, end)) return;
    auto worker = (*static_cast<const MakeWorker*>(context))();
    do {
      for (; task < end; ++task) worker(task);
    } while (take_tasks(queue, task, end));
  };
  drain_in_parallel(threads, tasks, drain, &make_worker);
}

}  // namespace fasterattn

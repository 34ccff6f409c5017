// Where threads come from. A build links one of threads_openmp.cpp and threads_pool.cpp.
#pragma once

namespace fasterattn {

// One thread's part in a job. It returns only once the job has nothing left to start.
using Work = void (*)(void* job) noexcept;

// Calls `work(job)` on this thread and on up to `threads` - 1 others, and waits for those calls.
// There may be no others, so one call must be able to do the whole job. Any thread may call this at
// any time, also from inside `work`.
void share_among_threads(int threads, Work work, void* job);

bool built_with_openmp();

}  // namespace fasterattn

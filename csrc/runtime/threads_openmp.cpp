// Threads from OpenMP. Where torch has loaded the same runtime they are torch's own, and are often
// still awake from its last operation.
#include "runtime/threads.h"

namespace fasterattn {

void share_among_threads(int threads, Work work, void* job) {
#pragma omp parallel num_threads(threads)
  work(job);
}

bool built_with_openmp() { return true; }

}  // namespace fasterattn

// Prepares a dense tensor that was just allocated for a result.
#pragma once

#include "problem.h"

namespace fasterattn {

// A large tensor comes straight from the system, and faulting it in by 4 KB pages can take as long
// as computing it.
void prefer_huge_pages(const View& tensor);

// For a result that is added to. Prefers huge pages too.
void start_from_zero(const View& tensor, int threads);

}  // namespace fasterattn

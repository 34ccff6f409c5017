// Errors in what a call's tensors hold, which the kernels find as they read them.
#pragma once

#include "problem.h"

namespace fasterattn {

// Throws std::invalid_argument, for an entry of the indices that is stray or else repeated.
[[noreturn]] void refuse_entry(Index entry, Index blocks);

}  // namespace fasterattn

// A bias whose keys are not adjacent, such as T5's with the head as its fastest axis, drags in
// several cache lines for each one that a tile uses, and again for every head and batch entry.
#pragma once

#include "runtime/scratch.h"

namespace fasterattn {

// The bias with adjacent keys, in `scratch`, if the copy is worth it and of bounded size; otherwise
// the caller's own. Axes that broadcast still do.
View compact_bias(const Problem& problem, Scratch& scratch);

}  // namespace fasterattn

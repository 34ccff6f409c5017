// The entry points of one build of the kernels. B, H and L must not be 0.
#pragma once

#include "problem.h"

namespace fasterattn {

struct Kernels {
  void (*forward)(const Problem&, const Results&);
  void (*weights)(const Problem&, const Results&);
  void (*backward)(const Problem&, const Results&, const Gradients&);
  double (*saturate)(int threads, Index steps);
};

}  // namespace fasterattn

// Rounds rows to codes, with the very bits that `quantize` gives in PyTorch.
#pragma once

#include "problem.h"

namespace fasterattn {

// `rows` is float32 and `codes` is kCodes, of the same sizes and each with adjacent features.
void quantise(const View& rows, const View& codes);

}  // namespace fasterattn

// Chooses among the builds of the kernels. setup.py compiles kernel/build.cpp once for each.
#pragma once

#include <string>
#include <vector>

#include "kernels.h"

namespace fasterattn {

// Those that were built and that this processor runs, fastest first.
const std::vector<std::string>& instruction_sets();

// Throws std::invalid_argument unless `name` is one of them.
void set_instruction_set(const std::string& name);
const std::string& instruction_set();

const Kernels& kernels_for(const Problem& problem);

}  // namespace fasterattn

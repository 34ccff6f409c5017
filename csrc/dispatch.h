// The entry points. Each chooses among the builds of kernel/build.cpp.
#pragma once

#include <string>
#include <vector>

// `scale_guard` and `quantise` are entry points too.
#include "plan/guard.h"
#include "plan/quantise.h"
#include "problem.h"

namespace fasterattn {

// Those that were built and that this processor runs, fastest first.
const std::vector<std::string>& instruction_sets();

// Throws std::invalid_argument unless `name` is one of them.
void set_instruction_set(const std::string& name);
const std::string& instruction_set();

// Whether top-k has an 8-bit screen on the chosen instruction set and this processor.
bool has_screen();
// For tests: under 1, the screen is unsound, and inputs that are built to fool it do.
void scale_screen_margin(float factor);

void forward(Problem problem, const Results& results);
void top_k_indices(Problem problem, const Results& results);  // k is the output's last size
void weights(Problem problem, const Results& results);
void backward(Problem problem, const Results& results, const Gradients& gradients);

// Runs the products' multiply-add from registers, to measure its limit; returns the FLOPs.
double saturate(Dtype dtype, int threads, Index steps);

}  // namespace fasterattn

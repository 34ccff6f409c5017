#include "dispatch.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <stdexcept>

#include "kernel/entry_points.h"
#include "plan/cache.h"
#include "plan/compact_bias.h"
#include "plan/strips.h"
#include "runtime/fresh_results.h"

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace fasterattn {

extern const Kernels portable_float32, portable_float64;
extern const Kernels avx2_float32, avx2_float64;
extern const Kernels avx512_float32, avx512_float64, avx512_bfloat16;
extern const Kernels neon_float32, neon_float64;
extern const MakeScreen avx2_screen, avx512_screen, neon_screen;
extern const RoundedForward avx2_rounded, avx512_rounded, avx512_vnni_rounded, neon_rounded;

namespace {

struct InstructionSet {
  std::string name;
  const Kernels* float32;  // also reads and writes the 16-bit types
  const Kernels* float64;
  MakeScreen screen = nullptr;
  RoundedForward rounded = nullptr;
  bool has_short_products = false;    // of 16-bit integers, and faster than those of floats
  const Kernels* bfloat16 = nullptr;  // multiplies pairs of bfloat16 natively
};

#if defined(__aarch64__)
bool has_byte_dot_products() {
#if defined(__linux__)
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#elif defined(__APPLE__)
  return true;
#else
  return false;
#endif
}
#endif

std::vector<InstructionSet> detect() {
  std::vector<InstructionSet> found;
#if defined(__x86_64__)
  __builtin_cpu_init();
  // Every processor with AVX2 and FMA has F16C, which older compilers cannot ask about.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                    __builtin_cpu_supports("bmi") && __builtin_cpu_supports("bmi2");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") &&
                      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl");
  const bool vnni = __builtin_cpu_supports("avx512vnni");
  const InstructionSet widest{"avx512",
                              &avx512_float32,
                              &avx512_float64,
                              vnni ? avx512_screen : nullptr,
                              vnni ? avx512_vnni_rounded : avx512_rounded,
                              true};
  if (avx512 && __builtin_cpu_supports("avx512bf16")) {
    found.push_back(widest);
    found.back().name = "avx512_bf16";
    found.back().bfloat16 = &avx512_bfloat16;
  }
  if (avx512) found.push_back(widest);
  if (avx2)
    found.push_back({"avx2", &avx2_float32, &avx2_float64, avx2_screen, avx2_rounded, true});
#elif defined(__aarch64__)
  const bool dots = has_byte_dot_products();
  found.push_back({"neon", &neon_float32, &neon_float64, dots ? neon_screen : nullptr,
                   dots ? neon_rounded : nullptr});
#endif
  found.push_back({"portable", &portable_float32, &portable_float64});
  return found;
}

const std::vector<InstructionSet>& available() {
  static const std::vector<InstructionSet> sets = detect();
  return sets;
}

std::atomic<std::size_t> chosen{0};
std::atomic<float> screen_margin{1};

// The screen ranks plain dot products, and its bound allows for float32's rounding.
MakeScreen screen_for(const Problem& problem) {
  const bool suits = problem.top_k && !problem.index_block_size && !problem.bias &&
                     !problem.alibi_slopes && problem.softcap == 0 &&
                     problem.query.dtype != Dtype::kFloat64;
  return suits ? available()[chosen].screen : nullptr;
}

const Kernels& kernels_for(Dtype dtype, bool may_pair) {
  const InstructionSet& set = available()[chosen];
  if (dtype == Dtype::kFloat64) return *set.float64;
  const bool paired = set.bfloat16 && dtype == Dtype::kBFloat16 && may_pair;
  return paired ? *set.bfloat16 : *set.float32;
}

// Null if the pass must be exact, or would gain nothing. Among sequences of unequal length the
// guard decides for each, so that none's build depends on the others.
RoundedForward rounded_for(const Problem& problem, const Results& results) {
  const InstructionSet& set = available()[chosen];
  const Dtype dtype = problem.query.dtype;
  const bool may_round = problem.precision != Precision::kHighest && dtype != Dtype::kFloat64 &&
                         !results.statistics && !problem.top_k && !problem.index_block_size &&
                         problem.dropout_p == 0 && is_moderate(std::abs(problem.scale));
  if (!may_round) return nullptr;
  const bool is_low = problem.precision == Precision::kLow;
  const bool is_paired = set.bfloat16 && dtype == Dtype::kBFloat16 && problem.has_one_dtype();
  if (!is_low && (is_paired || !set.has_short_products)) return nullptr;
  if (problem.queries() < kLeastRoundedQueries) return nullptr;
  if (!problem.query_starts && !problem.cached_keys) {
    return repays_rounding(problem, sequence_at(problem, 0)) ? set.rounded : nullptr;
  }
  // Those that it leaves exact would lose the paired products.
  return is_paired ? nullptr : set.rounded;
}

// Completes the problem, and calls `use` with the kernels for it.
template <class Use>
void run(Problem& problem, const Use& use) {
  if (problem.query.size[0] == 0 || problem.heads() == 0 || problem.queries() == 0) return;
  Scratch scratch;
  if (!problem.index_block_size) problem.bias = compact_bias(problem, scratch);
  if (problem.key_ranges) locate_cached_keys(problem, scratch);
  problem.may_screen = screen_for(problem) != nullptr;
  problem.screen_margin = screen_margin;
  // One build runs a whole packed batch, and must not be chosen by what else is in it.
  const bool few_rows = !problem.query_starts && has_few_rows(problem, sequence_at(problem, 0));
  // A few rows are bound by memory, and would not repay packing the keys in pairs.
  use(kernels_for(problem.query.dtype, !few_rows && problem.has_one_dtype()));
}

// Runs `pass` on a copy of the problem; and again, with care, if hidden numbers may have spoiled
// it.
template <class Pass>
void run_until_sound(const Problem& problem, const Pass& pass) {
  const bool hides_keys = problem.has_mask_or_bias() || problem.top_k ||
                          problem.left != kUnbounded || problem.right != kUnbounded;
  std::atomic<bool> is_spoiled{false};
  for (const bool is_careful : {false, true}) {
    Problem copy = problem;
    copy.is_careful = is_careful;
    copy.has_spoiled_sums = hides_keys ? &is_spoiled : nullptr;
    pass(copy);
    if (!is_spoiled) return;
  }
}

}  // namespace

const std::vector<std::string>& instruction_sets() {
  static const std::vector<std::string> names = [] {
    std::vector<std::string> listed;
    for (const InstructionSet& set : available()) listed.push_back(set.name);
    return listed;
  }();
  return names;
}

void set_instruction_set(const std::string& name) {
  const std::vector<std::string>& names = instruction_sets();
  const auto found = std::find(names.begin(), names.end(), name);
  if (found == names.end()) throw std::invalid_argument("cannot run instruction set " + name);
  chosen = found - names.begin();
}

const std::string& instruction_set() { return available()[chosen].name; }

bool has_screen() { return available()[chosen].screen != nullptr; }

void scale_screen_margin(float factor) { screen_margin = factor; }

void forward(Problem problem, const Results& results) {
  prefer_huge_pages(results.output);
  run_until_sound(problem, [&](Problem& copy) {
    run(copy, [&](const Kernels& kernels) {
      const RoundedForward rounded = rounded_for(copy, results);
      rounded ? rounded(copy, results) : kernels.forward(copy, results, screen_for(copy));
    });
  });
}

void top_k_indices(Problem problem, const Results& results) {
  prefer_huge_pages(results.output);
  problem.top_k = std::min(results.output.size[3], std::max<Index>(problem.keys(), 1));
  run(problem, [&](const Kernels& kernels) {
    kernels.top_k_indices(problem, results, screen_for(problem));
  });
}

void weights(Problem problem, const Results& results) {
  prefer_huge_pages(results.output);
  run(problem, [&](const Kernels& kernels) { kernels.weights(problem, results); });
}

void backward(Problem problem, const Results& results, const Gradients& gradients) {
  run_until_sound(problem, [&](Problem& copy) {
    for (const View& sums : {gradients.query, gradients.key, gradients.value, gradients.bias}) {
      start_from_zero(sums, copy.threads);
    }
    run(copy, [&](const Kernels& kernels) { kernels.backward(copy, results, gradients); });
  });
}

double saturate(Dtype dtype, int threads, Index steps) {
  return kernels_for(dtype, true).saturate(threads, steps);
}

}  // namespace fasterattn

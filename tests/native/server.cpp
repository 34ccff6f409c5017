// Runs the kernels for another process, over standard input and output; remote.py is the client.
// It needs no Python, so it can be cross-compiled, emulated or built with sanitizers. Each tensor
// gets an allocation of exactly its own extent, so that AddressSanitizer sees any overrun.
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <stdexcept>
#include <vector>

#include "dispatch.h"
#include "runtime/scratch.h"

namespace fasterattn {
namespace {

void receive_bytes(void* to, std::size_t bytes) {
  if (std::fread(to, 1, bytes, stdin) != bytes) std::abort();
}

template <class... T>
void receive(T&... values) {
  (receive_bytes(&values, sizeof(values)), ...);
}

struct Allocation {
  std::unique_ptr<char[]> data;
  Index bytes;
  bool is_result;
};

void serve_call(int entry) {
  Problem problem;
  Results results;
  Gradients gradients;
  Index instruction_set, threads, precision;
  double screen_margin, leniency;
  receive(instruction_set, threads, problem.left, problem.right, problem.query_offset,
          problem.top_k, problem.index_block_size, problem.seed, precision, problem.scale,
          problem.softcap, problem.dropout_p, screen_margin, leniency);
  problem.precision = static_cast<Precision>(precision);
  scale_guard(static_cast<float>(leniency));
  scale_screen_margin(static_cast<float>(screen_margin));
  problem.threads = static_cast<int>(threads);
  set_instruction_set(instruction_sets().at(instruction_set));

  std::vector<Allocation> allocations;
  for (View* view :
       {&problem.query,        &problem.key,        &problem.value,         &problem.mask,
        &problem.bias,         &problem.sinks,      &problem.alibi_slopes,  &problem.tile_offsets,
        &problem.tile_columns, &problem.tile_kinds, &problem.tile_patterns, &problem.query_starts,
        &problem.key_starts,   &problem.indices,    &problem.page_table,    &problem.key_ranges,
        &results.output,       &results.statistics, &gradients.output,      &gradients.lse,
        &gradients.query,      &gradients.key,      &gradients.value,       &gradients.bias}) {
    Index dtype, is_result, bytes;
    receive(dtype, is_result, bytes, view->size, view->stride);
    view->dtype = static_cast<Dtype>(dtype);
    if (bytes == 0) continue;
    allocations.push_back({std::make_unique<char[]>(bytes), bytes, is_result != 0});
    receive_bytes(view->data = allocations.back().data.get(), bytes);
  }

  try {
    if (entry == 'f') forward(problem, results);
    if (entry == 't') top_k_indices(problem, results);
    if (entry == 'w') weights(problem, results);
    if (entry == 'b') backward(problem, results, gradients);
    std::puts("");
  } catch (const std::invalid_argument& refusal) {
    std::puts(refusal.what());
  }
  for (const Allocation& allocation : allocations) {
    if (allocation.is_result) std::fwrite(allocation.data.get(), 1, allocation.bytes, stdout);
  }
  std::putchar('.');
}

}  // namespace
}  // namespace fasterattn

int main() {
  fasterattn::poison_scratch(true);
  for (const std::string& name : fasterattn::instruction_sets()) std::printf("%s ", name.c_str());
  std::putchar('\n');
  for (const std::string& name : fasterattn::instruction_sets()) {
    fasterattn::set_instruction_set(name);
    if (fasterattn::has_screen()) std::printf("%s ", name.c_str());
  }
  std::putchar('\n');
  for (int entry; std::fflush(stdout), (entry = std::getchar()) != EOF;) {
    fasterattn::serve_call(entry);
  }
}

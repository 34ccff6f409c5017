// A warp's state, and what an instruction sees of it.
#pragma once

#include <array>
#include <deque>
#include <map>
#include <vector>

#include "global_memory.h"
#include "matrix_unit.h"
#include "shared_memory.h"

namespace simulator {

constexpr int kLanes = 32;
using LaneMask = uint32_t;
constexpr LaneMask kAllLanes = ~LaneMask{0};

// Constants, labels and parameters are registers too, which nothing writes.
using Register = std::array<uint64_t, kLanes>;

// Asynchronous operations are committed in groups, and a wait ends the oldest groups.
template <class Operation>
class Pending {
 public:
  void add(const Operation& operation) { groups_.back().push_back(operation); }
  void commit() { groups_.emplace_back(); }
  void wait(size_t groups_left, auto end) {
    for (; groups_.size() - 1 > groups_left; groups_.pop_front()) {
      for (const Operation& operation : groups_.front()) end(operation);
    }
  }

 private:
  std::deque<std::vector<Operation>> groups_{1};  // the last is not yet committed
};

struct Warp {
  int number;
  std::span<Register> registers;
  std::map<int, LaneMask> paths;  // by next instruction; several after a branch that diverged
  Pending<Copy> copies;
  Pending<uint32_t> product_reads;  // addresses in shared memory
};

// One instruction, as one warp runs it.
struct Step {
  Warp& warp;
  GlobalMemory& global;
  SharedMemory& shared;
  const MatrixUnit& matrix_unit;
  std::span<const int> operands;  // results first; an address is a base and then an offset
  LaneMask lanes;                 // those on this path whose guard holds

  Register& operator[](size_t operand) const { return warp.registers[operands[operand]]; }

  uint64_t address(size_t operand, int lane) const {
    return (*this)[operand][lane] + (*this)[operand + 1][lane];
  }

  void for_each_lane(auto action) const {
    for (LaneMask rest = lanes; rest; rest &= rest - 1) action(std::countr_zero(rest));
  }
};

}  // namespace simulator

// Runs a grid: one program after another, and within each, one warp at a time up to a barrier.
#pragma once

#include "instruction_set.h"

namespace simulator {

struct Instruction {
  Definition definition;
  std::vector<int> operands;
  int guard;  // a predicate's register, or -1
  bool is_guard_negated;
  std::string origin;  // for a fault's message
};

// The first registers are %tid.x, %ctaid.x and %ctaid.y.
enum SpecialRegister { kThread, kProgramX, kProgramY };

struct Shape {
  int programs_x, programs_y, warps;
  size_t shared_bytes;
};

class Launch {
 public:
  // `values` holds each register's first value.
  Launch(std::span<const Instruction> code, std::span<const uint64_t> values,
         std::vector<Extent> arguments, Shape shape, MatrixUnit matrix_unit)
      : code_(code),
        values_(values),
        shape_(shape),
        matrix_unit_(matrix_unit),
        global_(std::move(arguments), clock_),
        registers_(shape.warps, std::vector<Register>(values.size())) {}

  void run() {
    for (int y = 0; y < shape_.programs_y; ++y) {
      for (int x = 0; x < shape_.programs_x; ++x) {
        try {
          run_program(x, y);
        } catch (const Fault& fault) {
          throw Fault(std::string(fault.what()) + ", in program (" + std::to_string(x) + ", " +
                      std::to_string(y) + "), at " + running_->origin);
        }
      }
    }
  }

 private:
  // Far more than any program of the tests takes, and still only about a minute.
  static constexpr int64_t kMostSteps = 200'000'000;

  void run_program(int x, int y) {
    clock_.start_program();
    steps_ = 0;
    SharedMemory shared(shape_.shared_bytes, clock_);
    std::vector<Warp> warps;
    for (int number = 0; number < shape_.warps; ++number) {
      std::vector<Register>& registers = registers_[number];
      for (size_t n = 0; n < values_.size(); ++n) registers[n].fill(values_[n]);
      for (int lane = 0; lane < kLanes; ++lane) registers[kThread][lane] = number * kLanes + lane;
      registers[kProgramX].fill(x);
      registers[kProgramY].fill(y);
      warps.push_back({number, registers, {{0, kAllLanes}}, {}, {}});
    }
    while (!warps[0].paths.empty()) {
      for (Warp& warp : warps) {
        clock_.switch_to(warp.number);
        run_to_barrier(warp, shared);
        require(warp.paths == warps[0].paths, "warps that wait at different barriers");
      }
      clock_.pass_barrier();
    }
  }

  // Or to its end.
  void run_to_barrier(Warp& warp, SharedMemory& shared) {
    while (!warp.paths.empty()) {
      auto [place, lanes] = take_path(warp);
      Kind kind;
      LaneMask active;
      do {
        running_ = &code_[place++];
        require(++steps_ < kMostSteps, "endless loop");
        kind = running_->definition.kind;
        active = lanes & guarded_lanes(warp);
        if (active == 0) continue;
        require(active == kAllLanes || !needs_whole_warp(*running_), "part of a warp is missing");
        running_->definition.run({warp, global_, shared, matrix_unit_, running_->operands, active});
      } while (warp.paths.empty() && kind != Kind::kJump && kind != Kind::kBarrier);
      if (kind == Kind::kJump) lanes &= ~active;
      if (lanes != 0) warp.paths[place] |= lanes;
      if (kind == Kind::kBarrier && active != 0) return;
    }
  }

  // The earliest that need not wait for the others, so that paths meet again as soon as they can.
  std::pair<int, LaneMask> take_path(Warp& warp) const {
    const auto can_run = [&](const auto& path) { return !needs_whole_warp(code_[path.first]); };
    const auto found = std::ranges::find_if(warp.paths, can_run);
    const auto path = warp.paths.extract(found == warp.paths.end() ? warp.paths.begin() : found);
    return {path.key(), path.mapped()};
  }

  static bool needs_whole_warp(const Instruction& instruction) {
    const Kind kind = instruction.definition.kind;
    return kind == Kind::kWarpWide || kind == Kind::kBarrier;
  }

  LaneMask guarded_lanes(const Warp& warp) const {
    if (running_->guard < 0) return kAllLanes;
    LaneMask holds = 0;
    for (int lane = 0; lane < kLanes; ++lane) {
      holds |= static_cast<LaneMask>(warp.registers[running_->guard][lane] & 1) << lane;
    }
    return running_->is_guard_negated ? ~holds : holds;
  }

  std::span<const Instruction> code_;
  std::span<const uint64_t> values_;
  Shape shape_;
  MatrixUnit matrix_unit_;
  Clock clock_;
  GlobalMemory global_;
  std::vector<std::vector<Register>> registers_;  // by warp
  const Instruction* running_ = nullptr;
  int64_t steps_ = 0;  // of the running program's warps together
};

}  // namespace simulator

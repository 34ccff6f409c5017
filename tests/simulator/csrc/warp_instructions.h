// Branches, barriers, and exchanges between the lanes of a warp.
#pragma once

#include "instruction_set.h"

namespace simulator {

// `source(lane, argument)` names the lane to read. One that is outside the warp reads itself.
template <auto source, uint32_t kWholeWarp>
void shuffle(const Step& step) {
  require(from_register<uint32_t>(step[3][0]) == kWholeWarp,
          "unknown instruction: a shuffle within part of a warp");
  const Register values = step[1];
  for (int lane = 0; lane < kLanes; ++lane) {
    const int from = source(lane, static_cast<int>(step[2][lane] % kLanes));
    step[0][lane] = values[from < 0 ? lane : from];
  }
}

template <auto combine>
void reduce(const Step& step) {
  require(from_register<LaneMask>(step[2][0]) == kAllLanes,
          "unknown instruction: a reduction over part of a warp");
  int64_t total = from_register<int32_t>(step[1][0]);
  for (int lane = 1; lane < kLanes; ++lane) {
    total = combine(total, from_register<int32_t>(step[1][lane]));
  }
  step[0].fill(total);
}

inline void add_warp_instructions(InstructionSet& set) {
  const auto nothing = [](const Step&) {};
  const auto jump = [](const Step& step) { step.warp.paths[step[0][0]] |= step.lanes; };
  set.add("bra", 1, jump, Kind::kJump);
  set.add("bra.uni", 1, jump, Kind::kJump);
  set.add("ret", 0, nothing, Kind::kJump);

  const auto barrier = [](const Step& step) {
    require(step[0][0] == 0, "unknown instruction: a barrier for some of the warps");
  };
  set.add("bar.sync", 1, barrier, Kind::kBarrier);
  set.add("bar.warp.sync", 1, nothing, Kind::kWarpWide);

  constexpr auto kWide = Kind::kWarpWide;
  set.add("shfl.sync.bfly.b32", 5, shuffle<[](int lane, int n) { return lane ^ n; }, 31>, kWide);
  set.add("shfl.sync.idx.b32", 5, shuffle<[](int, int n) { return n; }, 31>, kWide);
  set.add("shfl.sync.up.b32", 5, shuffle<[](int lane, int n) { return lane - n; }, 0>, kWide);
  set.add("redux.sync.add.s32", 3, reduce<[](int64_t a, int64_t b) { return a + b; }>, kWide);
  set.add("redux.sync.max.s32", 3, reduce<[](int64_t a, int64_t b) { return std::max(a, b); }>,
          kWide);
}

}  // namespace simulator

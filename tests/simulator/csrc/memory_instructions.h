// Loads, stores, atomic additions and asynchronous copies.
#pragma once

#include "instruction_set.h"
#include "integer_instructions.h"

namespace simulator {

enum class Space { kGlobal, kShared };

template <Space kSpace>
auto& memory(const Step& step) {
  if constexpr (kSpace == Space::kGlobal) {
    return step.global;
  } else {
    return step.shared;
  }
}

template <Space kSpace, class T, int kCount>
void load(const Step& step) {
  step.for_each_lane([&](int lane) {
    T values[kCount];
    memory<kSpace>(step).read(step.address(kCount, lane), values, sizeof values);
    for (int n = 0; n < kCount; ++n) step[n][lane] = to_register(values[n]);
  });
}

template <Space kSpace, class T, int kCount>
void store(const Step& step) {
  uint64_t addresses[kLanes];
  std::array<T, kCount> values[kLanes];
  int count = 0;
  step.for_each_lane([&](int lane) {
    addresses[count] = step.address(0, lane);
    for (int n = 0; n < kCount; ++n) values[count][n] = step[2 + n][lane];
    for (int other = 0; other < count; ++other) {
      require(addresses[other] != addresses[count] || values[other] == values[count],
              "race between two lanes of one store");
    }
    memory<kSpace>(step).write(addresses[count], &values[count], sizeof values[count]);
    ++count;
  });
}

template <int kCount>
void add_atomically(const Step& step) {
  step.for_each_lane([&](int lane) {
    float* sums = step.global.atomic_floats(step.address(kCount, lane), kCount);
    for (int n = 0; n < kCount; ++n) {
      const float term = from_register<float>(step[kCount + 2 + n][lane]);
      step[n][lane] = to_register(sums[n]);
      sums[n] = flushed(flushed(sums[n]) + flushed(term));
    }
  });
}

// The operands are two addresses, the size, and how many bytes to read: all, or none for zeros.
inline void start_copy(const Step& step) {
  step.for_each_lane([&](int lane) {
    Copy copy{static_cast<uint32_t>(step.address(0, lane)), from_register<uint32_t>(step[4][lane])};
    const auto size = from_register<uint32_t>(step[step.operands.size() - 1][lane]);
    require(size == 0 || size == copy.size, "unknown instruction: a partial cp.async");
    if (size != 0) step.global.read(step.address(2, lane), copy.bytes, size);
    step.shared.start_copy(copy);
    step.warp.copies.add(copy);
  });
}

inline std::string vector_of(int count) { return count == 1 ? "" : ".v" + std::to_string(count); }

template <class T, int... kCounts>
void add_accesses(InstructionSet& set) {
  const std::string type = suffix<T>('b');
  ((set.add("ld.global" + vector_of(kCounts) + type, kCounts + 2, load<Space::kGlobal, T, kCounts>),
    set.add("ld.shared" + vector_of(kCounts) + type, kCounts + 2, load<Space::kShared, T, kCounts>),
    set.add("st.global" + vector_of(kCounts) + type, kCounts + 2,
            store<Space::kGlobal, T, kCounts>),
    set.add("st.shared" + vector_of(kCounts) + type, kCounts + 2,
            store<Space::kShared, T, kCounts>)),
   ...);
}

// A parameter's name stands for a register that holds its value.
template <class T>
void add_parameter_load(InstructionSet& set, const std::string& type) {
  set.add_function("ld.param" + type,
                   [](uint64_t value, uint64_t offset) { return T(value >> 8 * offset); });
}

inline void add_memory_instructions(InstructionSet& set) {
  add_parameter_load<uint32_t>(set, ".b32");
  add_parameter_load<int32_t>(set, ".s32");
  add_parameter_load<uint64_t>(set, ".b64");
  add_accesses<uint8_t, 1, 2, 4>(set);
  add_accesses<uint16_t, 1, 2, 4>(set);
  add_accesses<uint32_t, 1, 2, 4>(set);
  add_accesses<uint64_t, 1, 2>(set);
  set.add("ld.shared.s8", 3, load<Space::kShared, int8_t, 1>);
  set.add("ld.shared.s32", 3, load<Space::kShared, int32_t, 1>);
  set.add("atom.global.gpu.relaxed.add.f32", 4, add_atomically<1>);
  set.add("atom.global.gpu.relaxed.add.v2.f32", 6, add_atomically<2>);
  set.add("atom.global.gpu.relaxed.add.v4.f32", 10, add_atomically<4>);

  for (const char* name : {"cp.async.ca.shared.global", "cp.async.cg.shared.global"}) {
    set.add(name, 5, start_copy);
    set.add(name, 6, start_copy);
  }
  const auto commit = [](const Step& step) { step.warp.copies.commit(); };
  const auto wait = [](const Step& step) {
    step.warp.copies.wait(step[0][0], [&](const Copy& copy) { step.shared.end_copy(copy); });
  };
  set.add("cp.async.commit_group", 0, commit, Kind::kWarpWide);
  set.add("cp.async.wait_group", 1, wait, Kind::kWarpWide);
}

}  // namespace simulator

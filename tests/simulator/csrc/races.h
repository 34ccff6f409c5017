// Finds two warps that touch one byte, at least one of them to change it, with nothing to order
// them. Warps run one after another here, so such a race would otherwise always end the same way.
#pragma once

#include <cstdint>
#include <span>

#include "fault.h"

namespace simulator {

// Which warp acted, and when. A phase lasts from one barrier to the next, and phases are counted
// through all the programs of a launch.
struct Stamp {
  uint32_t phase : 26 = 0;  // 0 is never
  uint32_t warp : 6 = 0;
};
constexpr uint32_t kSeveralWarps = 63;

struct History {
  Stamp written, read, added;  // the last, atomically
};

class Clock {
 public:
  void start_program() { first_phase_ = ++now_.phase; }
  void pass_barrier() { ++now_.phase; }
  void switch_to(int warp) { now_.warp = warp; }

  void note_read(std::span<History> bytes) const {
    for (History& byte : bytes) {
      require_order(byte.written);
      require_order(byte.added);
      join(byte.read);
    }
  }

  // Triton lets several warps store one value to one place, and each may then read its own back.
  // So a write that changes nothing counts as a read: it races only with one of another value.
  void note_write(std::span<History> bytes, bool changes_them) const {
    for (History& byte : bytes) {
      require_order(byte.added);
      if (changes_them) {
        require_order(byte.written);
        require_order(byte.read);
        byte.written = now_;
        continue;
      }
      join(byte.read);
      if (is_of_another_warp(byte.written)) {
        byte.read.warp = kSeveralWarps;
        byte.written = now_;
      }
    }
  }

  void note_atomic_addition(std::span<History> bytes) const {
    for (History& byte : bytes) {
      require_order(byte.written);
      require_order(byte.read);
      join(byte.added);
    }
  }

 private:
  // For accesses that need no order among themselves: keeps whichever will race the most.
  void join(Stamp& earlier) const {
    if (is_of_another_program(earlier)) return;
    earlier = {now_.phase, is_of_another_warp(earlier) ? kSeveralWarps : now_.warp};
  }

  bool is_of_another_warp(Stamp stamp) const {
    return stamp.phase == now_.phase && stamp.warp != now_.warp;
  }
  bool is_of_another_program(Stamp stamp) const {
    return stamp.phase != 0 && stamp.phase < first_phase_;
  }
  void require_order(Stamp earlier) const {
    require(!is_of_another_warp(earlier), "missing barrier between two warps' accesses");
    require(!is_of_another_program(earlier), "race between two programs");
  }

  Stamp now_;
  uint32_t first_phase_ = 0;  // of the running program
};

}  // namespace simulator

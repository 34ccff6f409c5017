// What a kernel did that a GPU would punish, or would let pass with a result that is left to luck.
#pragma once

#include <stdexcept>
#include <string>

namespace simulator {

struct Fault : std::runtime_error {
  using std::runtime_error::runtime_error;
};

inline void require(bool condition, const char* otherwise) {
  if (!condition) throw Fault(otherwise);
}

}  // namespace simulator

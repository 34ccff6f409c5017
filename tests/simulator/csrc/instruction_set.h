// The instructions that the simulator knows, each by its whole name and its number of operands.
// So a modifier that nobody has thought about is an unknown instruction, and is never ignored.
#pragma once

#include <string>
#include <utility>

#include "warp.h"

namespace simulator {

enum class Kind {
  kPerLane,
  kWarpWide,  // all lanes must have come together for it
  kBarrier,
  kJump,  // its lanes go on elsewhere, if anywhere
};

struct Definition {
  void (*run)(const Step&);
  Kind kind;
};

class InstructionSet {
 public:
  void add(const std::string& name, size_t operands, void (*run)(const Step&),
           Kind kind = Kind::kPerLane) {
    definitions_[{name, operands}] = {run, kind};
  }

  // An instruction that gives each lane a function of its own registers. The function's signature
  // says how to read and write their bits.
  template <class Function>
  void add_function(const std::string& name, Function) {
    add_function<Function>(name, &Function::operator());
  }

  // Null if there is none.
  const Definition* find(const std::string& name, size_t operands) const {
    const auto found = definitions_.find({name, operands});
    return found == definitions_.end() ? nullptr : &found->second;
  }

 private:
  template <class Function, class Result, class... Inputs>
  void add_function(const std::string& name, Result (Function::*)(Inputs...) const) {
    add(name, 1 + sizeof...(Inputs), [](const Step& step) {
      apply<Function, Inputs...>(step, std::index_sequence_for<Inputs...>());
    });
  }

  template <class Function, class... Inputs, size_t... kPlaces>
  static void apply(const Step& step, std::index_sequence<kPlaces...>) {
    const Register* inputs[] = {&step[1 + kPlaces]...};
    const auto result = [&](int lane) {
      return to_register(Function()(from_register<Inputs>((*inputs[kPlaces])[lane])...));
    };
    Register& output = step[0];
    if (step.lanes == kAllLanes) {  // a loop that the compiler can vectorise
      for (int lane = 0; lane < kLanes; ++lane) output[lane] = result(lane);
    } else {
      step.for_each_lane([&](int lane) { output[lane] = result(lane); });
    }
  }

  std::map<std::pair<std::string, size_t>, Definition> definitions_;
};

}  // namespace simulator

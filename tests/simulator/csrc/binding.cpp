// The module `simulator._machine`.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "float_instructions.h"
#include "integer_instructions.h"
#include "launch.h"
#include "matrix_instructions.h"
#include "memory_instructions.h"
#include "warp_instructions.h"

namespace simulator {
namespace {

// The fields of `ptx.Statement`.
using Statement = std::tuple<std::string, std::vector<int>, int, bool, std::string>;

InstructionSet known_instructions() {
  InstructionSet set;
  add_integer_instructions(set);
  add_float_instructions(set);
  add_memory_instructions(set);
  add_warp_instructions(set);
  add_matrix_instructions(set);
  return set;
}

struct Code {
  // Refuses an unknown instruction even if nothing would reach it.
  explicit Code(const std::vector<Statement>& statements) {
    static const InstructionSet known = known_instructions();
    for (const auto& [name, operands, guard, is_guard_negated, origin] : statements) {
      const Definition* definition = known.find(name, operands.size());
      if (!definition) throw Fault("unknown instruction, at " + origin);
      instructions.push_back({*definition, operands, guard, is_guard_negated, origin});
    }
  }

  void run(const std::vector<uint64_t>& values, std::vector<Extent> arguments, Shape shape,
           MatrixUnit matrix_unit) const {
    Launch(instructions, values, std::move(arguments), shape, matrix_unit).run();
  }

  std::vector<Instruction> instructions;
};

}  // namespace

PYBIND11_MODULE(_machine, module) {
  namespace py = pybind11;
  module.attr("TAG_SHIFT") = kTagShift;
  module.attr("SHARED_BASE") = kSharedBase;
  py::register_exception<Fault>(module, "Fault");
  py::class_<Shape>(module, "Shape").def(py::init<int, int, int, size_t>());
  py::class_<MatrixUnit>(module, "MatrixUnit")
      .def(py::init<int, int>(), py::arg("terms_at_once"), py::arg("fraction_bits"));
  py::class_<Code>(module, "Code").def(py::init<std::vector<Statement>>()).def("run", &Code::run);
}

}  // namespace simulator

#include "plan/refusals.h"

#include <stdexcept>
#include <string>

namespace fasterattn {

void refuse_entry(Index entry, Index blocks) {
  const std::string cause = entry >= 0 && entry < blocks ? " twice in one row; pad with -1 instead"
                                                         : ", expected -1 for padding, or 0 to " +
                                                               std::to_string(blocks - 1);
  throw std::invalid_argument("indices holds " + std::to_string(entry) + cause);
}

}  // namespace fasterattn

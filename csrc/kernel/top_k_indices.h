// The pass that writes each row's chosen keys, int32 [B, H, L, k], and attends to nothing.
#pragma once

#include "kernel/key_choice.h"

namespace fasterattn {
namespace {

template <class Chooser>
class TopKIndicesWorker {
 public:
  explicit TopKIndicesWorker(const RowPass& pass)
      : indices_(pass.results.output), chooser_(pass, scratch_) {}

  void operator()(Index task) {
    const Strip& strip = chooser_.start(task);
    strip.for_each_row([&](int r, Index head, Index row) {
      write(chooser_.choose(r, head, row), query_row<std::int32_t>(indices_, strip, head, row));
    });
  }

 private:
  // Of the keys that tie for the last places, the lower ones get them.
  void write(const KeyList& kept, std::int32_t* to) const {
    const Index places = indices_.size[3];
    const Real tie = kept.count > places ? kept.least_score() : -kInfinity;
    const auto is_tied = [&](Index n) { return smaller(kept.scores[n], kInfinity) == tie; };
    Index places_for_ties = places - kept.count, count = 0;
    for (Index n = 0; n < kept.count; ++n) places_for_ties += is_tied(n);
    for (Index n = 0; n < kept.count; ++n) {
      if (!is_tied(n) || places_for_ties-- > 0)
        to[count++] = static_cast<std::int32_t>(kept.keys[n]);
    }
    for (; count < places; ++count) to[count] = kPadding;
  }

  const View& indices_;
  Scratch scratch_;
  Chooser chooser_;
};

}  // namespace
}  // namespace fasterattn

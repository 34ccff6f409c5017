// The entry points of one build of the kernels, and of the screen. B, H and L must not be 0.
#pragma once

#include <memory>

#include "plan/visibility.h"

namespace fasterattn {

// A listed key costs about as much as this many keys of a whole tile.
constexpr Index kLeastKeysForEachListed = 3;

// Rules out most of the keys that cannot be in a row's top k, from products of 8-bit integers.
// Each thread has its own.
class Screen {
 public:
  virtual ~Screen() = default;

  // Takes up the block's one strip. False if screening it would be unsound, or would not pay.
  virtual bool start(const Block& block) = 0;

  // Lists, in rising order, visible keys that probably include the top k of the strip's r-th row.
  // Rows come in order. `keys` has room for all keys and a tile more. Returns the count, or -1 if
  // they are too many to be worth scoring one by one.
  virtual Index list_candidates(int r, std::uint32_t* keys) = 0;

  // Whether every key that was left out is certain to score below `threshold`. If not, the row's
  // next list has all that may reach it.
  virtual bool proves(float threshold) = 0;
};

// Null if the problem does not suit the screen.
using MakeScreen = std::unique_ptr<Screen> (*)(const Problem&, const Visibility&);

// The dense forward pass at `Problem::precision`, with no statistics and no dropout.
using RoundedForward = void (*)(const Problem&, const Results&);

struct Kernels {
  // `make_screen` may be null. It changes the time alone, and no bit of a result.
  void (*forward)(const Problem&, const Results&, MakeScreen make_screen);
  void (*top_k_indices)(const Problem&, const Results&, MakeScreen make_screen);
  void (*weights)(const Problem&, const Results&);
  void (*backward)(const Problem&, const Results&, const Gradients&);
  double (*saturate)(int threads, Index steps);
};

}  // namespace fasterattn

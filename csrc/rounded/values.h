// A column's values, each with a step of its own. The logarithm of that step joins the key's score,
// so that a rounded weight stands for all that its key adds. A giant value that is faint or hidden
// then costs the others nothing, and nor does a heavy key whose value is zero.
#pragma once

#include <cmath>

#include "rounded/lanes.h"
#include "simd/math.h"

namespace fasterattn {
namespace {

// kTile products of the two fit 31 bits.
constexpr float kTopValue = 4095, kTopWeight = 8191;

class RoundedValues {
 public:
  RoundedValues(Scratch& scratch, Index width)
      : width_(width),
        // About that of a Gaussian row whose largest number is kTopValue. Rows of one length let
        // the guard count them all at the longest.
        top_norm_(kTopValue * std::sqrt(static_cast<float>(width)) / 3 + kTopValue / 8),
        words_(scratch.take<std::uint32_t>(kWords * round_up(width, kPanel))) {
    for (int n = 0; n < kTile; ++n) {
      keys_in_words_[n] = WideForm::packed_from(n / WideForm::kCount, n % WideForm::kCount);
    }
  }

  // False if a value is not finite, or if their size is extreme.
  bool round(Matrix rows, int count) {
    if (!find_steps(rows, count)) return false;
    words_in_use_ = round_up(count, kLanes * WideForm::kCount) / WideForm::kCount;
    for (Index word = 0; word < words_in_use_; ++word) {
      const float* from[WideForm::kCount];
      Vec to_steps[WideForm::kCount];
      for (int n = 0; n < WideForm::kCount; ++n) {
        const int key = smaller(keys_in_words_[word * WideForm::kCount + n], count - 1);
        from[n] = rows[key];
        to_steps[n] = splat(inverse_steps_[key]);
      }
      for (Index at = 0; at < width_; at += kLanes) {
        Vec exact[WideForm::kCount];
        for (int n = 0; n < WideForm::kCount; ++n) exact[n] = load(from[n] + at) * to_steps[n];
        store_words(words_from(words_, kWords, at) + word * kPanel, to_word(exact));
      }
    }
    return true;
  }

  // [words_in_use(), kPanel] from that feature on, in the order that `WideForm::pack` leaves.
  const std::uint32_t* words(Index feature) const { return words_from(words_, kWords, feature); }
  Index words_in_use() const { return words_in_use_; }
  Index width() const { return width_; }

  // Past the last key, these and the words repeat its own.
  const float* log_steps() const { return log_steps_; }
  const float* inverse_steps() const { return inverse_steps_; }
  float longest_squared() const { return longest_squared_; }  // in steps
  float largest_inverse_step() const { return largest_inverse_step_; }

 private:
  static constexpr int kWords = kTile / WideForm::kCount;

  bool find_steps(Matrix rows, int count) {
    Vec widest{}, longest{}, largest_inverse{}, probes{};
    for (int first = 0; first < kTile; first += kLanes) {
      Vec largest[kLanes], squares[kLanes];
      for (int n = 0; n < kLanes; ++n) {
        const float* const row = rows[smaller(first + n, count - 1)];
        Vec most{}, sum{};
        for (Index at = 0; at < width_; at += kLanes) {
          most = larger(most, magnitude(load(row + at)));
          sum = multiply_add(load(row + at), load(row + at), sum);
        }
        largest[n] = most;
        squares[n] = sum;
      }
      const Vec squared_norm = reduce_each<Sum>(squares);
      const Vec step =
          larger(reduce_each<Max>(largest) / kTopValue, square_root(squared_norm) / top_norm_);
      const Vec log_step = rough_log(larger(step, splat(kLeastStep))) + kRoughLogShortfall;
      const Vec inverse = exponential(-log_step);
      store(log_steps_ + first, log_step);
      store(inverse_steps_ + first, inverse);
      widest = larger(widest, step);
      longest = larger(longest, squared_norm * inverse * inverse);
      largest_inverse = larger(largest_inverse, inverse);
      probes += squared_norm * 0;
    }
    longest_squared_ = reduce<Max>(longest);
    largest_inverse_step_ = reduce<Max>(largest_inverse);
    return is_moderate(reduce<Max>(widest) + reduce<Sum>(probes));
  }

  const Index width_;
  const float top_norm_;
  std::uint32_t* const words_;
  int keys_in_words_[kTile];

  Index words_in_use_ = 0;
  alignas(kCacheLine) float log_steps_[kTile], inverse_steps_[kTile];
  float longest_squared_ = 0, largest_inverse_step_ = 0;
};

}  // namespace
}  // namespace fasterattn

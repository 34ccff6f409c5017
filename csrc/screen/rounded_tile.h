// Up to kTile keys or queries, rounded to 8-bit integers. Each is step * (integers + errors).
#pragma once

#include <utility>

#include "rounded/lanes.h"

namespace fasterattn {
namespace {

// The largest of each over some rows. The last two are Euclidean lengths, in steps.
struct Extent {
  float step = 0, norm = 0, error = 0;

  // NaN stays.
  void include(const Extent& other) {
    const auto most = [](float a, float b) { return a > b || a != a ? a : b; };
    *this = {most(step, other.step), most(norm, other.norm), most(error, other.error)};
  }
};

// kLanes rows, in the terms of Extent.
struct RoundedLanes {
  Vec step, norm, error;  // the last is NaN unless the row is finite
};

// The arguments are those of `round_lanes`.
template <bool kIsQuery, class Feature>
RoundedLanes round_to_bytes(Index width, const Feature& feature, std::uint32_t* to,
                            std::uint32_t* first_sums = nullptr) {
  const LaneSteps steps = find_steps<kIsQuery>(width, feature);
  const Vec error = round_lanes<ByteForm, kIsQuery>(width, feature, steps.of_bytes, to, first_sums);
  return {steps.of_bytes, square_root(steps.squared_norm) / steps.of_bytes, square_root(error)};
}

// One sequence's keys for one head, less a centre, which changes no ranking and shrinks the steps.
// Each tile is rounded when it is first wanted.
class RoundedKeys {
 public:
  RoundedKeys(const Problem& problem, Scratch& scratch)
      : key_(problem.key),
        words_(words_for<ByteForm>(problem.features())),
        columns_(ceil_div(problem.keys(), kTile)),
        centre_(scratch.take<float>(padded(problem.features()))),
        transposed_(scratch.take<float>(padded(problem.features()) * kTile)),
        bytes_(scratch.take<std::uint32_t>(columns_ * words_ * kTile)),
        steps_(scratch.take<float>(columns_ * kTile)),
        extents_(scratch.take<Extent>(columns_)) {}

  // Forgets the tiles, unless the strip reads the same keys as the one before.
  void start(const Strip& strip) {
    const Sequence& sequence = strip.sequence;
    const Owner owner{sequence.index, strip.key_head};
    if (owner == owner_) return;
    owner_ = owner;
    for (Index column = 0; column < sequence.columns(); ++column) extents_[column] = {};
    find_centre(key_rows(key_, strip, 0, sequence.keys));
  }

  const Extent& round(const Strip& strip, Index column) {
    Extent& extent = extents_[column];
    if (extent.step != 0) return extent;
    const KeyRows keys = tile_rows(key_, strip, column);
    with_stored_type(keys.dtype,
                     [&](auto element) { transpose_keys<decltype(element)>(keys, transposed_); });
    for (int first = 0; first < kTile; first += kLanes) {
      // Past the last key, any will do.
      const Matrix from = from_key(transposed_, keys.width, first < keys.count ? first : 0);
      std::uint32_t* const to = words_from(bytes_ + column * words_ * kTile, words_, first);
      const RoundedLanes lanes = round_to_bytes<false>(
          keys.width, [&](Index n) { return load(from[n]) - centre_[n]; }, to);
      store(steps_ + column * kTile + first, lanes.step);
      const bool is_finite = !not_below(lanes.error, splat(kInfinity));
      extent.include({is_finite ? reduce<Max>(lanes.step) : kInfinity, reduce<Max>(lanes.norm),
                      reduce<Max>(lanes.error)});
    }
    return extent;
  }

  const float* centre() const { return centre_; }
  const std::uint32_t* bytes(Index column) const { return bytes_ + column * words_ * kTile; }
  const float* steps(Index column) const { return steps_ + column * kTile; }

 private:
  using Owner = std::pair<Index, Index>;  // a sequence and a key head

  // Any centre is sound, so the mean of a sample serves.
  void find_centre(const KeyRows& keys) {
    constexpr Index kSampleSize = 64;
    const Index apart = keys.count / kSampleSize | 1;
    const auto share = 1 / static_cast<float>(ceil_div(keys.count, apart));
    fill(centre_, keys.width, 0);
    for (Index key = 0; key < keys.count; key += apart) {
      load_keys(keys, {transposed_, 0}, key, 1);
      add_row(transposed_, share, padded(keys.width), centre_);
    }
  }

  const View& key_;
  const Index words_, columns_;
  float *const centre_, *const transposed_;
  std::uint32_t* const bytes_;
  float* const steps_;
  Extent* const extents_;  // with a step of 0 until the tile is rounded
  Owner owner_{-1, 0};
};

// A strip's queries, negated if the scale is negative. Rows up to a whole vector repeat the last.
class RoundedQueries {
 public:
  RoundedQueries(const Problem& problem, Scratch& scratch)
      : problem_(problem),
        words_(words_for<ByteForm>(problem.features())),
        rows_(take_matrix(scratch, kTile, problem.features())),
        transposed_(scratch.take<float>(padded(problem.features()) * kTile)),
        bytes_(scratch.take<std::uint32_t>(words_ * kTile)),
        first_sums_(scratch.take<std::uint32_t>(ceil_div(words_, kRunWords) * kTile)) {}

  void round(const Strip& strip, const float* centre) {
    const Index width = problem_.features();
    const float sign = problem_.scale < 0 ? -1 : 1;
    load_strip(problem_.query, strip, rows_);
    transpose_keys<float>(as_key_rows(rows_, strip.rows(), width), transposed_);
    for (int first = 0; first < strip.rows(); first += kLanes) {
      const Matrix from = from_key(transposed_, width, first);
      const auto feature = [&](Index n) { return load(from[n]) * sign; };
      const RoundedLanes lanes = round_to_bytes<true>(
          width, feature, words_from(bytes_, words_, first), first_sums_ + first);
      Vec dot{};
      for (Index n = 0; n < width; ++n) dot = multiply_add(feature(n), splat(centre[n]), dot);
      store(dots_with_centre_ + first, dot);
      for (int n = 0; n < kLanes; ++n) {
        extents_[first + n] = {lanes.step[n], lanes.norm[n], lanes.error[n]};
      }
    }
  }

  const std::uint32_t* bytes(int r) const { return words_from(bytes_, words_, r); }
  // What a run's sums start from, which cancels the keys' offset.
  const std::uint32_t* first_sums(Index run) const { return first_sums_ + run * kTile; }
  const Extent& extent(int r) const { return extents_[r]; }
  float dot_with_centre(int r) const { return dots_with_centre_[r]; }

 private:
  const Problem& problem_;
  const Index words_;
  const Matrix rows_;
  float* const transposed_;
  std::uint32_t *const bytes_, *const first_sums_;
  Extent extents_[kTile];
  float dots_with_centre_[kTile];
};

}  // namespace
}  // namespace fasterattn

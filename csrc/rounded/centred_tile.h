// A strip's queries or a column's keys, less a centre, and rounded in each form on first use.
// In real models their mean is most of a row, and its share of each score can be had exactly:
//
//   q . k  =  (q - a) . (k - b)  +  a . k  +  (q - a) . b
//
// The second term is one number for each key, and the third is one for each query.
#pragma once

#include "rounded/lanes.h"

namespace fasterattn {
namespace {

// Squares, over a tile's centred rows: the largest for keys, and the mean for queries.
struct TileSizes {
  float byte_step, wide_step;
  float norm;  // not finite unless the tile is
  float centre;

  template <class Form>
  float step() const {
    return std::is_same_v<Form, ByteForm> ? byte_step : wide_step;
  }
};

template <bool kIsQuery>
class CentredTile {
 public:
  CentredTile() = default;
  // `centre` is a padded row.
  CentredTile(Scratch& scratch, Index width, float* centre)
      : width_(width),
        centre_(centre),
        words_{scratch.take<std::uint32_t>(words_for<ByteForm>(width) * kTile),
               scratch.take<std::uint32_t>(words_for<WideForm>(width) * kTile)},
        first_sums_(scratch.take<std::uint32_t>(
            kIsQuery ? ceil_div(words_for<ByteForm>(width), kRunWords) * kTile : 0)) {}

  // Any centre is sound. This takes the mean of `rows`.
  void centre_on(const KeyRows& rows) {
    with_stored_type(rows.dtype, [&](auto element) { find_mean<decltype(element)>(rows); });
  }

  // Takes up `count` rows from `transpose_keys`, which must last as long as they are used.
  void measure(float* transposed, Index count) {
    count_ = static_cast<int>(count);
    transposed_ = transposed;
    is_rounded_[0] = is_rounded_[1] = false;
    Vec byte_steps{}, wide_steps{}, norms{}, probes{};
    for (int first = 0; first < count_; first += kLanes) {
      const LaneSteps lanes = find_steps<kIsQuery>(width_, features_from(first));
      store(steps_[0] + first, lanes.of_bytes);
      store(steps_[1] + first, lanes.wide);
      store(squared_norms_ + first, lanes.squared_norm);
      byte_steps = Combine{}(byte_steps, lanes.of_bytes * lanes.of_bytes);
      wide_steps = Combine{}(wide_steps, lanes.wide * lanes.wide);
      norms = Combine{}(norms, lanes.squared_norm);
      probes += lanes.squared_norm * 0;
    }
    const float share = kIsQuery ? 1.0f / static_cast<float>(round_up(count_, kLanes)) : 1;
    sizes_ = {reduce<Combine>(byte_steps) * share, reduce<Combine>(wide_steps) * share,
              reduce<Combine>(norms) * share + reduce<Sum>(probes), centre_dot(centre_)};
  }

  int count() const { return count_; }
  const TileSizes& sizes() const { return sizes_; }
  const float* centre() const { return centre_; }

  // Of each row. These repeat the last up to a whole vector, and are undefined past that.
  const float* squared_norms() const { return squared_norms_; }
  template <class Form>
  const float* steps() const {
    return steps_[kPlace<Form>];
  }

  template <class Form>
  const std::uint32_t* words() {
    std::uint32_t* const words = words_[kPlace<Form>];
    if (std::exchange(is_rounded_[kPlace<Form>], true)) return words;
    for (int first = 0; first < count_; first += kLanes) {
      round_lanes<Form, kIsQuery>(width_, features_from(first), load(steps<Form>() + first),
                                  words_from(words, words_for<Form>(width_), first),
                                  kIsQuery ? first_sums_ + first : nullptr);
    }
    return words;
  }

  // Of queries that have been rounded to bytes; see `round_lanes`.
  const std::uint32_t* first_sums(Index run) const { return first_sums_ + run * kTile; }

  // to[r] = scale * (row r - centre) . other
  void dot_with(const float* other, float scale, float* to) const {
    constexpr int kVectors = kTile / kLanes;
    const float* columns[kVectors];
    for (int v = 0; v < kVectors; ++v) {
      columns[v] = from_key(transposed_, width_, v * kLanes < count_ ? v * kLanes : 0).data;
    }
    Vec sums[kVectors] = {};
    for (Index n = 0; n < width_; ++n) {
      FASTERATTN_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        sums[v] = multiply_add(load(columns[v] + n * kPanel), splat(other[n]), sums[v]);
      }
    }
    const float of_centre = centre_dot(other);
    FASTERATTN_UNROLL
    for (int v = 0; v < kVectors; ++v) store(to + v * kLanes, (sums[v] - of_centre) * scale);
  }

 private:
  using Combine = std::conditional_t<kIsQuery, Sum, Max>;
  template <class Form>
  static constexpr int kPlace = std::is_same_v<Form, ByteForm> ? 0 : 1;

  template <class T>
  void find_mean(const KeyRows& rows) {
    const float share = 1 / static_cast<float>(rows.count);
    fill(centre_, width_, 0);
    for (Index j = 0; j < rows.count; ++j) {
      for (Index at = 0; at < width_; at += kLanes) {
        const Vec row = load(rows.row<T>(j) + at, width_ - at);
        store(centre_ + at, multiply_add(row, splat(share), load(centre_ + at)));
      }
    }
  }

  float centre_dot(const float* other) const {
    Vec sum{};
    for (Index at = 0; at < width_; at += kLanes) {
      sum = multiply_add(load(centre_ + at), load(other + at), sum);
    }
    return reduce<Sum>(sum);
  }

  auto features_from(int first) const {
    return [from = from_key(transposed_, width_, first).data, centre = centre_](Index n) {
      return load(from + n * kPanel) - centre[n];
    };
  }

  Index width_ = 0;
  float* centre_ = nullptr;
  std::uint32_t* words_[2] = {};  // by form, as are the other pairs
  std::uint32_t* first_sums_ = nullptr;

  int count_ = 0;
  float* transposed_ = nullptr;
  bool is_rounded_[2] = {};
  alignas(kCacheLine) float steps_[2][kTile], squared_norms_[kTile];
  TileSizes sizes_{};
};

}  // namespace
}  // namespace fasterattn

// For each score of a strip, a 16-bit number that it is certain not to exceed.
//
// Let a query be t (a + f) and a key c + s (b + e), where a and b are the integers, f and e their
// rounding errors, and c the keys' centre. Their dot product is
//
//   q.c + t s (a.b + (a + f).e + f.b)  <=  q.c + t s (a.b + margin)
//
// by Cauchy-Schwarz, with margin = |a + f| |e| + |f| |b| and each length of a key taken at its
// largest. A ceiling is the last term, counted in units of t * (the largest s) * 2^shift.
// `lowest_reaching` allows for the rounding of that count, and of float32 itself.
#pragma once

#include <cmath>

#include "kernel/tile_bits.h"
#include "screen/rounded_tile.h"

namespace fasterattn {
namespace {

constexpr std::int16_t kHidden = -32768;  // in place of a ceiling; every visible key's is above it
constexpr int kTileVectors = kTile / kShortLanes;

class Ceilings {
 public:
  Ceilings(const Problem& problem, Scratch& scratch)
      : problem_(problem),
        words_(words_for<ByteForm>(problem.features())),
        // Two halves in each run; the sums then take 14 bits, which leaves one for the margin.
        shift_(kHalfSumBits + past_highest_bit(2 * ceil_div(words_, kRunWords) - 1) - 14),
        keys_(problem, scratch),
        queries_(problem, scratch),
        columns_(scratch.take<Index>(most_tiles())),
        bits_(scratch.take<TileBits>(most_tiles())),
        shares_(scratch.take<Shorts>(most_tiles() * kTileVectors)),
        batch_(scratch.take<Shorts>(kBatchRows * (most_tiles() + 1) * kTileVectors)) {}

  void find_tiles(const Visibility& visibility, const Block& block) {
    tiles_ = 0;
    walk_tiles(
        problem_, visibility, block, [](const Strip&, Index) {},
        [&](int, const VisibleTile&, const TileBits& bits) {
          if (!(bits_[tiles_].full = bits.full)) bits_[tiles_] = bits;
        },
        [&](Index column) { columns_[tiles_++] = column; });
  }

  Index tiles() const { return tiles_; }
  const Index* columns() const { return columns_; }

  // False if a query or a key of the strip's tiles is not finite, or is of an extreme size.
  bool round(const Strip& strip) {
    keys_.start(strip);
    extent_ = {};
    for (Index tile = 0; tile < tiles_; ++tile) extent_.include(keys_.round(strip, columns_[tile]));
    double centre = 0;
    for (Index n = 0; n < problem_.features(); ++n)
      centre += std::pow(double{keys_.centre()[n]}, 2);
    longest_key_ = std::sqrt(centre) + extent_.step * extent_.norm;
    if (!is_moderate(extent_.step) || !is_moderate(longest_key_)) return false;

    queries_.round(strip, keys_.centre());
    rows_ = strip.rows();
    for (int r = 0; r < round_up(rows_, kRows); ++r) {
      const Extent& query = queries_.extent(r);
      if (!is_moderate(query.step) || !(query.error < kInfinity)) return false;
      const float margin =
          query.norm * extent_.error + query.error * (extent_.norm + extent_.error);
      margins_[r] = static_cast<std::int32_t>(margin * problem_.screen_margin) + 1;
    }
    find_shares();
    batch_first_ = -kBatchRows;
    return true;
  }

  // [tiles(), kTile]. Rows are made a batch at a time, and come in order.
  const Shorts* row(int r) {
    if (r >= batch_first_ + kBatchRows) compute_batch(r / kBatchRows * kBatchRows);
    return row_in_batch(r);
  }

  // In units, for a key of the largest step.
  float margin(int r) const { return static_cast<float>(margins_[r] >> shift_) + kSlack; }

  // A key whose ceiling is below this scores less than `score` in the kernels' own arithmetic.
  int lowest_reaching(int r, float score) const {
    const Extent& query = queries_.extent(r);
    const double unit = double{query.step} * extent_.step * (1 << shift_);
    // n float32 operations err by at most n 2^-24 |q| |k|, in the score and in q.c alike.
    const double rounding = static_cast<double>(problem_.features() + 2) * 0x1p-23 * query.step *
                            query.norm * longest_key_;
    const double least = score / std::abs(problem_.scale) - queries_.dot_with_centre(r) - rounding;
    return static_cast<int>(smaller(larger(least / unit - kSlack, kHidden + 1.0), 32767.0));
  }

 private:
  static constexpr int kRows = 4;  // of a register tile, beside kProductVectors
  // A batch's ceilings should stay in the second-level cache, and still repay reading the keys.
  static constexpr int kBatchRows = 16;
  // In units: under 1 each from the shift, the share's rounding, the product's and the last
  // conversion, and far less from float32's rounding of the steps and lengths.
  static constexpr int kSlack = 4;

  Index most_tiles() const { return ceil_div(problem_.keys(), kTile); }

  // A tile more than the row, so that rows do not share the cache's sets.
  Shorts* row_in_batch(int r) const {
    return batch_ + r % kBatchRows * (tiles_ + 1) * kTileVectors;
  }

  // Each key's step as a share of the largest, in 15 bits.
  void find_shares() const {
    const float to_share = 32767 / extent_.step;
    for (Index tile = 0; tile < tiles_; ++tile) {
      const float* steps = keys_.steps(columns_[tile]);
      const auto shares = [&](int at) {
        return __builtin_convertvector(load(steps + at) * to_share + 0.5f, Integers);
      };
      FASTERATTN_UNROLL
      for (int at = 0; at < kTile; at += kShortLanes) {
        shares_[(tile * kTile + at) / kShortLanes] = narrow(shares(at), shares(at + kLanes));
      }
    }
  }

  void compute_batch(int first) {
    batch_first_ = first;
    const int end = smaller(first + kBatchRows, rows_);
    for (Index tile = 0; tile < tiles_; ++tile) {
      for (int r = first; r < end; r += kRows) compute_in_registers(r, tile);
      for (int r = first; r < end && !bits_[tile].full; ++r) {
        Shorts* const ceilings = row_in_batch(r) + tile * kTileVectors;
        FASTERATTN_UNROLL
        for (int v = 0; v < kTileVectors; ++v) {
          const auto seen = static_cast<LaneBits>(bits_[tile].rows[r] >> v * kShortLanes);
          ceilings[v] = select(seen, ceilings[v], Shorts{} + kHidden);
        }
      }
    }
  }

  // kRows rows of one tile, a panel of keys at a time.
  void compute_in_registers(int first, Index tile) const {
    const Index words = words_, stride = (tiles_ + 1) * kTileVectors;
    const int shift = shift_;
    const std::uint32_t* const queries = queries_.bytes(first);
    const std::uint32_t* keys = keys_.bytes(columns_[tile]);
    const Shorts* shares = shares_ + tile * kTileVectors;
    Shorts* to = row_in_batch(first) + tile * kTileVectors;
    for (int panel = 0; panel < kTile; panel += kPanel, keys += words * kPanel) {
      Integers totals[kRows][kProductVectors];
      for_each_sum([&](int r, int v) { totals[r][v] = Integers{} + margins_[first + r]; });
      for (Index run = 0; run < words; run += kRunWords) {
        Integers sums[kRows][kProductVectors];
        const std::uint32_t* const first_sums = queries_.first_sums(run / kRunWords) + first;
        for_each_sum(
            [&](int r, int v) { sums[r][v] = bit_cast<Integers>(Words{} + first_sums[r]); });
        const Index end = smaller<Index>(run + kRunWords, words) * kPanel;
#pragma GCC unroll 4
        for (Index at = run * kPanel; at < end; at += kPanel) {
          for_each_sum([&](int r, int v) {
            sums[r][v] = add_products(sums[r][v], load_words(keys + at + v * kLanes),
                                      Words{} + queries[at + r]);
          });
        }
        for_each_sum([&](int r, int v) { totals[r][v] += whole_sums(sums[r][v]); });
      }
      for_each_sum([&](int r, int v) {
        if (v % 2) return;
        const Shorts units = narrow(totals[r][v] >> shift, totals[r][v | 1] >> shift);
        to[r * stride + v / 2] = times_share(units, shares[v / 2]);
      });
      to += kPanel / kShortLanes;
      shares += kPanel / kShortLanes;
    }
  }

  template <class Visit>
  static FASTERATTN_INLINE void for_each_sum(const Visit& visit) {
    FASTERATTN_UNROLL
    for (int r = 0; r < kRows; ++r) {
      FASTERATTN_UNROLL
      for (int v = 0; v < kProductVectors; ++v) visit(r, v);
    }
  }

  const Problem& problem_;
  const Index words_;
  const int shift_;
  RoundedKeys keys_;
  RoundedQueries queries_;

  // Of the strip's visible tiles.
  Index tiles_ = 0;
  Index* const columns_;
  TileBits* const bits_;  // only `full` is set in a full one
  Shorts* const shares_;
  Extent extent_;
  double longest_key_ = 0;

  int rows_ = 0, batch_first_ = 0;
  std::int32_t margins_[kTile];
  Shorts* const batch_;
};

}  // namespace
}  // namespace fasterattn

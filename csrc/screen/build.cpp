// One build of the screen. build_plan.py compiles this file for each instruction set that has
// 8-bit products, and names the result with FASTERATTN_BUILD, the only symbol that it exports.
//
// A row's candidates are the keys whose ceilings reach a bar. The bar is a guess at the k-th score,
// a little under the k-th ceiling. Once the candidates have been scored, the true k-th among them
// shows whether the bar was low enough. So a guess affects only the time.
#include "kernel/entry_points.h"
#include "screen/ceilings.h"

namespace fasterattn {
namespace {

// Fewer do not repay rounding the keys.
constexpr Index kLeastRows = 32;

class ByteScreen final : public Screen {
 public:
  ByteScreen(const Problem& problem, const Visibility& visibility)
      : problem_(problem),
        visibility_(visibility),
        ceilings_(problem, scratch_),
        slots_(round_up(kSlotsForEachKept * problem.top_k, kTile) / kShortLanes),
        maxima_(scratch_.take<Shorts>(slots_)) {}

  bool start(const Block& block) override {
    const Strip& strip = block.strips[0];
    if (strip.sequence.queries * problem_.group() < kLeastRows) return false;
    if (!has_interleaved_chains(problem_, strip.sequence)) return false;
    if (strips_to_skip_ > 0) return --strips_to_skip_, false;
    ceilings_.find_tiles(visibility_, block);
    if (!repays_screen(problem_, ceilings_.tiles() * kTile)) return false;
    row_ = -1;
    last_row_ = strip.rows() - 1;
    return ceilings_.round(strip) || give_up();
  }

  Index list_candidates(int r, std::uint32_t* keys) override {
    const Shorts* const ceilings = ceilings_.row(r);
    if (r != row_) {
      row_ = r;
      const float margin = ceilings_.margin(r);
      kth_ceiling_ = below_kth(ceilings, static_cast<int>(margin * gap_ / 8) + 1);
      bar_ = larger(kth_ceiling_ - static_cast<int>(margin * gap_), kHidden + 1);
    }
    const bool are_many = problem_.top_k > 2 * ceilings_.tiles();
    const Index count = are_many ? collect<true>(ceilings, keys) : collect<false>(ceilings, keys);
    if (count * kLeastKeysForEachListed > ceilings_.tiles() * kTile) return give_up(), -1;
    if (r == last_row_) patience_ = 0;
    return count;
  }

  bool proves(float threshold) override {
    if (bar_ == kHidden + 1) return true;
    const int needed = ceilings_.lowest_reaching(row_, threshold);
    // The next guess allows for a little more than the widest recent gap.
    constexpr float kAllowance = 1.15f, kForgetting = 0.97f, kLeastGap = 0.01f;
    const float gap = static_cast<float>(kth_ceiling_ - needed) / ceilings_.margin(row_);
    gap_ = larger(larger(smaller(gap, 2.0f) * kAllowance, gap_ * kForgetting), kLeastGap);
    return std::exchange(bar_, smaller(bar_, needed)) <= needed;
  }

 private:
  // With this many, about 1.1 k keys reach the k-th largest of the slots' maxima.
  static constexpr Index kSlotsForEachKept = 5;

  // Inputs that defeat the screen on one strip tend to on the next, so it waits ever longer.
  bool give_up() {
    constexpr int kMostSkipped = 16;
    strips_to_skip_ = patience_;
    patience_ = smaller(2 * patience_ + 1, kMostSkipped);
    return false;
  }

  // A number that at least k ceilings reach, or all that are visible.
  int below_kth(const Shorts* ceilings, int precision) const {
    const Index length = ceilings_.tiles() * kTileVectors;
    Shorts least = Shorts{} + 32767, most = Shorts{} + kHidden;
    for (Index slot = 0; slot < slots_; slot += kTileVectors) {
      Shorts maxima[kTileVectors];
      FASTERATTN_UNROLL
      for (int v = 0; v < kTileVectors; ++v) maxima[v] = Shorts{} + kHidden;
      for (Index at = slot; at < length; at += slots_) {
        FASTERATTN_UNROLL
        for (int v = 0; v < kTileVectors; ++v) maxima[v] = larger(maxima[v], ceilings[at + v]);
      }
      FASTERATTN_UNROLL
      for (int v = 0; v < kTileVectors; ++v) {
        maxima_[slot + v] = maxima[v];
        least = smaller(least, maxima[v]);
        most = larger(most, maxima[v]);
      }
    }
    int low = larger(~reduce_shorts<Max>(~least), kHidden + 1);
    // Three pivots a round, with no branch on the counts.
    for (int width = reduce_shorts<Max>(most) + 1 - low; width > precision;) {
      width = (width + 3) / 4;
      Shorts below[3], counts[3] = {};
      FASTERATTN_UNROLL
      for (int n = 0; n < 3; ++n) {
        below[n] = Shorts{} + static_cast<std::int16_t>(smaller(low + (n + 1) * width - 1, 32767));
      }
      for (Index slot = 0; slot < slots_; ++slot) {
        const Shorts maxima = maxima_[slot];
        FASTERATTN_UNROLL
        for (int n = 0; n < 3; ++n) counts[n] = maxima > below[n] ? counts[n] + 1 : counts[n];
      }
      FASTERATTN_UNROLL
      for (int n = 0; n < 3; ++n) low += width * (reduce_shorts<Sum>(counts[n]) >= problem_.top_k);
    }
    return low;
  }

  template <class Combine>
  static FASTERATTN_INLINE int reduce_shorts(Shorts x) {
    const auto high = [](Words pairs) {
      return __builtin_convertvector(bit_cast<Integers>(pairs) >> 16, Vec);
    };
    const Words pairs = bit_cast<Words>(x);
    return static_cast<int>(reduce<Combine>(Combine{}(high(pairs), high(pairs << 16))));
  }

  // Neither way has a branch that is hard to predict.
  template <bool kAreMany>
  Index collect(const Shorts* ceilings, std::uint32_t* const keys) const {
    const Shorts bar = Shorts{} + static_cast<std::int16_t>(bar_);
    const Index tiles = ceilings_.tiles(), *const columns = ceilings_.columns();
    std::uint32_t* end = keys;
    for (Index tile = 0; tile < tiles; ++tile) {
      std::uint64_t chosen = reaching(ceilings + tile * kTileVectors, bar);
      const auto first_key = static_cast<std::uint32_t>(columns[tile] * kTile);
      if constexpr (kAreMany) {
        end += store_set_bits(end, chosen, first_key);
      } else {
        std::uint32_t* to = std::exchange(end, end + count_bits(chosen));
        do {
          FASTERATTN_UNROLL
          for (int n = 0; n < 4; ++n, chosen &= chosen - 1) {
            *to++ = first_key + lowest_bit(chosen | std::uint64_t{1} << 63);
          }
        } while (chosen);
      }
    }
    return end - keys;
  }

  const Problem& problem_;
  const Visibility& visibility_;
  Scratch scratch_;
  Ceilings ceilings_;
  const Index slots_;  // in vectors; a row's j-th ceiling falls in slot j modulo their number
  Shorts* const maxima_;

  int row_ = -1, last_row_ = 0, kth_ceiling_ = 0, bar_ = 0;
  float gap_ = 1;  // expected from the k-th ceiling down to the k-th score, in margins
  int patience_ = 0, strips_to_skip_ = 0;
};

std::unique_ptr<Screen> make_screen(const Problem& problem, const Visibility& visibility) {
  constexpr Index kMostKept = 1 << 14;  // so that a lane's count fits 16 bits
  const bool may_pay =
      repays_screen(problem, problem.keys()) && problem.queries() * problem.group() >= kLeastRows;
  const bool fits = problem.top_k <= kMostKept && is_moderate(std::abs(problem.scale));
  if (!(may_pay && fits && problem.screen_margin < kInfinity)) return nullptr;
  return std::make_unique<ByteScreen>(problem, visibility);
}

}  // namespace

extern const MakeScreen FASTERATTN_BUILD;
const MakeScreen FASTERATTN_BUILD = make_screen;

}  // namespace fasterattn

// Which blocks make up each thread's tasks.
#pragma once

#include "plan/strips.h"
#include "runtime/scratch.h"

namespace fasterattn {

// The largest block that a kernel's scratch holds.
struct BlockShape {
  int strips;
  int rows;                       // of one strip
  bool holds_whole_rows = false;  // of scores, so that long sequences get fewer: see `whole_rows`
};

// The rows of a strip that holds all its scores. Fewer repay transposing the keys less well, but
// bound each thread's scratch.
constexpr Index kMostScores = 2 << 20;
constexpr int kFewestWholeRows = 8;
int whole_rows(Index keys);

// What a pass lets its schedule do if each key head has one strip, as in decoding.
enum class Freedom {
  kNone,
  // Many keys become several consecutive tasks, with the same strips and their own columns.
  kSplitKeys,
  // Where a token's heads lie side by side, a block also takes several key heads. One alone would
  // read a slice of every page of memory. This changes no bit of a result.
  kSplitKeysAndMixHeads,
};

// Each task is one block, and owns that block's rows of the output.
class ForwardSchedule {
 public:
  ForwardSchedule(const Problem& problem, BlockShape limit, Freedom freedom);

  Index tasks() const { return tasks_; }
  BlockShape shape() const { return shape_; }
  void describe(Index task, Block& block) const;

  // If so, there is one strip for each sequence and key head, and `pieces_of` gives its tasks.
  bool splits_keys() const { return splits_keys_; }
  struct Pieces {
    Index first_task, count;
    int strip;  // of each task's block
  };
  Pieces pieces_of(Index sequence, Index key_head) const;

 private:
  // How a sequence is cut up for each key head.
  struct Cut {
    Strips strips;
    Index blocks, pieces, piece_columns;
  };
  Cut cut(Index queries, Index keys) const;
  Cut cut_of(Index sequence) const;
  int heads_to_mix() const;

  const Problem& problem_;
  BlockShape shape_;
  BlockShape limit_;
  bool may_split_keys_;
  Cut common_cut_;  // of every sequence, unless their lengths differ
  int heads_each_;  // key heads in a block
  Index head_runs_;
  Index tasks_ = 0;
  bool splits_keys_ = false;
  Scratch scratch_;
  Index* first_tasks_ = nullptr;  // of each sequence, if their lengths differ
};

// A tile adds to the gradients of its queries and of its keys, so two threads must share neither.
// Work that shares nothing forms a unit. If units are too few, each is cut into P x P cells by
// strip % P and column % P, and round r runs the cells (t, t + r). No gradient is copied, locked or
// recomputed, and the order of every sum is fixed by the thread count.
class BackwardSchedule {
 public:
  BackwardSchedule(const Problem& problem, const View& bias_grad, BlockShape limit);

  Index rounds() const { return parts_; }
  Index tasks() const { return sequence_units_ * head_units_ * parts_; }
  BlockShape shape() const { return shape_; }

  template <class Visit>
  void for_each_block(Index round, Index task, const Visit& visit) const {
    const Index part = task % parts_, unit = task / parts_;
    Block block;
    for (Index n = unit / head_units_; n < sequence_count(problem_); n += sequence_units_) {
      const Sequence sequence = sequence_at(problem_, order_ ? order_[n] : n);
      const Strips strips(problem_, sequence.queries, kTile);
      block.columns = {(part + round) % parts_, sequence.columns(), parts_};
      for (Index head = unit % head_units_; head < problem_.key_heads(); head += head_units_) {
        for (Index index = part; index < strips.count();) {
          for (block.count = 0; block.count < shape_.strips && index < strips.count();
               index += parts_) {
            block.strips[block.count++] = strips.at(sequence, head, index);
          }
          visit(block);
        }
      }
    }
  }

 private:
  // Sorts a packed batch by falling cost, and returns its total in units of the dearest sequence.
  double order_by_cost();

  const Problem& problem_;
  BlockShape shape_;
  Index sequence_units_, head_units_, parts_ = 1;
  Scratch scratch_;
  Index* order_ = nullptr;
};

// Threads worth waking for the problem: a tiny one is done before a second thread would start.
int useful_threads(const Problem& problem);

}  // namespace fasterattn

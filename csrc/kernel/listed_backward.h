// The backward pass over lists of keys: the indices, or those that top-k saved. Its work follows
// their number, and the formulas are those of backward.h.
//
// The rows that share a key head are taken a segment at a time. First each row recomputes its
// softmax, sums dQ, and leaves W and dS for each of its keys as entries. Then the entries are
// sorted by key, and each key sums its dK and dV. No two threads write one place, and the order
// of every sum is fixed by the thread count.
#pragma once

#include <optional>

#include "kernel/dropout.h"
#include "kernel/listed_keys.h"
#include "kernel/scores.h"
#include "kernel/softmax.h"
#include "plan/schedule.h"
#include "runtime/parallel.h"

namespace fasterattn {
namespace {

// Consecutive rows of one sequence and key head, counted head by head, and their entries.
struct Segment {
  const Problem& problem;
  const Results& results;
  const Gradients& gradients;
  Scratch scratch{};
  const Index most_keys = problem.index_block_size ? IndexReader::most_keys(problem)
                                                   : SavedKeys::room(results.statistics);
  const Index most_rows = rows_that_fit();
  // Row n's entries start at n * stride.
  const Index stride = round_up(most_keys, kLanes);
  const Matrix queries = take_matrix(scratch, most_rows, problem.features());
  const Matrix output_grads = take_matrix(scratch, most_rows, problem.value_features());
  Index* const counts = scratch.take<Index>(most_rows);
  std::uint32_t* const keys = take_entries<std::uint32_t>();
  Real *const weights = take_entries<Real>(), *const dot_grads = take_entries<Real>();
  // Differs from `dot_grads` by the softcap's derivative.
  Real* const score_grads = problem.softcap != 0 ? take_entries<Real>() : dot_grads;

  struct Place {
    std::uint32_t row, entry;
  };
  Place* const by_key = take_entries<Place>();
  std::uint32_t* const key_starts = scratch.take<std::uint32_t>(problem.keys() + 2);

  Sequence sequence{};
  Index key_head = 0, first_row = 0, rows = 0;

  // The n-th row, as a strip.
  Strip row(Index n) const {
    Index head = first_row + n;
    const Index own_row = pop_digit(head, sequence.queries);
    return {sequence, key_head, key_head * problem.group() + head, own_row, 1, 1};
  }

  // A counting sort, which keeps each key's rows in order.
  void sort_by_key() const {
    std::memset(key_starts, 0, (sequence.keys + 2) * sizeof(*key_starts));
    for (Index n = 0; n < rows; ++n) {
      for (Index at = n * stride, end = at + counts[n]; at < end; ++at) ++key_starts[keys[at] + 2];
    }
    for (Index key = 2; key < sequence.keys + 2; ++key) key_starts[key] += key_starts[key - 1];
    for (Index n = 0; n < rows; ++n) {
      for (Index at = n * stride, end = at + counts[n]; at < end; ++at) {
        by_key[key_starts[keys[at] + 1]++] = {static_cast<std::uint32_t>(n),
                                              static_cast<std::uint32_t>(at)};
      }
    }
  }

  template <class T>
  T* take_entries() {
    return scratch.take<T>(most_rows * stride);
  }

  // Enough for a key to have several entries, and few enough for rows and entries to stay cached.
  Index rows_that_fit() const {
    constexpr Index kRows = 1024, kEntries = 1 << 17;
    const Index fitting = larger<Index>(kEntries / larger<Index>(most_keys, 1), problem.threads);
    return smaller(smaller(fitting, kRows), problem.queries() * problem.group());
  }
};

// Each task is one row.
class RowGradients {
 public:
  explicit RowGradients(const Segment& segment) : segment_(segment) {
    if (problem_.index_block_size) reader_.emplace(problem_, scratch_);
  }

  void operator()(Index n) {
    const Strip strip = segment_.row(n);
    const Index head = strip.first_head, row = strip.first_row;
    load_strip(problem_.query, strip, {segment_.queries[n], 0});
    load_strip(gradients_.output, strip, {segment_.output_grads[n], 0});
    score_kept_keys(strip, segment_.queries[n]);
    if ((segment_.counts[n] = list_.count) == 0) return;

    const Index first = n * segment_.stride;
    const KeyRows keys = key_rows(problem_.key, strip, 0, strip.sequence.keys);
    const KeyRows values = key_rows(problem_.value, strip, 0, strip.sequence.keys);
    with_operand_type(keys.dtype, [&](auto element) {
      using Element = decltype(element);
      pad_keys(list_.keys, list_.count);
      gathered_dots<Element>(segment_.output_grads[n], list_.keys, list_.count, values, 1,
                             segment_.score_grads + first);
      differentiate_softmax(strip, first);
      gathered_sum<Element>(segment_.dot_grads + first, list_.keys, list_.count, keys, sum_);
    });
    add_row(sum_, static_cast<Real>(problem_.scale), keys.width,
            query_row<Real>(gradients_.query, strip, head, row));
  }

 private:
  // A row whose keys were not saved gets none here, and is left to the tiles.
  void score_kept_keys(const Strip& strip, const Real* query) {
    const Sequence& sequence = strip.sequence;
    const Index head = strip.first_head, row = strip.first_row;
    const View& statistics = segment_.results.statistics;
    const auto score = [&] {
      score_list(problem_, strip, head, row, query, list_.keys, list_.count, list_.scores,
                 softcap_derivative_);
    };
    if (reader_) {
      reader_->read(sequence, head, row, false, list_);
    } else {
      SavedKeys(statistics, sequence, head, row).read(sequence, list_);
    }
    score();
    if (!reader_ || !problem_.top_k) return;
    // The forward pass scored these with the same routine.
    list_.keep_from(*statistics.at<Real>(sequence.batch, head, kThreshold, row));
    if (softcap_derivative_) score();
  }

  // Turns dO . V into the entries that start at `first`. With the whole row at hand, delta is
  // summed from the very weights that it is subtracted under.
  void differentiate_softmax(const Strip& strip, Index first) {
    const Index head = strip.first_head, row = strip.first_row, count = list_.count;
    Real* const grads = segment_.score_grads + first;
    const Real to_weight =
        finish_row(problem_, {}, strip, head, row, exponentiate_row(list_.scores, count, kLowest));
    const Real keep_scale = Dropout::keep_scale(problem_);
    dropout_.start(problem_, strip);
    Vec delta{};
    for (Index at = 0; at < count; at += kLanes) {
      const Words keys = load_words(list_.keys + at);
      const Vec weight = load(list_.scores + at) * to_weight;
      Vec factor = splat(keep_scale);
      if (problem_.dropout_p != 0) factor = dropout_.keeps(0, keys) ? factor : Vec{};
      const Vec weight_grad = weight == 0 ? Vec{} : load(grads + at) * factor;
      delta = multiply_add(weight, weight_grad, delta);
      store(grads + at, weight_grad);
      store(segment_.weights + first + at, weight * factor);
      store_words(segment_.keys + first + at, keys);
    }
    const Real mean = reduce<Sum>(delta);
    const Real lse_grad = gradients_.lse ? *query_row<Real>(gradients_.lse, strip, head, row) : 0;
    for (Index at = 0; at < count; at += kLanes) {
      const Vec grad = load(list_.scores + at) * to_weight * (load(grads + at) - mean + lse_grad);
      store(grads + at, grad);
      if (softcap_derivative_) {
        store(segment_.dot_grads + first + at, grad * load(softcap_derivative_ + at));
      }
    }
  }

  const Segment& segment_;
  const Problem& problem_ = segment_.problem;
  const Gradients& gradients_ = segment_.gradients;
  Scratch scratch_;
  std::optional<IndexReader> reader_;
  KeyList list_{scratch_, segment_.most_keys};
  Real* const softcap_derivative_ =
      problem_.softcap != 0 ? scratch_.take<Real>(segment_.stride) : nullptr;
  Real* const sum_ = take_matrix(scratch_, 1, problem_.features()).data;
  Dropout dropout_;
};

// Each task is one key.
class KeyGradients {
 public:
  explicit KeyGradients(const Segment& segment) : segment_(segment) {}

  void operator()(Index key) {
    const Segment::Place* const places = segment_.by_key + segment_.key_starts[key];
    const Index count = segment_.key_starts[key + 1] - segment_.key_starts[key];
    if (count == 0) return;
    for (Index n = 0; n < count; ++n) {
      rows_[n] = places[n].row;
      weights_[n] = segment_.weights[places[n].entry];
      dot_grads_[n] = segment_.dot_grads[places[n].entry];
    }
    const Sequence& sequence = segment_.sequence;
    const auto add = [&](const Real* factors, Matrix rows, Real scale, const View& grad) {
      gathered_sum<Real>(factors, rows_, count, as_key_rows(rows, segment_.rows, grad.size[3]),
                         sum_);
      add_row(sum_, scale, grad.size[3],
              grad.at<Real>(sequence.batch, segment_.key_head, sequence.key_start + key));
    };
    add(dot_grads_, segment_.queries, static_cast<Real>(problem_.scale), gradients_.key);
    add(weights_, segment_.output_grads, 1, gradients_.value);
    if (gradients_.bias) add_bias_grads(key, places, count);
  }

 private:
  // Rows that share an element are neighbours, and are summed apart first, in a wider type.
  void add_bias_grads(Index key, const Segment::Place* places, Index count) const {
    const View& bias = gradients_.bias;
    const auto element = [&](Index n) {
      const Strip strip = segment_.row(places[n].row);
      return bias.at<Real>(strip.sequence.batch % bias.size[0], strip.first_head, strip.first_row,
                           key);
    };
    for (Index n = 0; n < count;) {
      Real* const to = element(n);
      double sum = *to;
      for (; n < count && element(n) == to; ++n) sum += segment_.score_grads[places[n].entry];
      *to = static_cast<Real>(sum);
    }
  }

  const Segment& segment_;
  const Problem& problem_ = segment_.problem;
  const Gradients& gradients_ = segment_.gradients;
  Scratch scratch_;
  std::uint32_t* const rows_ = scratch_.take<std::uint32_t>(segment_.most_rows);
  Real* const weights_ = scratch_.take<Real>(segment_.most_rows);
  Real* const dot_grads_ = scratch_.take<Real>(segment_.most_rows);
  Real* const sum_ =
      take_matrix(scratch_, 1, larger(problem_.features(), problem_.value_features())).data;
};

// Each task is one sequence and key head, on `threads` threads.
class ListedBackwardWorker {
 public:
  ListedBackwardWorker(const Problem& problem, const Results& results, const Gradients& gradients,
                       int threads)
      : segment_{problem, results, gradients}, threads_(threads) {}

  void operator()(Index task) {
    const Problem& problem = segment_.problem;
    segment_.key_head = pop_digit(task, problem.key_heads());
    segment_.sequence = sequence_at(problem, task);
    const Index rows = segment_.sequence.queries * problem.group();
    for (segment_.first_row = 0; segment_.first_row < rows; segment_.first_row += segment_.rows) {
      segment_.rows = smaller(segment_.most_rows, rows - segment_.first_row);
      run_tasks(threads_, segment_.rows, [&] { return RowGradients(segment_); });
      segment_.sort_by_key();
      run_tasks(threads_, segment_.sequence.keys, [&] { return KeyGradients(segment_); });
    }
  }

 private:
  Segment segment_;
  const int threads_;
};

inline void listed_backward(const Problem& problem, const Results& results,
                            const Gradients& gradients) {
  const int threads = useful_threads(problem);
  const Index tasks = sequence_count(problem) * problem.key_heads();
  // Threads take whole tasks if those divide well enough, and share no bias gradient.
  const bool divide = tasks >= 4 * threads || (tasks % threads == 0 && !problem.query_starts);
  const bool apart = divide && !gradients.bias;
  run_tasks(apart ? threads : 1, tasks,
            [&] { return ListedBackwardWorker(problem, results, gradients, apart ? 1 : threads); });
}

}  // namespace
}  // namespace fasterattn

// How the queries are cut up: sequences into strips of rows, and strips into blocks.
#pragma once

#include "problem.h"

namespace fasterattn {

// With this few query rows for each key, scores are plain dot products. With more, it pays to
// transpose the keys first.
constexpr Index kFewRows = 8;
// Strips that share one packed copy of each key tile, at most; the packing then costs under 1%.
constexpr int kMostStrips = 8;

// Removes the last digit, in base `base`, from a task's or strip's number. Most bases are 1, and a
// dozen 64-bit divisions would take as long as a small task.
inline Index pop_digit(Index& number, Index base) {
  if (base == 1) return 0;
  const Index digit = number % base;
  number /= base;
  return digit;
}

// One batch entry, or one sequence of a packed batch. Rows and columns count from its starts.
struct Sequence {
  Index index;
  Index batch, query_start, queries;
  Index key_batch, key_start, keys;
  Index query_offset;

  Index columns() const { return ceil_div(keys, kTile); }
  int keys_in(Index column) const {
    const Index rest = keys - column * kTile;
    return rest < kTile ? static_cast<int>(rest) : kTile;
  }
};

Index sequence_count(const Problem& problem);
Sequence sequence_at(const Problem& problem, Index index);
bool has_few_rows(const Problem& problem, const Sequence& sequence);

// At most kTile query rows from one row of tiles, all reading the same keys. If the sequence is
// short, a strip holds its rows for several heads of a group.
struct Strip {
  Sequence sequence;
  Index key_head;
  Index first_head, first_row;
  int heads, rows_per_head;

  int rows() const { return heads * rows_per_head; }

  // Calls `visit(r, head, row)` for the strip's r-th row.
  template <class Visit>
  void for_each_row(const Visit& visit) const {
    for (int h = 0, r = 0; h < heads; ++h) {
      for (int i = 0; i < rows_per_head; ++i, ++r) visit(r, first_head + h, first_row + i);
    }
  }
};

// The numbered strips of one sequence and key head. They depend on the shapes of that sequence
// alone, and so do the bits of the output.
class Strips {
 public:
  // `most_rows` divides kTile.
  Strips(const Problem& problem, Index queries, int most_rows);

  Index count() const { return count_; }
  Strip at(const Sequence& sequence, Index key_head, Index index) const;

 private:
  Index group_, most_rows_, heads_each_, head_chunks_, count_;
};

// The columns of tiles first, first + step, ... before end.
struct Columns {
  Index first, end, step;
};

// Those that the window, or causality, leaves the strip.
Columns window_columns(const Problem& problem, const Strip& strip);

// Strips of one sequence that visit the key tiles together. See `Freedom` for their key heads.
struct Block {
  Strip strips[kMostStrips];
  int count;
  Columns columns;
};

}  // namespace fasterattn

// Finds each sequence's keys in a KV cache, so that the kernels can read them where they are.
#pragma once

#include "runtime/scratch.h"

namespace fasterattn {

// From `page_table` and `key_ranges`, sets `cached_keys`, the `row_offsets` of the key and the
// value if sequences span pages, and their length, to that of the longest sequence. Throws if a
// range, or a page that it covers, lies outside the cache.
void locate_cached_keys(Problem& problem, Scratch& scratch);

}  // namespace fasterattn

// On a CPU, a pack can hold several short rows end to end, so that memory is read in order and
// vectors are full. These functions convert between such a pack and one with an element per row.
#pragma once

#include "pack.h"

// Spare elements at the end of a pack, because the last row is read and written in whole vectors.
#define ROW_SLACK 16

struct Rows {
  uint first;  // the first row's index in a pack that has an element per row
  uint count;
  uint length;
  Span span;  // covers the elements of all the rows
};

// Takes as many rows as fit in a pack, starting at row `first` of `rows`. That span counts rows,
// not elements.
INLINE Rows rows_from(uint first, Span rows, uint length) {
  const uint count = min(uint(PACK_SIZE - ROW_SLACK) / length, rows.count - first);
  const Span span = {(rows.offset + first) * length, count * length, 1, PACK_SIZE, rows.streams};
  return Rows{first, count, length, span};
}

INLINE void sum_rows(thread Pack& sums, thread const Pack& pack, Rows rows) {
  compat::sum_rows(sums.element + rows.first, pack.element, rows.count, rows.length);
}

// Ignores NaN.
INLINE void max_rows(thread Pack& maxima, thread const Pack& pack, Rows rows, real at_least) {
  compat::max_rows(maxima.element + rows.first, pack.element, rows.count, rows.length, at_least);
}

// Repeats each row's value along the row.
INLINE void fill_rows(thread Pack& pack, thread const Pack& values, Rows rows) {
  compat::fill_rows(pack.element, values.element + rows.first, rows.count, rows.length);
}

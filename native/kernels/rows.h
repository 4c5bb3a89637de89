// A wide pack can hold several short rows, end to end, so that no lane is idle and memory is read
// in order. These move numbers between such a pack and one with a lane for each row.
#pragma once

#include "pack.h"

// Lanes that a pack keeps spare, since the last row is read and written in whole vectors.
#define ROW_SLACK 16

struct Rows {
  uint first;  // the first row's lane, in a pack with one for each row
  uint count;
  uint length;
  Span span;  // of their elements
};

// As many rows as fit in a pack, from lane `first` of `rows`, a span that counts in rows.
INLINE Rows rows_from(uint first, Span rows, uint length) {
  const uint count = min(uint(WIDTH - ROW_SLACK) / length, rows.count - first);
  const Span span = {(rows.offset + first) * length, count * length, 1, WIDTH, rows.streams};
  return Rows{first, count, length, span};
}

INLINE void sum_rows(thread Pack& sums, thread const Pack& pack, Rows rows) {
#if LAYOUT == SOLO
  compat::sum_rows(sums.lane + rows.first, pack.lane, rows.count, rows.length);
#else
  for (uint r = 0; r < rows.count; ++r) sums.lane[rows.first + r] = 0;
  EACH_LANE (i, rows.span) sums.lane[rows.first + i / rows.length] += pack.lane[i];
#endif
}

// NaN lanes are passed over.
INLINE void max_rows(thread Pack& maxima, thread const Pack& pack, Rows rows, real at_least) {
#if LAYOUT == SOLO
  compat::max_rows(maxima.lane + rows.first, pack.lane, rows.count, rows.length, at_least);
#else
  for (uint r = 0; r < rows.count; ++r) maxima.lane[rows.first + r] = at_least;
  EACH_LANE (i, rows.span) {
    thread real& maximum = maxima.lane[rows.first + i / rows.length];
    maximum = fmax(maximum, pack.lane[i]);
  }
#endif
}

INLINE void fill_rows(thread Pack& pack, thread const Pack& values, Rows rows) {
#if LAYOUT == SOLO
  compat::fill_rows(pack.lane, values.lane + rows.first, rows.count, rows.length);
#else
  EACH_LANE (i, rows.span) pack.lane[i] = values.lane[rows.first + i / rows.length];
#endif
}

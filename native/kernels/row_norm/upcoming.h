// A CPU that loads a row and then works on it leaves its memory idle half the time. So the loops
// that work on one row fetch a later one, a little for each cache line that they cover.
#pragma once

#include "../lib/storage.h"

#define LINE_ELEMENTS 16

// How far an array has been fetched, in bytes, and how much further each line takes that.
struct Upcoming {
  device const uchar* data;
  ulong fetched;
  ulong pace;
};

// For that many loops, which between them fetch as many elements as each covers.
INLINE Upcoming upcoming(Source from, uint loops) {
  return Upcoming{from.data, 0, (LINE_ELEMENTS * bytes_of(from.dtype) + loops - 1) / loops};
}

#if LAYOUT == SOLO
INLINE bool fetch(thread Upcoming& next) {
  compat::prefetch(next.data, next.fetched, 1);
  next.fetched += next.pace;
  return true;
}

// Like EACH_ELEMENT, but it runs on to the end of a line, so the body may touch only packs. GCC
// would unroll the inner loop before it could vectorise it.
// clang-format off
#define EACH_ELEMENT_FETCHING(i, span, next)                                                      \
  for (ulong line_ = 0, count_ = (span).count; line_ < count_ && fetch(next); line_ += LINE_ELEMENTS) \
    _Pragma("GCC unroll 4")                                                                       \
    for (ulong n_ = 0, i = line_; n_ < LINE_ELEMENTS; ++n_, ++i)
// clang-format on
#else
#define EACH_ELEMENT_FETCHING(i, span, next) EACH_ELEMENT (i, ((void)(next), span))
#endif

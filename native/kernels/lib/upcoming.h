// A CPU that loads a row and then works on it leaves its memory idle half the time. So the loops
// that work on one row fetch a later one, a little for each cache line that they cover.
#pragma once

#include "storage.h"

// How far an array has been fetched, in bytes, and how much further each line takes that.
struct Upcoming {
  device const uchar* data;
  ulong fetched;
  ulong pace;
};

#if LAYOUT == SOLO
// For that many loops, which between them fetch as many elements as each covers.
INLINE Upcoming upcoming(Source from, uint loops) {
  return Upcoming{from.data, 0, (LINE_ELEMENTS * bytes_of(from.dtype) + loops - 1) / loops};
}

INLINE bool fetch(thread Upcoming& next) {
  compat::prefetch(next.data, next.fetched, 1);
  next.fetched += next.pace;
  return true;
}

// No element of a line depends on another. GCC would unroll the loop before it could vectorise it.
#ifdef __clang__
#define AS_VECTORS _Pragma("clang loop vectorize(assume_safety) unroll(disable)")
#else
#define AS_VECTORS _Pragma("GCC ivdep") _Pragma("GCC unroll 4")
#endif

// Like EACH_ELEMENT, but it runs on to the end of a line, so the body may touch only packs.
// clang-format off
#define EACH_ELEMENT_FETCHING(i, span, next)                                  \
  for (ulong line_ = 0, count_ = (span).count; line_ < count_ && fetch(next); \
       line_ += LINE_ELEMENTS)                                                \
    AS_VECTORS                                                                \
    for (ulong n_ = 0, i = line_; n_ < LINE_ELEMENTS; ++n_, ++i)
// clang-format on
#else
INLINE Upcoming upcoming(Source from, uint) { return Upcoming{from.data, 0, 0}; }

#define EACH_ELEMENT_FETCHING(i, span, next) EACH_ELEMENT (i, ((void)(next), span))
#endif

// For one loop over a span that `load` has read: what the next load would otherwise wait to fetch.
INLINE Upcoming upcoming_after(Source from, Span span) {
  Upcoming next = upcoming(from, 1);
  next.fetched = (span.offset + 2 * span.ahead) * bytes_of(from.dtype);
  return next;
}

// For a load that leaves the fetching to the loop after it.
INLINE Span without_prefetch(Span span) {
  span.ahead = 0;
  return span;
}

// For one loop over a span that `borrow_step` gave, or that was loaded without prefetch.
INLINE Upcoming upcoming_step(Source from, Span span) {
  Upcoming next = upcoming(from, 1);
  next.fetched = (span.offset + span.ahead) * bytes_of(from.dtype);
  return next;
}

struct BothUpcoming {
  Upcoming first;
  Upcoming second;
};

// A step's elements, for a CPU that has not loaded them, and that fetches ahead as it works on
// them. A GPU has them in the pack already.
#if LAYOUT == SOLO
INLINE bool fetch(thread BothUpcoming& next) { return fetch(next.first) && fetch(next.second); }

INLINE thread const Pack& borrow_step(thread Pack& spare, Source from, Span span) {
  return borrow(spare, from, without_prefetch(span));
}
#else
INLINE thread const Pack& borrow_step(thread Pack& loaded, Source, Span) { return loaded; }
#endif

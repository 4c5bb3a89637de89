// Software prefetching for CPUs. A CPU that loads a row and then computes on it leaves the memory
// bus idle half the time. So the loops that compute on one row also prefetch a later one, a few
// bytes for each cache line that they process. On a GPU, everything here does nothing.
#pragma once

#include "storage.h"

struct Prefetcher {
  device const uchar* data;
  ulong fetched;  // the byte offset that has been prefetched so far
  ulong pace;     // the bytes to advance for each cache line that a loop processes
};

#if LAYOUT == SOLO
// The prefetching is divided between `loops` loops over the same elements.
INLINE Prefetcher prefetcher_for(Source from, uint loops) {
  return Prefetcher{from.data, 0, (LINE_ELEMENTS * bytes_of(from.dtype) + loops - 1) / loops};
}

INLINE bool fetch(thread Prefetcher& next) {
  compat::prefetch(next.data, next.fetched, 1);
  next.fetched += next.pace;
  return true;
}

// Tells the compiler that the elements of a line are independent. Otherwise GCC would unroll the
// loop before it could vectorise it.
#ifdef __clang__
#define AS_VECTORS _Pragma("clang loop vectorize(assume_safety) unroll(disable)")
#else
#define AS_VECTORS _Pragma("GCC ivdep") _Pragma("GCC unroll 4")
#endif

// Like EACH_ELEMENT, but prefetches as it goes. It runs past the span to the end of the cache line,
// so the body may access only packs.
// clang-format off
#define EACH_ELEMENT_FETCHING(i, span, next)                                  \
  for (ulong line_ = 0, count_ = (span).count; line_ < count_ && fetch(next); \
       line_ += LINE_ELEMENTS)                                                \
    AS_VECTORS                                                                \
    for (ulong n_ = 0, i = line_; n_ < LINE_ELEMENTS; ++n_, ++i)
// clang-format on
#else
INLINE Prefetcher prefetcher_for(Source from, uint) { return Prefetcher{from.data, 0, 0}; }

#define EACH_ELEMENT_FETCHING(i, span, next) EACH_ELEMENT (i, ((void)(next), span))
#endif

// For one loop over a span that `load` has read. `load` has prefetched the next step already, so
// this prefetches the step after that.
INLINE Prefetcher prefetcher_after_load(Source from, Span span) {
  Prefetcher next = prefetcher_for(from, 1);
  next.fetched = (span.offset + 2 * span.ahead) * bytes_of(from.dtype);
  return next;
}

// For a load that leaves the prefetching to the loop after it.
INLINE Span without_prefetch(Span span) {
  span.ahead = 0;
  return span;
}

// For one loop over a span that came from `borrow_step`, or that was loaded `without_prefetch`.
INLINE Prefetcher prefetcher_for_step(Source from, Span span) {
  Prefetcher next = prefetcher_for(from, 1);
  next.fetched = (span.offset + span.ahead) * bytes_of(from.dtype);
  return next;
}

struct PrefetcherPair {
  Prefetcher first;
  Prefetcher second;
};

// `borrow_step` returns a step's elements. A GPU has already loaded them into the pack. A CPU has
// not: it uses them in place if it can, and leaves the prefetching to the loop that follows.
#if LAYOUT == SOLO
INLINE bool fetch(thread PrefetcherPair& next) { return fetch(next.first) && fetch(next.second); }

INLINE thread const Pack& borrow_step(thread Pack& spare, Source from, Span span) {
  return borrow(spare, from, without_prefetch(span));
}
#else
INLINE thread const Pack& borrow_step(thread Pack& loaded, Source, Span) { return loaded; }
#endif

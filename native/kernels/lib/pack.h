// Packs and spans, which all the kernels are written in. A pack is the elements that one thread
// holds at a time, and a span says where they are in memory. docs/writing-kernels.md has pictures
// and a glossary.
//
// A launch defines REAL (the type of all arithmetic), PACK_SIZE (the most elements in a pack) and
// LAYOUT (which elements a thread takes):
//   ALIGNED  a GPU thread takes PACK_SIZE adjacent ones, and moves them with one wide access
//   STRIDED  GPU threads side by side take one each in turn, for sizes with no alignment
//   SOLO     a CPU thread is a whole threadgroup: it takes hundreds, and its loops are vectorised
#pragma once

#include "library.h"

#define ALIGNED 1
#define STRIDED 2
#define SOLO 3

typedef REAL real;

// Options are the same for a whole launch. GPU kernels are compiled with them as constants, which
// removes the branches on them. The precompiled host kernels read them from the parameters.
#ifdef FIXED_OPTIONS
#define OPTIONS(p) {FIXED_OPTIONS}
#else
#define OPTIONS(p) (p).options
#endif

// A pack stays in registers only if every function that takes it is inlined, and every loop over it
// is unrolled.
#define INLINE inline __attribute__((always_inline))

#if defined(__GNUC__) && !defined(__clang__) && !defined(__CUDACC_RTC__)
#define UNROLL
#define UNROLL_TURNS _Pragma("GCC unroll 2")
#define KEEP_ROLLED
#else
#define UNROLL _Pragma("unroll")
#define UNROLL_TURNS UNROLL
#define KEEP_ROLLED _Pragma("unroll 1")
#endif

// Loops over the elements of a pack that the span covers.
#if LAYOUT == SOLO
#define EACH_ELEMENT(i, span) for (uint i = 0, count_ = (span).count; i < count_; ++i)
#elif LAYOUT == ALIGNED
#define EACH_ELEMENT(i, span) \
  UNROLL                      \
  for (uint i = ((void)(span), 0); i < PACK_SIZE; ++i)
#else
#define EACH_ELEMENT(i, span)          \
  UNROLL                               \
  for (uint i = 0; i < PACK_SIZE; ++i) \
    for (bool on_ = i < (span).count; on_; on_ = false)
#endif

// How many steps LOAD_AHEAD loads at once. A GPU reaches its memory bandwidth only if each thread
// has several loads in flight. A CPU prefetches instead.
#define DEPTH(on_gpu) (LAYOUT == SOLO ? 1 : (on_gpu))

// One run of the body of LOAD_AHEAD.
struct Turn {
  uint index;    // the loop counter; in the last round it can pass the end
  uint slot;     // where to keep what is loaded for this index; less than `depth`
  bool loads;    // true on the first visit to the index, and false on the second
  bool pending;  // lets a `for` statement declare the turn and run exactly once
};

// A software-pipelined loop from `begin` to `end`. It runs its body for `depth` indices with
// `turn.loads` set, and then again for the same indices without it. After unrolling, that is
// `depth` loads followed by `depth` uses, and the branch on `turn.loads` is gone.
// clang-format off
#define LOAD_AHEAD(turn, begin, end, stride, depth)                                          \
  for (uint first_ = (begin); first_ < (end); first_ += (depth) * (stride))                  \
    UNROLL_TURNS                                                                             \
    for (uint n_ = 0; n_ < 2 * (depth); ++n_)                                                \
      for (Turn turn = {first_ + n_ % (depth) * (stride), n_ % (depth), n_ < (depth), true}; \
           turn.pending; turn.pending = false)
// clang-format on

struct alignas(LAYOUT == SOLO ? 64 : sizeof(real)) Pack {
  real element[PACK_SIZE];
};

// An empty span has offset 0, so an ALIGNED thread can safely load it without a branch.
struct Span {
  ulong offset;
  uint count;
  uint stride;
  // Hints for a CPU: how many elements ahead to prefetch, and whether stores bypass the cache.
  ulong ahead = 0;
  bool streams = false;
};

// Returns thread `x`'s share of the elements from `start` to `limit`. There are `across` threads
// side by side, and each takes at most `most` elements.
INLINE Span span_of_thread(ulong start, ulong limit, uint x, uint across, uint most) {
  const uint stride = LAYOUT == STRIDED ? across : 1;
  const ulong offset = start + (LAYOUT == ALIGNED ? x * PACK_SIZE : x);
  if (offset >= limit) return Span{0, 0, stride};
  if (LAYOUT == ALIGNED) return Span{offset, PACK_SIZE, 1};
  const uint remaining = uint(min(limit - offset, ulong(most * stride)));
  return Span{offset, (remaining + stride - 1) / stride, stride};
}

INLINE void fill(thread Pack& pack, Span span, real value) {
  EACH_ELEMENT (i, span) pack.element[i] = value;
}

INLINE real sum_elements(thread const Pack& pack, Span span) {
#if LAYOUT == SOLO
  return compat::sum_elements(pack.element, span.count);
#else
  real total = 0;
  EACH_ELEMENT (i, span) total += pack.element[i];
  return total;
#endif
}

INLINE real sum_products(thread const Pack& left, thread const Pack& right, Span span) {
#if LAYOUT == SOLO
  return compat::sum_products(left.element, right.element, span.count);
#else
  real total = 0;
  EACH_ELEMENT (i, span) total = fma(left.element[i], right.element[i], total);
  return total;
#endif
}

// Ignores NaN.
INLINE real max_elements(thread const Pack& pack, Span span, real at_least) {
#if LAYOUT == SOLO
  return compat::max_elements(pack.element, span.count, at_least);
#else
  EACH_ELEMENT (i, span) at_least = fmax(at_least, pack.element[i]);
  return at_least;
#endif
}

// exp(x), for x that is NaN or at most 0.
INLINE real exp_nonpositive(real x) {
#if LAYOUT == SOLO
  return compat::exp_nonpositive(x);
#else
  return fast::exp(x);
#endif
}

// A product that is 0 whenever the coefficient is, even if the value is infinite or NaN.
INLINE real times(real coefficient, real value) {
  const real product = coefficient * value;
  return coefficient == 0 ? real(0) : product;
}

// A product that is 0 whenever either factor is. The chain rule uses it.
INLINE real product_or_zero(real a, real b) {
  const real product = a * b;
  return (a == 0) | (b == 0) ? real(0) : product;
}

// log(sum), accurate even for a sum near 1. `excess` is sum - 1, computed before the sum was
// rounded.
INLINE real log_near_one(real sum, real excess) {
  const real lost = excess - (sum - 1);
  return log(sum) + (fabs(excess) < real(0.5) ? lost : real(0));
}

INLINE real log_one_plus(real x) { return log_near_one(1 + x, x); }

// a / b. GPUs divide 64-bit numbers slowly, and most indices fit in 32 bits.
INLINE ulong quotient(ulong a, ulong b) {
  return ((a | b) >> 32) == 0 ? ulong(uint(a) / uint(b)) : a / b;
}

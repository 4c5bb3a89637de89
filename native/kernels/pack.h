// A pack is the numbers that one thread holds at a time; a span says where they are in memory.
//
// A launch defines REAL (the type of all arithmetic), WIDTH (lanes in a pack) and LAYOUT:
//   ALIGNED      a GPU thread holds WIDTH adjacent elements and moves them as wide words
//   INTERLEAVED  a GPU thread holds elements a team's width apart, for sizes with no alignment
//   SOLO         a CPU thread is a whole threadgroup, and its loops over lanes are vectorised
#pragma once

#include "library.h"

#define ALIGNED 1
#define INTERLEAVED 2
#define SOLO 3

typedef REAL real;

// Options are uniform over a launch. GPUs compile them in, so the branches on them vanish; the
// precompiled host kernels read them from the parameters.
#ifdef FIXED_OPTIONS
#define OPTIONS(p) {FIXED_OPTIONS}
#else
#define OPTIONS(p) (p).options
#endif

// Packs stay in registers only if everything that takes one is inlined and unrolled.
#define INLINE inline __attribute__((always_inline))

#if defined(__GNUC__) && !defined(__clang__) && !defined(__CUDACC_RTC__)
#define UNROLL
#define KEEP_ROLLED
#else
#define UNROLL _Pragma("unroll")
#define KEEP_ROLLED _Pragma("unroll 1")
#endif

#if LAYOUT == SOLO
#define EACH_LANE(i, span) for (uint i = 0, lanes_ = (span).count; i < lanes_; ++i)
#elif LAYOUT == ALIGNED
#define EACH_LANE(i, span) \
  UNROLL                   \
  for (uint i = ((void)(span), 0); i < WIDTH; ++i)
#else
#define EACH_LANE(i, span)         \
  UNROLL                           \
  for (uint i = 0; i < WIDTH; ++i) \
    for (bool on_ = i < (span).count; on_; on_ = false)
#endif

// How many packs a thread loads before it uses the first, to keep a GPU's memory busy.
#define DEPTH(on_gpu) (LAYOUT == SOLO ? 1 : (on_gpu))

struct alignas(LAYOUT == SOLO ? 64 : sizeof(real)) Pack {
  real lane[WIDTH];
};

// An empty span has offset 0, so an ALIGNED thread may load it and need not branch.
struct Span {
  ulong offset;
  uint count;
  uint stride;
  // Hints to a CPU: how many elements further on to prefetch, and to write past the cache.
  ulong ahead = 0;
  bool streams = false;
};

// Thread `x`'s share of the elements from `start` up to `limit`, when `across` threads stand side
// by side and each takes at most `lanes`.
INLINE Span share(ulong start, ulong limit, uint x, uint across, uint lanes) {
  const uint stride = LAYOUT == INTERLEAVED ? across : 1;
  const ulong offset = start + (LAYOUT == ALIGNED ? x * WIDTH : x);
  if (offset >= limit) return Span{0, 0, stride};
  if (LAYOUT == ALIGNED) return Span{offset, WIDTH, 1};
  const uint room = uint(min(limit - offset, ulong(lanes * stride)));
  return Span{offset, (room + stride - 1) / stride, stride};
}

INLINE void fill(thread Pack& pack, Span span, real value) {
  EACH_LANE (i, span) pack.lane[i] = value;
}

INLINE real sum_lanes(thread const Pack& pack, Span span) {
#if LAYOUT == SOLO
  return compat::sum_lanes(pack.lane, span.count);
#else
  real total = 0;
  EACH_LANE (i, span) total += pack.lane[i];
  return total;
#endif
}

// NaN lanes are passed over.
INLINE real max_lanes(thread const Pack& pack, Span span, real at_least) {
#if LAYOUT == SOLO
  return compat::max_lanes(pack.lane, span.count, at_least);
#else
  EACH_LANE (i, span) at_least = fmax(at_least, pack.lane[i]);
  return at_least;
#endif
}

// exp(x) for x <= 0, or NaN.
INLINE real decay(real x) {
#if LAYOUT == SOLO
  return compat::decay(x);
#else
  return fast::exp(x);
#endif
}

// A product in which zero wins over infinity and NaN.
INLINE real times(real coefficient, real value) {
  const real product = coefficient * value;
  return coefficient == 0 ? real(0) : product;
}

// GPUs divide 64-bit numbers slowly, and most indices are smaller.
INLINE ulong quotient(ulong a, ulong b) {
  return ((a | b) >> 32) == 0 ? ulong(uint(a) / uint(b)) : a / b;
}

// Count, mean and centred sum of squares, merged so that nothing large is ever subtracted.
#pragma once

#include "team.h"

// The mean is pivot + offset, where the pivot is one of the elements: a large mean in one number
// would round away what merging adds to it.
struct Moments {
  real count;
  real pivot;
  real offset;
  real squares;
};

INLINE Moments combine(Moments a, Moments b) {
  const real count = a.count + b.count;
  const real weight = fast::divide(b.count, max(count, real(1)));
  const real gap = (b.pivot - a.pivot) + (b.offset - a.offset);
  const Moments both = {count, a.pivot, fma(gap, weight, a.offset),
                        a.squares + b.squares + gap * (gap * (a.count * weight))};
  return a.count == 0 ? b : both;
}

// Moments that take in one part after another, with compensated sums.
struct MomentsChain {
  uint count;
  real pivot;
  Total offset;
  Total squares;
};

INLINE void add(thread MomentsChain& chain, Moments next) {
  if (next.count == 0) return;
  if (chain.count == 0) chain.pivot = next.pivot;
  const real before = real(chain.count);
  chain.count += uint(next.count);
  const real weight = fast::divide(next.count, real(chain.count));
  const real gap =
      (next.pivot - chain.pivot) + (next.offset - chain.offset.sum) - chain.offset.error;
  add(chain.offset, gap * weight);
  add(chain.squares, next.squares + gap * (gap * (before * weight)));
}

// A float holds only 24 bits of a count, so the exact one travels beside it.
struct CountedMoments {
  Moments moments;
  uint count;
};

INLINE CountedMoments combine(CountedMoments a, CountedMoments b) {
  return CountedMoments{combine(a.moments, b.moments), a.count + b.count};
}

INLINE CountedMoments value_of(MomentsChain chain) {
  const Moments moments = {real(chain.count), chain.pivot, value_of(chain.offset),
                           value_of(chain.squares)};
  return CountedMoments{moments, chain.count};
}

// Whether an infinite element makes a statistic infinite or NaN would depend on the order, and an
// infinite variance would silently normalise everything to 0.
INLINE real finite_or_nan(real value) { return isfinite(value) ? value : real(NAN); }

// A sum of squares that overflows is taken again, of the elements times this.
#define SHRINK real(0x1p-80)

// A variance that overflows is stored as minus the standard deviation, which always fits. Such a
// number is below this one. jaxmps/_ops/norm/statistics.py follows the same convention.
#define OVERFLOW_MARK real(-0x1p63)

// The variance to store, given that of the elements times SHRINK.
INLINE real unshrunk_variance(real shrunk) {
  const real variance = shrunk * (1 / SHRINK) * (1 / SHRINK);
  return isfinite(variance) ? variance : finite_or_nan(-(shrunk * rsqrt(shrunk)) * (1 / SHRINK));
}

// The variance of the elements times `unit`, given the stored one.
INLINE real scaled_variance(real stored, real unit) {
  return stored * unit * (stored < OVERFLOW_MARK ? stored * unit : unit);
}

// One over the standard deviation, given the stored variance.
INLINE real rstd_of(real stored, real epsilon, real overflow_mark) {
  const bool is_deviation = stored < overflow_mark;
  const real root = rsqrt(is_deviation ? -stored : stored + epsilon);
  return is_deviation ? root * root : root;
}

INLINE real mean_of(Moments moments) { return finite_or_nan(moments.pivot + moments.offset); }

INLINE real variance_of(Moments moments) { return moments.squares / max(moments.count, real(1)); }

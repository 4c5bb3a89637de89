// Count, mean and centred sum of squares, merged so that nothing large is ever subtracted.
#pragma once

#include "team.h"

struct Moments {
  real count;
  real mean;
  real squares;
};

INLINE Moments combine(Moments a, Moments b) {
  const real count = a.count + b.count;
  const real weight = fast::divide(b.count, max(count, real(1)));
  const real gap = b.mean - a.mean;
  const real mean = a.count == 0 ? b.mean : fma(gap, weight, a.mean);
  return Moments{count, mean, a.squares + b.squares + gap * (gap * (a.count * weight))};
}

// A long chain of merges. The mean is kept relative to the first one seen, since increments to a
// large mean would be rounded away.
struct MomentsChain {
  ulong count;
  real pivot;
  Total mean;
  Total squares;
};

INLINE void add(thread MomentsChain& chain, Moments next) {
  if (next.count == 0) return;
  if (chain.count == 0) chain.pivot = next.mean;
  const real before = real(chain.count);
  chain.count += uint(next.count);
  const real weight = fast::divide(next.count, real(chain.count));
  const real gap = (next.mean - chain.pivot) - (chain.mean.sum + chain.mean.error);
  add(chain.mean, gap * weight);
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
  const Moments moments = {real(chain.count), chain.pivot + value_of(chain.mean),
                           value_of(chain.squares)};
  return CountedMoments{moments, uint(chain.count)};
}

INLINE real variance_of(Moments moments) { return moments.squares / max(moments.count, real(1)); }

// The count, mean and centred sum of squares of some elements. Two sets of moments merge without
// ever subtracting two large numbers (Chan's parallel variance algorithm).
#pragma once

#include "team.h"

// The mean is pivot + offset, where the pivot is close to the elements. If a large mean were kept
// in one number, the small corrections from merging would be rounded away.
struct Moments {
  real count;
  real pivot;
  real offset;
  real squares;  // sum((x - mean)^2)
};

INLINE Moments combine(Moments a, Moments b) {
  const real count = a.count + b.count;
  const real weight = fast::divide(b.count, max(count, real(1)));
  const real delta = (b.pivot - a.pivot) + (b.offset - a.offset);
  const Moments both = {count, a.pivot, fma(delta, weight, a.offset),
                        a.squares + b.squares + delta * (delta * (a.count * weight))};
  return a.count == 0 ? b : both;
}

// Accumulates any number of partial moments, one after another, with compensated sums.
struct MomentsAccumulator {
  uint count;
  real pivot;
  CompensatedSum offset;
  CompensatedSum squares;
};

INLINE void add(thread MomentsAccumulator& accumulator, Moments next) {
  if (next.count == 0) return;
  if (accumulator.count == 0) accumulator.pivot = next.pivot;
  const real before = real(accumulator.count);
  accumulator.count += uint(next.count);
  const real weight = fast::divide(next.count, real(accumulator.count));
  const real delta = (next.pivot - accumulator.pivot) + (next.offset - accumulator.offset.sum) -
                     accumulator.offset.error;
  add(accumulator.offset, delta * weight);
  add(accumulator.squares, next.squares + delta * (delta * (before * weight)));
}

// A float holds only 24 bits of a count, so the exact count is kept as an integer too.
struct CountedMoments {
  Moments moments;
  uint count;
};

INLINE CountedMoments combine(CountedMoments a, CountedMoments b) {
  return CountedMoments{combine(a.moments, b.moments), a.count + b.count};
}

INLINE CountedMoments value_of(MomentsAccumulator accumulator) {
  const Moments moments = {real(accumulator.count), accumulator.pivot, value_of(accumulator.offset),
                           value_of(accumulator.squares)};
  return CountedMoments{moments, accumulator.count};
}

// Turns an infinite statistic into NaN. Otherwise the order of merging would decide which of the
// two an infinite element gives, and an infinite variance would silently normalise everything to 0.
INLINE real finite_or_nan(real value) { return isfinite(value) ? value : real(NAN); }

// If a sum of squares overflows, it is computed again from the elements multiplied by this factor.
// It is 2^-80. Hexadecimal floats are C++17, which MSL 3.1 lacks.
#define SHRINK real(8.271806125530277e-25)

// A variance that overflows is stored as minus the standard deviation, which always fits. Such a
// stored value is below OVERFLOW_MARK. The Python code in jaxmps/_ops/norm follows the same
// convention. The mark is -2^63.
#define OVERFLOW_MARK real(-9223372036854775808.0)

// Returns the variance to store, given the variance of the elements times SHRINK.
INLINE real unshrunk_variance(real shrunk) {
  const real variance = shrunk * (1 / SHRINK) * (1 / SHRINK);
  return isfinite(variance) ? variance : finite_or_nan(-(shrunk * rsqrt(shrunk)) * (1 / SHRINK));
}

// Returns the variance of the elements times `unit`, given their stored variance.
INLINE real scaled_variance(real stored, real unit) {
  return stored * unit * (stored < OVERFLOW_MARK ? stored * unit : unit);
}

// Returns rstd = 1 / sqrt(variance + epsilon), given the stored variance.
INLINE real rstd_of(real stored, real epsilon, real overflow_mark) {
  const bool is_deviation = stored < overflow_mark;
  const real root = rsqrt(is_deviation ? -stored : stored + epsilon);
  return is_deviation ? root * root : root;
}

INLINE real mean_of(Moments moments) { return finite_or_nan(moments.pivot + moments.offset); }

INLINE real variance_of(Moments moments) { return moments.squares / max(moments.count, real(1)); }

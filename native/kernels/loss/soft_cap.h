// The soft cap on logits, limit * tanh(y / limit), and its derivative.
#pragma once

#include "../lib/pack.h"

struct SoftCap {
  real limit;
  // The capped value of -inf: -inf if it masks a class, and otherwise -limit.
  real of_minus_infinity;
};

struct Capped {
  real value;
  real slope;
};

// With e = exp(-2u), tanh(u) = (1 - e) / (1 + e). That is inaccurate near 0, so small u uses the
// Pade approximant of degree 5.
INLINE Capped capped(real y, real limit, real of_minus_infinity) {
  const real u = fabs(y) * fast::divide(real(1), limit), q = u * u, e = exp_nonpositive(-2 * u);
  const bool is_small = u < (sizeof(real) == 4 ? real(0.5) : real(0.125));
  const real numerator = u * fma(q + 105, q, real(945));
  const real denominator = fma(fma(q, real(15), real(420)), q, real(945));
  const real inverse = fast::divide(real(1), is_small ? denominator : 1 + e);
  const real tanh = (is_small ? numerator : 1 - e) * inverse;
  const real value = tanh * (y < 0 ? -limit : limit);
  const real far_slope = 4 * e * inverse * inverse;
  return Capped{y == real(-INFINITY) ? of_minus_infinity : value,
                is_small ? fma(-tanh, tanh, real(1)) : far_slope};
}

// On a CPU these functions are not inlined, so that all kernels share one copy.
#if LAYOUT == SOLO
#define CAPPING inline __attribute__((noinline))
#else
#define CAPPING INLINE
#endif

CAPPING void apply_cap(thread Pack& y, Span span, constant SoftCap& cap) {
  const real limit = cap.limit, of_minus_infinity = cap.of_minus_infinity;
  EACH_ELEMENT (i, span) y.element[i] = capped(y.element[i], limit, of_minus_infinity).value;
}

CAPPING void apply_cap(thread Pack& y, thread Pack& slopes, Span span, constant SoftCap& cap) {
  const real limit = cap.limit, of_minus_infinity = cap.of_minus_infinity;
  EACH_ELEMENT (i, span) {
    const Capped both = capped(y.element[i], limit, of_minus_infinity);
    y.element[i] = both.value;
    slopes.element[i] = both.slope;
  }
}

INLINE void through_cap(thread Pack& gradient, thread const Pack& slopes, Span span) {
  EACH_ELEMENT (i, span)
    gradient.element[i] = product_or_zero(slopes.element[i], gradient.element[i]);
}

// The functions of two numbers that elementwise.metal applies: binary arithmetic of (primary,
// secondary), and losses of (prediction, label).
#pragma once

#include "../lib/pack.h"

enum Formula : uint {
  kAdd,
  kSubtract,
  kMultiply,
  kDivide,
  kMeanAbsoluteError,
  kMeanSquaredError,
  kSigmoidCrossEntropy,
  kCategoricalCrossEntropy,
  kHinge,
  kHuber,
  kLog,
  kKlDivergence,
};

struct Constants {
  real primary_scale;
  real secondary_scale;
  real bias;
  real minimum;  // NaN means no limit, since every comparison with NaN is false
  real maximum;
  real smoothing;
  real epsilon;
  real delta;
};

// A formula's value and its two partial derivatives. The compiler drops any that a loop does not
// use.
struct Term {
  real value;
  real wrt_first;
  real wrt_second;
};

// Completes an arithmetic operation, given its result on the scaled operands: adds the bias,
// clamps, and multiplies the derivatives by the scales.
INLINE Term arithmetic(Term scaled, Constants c) {
  const real z = scaled.value + c.bias;
  const real clamped = z < c.minimum ? c.minimum : (z > c.maximum ? c.maximum : z);
  const bool is_clamped = (z <= c.minimum) | (z >= c.maximum);
  const real wrt_first = scaled.wrt_first * c.primary_scale;
  const real wrt_second = scaled.wrt_second * c.secondary_scale;
  return Term{clamped, is_clamped ? real(0) : wrt_first, is_clamped ? real(0) : wrt_second};
}

INLINE Term add(real a, real b, Constants c) {
  return arithmetic(Term{c.primary_scale * a + c.secondary_scale * b, 1, 1}, c);
}

INLINE Term subtract(real a, real b, Constants c) {
  return arithmetic(Term{c.primary_scale * a - c.secondary_scale * b, 1, -1}, c);
}

INLINE Term multiply(real a, real b, Constants c) {
  a *= c.primary_scale;
  b *= c.secondary_scale;
  return arithmetic(Term{a * b, b, a}, c);
}

// The derivative divides by b twice, because b * b can overflow where the derivative does not.
INLINE Term division(real a, real b, Constants c) {
  b *= c.secondary_scale;
  const real ratio = c.primary_scale * a / b;
  return arithmetic(Term{ratio, 1 / b, -ratio / b}, c);
}

INLINE Term mean_absolute_error(real y, real t, Constants) {
  const real difference = y - t;
  const real derivative = difference > 0 ? real(1) : (difference < 0 ? real(-1) : difference);
  return Term{fabs(difference), derivative, -derivative};
}

INLINE Term mean_squared_error(real y, real t, Constants) {
  const real difference = y - t;
  return Term{difference * difference, 2 * difference, -2 * difference};
}

// A faster `log_near_one`, accurate to a few ulp. On a GPU, a precise logarithm would take longer
// than the kernel's loads.
INLINE real quick_log(real sum, real excess) {
  if (LAYOUT == SOLO || sizeof(real) == 8) return log_near_one(sum, excess);
  // fast::log is inaccurate between 1/2 and 2, so that range uses a least-squares fit to 2
  // atanh(s).
  const real s = fast::divide(excess, 2 + excess), q = s * s;
  real series = fma(q, real(0.279764444), real(0.280098835));
  series = fma(fma(series, q, real(0.400209569)), q, real(0.666664284));
  const real inside = s * fma(series, q, real(2)), outside = fast::log(sum);
  return fabs(sum - real(1.25)) < real(0.75) ? inside : outside;
}

INLINE Term sigmoid_cross_entropy(real y, real t, Constants c) {
  const real small = exp_nonpositive(-fabs(y));
  const real smaller_probability = fast::divide(small, 1 + small);  // sigmoid(-|y|)
  const real wrong_label = fma(y >= 0 ? 1 - t : t, 1 - c.smoothing, c.smoothing / 2);
  const real linear = y >= 0 ? wrong_label : -wrong_label;
  return Term{times(linear, y) + quick_log(1 + small, small),
              linear + (y >= 0 ? -smaller_probability : smaller_probability),
              (c.smoothing - 1) * y};
}

INLINE Term categorical_cross_entropy(real y, real t, Constants) {
  const real negative_log = -log(y);
  return Term{times(t, negative_log), times(t, -1 / y), negative_log};
}

INLINE Term hinge(real y, real t, Constants) {
  const real side = 2 * t - 1;
  const real margin = 1 - side * y;
  const real active = margin > 0 ? real(1) : (margin <= 0 ? real(0) : margin);
  return Term{margin < 0 ? real(0) : margin, times(active, -side), times(active, -2 * y)};
}

INLINE Term huber(real y, real t, Constants c) {
  const real difference = y - t;
  const real derivative =
      difference < -c.delta ? -c.delta : (difference > c.delta ? c.delta : difference);
  return Term{derivative * (difference - derivative / 2), derivative, -derivative};
}

INLINE Term log_loss(real y, real t, Constants c) {
  const real p_true = y + c.epsilon;
  const real p_false = (1 - y) + c.epsilon;
  const real log_true = quick_log(p_true, (y - 1) + c.epsilon);
  const real log_false = quick_log(p_false, c.epsilon - y);
  return Term{-times(t, log_true) - times(1 - t, log_false),
              times(1 - t, 1 / p_false) - times(t, 1 / p_true), log_false - log_true};
}

INLINE Term kl_divergence(real y, real t, Constants) {
  const real difference = log(t) - y;
  return Term{times(t, difference), -t, difference + 1};
}

// Pairs each Formula with its function.
#define FORMULAS(USE)                                      \
  USE(kAdd, add)                                           \
  USE(kSubtract, subtract)                                 \
  USE(kMultiply, multiply)                                 \
  USE(kDivide, division)                                   \
  USE(kMeanAbsoluteError, mean_absolute_error)             \
  USE(kMeanSquaredError, mean_squared_error)               \
  USE(kSigmoidCrossEntropy, sigmoid_cross_entropy)         \
  USE(kCategoricalCrossEntropy, categorical_cross_entropy) \
  USE(kHinge, hinge)                                       \
  USE(kHuber, huber)                                       \
  USE(kLog, log_loss)                                      \
  USE(kKlDivergence, kl_divergence)

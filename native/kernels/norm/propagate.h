// A norm's gradients. Let g be the cotangent of the activation's argument, deviation =
// sqrt(variance + epsilon), and x_hat = (x - mean) / deviation:
//   dbeta = sum(g)              dgamma = sum(g * x_hat)
//   dmean = -scale * dbeta      ddeviation = -scale * dgamma
//   dx = scale * g + (dmean + ddeviation * x_hat) / count
// Each of these has the magnitude of g or of dx. The gradient with respect to the variance does
// not, and could underflow, so it is never computed.
#pragma once

#include "norm.h"

struct BackwardArrays {
  NormInputs in;
  Source dy;
  device const uchar* relu_mask;
  Sink dx;
  Sink dresidual;
};

INLINE BackwardArrays arrays_of(constant NormParams& p, NormOptions o, uint item, NormInputs in,
                                device const uchar* dy, device const uchar* relu_mask,
                                device uchar* dx, device uchar* dresidual) {
  const ulong first = item * p.walk.size;
  return BackwardArrays{in, source(dy, o.y_dtype, ITEM_IN(p, dy, item) * p.walk.size),
                        relu_mask + ITEM_IN(p, relu_mask, item) * p.walk.size / 8,
                        sink(dx, o.x_dtype, first), sink(dresidual, o.residual_dtype, first)};
}

// The Feedback is the part of dx that comes through the statistics:
//   offset + root * |root| * (x - mean)
// `root` is the signed square root of the slope, ddeviation / (deviation * count). The slope itself
// could underflow, and keeping its two factors apart would cost more registers.
struct Feedback {
  real offset;
  real root;
};

struct FeedbackPacks {
  Pack offset;
  Pack root;
};

INLINE real signed_root(real value) {
  const real root = value * rsqrt(fabs(value));
  return (value != 0) & isfinite(value) ? root : value;
}

INLINE Feedback feedback_of(real dmean, real ddeviation, real rstd, uint count) {
  const real inverse = fast::divide(real(1), real(max(count, 1u)));
  return Feedback{dmean * inverse, signed_root(ddeviation * inverse) * signed_root(rstd)};
}

struct PackSums {
  Pack dbeta;
  Pack dgamma;
};

// Reads this thread's elements once. Depending on the options, it sums dgamma and dbeta, writes dx
// and dresidual, or does both.
template <typename From>
INLINE void propagate(thread PackSums& sums, constant NormParams& p, NormOptions o, From from_x,
                      From from_dy, thread const BackwardArrays& arrays,
                      thread const Affine& affine, thread const FeedbackPacks& feedback,
                      thread const Place& at) {
  const uint depth = DEPTH(2);
  const bool has_dy = o.y_dtype != kAbsent;
  const bool masked = o.mask_dtype != kAbsent;
  const bool recompute = o.activation != kIdentity && o.uses_relu_mask == 0;
  const bool has_residual = recompute && o.residual_dtype != kAbsent;
  const bool borrows_x = LAYOUT == SOLO && !masked;
  const bool borrows_dy = borrows_x && has_dy && o.activation == kIdentity;
  if (o.sums != 0)
    EACH_ELEMENT (i, at.span) sums.dbeta.element[i] = sums.dgamma.element[i] = 0;

  Pack xs[depth], gs[depth], residuals[depth];
  LOAD_AHEAD (turn, 0, at.steps, 1, depth) {
    const Span span = span_at(p.walk, at, turn.index);
    thread Pack& gradient = gs[turn.slot];
    thread Pack& residual = residuals[turn.slot];
    if (turn.loads) {
      if (!borrows_x) load_step(xs[turn.slot], from_x, span, turn.index);
      if (has_dy && !borrows_dy) load_step(gradient, from_dy, span, turn.index);
      if (has_residual) load(residual, arrays.in.residual, span);
      if (o.uses_relu_mask != 0)
        through_relu_mask(gradient, arrays.relu_mask, span, o.activation, p.negative_slope);
      continue;
    }
    if (span.count == 0) continue;
    if (!has_dy) fill(gradient, span, 0);
    thread const Pack& x =
        borrows_x ? borrow_step(xs[turn.slot], arrays.in.x, span) : xs[turn.slot];
    thread const Pack& g = borrows_dy ? borrow_step(gradient, arrays.dy, span) : gradient;
    PrefetcherPair next = {prefetcher_for_step(arrays.in.x, span),
                           prefetcher_for_step(arrays.dy, span)};

    // Without a saved ReLU mask, recompute z to go back through the activation.
    if (recompute) {
      Pack z;
      preactivate(z, x, affine, residual, has_residual, span, next.first);
      through_activation(gradient, z, span, o.activation, p.negative_slope);
    }

// Accumulate dgamma and dbeta.
#define CENTRED(i) (x.element[i] - affine.mean.element[i])
#define X_HAT(i) (CENTRED(i) * affine.rstd.element[i])
    // A plane's statistics are the same in every element, so a CPU keeps them in scalars instead of
    // reading the packs again for each vector.
    const bool uses_scalars = LAYOUT == SOLO && at.planar && !masked;
    // The prefetching loop runs to the end of a cache line, which would corrupt the sums beyond a
    // short last step.
    const bool is_short = LAYOUT == SOLO && span.count != at.span.count;
#define ADD(i, term)                                                          \
  {                                                                           \
    sums.dbeta.element[i] += g.element[i];                                    \
    sums.dgamma.element[i] = fma(g.element[i], term, sums.dgamma.element[i]); \
  }
    if (o.sums != 0 && masked) {
      // Padding may hold NaN, so with a mask a cotangent of 0 must give 0 whatever x is.
      EACH_ELEMENT (i, span) {
        sums.dbeta.element[i] += g.element[i];
        sums.dgamma.element[i] += times(g.element[i], X_HAT(i));
      }
    } else if (o.sums != 0 && is_short) {
      EACH_ELEMENT (i, span) ADD(i, X_HAT(i))
    } else if (o.sums != 0 && uses_scalars) {
      const real mean = affine.mean.element[0], rstd = affine.rstd.element[0];
      EACH_ELEMENT_FETCHING (i, span, next) ADD(i, (x.element[i] - mean) * rstd)
    } else if (o.sums != 0) {
      EACH_ELEMENT_FETCHING (i, span, next) ADD(i, X_HAT(i))
    }
    if (o.residual_gradient != 0) store(arrays.dresidual, span, g);
    if (o.x_gradient == 0) continue;

    // Write dx. DIRECT is not fused into the addition with fma, so that dx is exactly 0 for a
    // statistic of one element.
#define DIRECT(i) (affine.scale.element[i] * g.element[i])
#define INDIRECT(i)                                                          \
  fma(CENTRED(i) * fabs(feedback.root.element[i]), feedback.root.element[i], \
      feedback.offset.element[i])
    if (masked) {
      EACH_ELEMENT (i, span) gradient.element[i] = times(g.element[i], affine.scale.element[i]);
      if (o.through_statistics != 0) {
        Pack valid;
        load(valid, arrays.in.mask, o.mask_broadcast, p.mask, span);
        EACH_ELEMENT (i, span) gradient.element[i] += times(valid.element[i], INDIRECT(i));
      }
    } else if (o.through_statistics != 0 && uses_scalars) {
      const real mean = affine.mean.element[0], scale = affine.scale.element[0];
      const real offset = feedback.offset.element[0], root = feedback.root.element[0];
      EACH_ELEMENT_FETCHING (i, span, next)
        gradient.element[i] =
            scale * g.element[i] + fma((x.element[i] - mean) * fabs(root), root, offset);
    } else if (o.through_statistics != 0) {
      EACH_ELEMENT_FETCHING (i, span, next) gradient.element[i] = DIRECT(i) + INDIRECT(i);
    } else {
      EACH_ELEMENT_FETCHING (i, span, next) gradient.element[i] = DIRECT(i);
    }
    store(arrays.dx, span, gradient);
  }
}

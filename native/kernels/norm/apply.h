// The last phase of a norm's forward pass: normalise, add the residual, activate and store.
#pragma once

#include "norm.h"

// Writes y at this thread's steps. `x` is either `in.x` or the threadgroup's copy of it.
template <uint depth, typename From>
INLINE void apply(constant NormParams& p, NormOptions o, From x, NormInputs in,
                  thread const Affine& affine, device uchar* y, device uchar* relu_mask,
                  thread const Place& at) {
  const Sink out = sink(y, o.y_dtype, at.item * p.walk.size);
  const bool has_residual = o.residual_dtype != kAbsent;
  Pack xs[depth], residuals[depth];
  LOAD_AHEAD (turn, 0, at.steps, 1, depth) {
    const Span span = span_at(p.walk, at, turn.index);
    if (turn.loads) {
      if (LAYOUT != SOLO) load_step(xs[turn.slot], x, span, turn.index);
      if (has_residual) load(residuals[turn.slot], in.residual, span);
      continue;
    }
    Pack z;
    preactivate(z, borrow_step(xs[turn.slot], in.x, span), affine, residuals[turn.slot],
                has_residual, span, prefetcher_for_step(in.x, span));
    if (span.count == 0) continue;
    if (o.uses_relu_mask != 0)
      store_relu_mask(relu_mask + at.item * p.walk.size / 8, z, span, o.activation);
    activate(z, span, o.activation, p.negative_slope);
    store(out, span, z);
  }
}

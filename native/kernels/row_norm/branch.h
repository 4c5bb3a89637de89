// The residual branch that a row norm adds to x first:
//   total = x + where(branch_mask, branch_scale * (branch + branch_bias), 0)
// The bias, the scale and the mask are each optional. The first two are laid out as gamma is.
//
// The functions here work on one pack, so they serve both whole rows and bands of short rows.
#pragma once

#include "../lib/broadcast.h"

struct BranchOptions {
  uint dtype;  // kAbsent if there is no branch, or in the backward pass if dbranch would equal dx
  uint has_bias;
  uint has_scale;
  uint has_mask;
  uint mask_broadcast;
  uint scale_gradient;  // backward: whether to write it. Nothing else there reads the branch.
};

// One item's arrays.
struct BranchArrays {
  Source values;
  Source mask;
  device const real* bias;
  device const real* scale;
};

struct BranchPacks {
  Pack values;
  Pack mask;
  Pack bias;
  Pack scale;
};

INLINE bool has_parts(BranchOptions o) { return (o.has_bias | o.has_scale | o.has_mask) != 0; }

// Loads the mask and, if they are needed, the values.
INLINE void load_branch(thread BranchPacks& branch, BranchArrays from, bool needs_values,
                        constant Broadcast& mask_shape, BranchOptions o, Span span) {
  if (needs_values) load(branch.values, from.values, span);
  if (o.has_mask != 0) load(branch.mask, from.mask, o.mask_broadcast, mask_shape, span);
}

INLINE void add_bias(thread BranchPacks& branch, BranchOptions o, Span span) {
  if (o.has_bias != 0)
    EACH_ELEMENT (i, span) branch.values.element[i] += branch.bias.element[i];
}

INLINE void drop(thread Pack& pack, thread const BranchPacks& branch, BranchOptions o, Span span) {
  if (o.has_mask == 0) return;
  EACH_ELEMENT (i, span) pack.element[i] = branch.mask.element[i] != 0 ? pack.element[i] : real(0);
}

// Replaces the branch's values with what is added to x.
INLINE void finish_branch(thread BranchPacks& branch, BranchOptions o, Span span) {
  add_bias(branch, o, span);
  if (o.has_scale != 0)
    EACH_ELEMENT (i, span) branch.values.element[i] *= branch.scale.element[i];
  drop(branch.values, branch, o, span);
}

// Replaces the total's gradient with the branch's, and adds to the sums for the bias and the scale.
// A dropped element gets a gradient of 0, which wins over any NaN that it holds.
INLINE void propagate_branch(thread Pack& gradient, thread Pack& dbias, thread Pack& dscale,
                             thread BranchPacks& branch, BranchOptions o, Span span) {
  drop(gradient, branch, o, span);
  if (o.scale_gradient != 0) {
    add_bias(branch, o, span);
    EACH_ELEMENT (i, span)
      dscale.element[i] += product_or_zero(gradient.element[i], branch.values.element[i]);
  }
  if (o.has_scale != 0) {
    EACH_ELEMENT (i, span)
      gradient.element[i] = product_or_zero(gradient.element[i], branch.scale.element[i]);
  }
  if (o.has_bias != 0)
    EACH_ELEMENT (i, span) dbias.element[i] += gradient.element[i];
}

// Backward-pass helpers: the gradients of a position's term, and how a team writes them for a row
// of classes. class_loss.h has the formulas.
#pragma once

#include "class_loss.h"

// For each element of a pack, the numbers that belong to its position.
struct Saved {
  Pack factor;         // cotangent times weight; 0 if ignored
  Pack scale;          // factor / (1 + R)
  Pack softmax_scale;  // the log-sum-exp's cotangent, including the z-loss's part, / (1 + R)
  Pack maximum;
  Pack other_exps;
  Pack mass;
  Pack logarithm;  // log(1 + R)
};

INLINE bool needs_logs(LossOptions o) {
  return o.cosine == 0 && (o.label_gradient != 0 || o.class_weight_gradient != 0);
}

INLINE bool needs_y(LossOptions o) { return o.cosine == 0 || o.label_gradient != 0; }

INLINE bool adds_softmax(LossOptions o) {
  return o.has_z_loss != 0 || o.has_logsumexp_cotangent != 0;
}

// Returns whether `one_hot_gradient` is the whole gradient.
INLINE bool is_plain(LossOptions o) { return o.one_hot != 0 && o.capped == 0 && !adds_softmax(o); }

// A row whose labels are all 0 may hold anything, even NaN, so its R is replaced with 0.
INLINE real other_exps_if_labelled(real other_exps, real mass) {
  return mass == 0 ? real(0) : other_exps;
}

INLINE real scale_of(real factor, real other_exps) {
  return times(factor, fast::divide(real(1), 1 + other_exps));
}

// Returns what the z-loss adds to the cotangent of the log-sum-exp.
INLINE real z_cotangent(real factor, real maximum, real logarithm, constant LossParams& p) {
  return product_or_zero(factor, 2 * p.z_loss * (maximum + logarithm));
}

// The numbers that a row's gradients depend on, apart from its elements.
struct SavedRow {
  real cotangent;
  real logsumexp_cotangent;
  real weight;
  real maximum;
  real other_exps;
  real mass;
};

// Fills every element of `saved` from one row's numbers.
INLINE void fill_saved(thread Saved& saved, Span span, SavedRow row, int index,
                       constant LossParams& p, LossOptions o) {
  const real factor = is_ignored(p, index) ? real(0) : product_or_zero(row.weight, row.cotangent);
  if (!is_plain(o)) fill(saved.factor, span, factor);
  if (o.cosine != 0) return;
  if (needs_logs(o)) fill(saved.logarithm, span, log_one_plus(row.other_exps));
  if (o.has_z_loss != 0)
    row.logsumexp_cotangent += z_cotangent(factor, row.maximum, log_one_plus(row.other_exps), p);
  if (adds_softmax(o))
    fill(saved.softmax_scale, span, scale_of(row.logsumexp_cotangent, row.other_exps));
  if (!is_plain(o)) fill(saved.mass, span, row.mass);
  if (o.one_hot == 0) row.other_exps = other_exps_if_labelled(row.other_exps, row.mass);
  fill(saved.maximum, span, row.maximum);
  fill(saved.other_exps, span, row.other_exps);
  fill(saved.scale, span, scale_of(factor, row.other_exps));
}

struct TargetGradients {
  Sink labels;
  Sink class_weights;  // one for each element; a later launch sums them
};

// For a one-hot label: returns the gradient with respect to element `i` of y, given e = exp(y - M).
INLINE real gradient_from_exponential(real e, bool is_label, thread const Saved& saved, uint i) {
  const real at_label = (e - 1) - saved.other_exps.element[i];
  return times(saved.scale.element[i], is_label ? at_label : e);
}

INLINE real one_hot_gradient(real y, bool is_label, thread const Saved& saved, uint i) {
  const real e = exp_nonpositive(y - saved.maximum.element[i]);
  return gradient_from_exponential(e, is_label, saved, i);
}

// The general case. Replaces y, which is already capped, with its gradient, and stores the
// gradients of the labels and class weights. For class indices, the caller must first put the
// one-hot values in `targets.label`.
INLINE void differentiate(thread Pack& y, thread Targets& targets, thread const Saved& saved,
                          Span span, TargetGradients out, constant LossParams& p, LossOptions o,
                          LossInputs in) {
  thread const Pack& f = saved.factor;
  load_targets(targets, p, o, in, span);
  Pack result;
  if (o.cosine != 0) {
    if (o.label_gradient != 0) {
      EACH_ELEMENT (i, span) result.element[i] = product_or_zero(f.element[i], -y.element[i]);
      store(out.labels, span, result);
    }
    EACH_ELEMENT (i, span) y.element[i] = product_or_zero(f.element[i], -targets.label.element[i]);
    return;
  }
  if (needs_logs(o)) {
    Pack scaled_nll;
    EACH_ELEMENT (i, span) {
      const real minus_log_p =
          (saved.maximum.element[i] - y.element[i]) + saved.logarithm.element[i];
      scaled_nll.element[i] = times(f.element[i], minus_log_p);
    }
    if (o.class_weight_gradient != 0) {
      EACH_ELEMENT (i, span)
        result.element[i] = product_or_zero(targets.label.element[i], scaled_nll.element[i]);
      store(out.class_weights, span, result);
    }
    if (o.label_gradient != 0) {
      if (o.class_weight_dtype == kAbsent) fill(targets.class_weight, span, 1);
      EACH_ELEMENT (i, span) {
        result.element[i] = product_or_zero(times(1 - p.smoothing, targets.class_weight.element[i]),
                                            scaled_nll.element[i]);
      }
      store(out.labels, span, result);
    }
  }
  Prefetcher next = prefetcher_for_step(in.y, span);
  EACH_ELEMENT_FETCHING (i, span, next) {
    const real e = result.element[i] = exp_nonpositive(y.element[i] - saved.maximum.element[i]);
    const real a = targets.product.element[i], scaled_exp = times(saved.mass.element[i], e);
    y.element[i] =
        times(saved.scale.element[i], fma(-a, saved.other_exps.element[i], scaled_exp - a));
  }
  if (adds_softmax(o))
    EACH_ELEMENT (i, span) y.element[i] += times(saved.softmax_scale.element[i], result.element[i]);
}

// Writes the gradients at this thread's steps. `dy` is at the item's start.
INLINE void differentiate_row(thread const Place& at, int label, thread const Saved& saved, Sink dy,
                              TargetGradients out, constant LossParams& p, LossOptions o,
                              LossInputs in) {
  const uint depth = DEPTH(4);
  Pack ys[depth];
  LOAD_AHEAD (turn, 0, at.steps, 1, depth) {
    const Span span = span_at(p.walk, at, turn.index);
    thread Pack& pack = ys[turn.slot];
    const uint first = first_class(p, at, span);
    // Most packs of a long row do not contain the label, and their gradient is just a scaled
    // softmax.
    const bool is_unlabelled = o.one_hot != 0 && uint(label) - first >= span.count * span.stride;
    const bool borrows = LAYOUT == SOLO && is_unlabelled && (o.capped | o.has_padding) == 0;
    if (turn.loads) {
      if (needs_y(o) && !borrows) start_load(pack, in.y, span, p, o);
      continue;
    }
    if (span.count == 0) continue;
    finish_load(pack, in.y, span, p, o);
    Pack slopes;
    if (o.capped != 0) apply_cap(pack, slopes, span, p.cap);
    if (o.has_padding != 0) mask_out_of_row(pack, -INFINITY, span, first, p, o);
    if (is_unlabelled) {
      real scale = saved.scale.element[0];
      if (adds_softmax(o)) scale += saved.softmax_scale.element[0];
      const real maximum = saved.maximum.element[0];
      thread const Pack& y = borrows ? borrow_step(pack, in.y, span) : pack;
      Prefetcher next = prefetcher_for_step(in.y, span);
      EACH_ELEMENT_FETCHING (i, span, next)
        pack.element[i] = scale * exp_nonpositive(y.element[i] - maximum);
      if (scale == 0) fill(pack, span, 0);
    } else if (is_plain(o)) {
      EACH_ELEMENT (i, span)
        pack.element[i] =
            one_hot_gradient(pack.element[i], is_class(first, i, span, label) != 0, saved, i);
    } else {
      Targets targets;
      if (o.label_dtype == kAbsent) {
        EACH_ELEMENT (i, span) targets.label.element[i] = is_class(first, i, span, label);
      }
      differentiate(pack, targets, saved, span, out, p, o, in);
    }
    if (o.capped != 0) through_cap(pack, slopes, span);
    if (o.y_gradient != 0) store_in_row(dy, span, first, pack, p, o);
  }
}

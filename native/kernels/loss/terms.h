// Forward-pass helpers: how a team reduces a row of classes, and how a position's term follows from
// the result. class_loss.h has the formulas.
#pragma once

#include "class_loss.h"
#include "running.h"
#include "top.h"

struct PositionResult {
  real term;
  real other_exps;
  real mass;
  real divisor;  // what this position adds to the divisor of a mean
};

// Computes a position's results from its sums. `logarithm` is log(1 + R). The flags enter as
// factors of 0 or 1 instead of branches, so that a CPU can vectorise this.
INLINE PositionResult finish_position(Running r, real logarithm, int index, real weight,
                                      constant LossParams& p, LossOptions o) {
  const real has_weight = weight != 0 ? real(1) : real(0);
  const real weighted_classes = r.weighted + real(o.class_weight_dtype == kAbsent);
  const real weights = weighted_classes != 0 ? has_weight : real(0);
  const real used = is_ignored(p, index) ? real(0) : real(1);
  const real bad_label = times(used * weights * real(o.sliced == 0),
                               uint(index) >= p.unpadded_classes ? p.out_of_range : real(0));
  // Multiplying by 0 makes an infinite maximum or mass give NaN, whatever the order of the classes.
  const real undefined = fma(real(0), r.maximum, bad_label);
  const real mass = r.mass + fma(real(0), r.mass, bad_label);
  const real sign = o.cosine != 0 ? real(-1) : real(1);
  const real term = fma(sign, r.distance, real(o.cosine)) + times(mass, logarithm + undefined);
  const real counted = fma(weights, real(o.count_weights), real(1 - o.count_weights));
  return PositionResult{times(times(used, weight), term), r.other_exps + undefined, mass,
                        used * counted};
}

INLINE real z_term(real maximum, real logarithm, constant LossParams& p) {
  return p.z_loss * (maximum + logarithm) * (maximum + logarithm);
}

// Adds a pack's exponentials to `r.other_exps`. `r.maximum` already includes the pack, and `before`
// is the maximum without it.
INLINE void add_exponentials(thread Running& r, thread Pack& y, Span span, real before,
                             Source from) {
  if (LAYOUT != SOLO) {
    // Compare each element with the maximum so far, and add the smaller of the two. That leaves
    // exactly one largest element out of the sum.
    r.other_exps *= exp_nonpositive(before - r.maximum);
    EACH_ELEMENT (i, span) {
      const real smaller = y.element[i] > before ? before : y.element[i];
      before = fmax(before, y.element[i]);
      y.element[i] = exp_nonpositive(smaller - r.maximum);
    }
  } else if (r.maximum == before) {
    Prefetcher next = prefetcher_after_load(from, span);
    EACH_ELEMENT_FETCHING (i, span, next) y.element[i] = exp_nonpositive(y.element[i] - r.maximum);
  } else {
    uint largest = 0;
    EACH_ELEMENT (i, span) {
      const real delta = y.element[i] - r.maximum;
      largest += uint(delta == 0);
      y.element[i] = exp_nonpositive(delta) - (delta == 0 ? real(1) : real(0));
    }
    r.other_exps = fma(r.other_exps + 1, exp_nonpositive(before - r.maximum), real(largest) - 1);
  }
  r.other_exps += sum_elements(y, span);
}

// Adds one pack of a row to the running sums. `first` is the class of its first element.
INLINE void accumulate_pack(thread Running& r, thread Top& top, thread Pack& y, Span span,
                            uint first, int index, constant LossParams& p, LossOptions o,
                            LossInputs in) {
  finish_load(y, in.y, span, p, o);
  mask_out_of_row(y, -INFINITY, span, first, p, o);
  if (o.finds_tops != 0) top = after_pack(top, y, span, first);
  if (o.capped != 0) {
    apply_cap(y, span, p.cap);
    // The cap may have made -inf finite.
    mask_out_of_row(y, -INFINITY, span, first, p, o);
  }
  const real before = r.maximum;
  if (o.cosine == 0) r.maximum = max_elements(y, span, before);
  if (o.one_hot == 0) {
    Targets targets;
    thread Pack& a = targets.product;
    if (o.label_dtype == kAbsent) {
      EACH_ELEMENT (i, span) targets.label.element[i] = is_class(first, i, span, index);
    }
    load_targets(targets, p, o, in, span);
    if (o.cosine != 0) {
      EACH_ELEMENT (i, span) a.element[i] = targets.label.element[i] * y.element[i];
      r.distance += sum_elements(a, span);
      return;
    }
    mask_out_of_row(a, 0, span, first, p, o);
    r.distance += times(r.mass, r.maximum - before);
    r.mass += sum_elements(a, span);
    EACH_ELEMENT (i, span) a.element[i] = times(a.element[i], r.maximum - y.element[i]);
    r.distance += sum_elements(a, span);
    if (o.class_weight_dtype != kAbsent) {
      EACH_ELEMENT (i, span)
        a.element[i] = targets.class_weight.element[i] != 0 ? real(1) : real(0);
      mask_out_of_row(a, 0, span, first, p, o);
      r.weighted += sum_elements(a, span);
    }
  }
  add_exponentials(r, y, span, before, in.y);
}

// Returns the running sums over all of this thread's steps.
INLINE Running accumulate_steps(thread Top& top, thread const Place& at, int label,
                                constant LossParams& p, LossOptions o, LossInputs in) {
  const uint depth = DEPTH(4);
  Running r = no_classes(p.largest_real);
  RunningChain earlier = chain_of(r);
  Pack ys[depth];
  LOAD_AHEAD (turn, 0, at.steps, 1, depth) {
    const Span span = span_at(p.walk, at, turn.index);
    if (turn.loads) {
      start_load(ys[turn.slot], in.y, span, p, o);
      continue;
    }
    if (span.count == 0) continue;
    if (o.chained != 0 && turn.slot == 0 && turn.index % PART_STEPS == 0 && turn.index != 0) {
      earlier = extended(earlier, r);
      r = no_classes(p.largest_real);
    }
    accumulate_pack(r, top, ys[turn.slot], span, first_class(p, at, span), label, p, o, in);
  }
  if (o.chained == 0) return r;
  return value_of(extended(earlier, r));
}

// What an earlier launch found in each slice of each row.
struct Slices {
  device const Running* sums;
  device const Top* tops;
};

// Merges this thread's share of a row's slices. In this phase the walk covers the array of slices.
INLINE Running merge_slices(thread Top& top, thread const Place& at, Slices slices,
                            constant LossParams& p, LossOptions o) {
  Running r = no_classes(p.largest_real);
  for (uint k = 0; k < at.steps; ++k) {
    const Span span = span_at(p.walk, at, k);
    EACH_ELEMENT (i, span) r = combine(r, slices.sums[span.offset + i * span.stride]);
    if (o.finds_tops != 0)
      EACH_ELEMENT (i, span) top = combine(top, slices.tops[span.offset + i * span.stride]);
  }
  return r;
}

// Returns the sums over this team's row, and finds its top class if the options ask for that. Every
// thread must call this. With one-hot labels, only the team leader's `distance` is valid.
INLINE Running measure_row(thread Top& top, thread const Place& at, int label,
                           constant LossParams& p, LossOptions o, LossInputs in, Slices slices,
                           threadgroup real* memory) {
  const bool is_last = o.one_hot != 0 && o.phase != kMeasureSlices;
  const bool picks = is_last && is_team_leader(p.walk, at) && uint(label) < p.classes;
  const real picked = picks ? read(in.y, ulong(at.plane) * p.classes + label) : real(0);
  const Running own = o.phase == kMergeSlices ? merge_slices(top, at, slices, p, o)
                                              : accumulate_steps(top, at, label, p, o, in);
  const Running r = reduce(own, team_of(p.walk, at), memory);
  if (o.finds_tops != 0) top = reduce(top, team_of(p.walk, at), memory);
  if (!is_last) return r;
  const real at_label =
      o.capped != 0 ? capped(picked, p.cap.limit, p.cap.of_minus_infinity).value : picked;
  return Running{r.maximum, r.other_exps, 1, r.maximum - at_label, 0};
}

INLINE PositionResult finish_row(Running r, int label, real weight, constant LossParams& p,
                                 LossOptions o) {
  const real logarithm = log_one_plus(r.other_exps);
  if (o.has_z_loss != 0) r.distance += z_term(r.maximum, logarithm, p);
  return finish_position(r, logarithm, label, weight, p, o);
}

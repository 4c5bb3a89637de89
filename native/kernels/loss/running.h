// The running sums of an online softmax: what is known about one position after some of its
// classes, and how two such states merge. class_loss.h defines the symbols.
#pragma once

#include "../lib/team.h"

struct Running {
  real maximum;
  real other_exps;  // sum(exp(y - maximum)) - 1
  real mass;        // sum(a)
  real distance;    // sum(a * (maximum - y)); for cosine distance, sum(a * y)
  real weighted;    // how many classes have a non-zero weight
};

// The maximum starts at the lowest finite number, so that y = -inf gives exp(-inf) = 0 and not NaN.
INLINE Running no_classes(real largest_real) { return Running{-largest_real, -1, 0, 0, 0}; }

INLINE Running combine(Running a, Running b) {
  const real delta = b.maximum - a.maximum;
  const Running lower = delta > 0 ? a : b, upper = delta > 0 ? b : a;
  return Running{upper.maximum,
                 fma(lower.other_exps + 1, exp_nonpositive(-fabs(delta)), upper.other_exps),
                 a.mass + b.mass, a.distance + b.distance + times(lower.mass, fabs(delta)),
                 a.weighted + b.weighted};
}

// A thread with many steps restarts its sums after this many, and adds each part to a RunningChain.
#define PART_STEPS 64

// Accumulates any number of parts accurately, with compensated sums. Here `other_exps` is relative
// to `base` instead of the maximum. The base rises in steps of at least 1, because rescaling the
// sum for every slightly larger maximum would accumulate rounding errors.
struct RunningChain {
  Running sums;
  real base;
  real other_exps_error;
  real mass_error;
  real distance_error;
};

INLINE RunningChain chain_of(Running first) { return RunningChain{first, first.maximum, 0, 0, 0}; }

// Returns the chain with one more part added.
INLINE RunningChain extended(RunningChain chain, Running part) {
  const Running before = chain.sums;
  const real maximum = fmax(before.maximum, part.maximum);
  const real base = maximum > chain.base ? maximum + 1 : chain.base;
  const real shrink = exp_nonpositive(chain.base - base);
  CompensatedSum other_exps = {before.other_exps * shrink, chain.other_exps_error * shrink};
  CompensatedSum mass = {before.mass, chain.mass_error};
  CompensatedSum distance = {before.distance, chain.distance_error};
  add(other_exps, fma(part.other_exps, exp_nonpositive(part.maximum - base),
                      exp_nonpositive(min(before.maximum, part.maximum) - base)));
  add(distance, part.distance + times(value_of(mass), maximum - before.maximum) +
                    times(part.mass, maximum - part.maximum));
  add(mass, part.mass);
  const Running sums = {maximum, other_exps.sum, mass.sum, distance.sum,
                        before.weighted + part.weighted};
  return RunningChain{sums, base, other_exps.error, mass.error, distance.error};
}

INLINE Running value_of(RunningChain chain) {
  const Running sums = chain.sums;
  const real other_exps = value_of(CompensatedSum{sums.other_exps, chain.other_exps_error});
  return Running{sums.maximum, other_exps / exp_nonpositive(sums.maximum - chain.base),
                 value_of(CompensatedSum{sums.mass, chain.mass_error}),
                 value_of(CompensatedSum{sums.distance, chain.distance_error}), sums.weighted};
}

// Running and RunningChain again, with an element for each of several positions.
struct RunningPacks {
  Pack maximum;
  Pack other_exps;
  Pack mass;
  Pack distance;
  Pack weighted;
};

struct ChainPacks {
  RunningPacks sums;
  Pack base;
  Pack other_exps_error;
  Pack mass_error;
  Pack distance_error;
};

INLINE Running element_of(thread const RunningPacks& r, uint i) {
  return Running{r.maximum.element[i], r.other_exps.element[i], r.mass.element[i],
                 r.distance.element[i], r.weighted.element[i]};
}

INLINE void set_element(thread RunningPacks& r, uint i, Running value) {
  r.maximum.element[i] = value.maximum;
  r.other_exps.element[i] = value.other_exps;
  r.mass.element[i] = value.mass;
  r.distance.element[i] = value.distance;
  r.weighted.element[i] = value.weighted;
}

// Fills one pack at a time, which a CPU's compiler can vectorise.
INLINE void fill(thread RunningPacks& r, Span span, Running value) {
  fill(r.maximum, span, value.maximum);
  fill(r.other_exps, span, value.other_exps);
  fill(r.mass, span, value.mass);
  fill(r.distance, span, value.distance);
  fill(r.weighted, span, value.weighted);
}

INLINE RunningChain element_of(thread const ChainPacks& c, uint i) {
  return RunningChain{element_of(c.sums, i), c.base.element[i], c.other_exps_error.element[i],
                      c.mass_error.element[i], c.distance_error.element[i]};
}

INLINE void set_element(thread ChainPacks& c, uint i, RunningChain value) {
  set_element(c.sums, i, value.sums);
  c.base.element[i] = value.base;
  c.other_exps_error.element[i] = value.other_exps_error;
  c.mass_error.element[i] = value.mass_error;
  c.distance_error.element[i] = value.distance_error;
}

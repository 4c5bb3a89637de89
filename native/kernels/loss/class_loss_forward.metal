// The forward pass of softmax cross entropy and cosine distance, in one read of the predictions.
#include "class_loss.h"

// A maximum starts at the lowest finite number, so that y = -inf gives exp(-inf) and not NaN.
#define LOWEST (-p.largest_real)

// A row can be of any length. Its sums start afresh after this many steps, or they would lose
// digits.
#define MAX_CHAIN 256

// What is known of one position after some of its classes.
struct Running {
  real maximum;
  real exponentials;  // sum(exp(y - maximum))
  real mass;          // sum(a)
  real distance;      // sum(a * (maximum - y)); for cosine distance, sum(a * y)
  real weighted;      // how many classes have a weight
};

INLINE void raise_maximum(thread Running& r, real maximum) {
  r.exponentials *= exp_nonpositive(r.maximum - maximum);
  r.distance += times(r.mass, maximum - r.maximum);
  r.maximum = maximum;
}

INLINE Running combine(Running a, Running b) {
  const real maximum = fmax(a.maximum, b.maximum);
  raise_maximum(a, maximum);
  raise_maximum(b, maximum);
  return Running{maximum, a.exponentials + b.exponentials, a.mass + b.mass, a.distance + b.distance,
                 a.weighted + b.weighted};
}

struct LossOutputs {
  device real* terms;
  device real* maxima;
  device real* ratios;
  device real* logs;
};

struct Outcome {
  real term;
  real ratio;
  real divisor;  // what this position adds to the divisor of a mean
};

// A position's results. Flags enter as factors of 0 or 1: with no branch, a CPU can vectorise this.
INLINE Outcome conclude(Running r, real logarithm, int index, real weight, constant LossParams& p,
                        LossOptions o) {
  const real has_weight = weight != 0 ? real(1) : real(0);
  const real weights = fma(r.weighted, real(o.class_weight_dtype != kAbsent),
                           has_weight * real(o.class_weight_dtype == kAbsent));
  const real poison = times(weights, uint(index) >= p.classes ? real(NAN) : real(0));
  const real used = is_ignored(p, index) ? real(0) : real(1);
  const real sign = o.cosine != 0 ? real(-1) : real(1);
  const real term = fma(sign, r.distance, real(o.cosine)) + times(r.mass, logarithm) + poison;
  const real counted = fma(weights, real(o.count_weights), real(1 - o.count_weights));
  return Outcome{times(used * weight, term), times(r.mass, 1 / r.exponentials) + poison,
                 used * counted};
}

INLINE LossOutputs outputs_of(constant LossParams& p, uint item, device real* terms,
                              device real* maxima, device real* ratios, device real* logs) {
  const ulong first = item * p.positions;
  return LossOutputs{terms + first, maxima + first, ratios + first, logs + first};
}

// Each threadgroup leaves one partial sum and one partial count.
INLINE void store_sums(Sums own, device real* sums, device real* counts, constant Walk& walk,
                       uint3 threadgroup_position, uint3 threadgroups, uint thread_index,
                       threadgroup real* memory) {
  const Sums total =
      reduce(own, Team{thread_index, thread_index, walk.across * walk.down, 1}, memory);
  if (thread_index != 0) return;
  sums[ulong(threadgroup_position.y) * threadgroups.x + threadgroup_position.x] = total.first;
  counts[ulong(threadgroup_position.y) * threadgroups.x + threadgroup_position.x] = total.second;
}

INLINE void observe_row(thread Running& r, thread Pack& y, Span span, bool is_first, uint first,
                        int index, constant LossParams& p, LossOptions o, LossInputs in) {
  if (o.cosine == 0) {
    const real maximum = max_elements(y, span, r.maximum);
    if (is_first) r.maximum = maximum;
    if (LAYOUT == SOLO ? maximum != r.maximum : !is_first) raise_maximum(r, maximum);
  }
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
    r.mass += sum_elements(a, span);
    EACH_ELEMENT (i, span) a.element[i] = times(a.element[i], r.maximum - y.element[i]);
    r.distance += sum_elements(a, span);
    if (o.class_weight_dtype != kAbsent) {
      EACH_ELEMENT (i, span)
        a.element[i] = targets.class_weight.element[i] != 0 ? real(1) : real(0);
      r.weighted += sum_elements(a, span);
    }
  }
  EACH_ELEMENT (i, span) y.element[i] = exp_nonpositive(y.element[i] - r.maximum);
  r.exponentials += sum_elements(y, span);
}

kernel void loss_rows(constant LossParams& p [[buffer(0)]], device const uchar* y [[buffer(1)]],
                      device const uchar* labels [[buffer(2)]],
                      device const uchar* class_weights [[buffer(3)]],
                      device const uchar* weights [[buffer(4)]], device real* terms [[buffer(5)]],
                      device real* counts [[buffer(6)]], device real* maxima [[buffer(7)]],
                      device real* ratios [[buffer(8)]], device real* logs [[buffer(9)]],
                      threadgroup real* memory [[threadgroup(0)]],
                      uint3 threadgroup_position [[threadgroup_position_in_grid]],
                      uint3 threadgroups [[threadgroups_per_grid]],
                      uint thread_index [[thread_index_in_threadgroup]]) {
  const LossOptions o = OPTIONS(p);
  const uint depth = DEPTH(4);
  const Place at = place_of(p.walk, true, threadgroup_position, threadgroups, thread_index);
  const LossInputs in = inputs_of(p, o, at.item, y, labels, class_weights, weights);
  const uint row = at.plane;
  const int label = at.steps != 0 ? index_at(in, o, row) : 0;
  const bool picks = o.one_hot != 0 && is_team_leader(p.walk, at) && uint(label) < p.classes;
  const real picked = picks ? read(in.y, ulong(row) * p.classes + label) : real(0);

  const Running nothing = {LOWEST, 0, 0, 0, 0};
  Running r = nothing, earlier = nothing;
  Pack ys[depth];
  LOAD_AHEAD (turn, 0, at.steps, 1, depth) {
    const Span span = span_at(p.walk, at, turn.index);
    if (turn.loads) {
      load(ys[turn.slot], in.y, span);
      continue;
    }
    if (span.count == 0) continue;
    const bool restarts = turn.slot == 0 && turn.index % MAX_CHAIN == 0;
    if (restarts && turn.index != 0) {
      earlier = combine(earlier, r);
      r = nothing;
    }
    observe_row(r, ys[turn.slot], span, restarts, first_class(p, at, span), label, p, o, in);
  }
  if (at.steps > MAX_CHAIN) r = combine(earlier, r);
  r = reduce(r, team_of(p.walk, at), memory);

  Sums own = {0, 0};
  if (is_team_leader(p.walk, at)) {
    if (o.one_hot != 0) r = Running{r.maximum, r.exponentials, 1, r.maximum - picked, 0};
    const real logarithm = log(r.exponentials);
    const Outcome outcome = conclude(r, logarithm, label, weight_at(p, o, in, row), p, o);
    const LossOutputs out = outputs_of(p, at.item, terms, maxima, ratios, logs);
    if (o.summed == 0) out.terms[row] = outcome.term;
    if (o.saves != 0) out.maxima[row] = r.maximum;
    if (o.saves != 0) out.ratios[row] = outcome.ratio;
    if (o.saves_logs != 0) out.logs[row] = logarithm;
    own = Sums{outcome.term, outcome.divisor};
  }
  if (o.summed != 0)
    store_sums(own, terms, counts, p.walk, threadgroup_position, threadgroups, thread_index,
               memory);
}

// Running, with an element for each position. With one-hot labels `distance` holds the label's y.
struct RunningPacks {
  Pack maximum;
  Pack exponentials;
  Pack mass;
  Pack distance;
  Pack weighted;
  Indices index;
};

INLINE void observe_class(thread RunningPacks& r, thread const Pack& y, uint c, Span span,
                          constant LossParams& p, LossOptions o, LossInputs in) {
  if (o.one_hot != 0) {
    EACH_ELEMENT (i, span) {
      const real value = y.element[i], before = r.distance.element[i];
      r.distance.element[i] = uint(r.index.element[i]) == c ? value : before;
    }
  } else {
    Targets targets;
    thread const Pack& a = targets.product;
    if (o.label_dtype == kAbsent) {
      EACH_ELEMENT (i, span)
        targets.label.element[i] = uint(r.index.element[i]) == c ? real(1) : real(0);
    }
    load_targets(targets, p, o, in, span);
    if (o.cosine != 0) {
      EACH_ELEMENT (i, span)
        r.distance.element[i] = fma(targets.label.element[i], y.element[i], r.distance.element[i]);
      return;
    }
    EACH_ELEMENT (i, span) {
      const real maximum = fmax(r.maximum.element[i], y.element[i]);
      r.distance.element[i] += times(r.mass.element[i], maximum - r.maximum.element[i]) +
                               times(a.element[i], maximum - y.element[i]);
      r.mass.element[i] += a.element[i];
    }
    if (o.class_weight_dtype != kAbsent)
      EACH_ELEMENT (i, span) {
        r.weighted.element[i] += targets.class_weight.element[i] != 0 ? real(1) : real(0);
      }
  }
  // One exponential serves both cases: a new maximum shrinks the sum, and any other y adds to it.
  EACH_ELEMENT (i, span) {
    const real gap = y.element[i] - r.maximum.element[i];
    const real small = exp_nonpositive(-fabs(gap));
    const real sum = r.exponentials.element[i];
    r.exponentials.element[i] = fma(small, gap > 0 ? sum : real(1), gap > 0 ? real(1) : sum);
    r.maximum.element[i] = fmax(r.maximum.element[i], y.element[i]);
  }
}

// With its row in threadgroup memory and one label, a thread does less work in two passes.
INLINE void observe_staged_row(thread RunningPacks& r, Stage stage, uint row,
                               constant LossParams& p, LossOptions o) {
  real maximum = LOWEST;
  real sum = 0;
  for (uint c = 0; c < p.classes; ++c) maximum = fmax(maximum, staged_class(stage, o, row, c));
  for (uint c = 0; c < p.classes; ++c)
    sum += exp_nonpositive(staged_class(stage, o, row, c) - maximum);
  r.maximum.element[0] = maximum;
  r.exponentials.element[0] = sum;
  r.distance.element[0] = staged_class(stage, o, row, min(uint(r.index.element[0]), p.classes - 1));
}

#if LAYOUT == SOLO
INLINE void observe_rows_end_to_end(thread RunningPacks& r, Rows rows, constant LossParams& p,
                                    LossOptions o, LossInputs in) {
  const Span span = rows.span;
  Pack y, maximum;
  load(y, in.y, span);
  if (o.cosine == 0) {
    max_rows(r.maximum, y, rows, LOWEST);
    fill_rows(maximum, r.maximum, rows);
  }
  if (o.one_hot != 0) {
    for (uint row = 0; row < rows.count; ++row) {
      const uint c = min(uint(r.index.element[rows.first + row]), rows.length - 1);
      r.distance.element[rows.first + row] = y.element[row * rows.length + c];
    }
  } else {
    Targets targets;
    thread Pack& a = targets.product;
    if (o.label_dtype == kAbsent) mark_classes(targets.label, r.index, rows);
    load_targets(targets, p, o, in, span);
    if (o.cosine != 0) {
      EACH_ELEMENT (i, span) a.element[i] = targets.label.element[i] * y.element[i];
      return sum_rows(r.distance, a, rows);
    }
    sum_rows(r.mass, a, rows);
    EACH_ELEMENT (i, span) a.element[i] = times(a.element[i], maximum.element[i] - y.element[i]);
    sum_rows(r.distance, a, rows);
    if (o.class_weight_dtype != kAbsent) {
      EACH_ELEMENT (i, span)
        a.element[i] = targets.class_weight.element[i] != 0 ? real(1) : real(0);
      sum_rows(r.weighted, a, rows);
    }
  }
  EACH_ELEMENT (i, span) y.element[i] = exp_nonpositive(y.element[i] - maximum.element[i]);
  sum_rows(r.exponentials, y, rows);
}
#endif

// The sums of the terms at this thread's positions, and of what they add to the divisor.
INLINE Sums measure_positions(thread RunningPacks& r, Span positions, Stage stage,
                              thread const Place& at, constant LossParams& p, LossOptions o,
                              LossInputs in, LossOutputs out) {
  const uint depth = DEPTH(4);
  const Span elements = first_elements(p, at, positions);
  if (o.staged != 0 && o.one_hot != 0) {
    observe_staged_row(r, stage, at.x, p, o);
#if LAYOUT == SOLO
  } else if (o.end_to_end != 0) {
    for (uint done = 0; done < positions.count;) {
      const Rows rows = rows_from(done, positions, p.classes);
      observe_rows_end_to_end(r, rows, p, o, in);
      done += rows.count;
    }
#endif
  } else {
    Pack ys[depth];
    LOAD_AHEAD (turn, 0, p.classes, 1, depth) {
      const uint c = turn.index;
      if (turn.loads) {
        load_class(ys[turn.slot], p, o, in, stage, at.x, min(c, p.classes - 1), elements);
      } else if (c < p.classes) {
        observe_class(r, ys[turn.slot], c, class_span(p, elements, c), p, o, in);
      }
    }
  }
  if (o.one_hot != 0) {
    EACH_ELEMENT (i, positions) {
      r.mass.element[i] = 1;
      r.distance.element[i] = r.maximum.element[i] - r.distance.element[i];
    }
  }
  Pack logarithm, weights, terms, ratios, divisors;
  load_weights(weights, p, o, in, positions);
  EACH_ELEMENT (i, positions) logarithm.element[i] = log(r.exponentials.element[i]);
  EACH_ELEMENT (i, positions) {
    const Running position = {r.maximum.element[i], r.exponentials.element[i], r.mass.element[i],
                              r.distance.element[i], r.weighted.element[i]};
    const Outcome outcome =
        conclude(position, logarithm.element[i], r.index.element[i], weights.element[i], p, o);
    terms.element[i] = outcome.term;
    ratios.element[i] = outcome.ratio;
    divisors.element[i] = outcome.divisor;
  }
  if (o.summed == 0) store(sink(out.terms), positions, terms);
  if (o.saves != 0) store(sink(out.maxima), positions, r.maximum);
  if (o.saves != 0) store(sink(out.ratios), positions, ratios);
  if (o.saves_logs != 0) store(sink(out.logs), positions, logarithm);
  return Sums{sum_elements(terms, positions), sum_elements(divisors, positions)};
}

kernel void loss_positions(constant LossParams& p [[buffer(0)]],
                           device const uchar* y [[buffer(1)]],
                           device const uchar* labels [[buffer(2)]],
                           device const uchar* class_weights [[buffer(3)]],
                           device const uchar* weights [[buffer(4)]],
                           device real* terms [[buffer(5)]], device real* counts [[buffer(6)]],
                           device real* maxima [[buffer(7)]], device real* ratios [[buffer(8)]],
                           device real* logs [[buffer(9)]],
                           threadgroup real* memory [[threadgroup(0)]],
                           uint3 threadgroup_position [[threadgroup_position_in_grid]],
                           uint3 threadgroups [[threadgroups_per_grid]],
                           uint thread_index [[thread_index_in_threadgroup]]) {
  const LossOptions o = OPTIONS(p);
  const Place at = place_of(p.walk, true, threadgroup_position, threadgroups, thread_index);
  const LossInputs in = inputs_of(p, o, at.item, y, labels, class_weights, weights);
  const LossOutputs out = outputs_of(p, at.item, terms, maxima, ratios, logs);
  Sums own = {0, 0};
  // Every thread takes every step, since staging has barriers.
  for (uint k = 0; k < p.walk.slice_steps; ++k) {
    const Span positions = span_at(p.walk, at, k);
    const Stage stage = stage_of(p, o, at, ITEM_IN(p, y, at.item), k, memory);
    RunningPacks r;
    EACH_ELEMENT (i, positions) {
      r.maximum.element[i] = LOWEST;
      r.exponentials.element[i] = r.mass.element[i] = r.distance.element[i] =
          r.weighted.element[i] = 0;
    }
    load_indices(r.index, in, o, positions);
    if (o.staged != 0) stage_in(stage, y, thread_index, p.walk.across);
    if (positions.count == 0) continue;
    own = combine(own, measure_positions(r, positions, stage, at, p, o, in, out));
  }
  if (o.summed == 0) return;
  // The sum reuses the memory that held the rows.
  if (o.staged != 0) threadgroup_barrier(mem_flags::mem_threadgroup);
  store_sums(own, terms, counts, p.walk, threadgroup_position, threadgroups, thread_index, memory);
}

// The forward pass of softmax cross entropy and cosine distance, in one read of the predictions.
#include "channel_loss.h"

// A maximum starts at the lowest finite number, so that y = -inf gives exp(-inf) and not NaN.
#define LOWEST (-p.largest_real)

// What is known of one position after some of its classes.
struct Running {
  real maximum;
  real exponentials;  // sum(exp(y - maximum))
  real mass;          // sum(a)
  real distance;      // sum(a * (maximum - y)); for cosine distance, sum(a * y)
  real weighted;      // how many classes have a weight
};

INLINE void raise_maximum(thread Running& r, real maximum) {
  r.exponentials *= decay(r.maximum - maximum);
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
  real divisor;  // what it adds to a mean's
};

// Has no branch, so that a CPU does it for a vector of positions at a time.
INLINE Outcome conclude(Running r, real logarithm, int index, real weight,
                        constant ChannelLossParams& p, ChannelLossOptions o) {
  const real has_weight = weight != 0 ? real(1) : real(0);
  const real weights = fma(r.weighted, real(o.class_weight_type != kAbsent),
                           has_weight * real(o.class_weight_type == kAbsent));
  const real poison = times(weights, uint(index) >= p.classes ? real(NAN) : real(0));
  const real used = is_ignored(p, index) ? real(0) : real(1);
  const real sign = o.cosine != 0 ? real(-1) : real(1);
  const real term = fma(sign, r.distance, real(o.cosine)) + times(r.mass, logarithm) + poison;
  const real counted = fma(weights, real(o.count_weights), real(1 - o.count_weights));
  return Outcome{times(used * weight, term), times(r.mass, 1 / r.exponentials) + poison,
                 used * counted};
}

INLINE LossOutputs outputs_of(constant ChannelLossParams& p, uint item, device real* terms,
                              device real* maxima, device real* ratios, device real* logs) {
  const ulong first = item * p.positions;
  return LossOutputs{terms + first, maxima + first, ratios + first, logs + first};
}

// Each threadgroup leaves one partial sum and one partial count.
INLINE void store_sums(Sums own, device real* sums, device real* counts, constant Walk& walk,
                       uint3 group, uint3 groups, uint index, threadgroup real* memory) {
  const Sums total = reduce(own, Team{index, index, walk.across * walk.down, 1}, memory);
  if (index != 0) return;
  sums[ulong(group.y) * groups.x + group.x] = total.first;
  counts[ulong(group.y) * groups.x + group.x] = total.second;
}

INLINE void observe_row(thread Running& r, thread Pack& y, Span span, bool is_first, uint first,
                        int index, constant ChannelLossParams& p, ChannelLossOptions o,
                        LossInputs in) {
  if (o.cosine == 0) {
    const real maximum = max_lanes(y, span, r.maximum);
    if (is_first) r.maximum = maximum;
    if (LAYOUT == SOLO ? maximum != r.maximum : !is_first) raise_maximum(r, maximum);
  }
  if (o.one_hot == 0) {
    Targets targets;
    thread Pack& a = targets.product;
    if (o.label_type == kAbsent) {
      EACH_LANE (i, span) targets.label.lane[i] = is_class(first, i, span, index);
    }
    load_targets(targets, p, o, in, span);
    if (o.cosine != 0) {
      EACH_LANE (i, span) a.lane[i] = targets.label.lane[i] * y.lane[i];
      r.distance += sum_lanes(a, span);
      return;
    }
    r.mass += sum_lanes(a, span);
    EACH_LANE (i, span) a.lane[i] = times(a.lane[i], r.maximum - y.lane[i]);
    r.distance += sum_lanes(a, span);
    if (o.class_weight_type != kAbsent) {
      EACH_LANE (i, span) a.lane[i] = targets.class_weight.lane[i] != 0 ? real(1) : real(0);
      r.weighted += sum_lanes(a, span);
    }
  }
  EACH_LANE (i, span) y.lane[i] = decay(y.lane[i] - r.maximum);
  r.exponentials += sum_lanes(y, span);
}

kernel void loss_rows(constant ChannelLossParams& p [[buffer(0)]],
                      device const uchar* y [[buffer(1)]], device const uchar* labels [[buffer(2)]],
                      device const uchar* class_weights [[buffer(3)]],
                      device const uchar* weights [[buffer(4)]], device real* terms [[buffer(5)]],
                      device real* counts [[buffer(6)]], device real* maxima [[buffer(7)]],
                      device real* ratios [[buffer(8)]], device real* logs [[buffer(9)]],
                      threadgroup real* memory [[threadgroup(0)]],
                      uint3 group [[threadgroup_position_in_grid]],
                      uint3 groups [[threadgroups_per_grid]],
                      uint index [[thread_index_in_threadgroup]]) {
  const ChannelLossOptions o = OPTIONS(p);
  const uint depth = DEPTH(4);
  const Place at = place_of(p.walk, true, group, groups, index);
  const LossInputs in = inputs_of(p, o, at.item, y, labels, class_weights, weights);
  const int label = at.steps != 0 ? index_at(in, o, at.channel) : 0;
  const bool picks = o.one_hot != 0 && leads(p.walk, at) && uint(label) < p.classes;
  const real picked = picks ? read(in.y, ulong(at.channel) * p.classes + label) : real(0);

  const Running nothing = {LOWEST, 0, 0, 0, 0};
  Running r = nothing, earlier = nothing;
  for (uint k = 0; k < at.steps; k += depth) {
    // A row can be of any length, and a longer chain of additions would lose digits.
    if (k % 256 == 0 && k != 0) {
      earlier = combine(earlier, r);
      r = nothing;
    }
    Span spans[depth];
    Pack ys[depth];
    UNROLL
    for (uint d = 0; d < depth; ++d) {
      spans[d] = span_at(p.walk, at, k + d);
      load(ys[d], in.y, spans[d]);
    }
    UNROLL
    for (uint d = 0; d < depth; ++d) {
      if (spans[d].count == 0) continue;
      observe_row(r, ys[d], spans[d], (k + d) % 256 == 0, first_class(p, at, spans[d]), label, p, o,
                  in);
    }
  }
  if (at.steps > 256) r = combine(earlier, r);
  r = reduce(r, team_of(p.walk, at), memory);

  Sums own = {0, 0};
  if (leads(p.walk, at)) {
    if (o.one_hot != 0) r = Running{r.maximum, r.exponentials, 1, r.maximum - picked, 0};
    const real logarithm = log(r.exponentials);
    const Outcome outcome = conclude(r, logarithm, label, weight_at(p, o, in, at.channel), p, o);
    const LossOutputs out = outputs_of(p, at.item, terms, maxima, ratios, logs);
    if (o.summed == 0) out.terms[at.channel] = outcome.term;
    if (o.saves != 0) out.maxima[at.channel] = r.maximum;
    if (o.saves != 0) out.ratios[at.channel] = outcome.ratio;
    if (o.saves_logs != 0) out.logs[at.channel] = logarithm;
    own = Sums{outcome.term, outcome.divisor};
  }
  if (o.summed != 0) store_sums(own, terms, counts, p.walk, group, groups, index, memory);
}

// Running, with a lane for each position. With one-hot labels `distance` holds the label's y.
struct RunningLanes {
  Pack maximum;
  Pack exponentials;
  Pack mass;
  Pack distance;
  Pack weighted;
  Indices index;
};

INLINE void observe_class(thread RunningLanes& r, thread const Pack& y, uint c, Span span,
                          constant ChannelLossParams& p, ChannelLossOptions o, LossInputs in) {
  if (o.one_hot != 0) {
    EACH_LANE (i, span) {
      const real value = y.lane[i], before = r.distance.lane[i];
      r.distance.lane[i] = uint(r.index.lane[i]) == c ? value : before;
    }
  } else {
    Targets targets;
    thread const Pack& a = targets.product;
    if (o.label_type == kAbsent) {
      EACH_LANE (i, span) targets.label.lane[i] = uint(r.index.lane[i]) == c ? real(1) : real(0);
    }
    load_targets(targets, p, o, in, span);
    if (o.cosine != 0) {
      EACH_LANE (i, span)
        r.distance.lane[i] = fma(targets.label.lane[i], y.lane[i], r.distance.lane[i]);
      return;
    }
    EACH_LANE (i, span) {
      const real maximum = fmax(r.maximum.lane[i], y.lane[i]);
      r.distance.lane[i] += times(r.mass.lane[i], maximum - r.maximum.lane[i]) +
                            times(a.lane[i], maximum - y.lane[i]);
      r.mass.lane[i] += a.lane[i];
    }
    if (o.class_weight_type != kAbsent)
      EACH_LANE (i, span) {
        r.weighted.lane[i] += targets.class_weight.lane[i] != 0 ? real(1) : real(0);
      }
  }
  // One exponential serves both cases: a new maximum shrinks the sum, and any other y adds to it.
  EACH_LANE (i, span) {
    const real gap = y.lane[i] - r.maximum.lane[i];
    const real small = decay(-fabs(gap));
    const real sum = r.exponentials.lane[i];
    r.exponentials.lane[i] = fma(small, gap > 0 ? sum : real(1), gap > 0 ? real(1) : sum);
    r.maximum.lane[i] = fmax(r.maximum.lane[i], y.lane[i]);
  }
}

// With its row in threadgroup memory and one label, a thread does less work in two passes.
INLINE void observe_staged_row(thread RunningLanes& r, Stage stage, uint row,
                               constant ChannelLossParams& p, ChannelLossOptions o) {
  real maximum = LOWEST;
  real sum = 0;
  for (uint c = 0; c < p.classes; ++c) maximum = fmax(maximum, staged_class(stage, o, row, c));
  for (uint c = 0; c < p.classes; ++c) sum += decay(staged_class(stage, o, row, c) - maximum);
  r.maximum.lane[0] = maximum;
  r.exponentials.lane[0] = sum;
  r.distance.lane[0] = staged_class(stage, o, row, min(uint(r.index.lane[0]), p.classes - 1));
}

INLINE void observe_packed_rows(thread RunningLanes& r, Rows rows, constant ChannelLossParams& p,
                                ChannelLossOptions o, LossInputs in) {
  const Span span = rows.span;
  Pack y, maximum;
  load(y, in.y, span);
  if (o.cosine == 0) {
    max_rows(r.maximum, y, rows, LOWEST);
    fill_rows(maximum, r.maximum, rows);
  }
  if (o.one_hot != 0) {
    for (uint row = 0; row < rows.count; ++row) {
      const uint c = min(uint(r.index.lane[rows.first + row]), rows.length - 1);
      r.distance.lane[rows.first + row] = y.lane[row * rows.length + c];
    }
  } else {
    Targets targets;
    thread Pack& a = targets.product;
    if (o.label_type == kAbsent) mark_classes(targets.label, r.index, rows);
    load_targets(targets, p, o, in, span);
    if (o.cosine != 0) {
      EACH_LANE (i, span) a.lane[i] = targets.label.lane[i] * y.lane[i];
      return sum_rows(r.distance, a, rows);
    }
    sum_rows(r.mass, a, rows);
    EACH_LANE (i, span) a.lane[i] = times(a.lane[i], maximum.lane[i] - y.lane[i]);
    sum_rows(r.distance, a, rows);
    if (o.class_weight_type != kAbsent) {
      EACH_LANE (i, span) a.lane[i] = targets.class_weight.lane[i] != 0 ? real(1) : real(0);
      sum_rows(r.weighted, a, rows);
    }
  }
  EACH_LANE (i, span) y.lane[i] = decay(y.lane[i] - maximum.lane[i]);
  sum_rows(r.exponentials, y, rows);
}

// The sums of the terms at this thread's positions, and of what they add to the divisor.
INLINE Sums measure_positions(thread RunningLanes& r, Span positions, Stage stage,
                              thread const Place& at, constant ChannelLossParams& p,
                              ChannelLossOptions o, LossInputs in, LossOutputs out) {
  const uint depth = DEPTH(4);
  const Span elements = first_elements(p, at, positions);
  if (o.staged != 0 && o.one_hot != 0) {
    observe_staged_row(r, stage, at.x, p, o);
  } else if (is_packed(o)) {
    for (uint done = 0; done < positions.count;) {
      const Rows rows = rows_from(done, positions, p.classes);
      observe_packed_rows(r, rows, p, o, in);
      done += rows.count;
    }
  } else {
    for (uint c = 0; c < p.classes; c += depth) {
      Pack ys[depth];
      UNROLL
      for (uint d = 0; d < depth; ++d) {
        load_class(ys[d], p, o, in, stage, at.x, min(c + d, p.classes - 1), elements);
      }
      UNROLL
      for (uint d = 0; d < depth; ++d) {
        const Span span = class_span(p, elements, c + d);
        if (c + d < p.classes) observe_class(r, ys[d], c + d, span, p, o, in);
      }
    }
  }
  if (o.one_hot != 0) {
    EACH_LANE (i, positions) {
      r.mass.lane[i] = 1;
      r.distance.lane[i] = r.maximum.lane[i] - r.distance.lane[i];
    }
  }
  Pack logarithm, weights, terms, ratios, divisors;
  load_weights(weights, p, o, in, positions);
  EACH_LANE (i, positions) logarithm.lane[i] = log(r.exponentials.lane[i]);
  EACH_LANE (i, positions) {
    const Running lane = {r.maximum.lane[i], r.exponentials.lane[i], r.mass.lane[i],
                          r.distance.lane[i], r.weighted.lane[i]};
    const Outcome outcome =
        conclude(lane, logarithm.lane[i], r.index.lane[i], weights.lane[i], p, o);
    terms.lane[i] = outcome.term;
    ratios.lane[i] = outcome.ratio;
    divisors.lane[i] = outcome.divisor;
  }
  if (o.summed == 0) store(sink(out.terms), positions, terms);
  if (o.saves != 0) store(sink(out.maxima), positions, r.maximum);
  if (o.saves != 0) store(sink(out.ratios), positions, ratios);
  if (o.saves_logs != 0) store(sink(out.logs), positions, logarithm);
  return Sums{sum_lanes(terms, positions), sum_lanes(divisors, positions)};
}

kernel void loss_positions(
    constant ChannelLossParams& p [[buffer(0)]], device const uchar* y [[buffer(1)]],
    device const uchar* labels [[buffer(2)]], device const uchar* class_weights [[buffer(3)]],
    device const uchar* weights [[buffer(4)]], device real* terms [[buffer(5)]],
    device real* counts [[buffer(6)]], device real* maxima [[buffer(7)]],
    device real* ratios [[buffer(8)]], device real* logs [[buffer(9)]],
    threadgroup real* memory [[threadgroup(0)]], uint3 group [[threadgroup_position_in_grid]],
    uint3 groups [[threadgroups_per_grid]], uint index [[thread_index_in_threadgroup]]) {
  const ChannelLossOptions o = OPTIONS(p);
  const Place at = place_of(p.walk, true, group, groups, index);
  const LossInputs in = inputs_of(p, o, at.item, y, labels, class_weights, weights);
  const LossOutputs out = outputs_of(p, at.item, terms, maxima, ratios, logs);
  Sums own = {0, 0};
  // Every thread takes every step, since staging has barriers.
  for (uint k = 0; k < p.walk.slice_steps; ++k) {
    const Span positions = span_at(p.walk, at, k);
    const Stage stage = stage_of(p, o, at, k, memory);
    RunningLanes r;
    EACH_LANE (i, positions) {
      r.maximum.lane[i] = LOWEST;
      r.exponentials.lane[i] = r.mass.lane[i] = r.distance.lane[i] = r.weighted.lane[i] = 0;
    }
    load_indices(r.index, in, o, positions);
    if (o.staged != 0) stage_in(stage, y, index, p.walk.across);
    if (positions.count == 0) continue;
    own = combine(own, measure_positions(r, positions, stage, at, p, o, in, out));
  }
  if (o.summed == 0) return;
  // The sum reuses the memory that held the rows.
  if (o.staged != 0) threadgroup_barrier(mem_flags::mem_threadgroup);
  store_sums(own, terms, counts, p.walk, group, groups, index, memory);
}

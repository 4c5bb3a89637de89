// The forward pass of softmax cross entropy and cosine distance. It reads the predictions once.
// class_loss.h has the formulas.
//
//   loss_rows        is for long rows of adjacent classes, such as a language model's logits
//   loss_positions   is for short rows, and for classes that are not the last axis
//
// Both write either each position's term or each threadgroup's sum of them. They can also save the
// numbers that the backward pass needs, and find each position's top class.
#include "terms.h"

struct LossOutputs {
  device real* terms;
  device real* maxima;
  device real* other_exps;
  device real* masses;
  device int* tops;
  device real* top_logits;
};

// Returns one item's part of all items' outputs.
INLINE LossOutputs outputs_of(constant LossParams& p, uint item, LossOutputs all) {
  const ulong first = item * p.positions;
  return LossOutputs{all.terms + first,  all.maxima + first, all.other_exps + first,
                     all.masses + first, all.tops + first,   all.top_logits + first};
}

// Writes the threadgroup's partial sum and partial count. Every thread must call this.
INLINE void store_sums(Sums own, device real* sums, device real* counts, constant Walk& walk,
                       uint3 threadgroup_position, uint3 threadgroups, uint thread_index,
                       threadgroup real* memory) {
  const Sums total =
      reduce(own, Team{thread_index, thread_index, walk.across * walk.down, 1}, memory);
  if (thread_index != 0) return;
  sums[ulong(threadgroup_position.y) * threadgroups.x + threadgroup_position.x] = total.first;
  counts[ulong(threadgroup_position.y) * threadgroups.x + threadgroup_position.x] = total.second;
}

// Each team takes one row, or one slice of a row.
kernel void loss_rows(constant LossParams& p [[buffer(0)]], device const uchar* y [[buffer(1)]],
                      device const uchar* labels [[buffer(2)]],
                      device const uchar* class_weights [[buffer(3)]],
                      device const uchar* weights [[buffer(4)]], device real* terms [[buffer(5)]],
                      device real* counts [[buffer(6)]], device real* maxima [[buffer(7)]],
                      device real* other_exps [[buffer(8)]], device real* masses [[buffer(9)]],
                      device Running* slices [[buffer(10)]], device Top* slice_tops [[buffer(11)]],
                      device int* tops [[buffer(12)]], device real* top_logits [[buffer(13)]],
                      threadgroup real* memory [[threadgroup(0)]],
                      uint3 threadgroup_position [[threadgroup_position_in_grid]],
                      uint3 threadgroups [[threadgroups_per_grid]],
                      uint thread_index [[thread_index_in_threadgroup]]) {
  const LossOptions o = OPTIONS(p);
  const Place at = row_place(p, o, threadgroup_position, threadgroups, thread_index);
  const LossInputs in = inputs_of(p, o, at.item, y, labels, class_weights, weights);
  const uint row = at.plane;
  const int label = at.steps != 0 ? index_at(in, o, row) : 0;
  slices += at.item * p.positions * p.slices;
  slice_tops += at.item * p.positions * p.slices;

  // Reduce the row. If this is only a slice, a second launch merges the slices and goes on from
  // here.
  Top top = no_top();
  const Running r = measure_row(top, at, label, p, o, in, Slices{slices, slice_tops}, memory);
  if (o.phase == kMeasureSlices) {
    if (!is_team_leader(p.walk, at)) return;
    slices[ulong(row) * p.slices + at.slice] = r;
    if (o.finds_tops != 0) slice_tops[ulong(row) * p.slices + at.slice] = top;
    return;
  }

  // One thread of each team computes the term, and saves what the backward pass needs.
  Sums own = {0, 0};
  if (is_team_leader(p.walk, at)) {
    const PositionResult result = finish_row(r, label, weight_at(p, o, in, row), p, o);
    const LossOutputs out =
        outputs_of(p, at.item, LossOutputs{terms, maxima, other_exps, masses, tops, top_logits});
    if (o.summed == 0) out.terms[row] = result.term;
    if (o.saves != 0) {
      out.maxima[row] = r.maximum;
      out.other_exps[row] = result.other_exps;
      if (saves_masses(o)) out.masses[row] = result.mass;
    }
    if (o.finds_tops != 0) {
      out.tops[row] = int(top.index);
      out.top_logits[row] = top.logit;
    }
    own = Sums{result.term, result.divisor};
  }
  if (o.summed != 0)
    store_sums(own, terms, counts, p.walk, threadgroup_position, threadgroups, thread_index,
               memory);
}

// The labels at a thread's positions, and the top classes so far.
struct Labels {
  Indices index;
  Pack picked;  // if one_hot: the y of each label's class
  Indices top;
  Pack top_logit;
};

INLINE void set_top(thread Labels& labels, uint i, Top top) {
  labels.top.element[i] = int(top.index);
  labels.top_logit.element[i] = top.logit;
}

INLINE void compare_class(thread Labels& labels, thread const Pack& y, uint c, Span positions) {
  EACH_ELEMENT (i, positions) {
    const Top top = {labels.top_logit.element[i], uint(labels.top.element[i])};
    set_top(labels, i, after_class(top, y.element[i], c));
  }
}

INLINE void store_tops(LossOutputs out, Span positions, thread const Labels& labels) {
  device int* first = out.tops + positions.offset;
  EACH_ELEMENT (i, positions)
    first[LAYOUT == STRIDED ? i * positions.stride : i] = labels.top.element[i];
  store(sink(out.top_logits), positions, labels.top_logit);
}

// Adds class `c` to the running sums of each of this thread's positions.
INLINE void accumulate_class(thread RunningPacks& r, thread Labels& labels, thread const Pack& y,
                             uint c, Span span, constant LossParams& p, LossOptions o,
                             LossInputs in) {
  if (o.one_hot != 0) {
    EACH_ELEMENT (i, span) {
      const real value = y.element[i], before = labels.picked.element[i];
      labels.picked.element[i] = uint(labels.index.element[i]) == c ? value : before;
    }
  } else {
    Targets targets;
    thread const Pack& a = targets.product;
    if (o.label_dtype == kAbsent) {
      EACH_ELEMENT (i, span)
        targets.label.element[i] = uint(labels.index.element[i]) == c ? real(1) : real(0);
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
  // One exponential serves both cases: it rescales the sum if y is a new maximum, and is otherwise
  // added to the sum.
  Prefetcher next = prefetcher_for_step(in.y, span);
  EACH_ELEMENT_FETCHING (i, span, next) {
    const real delta = y.element[i] - r.maximum.element[i];
    const real small = exp_nonpositive(-fabs(delta));
    r.other_exps.element[i] = fma(r.other_exps.element[i], delta > 0 ? small : real(1), small);
    r.maximum.element[i] = fmax(r.maximum.element[i], y.element[i]);
  }
}

// Accumulates the classes one after another, for all of this thread's positions.
INLINE void accumulate_classes(thread RunningPacks& r, thread Labels& labels, Span positions,
                               Stage stage, thread const Place& at, constant LossParams& p,
                               LossOptions o, LossInputs in) {
  const uint depth = DEPTH(4);
  const Span elements = first_elements(p, at, positions);
  const Running nothing = no_classes(p.largest_real);
  ChainPacks earlier;
  if (o.chained != 0)
    EACH_ELEMENT (i, positions) set_element(earlier, i, chain_of(nothing));
  Pack ys[depth];
  for (uint first = 0; first < p.classes; first += PART_STEPS) {
    const uint end = o.chained != 0 ? min(first + PART_STEPS, p.classes) : p.classes;
    LOAD_AHEAD (turn, first, end, 1, depth) {
      const uint c = turn.index;
      if (turn.loads) {
        load_class(ys[turn.slot], p, o, in, stage, at.x, min(c, end - 1), elements);
      } else if (c < end) {
        if (o.finds_tops != 0) compare_class(labels, ys[turn.slot], c, positions);
        if (o.capped != 0) apply_cap(ys[turn.slot], positions, p.cap);
        accumulate_class(r, labels, ys[turn.slot], c, class_span(p, elements, c), p, o, in);
      }
    }
    if (o.chained == 0) return;
    EACH_ELEMENT (i, positions) {
      set_element(earlier, i, extended(element_of(earlier, i), element_of(r, i)));
      set_element(r, i, nothing);
    }
  }
  if (o.chained != 0)
    EACH_ELEMENT (i, positions) set_element(r, i, value_of(element_of(earlier, i)));
}

// A faster path for a staged row with a one-hot label: find the maximum, and then sum. The 1 in R
// is subtracted from the label's exponential. That is accurate, because the term can only be small
// when the label has the largest logit.
INLINE void accumulate_staged_row(thread RunningPacks& r, thread Labels& labels, Stage stage,
                                  uint row, constant LossParams& p, LossOptions o) {
  const uint label = min(uint(labels.index.element[0]), p.classes - 1), last = p.classes - 1;
  const real picked = staged_class(stage, o, row, label);
  if (o.finds_tops != 0) {
    Top top = no_top();
    for (uint c = 0; c < p.classes; ++c) top = after_class(top, staged_class(stage, o, row, c), c);
    set_top(labels, 0, top);
  }
  // Overwrite the label's class with the last class, so that the loops cover all the others.
  write_staged(staged_row(stage, row), o.y_dtype, label, staged_class(stage, o, row, last));
  real maximum = fmax(-p.largest_real, picked);
  for (uint c = 0; c < last; ++c) maximum = fmax(maximum, staged_class(stage, o, row, c));
  real other_exps = exp_nonpositive(picked - maximum) - 1;
  for (uint c = 0; c < last; ++c)
    other_exps += exp_nonpositive(staged_class(stage, o, row, c) - maximum);
  r.maximum.element[0] = maximum;
  r.other_exps.element[0] = other_exps;
  labels.picked.element[0] = picked;
}

#if LAYOUT == SOLO
// Accumulates short rows on a CPU, where one pack holds several whole rows.
INLINE void accumulate_rows_end_to_end(thread RunningPacks& r, thread Labels& labels, Rows rows,
                                       constant LossParams& p, LossOptions o, LossInputs in) {
  const Span span = rows.span;
  Pack y, maximum;
  load(y, in.y, o.one_hot != 0 ? without_prefetch(span) : span);
  for (uint row = 0; o.finds_tops != 0 && row < rows.count; ++row)
    set_top(labels, rows.first + row, top_among(y.element + row * rows.length, rows.length, 0));
  if (o.capped != 0) apply_cap(y, span, p.cap);
  if (o.cosine == 0) {
    max_rows(r.maximum, y, rows, -p.largest_real);
    fill_rows(maximum, r.maximum, rows);
  }
  if (o.one_hot != 0) {
    for (uint row = 0; row < rows.count; ++row)
      labels.picked.element[rows.first + row] = y.element[label_in(rows, row, labels.index)];
    Prefetcher next = prefetcher_for_step(in.y, span);
    EACH_ELEMENT_FETCHING (i, span, next)
      y.element[i] = exp_nonpositive(y.element[i] - maximum.element[i]);
    // Subtract the 1 at the label, as `accumulate_staged_row` does.
    for (uint row = 0; row < rows.count; ++row) y.element[label_in(rows, row, labels.index)] -= 1;
    return sum_rows(r.other_exps, y, rows);
  }
  Targets targets;
  thread Pack& a = targets.product;
  if (o.label_dtype == kAbsent) mark_classes(targets.label, labels.index, rows);
  load_targets(targets, p, o, in, span);
  if (o.cosine != 0) {
    EACH_ELEMENT (i, span) a.element[i] = targets.label.element[i] * y.element[i];
    return sum_rows(r.distance, a, rows);
  }
  sum_rows(r.mass, a, rows);
  EACH_ELEMENT (i, span) a.element[i] = times(a.element[i], maximum.element[i] - y.element[i]);
  sum_rows(r.distance, a, rows);
  if (o.class_weight_dtype != kAbsent) {
    EACH_ELEMENT (i, span) a.element[i] = targets.class_weight.element[i] != 0 ? real(1) : real(0);
    sum_rows(r.weighted, a, rows);
  }
  // Leave the maxima out of the sum, and then add back all but one of any that are tied.
  Pack largest, counts;
  EACH_ELEMENT (i, span) {
    largest.element[i] = y.element[i] == maximum.element[i] ? real(1) : real(0);
    y.element[i] = exp_nonpositive(y.element[i] - maximum.element[i]) - largest.element[i];
  }
  sum_rows(r.other_exps, y, rows);
  sum_rows(counts, largest, rows);
  for (uint row = rows.first; row < rows.first + rows.count; ++row)
    r.other_exps.element[row] += counts.element[row] - 1;
}
#endif

// Computes the terms at this thread's positions and stores what the options ask for. Returns the
// sum of the terms, and the positions' contribution to the divisor of a mean.
INLINE Sums measure_positions(thread Labels& labels, Span positions, Stage stage,
                              thread const Place& at, constant LossParams& p, LossOptions o,
                              LossInputs in, LossOutputs out) {
  // Accumulate the classes, in the way that suits the layout.
  RunningPacks r;
  fill(r, positions, no_classes(p.largest_real));
  fill(labels.picked, positions, 0);
  if (o.finds_tops != 0)
    EACH_ELEMENT (i, positions) set_top(labels, i, no_top());
  if (LAYOUT != SOLO && o.staged != 0 && o.one_hot != 0) {
    accumulate_staged_row(r, labels, stage, at.x, p, o);
#if LAYOUT == SOLO
  } else if (o.end_to_end != 0) {
    for (uint done = 0; done < positions.count;) {
      const Rows rows = rows_from(done, positions, p.classes);
      accumulate_rows_end_to_end(r, labels, rows, p, o, in);
      done += rows.count;
    }
#endif
  } else {
    accumulate_classes(r, labels, positions, stage, at, p, o, in);
  }
  if (o.one_hot != 0) {
    EACH_ELEMENT (i, positions) {
      r.mass.element[i] = 1;
      r.distance.element[i] = r.maximum.element[i] - labels.picked.element[i];
    }
  }

  // Compute each position's term.
  Pack logarithm, weights, terms, divisors;
  load_weights(weights, p, o, in, positions);
  EACH_ELEMENT (i, positions) logarithm.element[i] = log_one_plus(r.other_exps.element[i]);
  if (o.has_z_loss != 0) {
    EACH_ELEMENT (i, positions)
      r.distance.element[i] += z_term(r.maximum.element[i], logarithm.element[i], p);
  }
  EACH_ELEMENT (i, positions) {
    const PositionResult result = finish_position(
        element_of(r, i), logarithm.element[i], labels.index.element[i], weights.element[i], p, o);
    terms.element[i] = result.term;
    r.other_exps.element[i] = result.other_exps;
    r.mass.element[i] = result.mass;
    divisors.element[i] = result.divisor;
  }
  if (o.summed == 0) store(sink(out.terms), positions, terms);
  if (o.saves != 0) {
    store(sink(out.maxima), positions, r.maximum);
    store(sink(out.other_exps), positions, r.other_exps);
    if (saves_masses(o)) store(sink(out.masses), positions, r.mass);
  }
  if (o.finds_tops != 0) store_tops(out, positions, labels);
  return Sums{sum_elements(terms, positions), sum_elements(divisors, positions)};
}

// Each thread takes a pack of positions at each step, and goes through all their classes.
kernel void loss_positions(constant LossParams& p [[buffer(0)]],
                           device const uchar* y [[buffer(1)]],
                           device const uchar* labels [[buffer(2)]],
                           device const uchar* class_weights [[buffer(3)]],
                           device const uchar* weights [[buffer(4)]],
                           device real* terms [[buffer(5)]], device real* counts [[buffer(6)]],
                           device real* maxima [[buffer(7)]], device real* other_exps [[buffer(8)]],
                           device real* masses [[buffer(9)]], device int* tops [[buffer(10)]],
                           device real* top_logits [[buffer(11)]],
                           threadgroup real* memory [[threadgroup(0)]],
                           uint3 threadgroup_position [[threadgroup_position_in_grid]],
                           uint3 threadgroups [[threadgroups_per_grid]],
                           uint thread_index [[thread_index_in_threadgroup]]) {
  const LossOptions o = OPTIONS(p);
  const Place at = place_of(p.walk, true, threadgroup_position, threadgroups, thread_index);
  const LossInputs in = inputs_of(p, o, at.item, y, labels, class_weights, weights);
  const LossOutputs out =
      outputs_of(p, at.item, LossOutputs{terms, maxima, other_exps, masses, tops, top_logits});
  Sums own = {0, 0};
  // Every thread takes every step, even an empty one, because staging has barriers.
  for (uint k = 0; k < p.walk.slice_steps; ++k) {
    const Span positions = span_at(p.walk, at, k);
    const Stage stage = stage_of(p, o, at, ITEM_IN(p, y, at.item), k, memory);
    Labels given;
    load_indices(given.index, in, o, positions);
    if (o.staged != 0) stage_in(stage, Source{y, o.y_dtype}, thread_index, p.walk.across);
    if (positions.count == 0) continue;
    own = combine(own, measure_positions(given, positions, stage, at, p, o, in, out));
  }
  if (o.summed == 0) return;
  // The sum reuses the memory that held the rows.
  if (o.staged != 0) threadgroup_barrier(mem_flags::mem_threadgroup);
  store_sums(own, terms, counts, p.walk, threadgroup_position, threadgroups, thread_index, memory);
}

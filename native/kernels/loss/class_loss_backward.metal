// The backward pass of softmax cross entropy and cosine distance. Given the numbers that the
// forward pass saved for each position, it is elementwise. class_loss.h has the formulas.
//
//   loss_rows_backward        is for long rows of adjacent classes
//   loss_positions_backward   is for short rows, and for classes that are not the last axis
#include "gradients.h"

struct SavedArrays {
  device const real* cotangent;
  device const real* logsumexp_cotangent;
  device const real* maxima;
  device const real* other_exps;
  device const real* masses;
};

INLINE SavedArrays saved_arrays(constant LossParams& p, LossOptions o, uint item,
                                device const real* cotangent,
                                device const real* logsumexp_cotangent, device const real* maxima,
                                device const real* other_exps, device const real* masses) {
  const ulong cotangents = o.cotangent_broadcast == kFull ? p.positions : 1;
  return SavedArrays{cotangent + ITEM_IN(p, cotangent, item) * cotangents,
                     logsumexp_cotangent + ITEM_IN(p, logsumexp_cotangent, item) * p.positions,
                     maxima + ITEM_IN(p, maxima, item) * p.positions,
                     other_exps + ITEM_IN(p, other_exps, item) * p.positions,
                     masses + ITEM_IN(p, masses, item) * p.positions};
}

// Reads one position's saved numbers, for the row kernel.
INLINE SavedRow saved_row(ulong position, real weight, SavedArrays arrays, LossOptions o) {
  SavedRow row = {
      arrays.cotangent[o.cotangent_broadcast == kFull ? position : 0], 0, weight, 0, 0, 1};
  if (o.cosine != 0) return row;
  if (o.has_logsumexp_cotangent != 0)
    row.logsumexp_cotangent = arrays.logsumexp_cotangent[position];
  row.maximum = arrays.maxima[position];
  row.other_exps = arrays.other_exps[position];
  if (saves_masses(o)) row.mass = arrays.masses[position];
  return row;
}

// Loads the saved numbers of a span of positions, for the position kernel.
INLINE void load_saved(thread Saved& saved, Span positions, SavedArrays arrays, LossOptions o) {
  if (o.cotangent_broadcast == kFull) {
    load(saved.factor, source(arrays.cotangent), positions);
  } else {
    fill(saved.factor, positions, arrays.cotangent[0]);
  }
  if (o.cosine != 0) return;
  load(saved.maximum, source(arrays.maxima), positions);
  load(saved.other_exps, source(arrays.other_exps), positions);
  if (saves_masses(o)) load(saved.mass, source(arrays.masses), positions);
  if (o.has_logsumexp_cotangent != 0) {
    load(saved.softmax_scale, source(arrays.logsumexp_cotangent), positions);
  } else if (o.has_z_loss != 0) {
    fill(saved.softmax_scale, positions, 0);
  }
}

// Derives the other fields of Saved. This is separate from `load_saved` so that staging can start
// while those loads are in flight.
INLINE void complete_saved(thread Saved& saved, thread const Pack& weights, Span positions,
                           thread const Indices& indices, constant LossParams& p, LossOptions o) {
  EACH_ELEMENT (i, positions) {
    const real factor = product_or_zero(weights.element[i], saved.factor.element[i]);
    saved.factor.element[i] = is_ignored(p, indices.element[i]) ? real(0) : factor;
  }
  if (o.cosine != 0) return;
  thread Pack& other_exps = saved.other_exps;
  if (needs_logs(o) || o.has_z_loss != 0)
    EACH_ELEMENT (i, positions) saved.logarithm.element[i] = log_one_plus(other_exps.element[i]);
  thread Pack& added = saved.softmax_scale;
  if (o.has_z_loss != 0) {
    EACH_ELEMENT (i, positions) {
      added.element[i] += z_cotangent(saved.factor.element[i], saved.maximum.element[i],
                                      saved.logarithm.element[i], p);
    }
  }
  if (adds_softmax(o))
    EACH_ELEMENT (i, positions)
      added.element[i] = scale_of(added.element[i], other_exps.element[i]);
  if (saves_masses(o)) {
    EACH_ELEMENT (i, positions)
      other_exps.element[i] = other_exps_if_labelled(other_exps.element[i], saved.mass.element[i]);
  } else if (o.one_hot == 0) {
    fill(saved.mass, positions, 1);
  }
  EACH_ELEMENT (i, positions)
    saved.scale.element[i] = scale_of(saved.factor.element[i], other_exps.element[i]);
}

// Each team takes one row, or one slice of a row.
kernel void loss_rows_backward(
    constant LossParams& p [[buffer(0)]], device const uchar* y [[buffer(1)]],
    device const uchar* labels [[buffer(2)]], device const uchar* class_weights [[buffer(3)]],
    device const uchar* weights [[buffer(4)]], device const real* cotangent [[buffer(5)]],
    device const real* maxima [[buffer(6)]], device const real* other_exps [[buffer(7)]],
    device const real* masses [[buffer(8)]], device uchar* dy [[buffer(9)]],
    device uchar* dlabels [[buffer(10)]], device uchar* dclass_weights [[buffer(11)]],
    device const real* logsumexp_cotangent [[buffer(12)]],
    uint3 threadgroup_position [[threadgroup_position_in_grid]],
    uint3 threadgroups [[threadgroups_per_grid]],
    uint thread_index [[thread_index_in_threadgroup]]) {
  const LossOptions o = OPTIONS(p);
  const Place at = row_place(p, o, threadgroup_position, threadgroups, thread_index);
  if (at.steps == 0) return;
  const LossInputs in = inputs_of(p, o, at.item, y, labels, class_weights, weights);
  const ulong before = at.item * p.positions * p.classes;
  const TargetGradients out = {sink(dlabels, o.label_dtype, before),
                               sink(dclass_weights, kReal, before)};

  const uint row = at.plane;
  const int label = index_at(in, o, row);
  Saved saved;
  const SavedArrays arrays =
      saved_arrays(p, o, at.item, cotangent, logsumexp_cotangent, maxima, other_exps, masses);
  fill_saved(saved, at.span, saved_row(row, weight_at(p, o, in, row), arrays, o), label, p, o);
  differentiate_row(at, label, saved, sink(dy, o.y_dtype, before), out, p, o, in);
}

// Writes the gradients of every class at this thread's positions. `dy` is at the item's start.
INLINE void differentiate_positions(Span elements, thread const Saved& saved,
                                    thread const Indices& indices, Stage stage, uint row, Sink dy,
                                    TargetGradients out, constant LossParams& p, LossOptions o,
                                    LossInputs in) {
  const uint depth = DEPTH(4);
  Pack ys[depth];
  LOAD_AHEAD (turn, 0, p.classes, 1, depth) {
    const uint c = turn.index;
    thread Pack& y = ys[turn.slot];
    if (turn.loads) {
      if (needs_y(o)) load_class(y, p, o, in, stage, row, min(c, p.classes - 1), elements);
      continue;
    }
    if (c >= p.classes) continue;
    const Span span = class_span(p, elements, c);
    if (o.one_hot != 0) {
      Prefetcher next = prefetcher_for_step(in.y, span);
      // GCC would not vectorise these two loops if they were one.
      EACH_ELEMENT_FETCHING (i, span, next)
        y.element[i] = exp_nonpositive(y.element[i] - saved.maximum.element[i]);
      EACH_ELEMENT (i, span) {
        const bool is_label = uint(indices.element[i]) == c;
        y.element[i] = gradient_from_exponential(y.element[i], is_label, saved, i);
      }
    } else {
      Targets targets;
      if (o.label_dtype == kAbsent) {
        EACH_ELEMENT (i, span)
          targets.label.element[i] = uint(indices.element[i]) == c ? real(1) : real(0);
      }
      Pack slopes;
      if (o.capped != 0) apply_cap(y, slopes, span, p.cap);
      differentiate(y, targets, saved, span, out, p, o, in);
      if (o.capped != 0) through_cap(y, slopes, span);
    }
    if (o.y_gradient == 0) continue;
    if (o.staged != 0) {
      write_staged(staged_row(stage, row), o.y_dtype, c, y.element[0]);
    } else {
      prefetch_rows(Source{dy.data, dy.dtype}, p, elements, c);
      store(dy, span, y);
    }
  }
}

// A faster path for a staged row with a one-hot label. It treats every class as unlabelled, and
// then corrects the labelled one.
INLINE void differentiate_staged_row(thread const Saved& saved, int index, Stage stage, uint row,
                                     constant LossParams& p, LossOptions o) {
  threadgroup uchar* memory = staged_row(stage, row);
  const uint label = min(uint(index), p.classes - 1);
  const real picked = staged_class(stage, o, row, label);
  const uint depth = 4;
  real ys[depth];
  LOAD_AHEAD (turn, 0, p.classes, 1, depth) {
    if (turn.index >= p.classes) continue;
    if (turn.loads) {
      ys[turn.slot] = staged_class(stage, o, row, turn.index);
    } else {
      write_staged(memory, o.y_dtype, turn.index, one_hot_gradient(ys[turn.slot], false, saved, 0));
    }
  }
  write_staged(memory, o.y_dtype, label, one_hot_gradient(picked, label == uint(index), saved, 0));
}

#if LAYOUT == SOLO
// The path for short rows on a CPU, where one pack holds several whole rows.
INLINE void differentiate_rows_end_to_end(Span positions, thread const Saved& saved,
                                          thread const Indices& indices, Sink dy,
                                          TargetGradients out, constant LossParams& p,
                                          LossOptions o, LossInputs in) {
  for (uint done = 0; done < positions.count;) {
    const Rows rows = rows_from(done, positions, p.classes);
    done += rows.count;
    Pack y;
    Saved repeated;
    Targets targets;
    if (needs_y(o)) load(y, in.y, without_prefetch(rows.span));
    if (o.cosine == 0) fill_rows(repeated.scale, saved.scale, rows);
    if (o.cosine == 0) fill_rows(repeated.maximum, saved.maximum, rows);
    if (o.one_hot != 0) {
      // Only the labelled element of each row needs R, so the others are done first.
      thread Pack& gradient = repeated.scale;
      Prefetcher next = prefetcher_for_step(in.y, rows.span);
      EACH_ELEMENT_FETCHING (i, rows.span, next) {
        y.element[i] = exp_nonpositive(y.element[i] - repeated.maximum.element[i]);
        gradient.element[i] = times(repeated.scale.element[i], y.element[i]);
      }
      for (uint row = 0; row < rows.count; ++row) {
        const uint i = label_in(rows, row, indices);
        const bool is_label = uint(indices.element[rows.first + row]) < p.classes;
        gradient.element[i] =
            gradient_from_exponential(y.element[i], is_label, saved, rows.first + row);
      }
      store(dy, rows.span, gradient);
      continue;
    }
    if (o.cosine != 0 || needs_logs(o)) fill_rows(repeated.factor, saved.factor, rows);
    if (o.cosine == 0) fill_rows(repeated.other_exps, saved.other_exps, rows);
    if (o.cosine == 0) fill_rows(repeated.mass, saved.mass, rows);
    if (needs_logs(o)) fill_rows(repeated.logarithm, saved.logarithm, rows);
    if (o.label_dtype == kAbsent) mark_classes(targets.label, indices, rows);
    if (adds_softmax(o)) fill_rows(repeated.softmax_scale, saved.softmax_scale, rows);
    Pack slopes;
    if (o.capped != 0) apply_cap(y, slopes, rows.span, p.cap);
    differentiate(y, targets, repeated, rows.span, out, p, o, in);
    if (o.capped != 0) through_cap(y, slopes, rows.span);
    if (o.y_gradient != 0) store(dy, rows.span, y);
  }
}
#endif

// Each thread takes a pack of positions at each step, and goes through all their classes.
kernel void loss_positions_backward(
    constant LossParams& p [[buffer(0)]], device const uchar* y [[buffer(1)]],
    device const uchar* labels [[buffer(2)]], device const uchar* class_weights [[buffer(3)]],
    device const uchar* weights [[buffer(4)]], device const real* cotangent [[buffer(5)]],
    device const real* maxima [[buffer(6)]], device const real* other_exps [[buffer(7)]],
    device const real* masses [[buffer(8)]], device uchar* dy [[buffer(9)]],
    device uchar* dlabels [[buffer(10)]], device uchar* dclass_weights [[buffer(11)]],
    device const real* logsumexp_cotangent [[buffer(12)]],
    threadgroup real* memory [[threadgroup(0)]],
    uint3 threadgroup_position [[threadgroup_position_in_grid]],
    uint3 threadgroups [[threadgroups_per_grid]],
    uint thread_index [[thread_index_in_threadgroup]]) {
  const LossOptions o = OPTIONS(p);
  const Place at = place_of(p.walk, true, threadgroup_position, threadgroups, thread_index);
  const LossInputs in = inputs_of(p, o, at.item, y, labels, class_weights, weights);
  const SavedArrays arrays =
      saved_arrays(p, o, at.item, cotangent, logsumexp_cotangent, maxima, other_exps, masses);
  const ulong before = at.item * p.positions * p.classes;
  const TargetGradients out = {sink(dlabels, o.label_dtype, before),
                               sink(dclass_weights, kReal, before)};
  // Every thread takes every step, even an empty one, because staging has barriers.
  for (uint k = 0; k < p.walk.slice_steps; ++k) {
    const Span positions = span_at(p.walk, at, k);
    const Stage stage = stage_of(p, o, at, ITEM_IN(p, y, at.item), k, memory);

    // Load the positions' labels, weights and saved numbers, and stage their rows.
    Saved saved;
    Indices indices;
    Pack row_weights;
    load_indices(indices, in, o, positions);
    load_weights(row_weights, p, o, in, positions);
    load_saved(saved, positions, arrays, o);
    if (o.staged != 0) stage_in(stage, Source{y, o.y_dtype}, thread_index, p.walk.across);
    complete_saved(saved, row_weights, positions, indices, p, o);

    // Write the gradients, in the way that suits the layout.
    const Sink to = sink(dy, o.y_dtype, before);
#if LAYOUT == SOLO
    if (o.end_to_end != 0) {
      differentiate_rows_end_to_end(positions, saved, indices, to, out, p, o, in);
      continue;
    }
#endif
    if (positions.count != 0 && LAYOUT != SOLO && o.staged != 0 && o.one_hot != 0) {
      differentiate_staged_row(saved, indices.element[0], stage, at.x, p, o);
    } else if (positions.count != 0) {
      differentiate_positions(first_elements(p, at, positions), saved, indices, stage, at.x, to,
                              out, p, o, in);
    }
    if (o.staged != 0 && o.y_gradient != 0) {
      stage_out(stage_of(p, o, at, at.item, k, memory), dy, thread_index, p.walk.across);
    }
  }
}

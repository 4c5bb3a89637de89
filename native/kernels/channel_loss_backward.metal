// The backward pass of softmax cross entropy and cosine distance. It is elementwise, given the two
// numbers that the forward pass saved for each position.
#include "channel_loss.h"

struct SavedArrays {
  device const real* cotangent;
  device const real* maxima;
  device const real* ratios;
  device const real* logs;
};

// For each lane, what belongs to its position.
struct Saved {
  Pack factor;  // cotangent times weight; 0 if ignored
  Pack maximum;
  Pack ratio;
  Pack logarithm;
};

INLINE bool needs_logs(ChannelLossOptions o) {
  return o.cosine == 0 && (o.label_gradient != 0 || o.class_weight_gradient != 0);
}

INLINE bool needs_y(ChannelLossOptions o) { return o.cosine == 0 || o.label_gradient != 0; }

INLINE SavedArrays saved_arrays(constant ChannelLossParams& p, ChannelLossOptions o, uint item,
                                device const real* cotangent, device const real* maxima,
                                device const real* ratios, device const real* logs) {
  const ulong first = item * p.positions;
  return SavedArrays{cotangent + (o.cotangent_spread == kFull ? first : item), maxima + first,
                     ratios + first, logs + first};
}

// For a row kernel: one position, in every lane.
INLINE void spread_saved(thread Saved& saved, Span lanes, ulong position, int index,
                         SavedArrays arrays, constant ChannelLossParams& p, ChannelLossOptions o,
                         LossInputs in) {
  const real cotangent = arrays.cotangent[o.cotangent_spread == kFull ? position : 0];
  const real factor = times(weight_at(p, o, in, position), cotangent);
  fill(saved.factor, lanes, is_ignored(p, index) ? real(0) : factor);
  if (o.cosine != 0) return;
  fill(saved.maximum, lanes, arrays.maxima[position]);
  fill(saved.ratio, lanes, arrays.ratios[position]);
  if (needs_logs(o)) fill(saved.logarithm, lanes, arrays.logs[position]);
}

// For a position kernel.
INLINE void load_saved(thread Saved& saved, Span positions, thread const Indices& indices,
                       SavedArrays arrays, constant ChannelLossParams& p, ChannelLossOptions o,
                       LossInputs in) {
  Pack weights;
  load_weights(weights, p, o, in, positions);
  if (o.cotangent_spread == kFull) {
    load(saved.factor, source(arrays.cotangent), positions);
  } else {
    fill(saved.factor, positions, arrays.cotangent[0]);
  }
  EACH_LANE (i, positions) {
    const real factor = times(weights.lane[i], saved.factor.lane[i]);
    saved.factor.lane[i] = is_ignored(p, indices.lane[i]) ? real(0) : factor;
  }
  if (o.cosine != 0) return;
  load(saved.maximum, source(arrays.maxima), positions);
  load(saved.ratio, source(arrays.ratios), positions);
  if (needs_logs(o)) load(saved.logarithm, source(arrays.logs), positions);
}

struct TargetGradients {
  Sink labels;
  Sink class_weights;  // per element, to be summed afterwards
};

// Replaces y with its gradient, and writes the others. For class indices, the caller has put the
// one-hot values in `targets.label`.
INLINE void differentiate(thread Pack& y, thread Targets& targets, thread const Saved& saved,
                          Span span, TargetGradients out, constant ChannelLossParams& p,
                          ChannelLossOptions o, LossInputs in) {
  thread const Pack& f = saved.factor;
  if (o.one_hot != 0) {
    EACH_LANE (i, span) {
      const real e = decay(y.lane[i] - saved.maximum.lane[i]);
      y.lane[i] = times(f.lane[i], fma(e, saved.ratio.lane[i], -targets.label.lane[i]));
    }
    return;
  }
  load_targets(targets, p, o, in, span);
  Pack result;
  if (o.cosine != 0) {
    if (o.label_gradient != 0) {
      EACH_LANE (i, span) result.lane[i] = times(f.lane[i], -y.lane[i]);
      store(out.labels, span, result);
    }
    EACH_LANE (i, span) y.lane[i] = times(f.lane[i], -targets.label.lane[i]);
    return;
  }
  if (needs_logs(o)) {
    // An index out of range left NaN in the ratio.
    Pack surprise;
    EACH_LANE (i, span) {
      const real minus_log_p = (saved.maximum.lane[i] - y.lane[i]) + saved.logarithm.lane[i];
      surprise.lane[i] = times(f.lane[i], minus_log_p + 0 * saved.ratio.lane[i]);
    }
    if (o.class_weight_gradient != 0) {
      EACH_LANE (i, span) result.lane[i] = times(targets.label.lane[i], surprise.lane[i]);
      store(out.class_weights, span, result);
    }
    if (o.label_gradient != 0) {
      if (o.class_weight_type == kAbsent) fill(targets.class_weight, span, 1);
      EACH_LANE (i, span) {
        result.lane[i] = times(targets.class_weight.lane[i] * (1 - p.smoothing), surprise.lane[i]);
      }
      store(out.labels, span, result);
    }
  }
  EACH_LANE (i, span) {
    const real e = decay(y.lane[i] - saved.maximum.lane[i]);
    y.lane[i] = times(f.lane[i], times(saved.ratio.lane[i], e) - targets.product.lane[i]);
  }
}

kernel void loss_rows_backward(
    constant ChannelLossParams& p [[buffer(0)]], device const uchar* y [[buffer(1)]],
    device const uchar* labels [[buffer(2)]], device const uchar* class_weights [[buffer(3)]],
    device const uchar* weights [[buffer(4)]], device const real* cotangent [[buffer(5)]],
    device const real* maxima [[buffer(6)]], device const real* ratios [[buffer(7)]],
    device const real* logs [[buffer(8)]], device uchar* dy [[buffer(9)]],
    device uchar* dlabels [[buffer(10)]], device uchar* dclass_weights [[buffer(11)]],
    uint3 group [[threadgroup_position_in_grid]], uint3 groups [[threadgroups_per_grid]],
    uint index [[thread_index_in_threadgroup]]) {
  const ChannelLossOptions o = OPTIONS(p);
  const uint depth = DEPTH(4);
  const Place at = place_of(p.walk, true, group, groups, index);
  if (at.steps == 0) return;
  const LossInputs in = inputs_of(p, o, at.item, y, labels, class_weights, weights);
  const ulong before = at.item * p.positions * p.classes;
  const TargetGradients out = {sink(dlabels, o.label_type, before),
                               sink(dclass_weights, kReal, before)};

  const int label = index_at(in, o, at.channel);
  Saved saved;
  const SavedArrays arrays = saved_arrays(p, o, at.item, cotangent, maxima, ratios, logs);
  spread_saved(saved, at.lanes, at.channel, label, arrays, p, o, in);

  for (uint k = 0; k < at.steps; k += depth) {
    Span spans[depth];
    Pack ys[depth];
    UNROLL
    for (uint d = 0; d < depth; ++d) {
      spans[d] = span_at(p.walk, at, k + d);
      if (needs_y(o)) load(ys[d], in.y, spans[d]);
    }
    UNROLL
    for (uint d = 0; d < depth; ++d) {
      const Span span = spans[d];
      if (span.count == 0) continue;
      const uint first = first_class(p, at, span);
      if (o.one_hot != 0 && uint(label) - first >= span.count * span.stride) {
        // Most packs of a long row do not hold the label.
        const real factor = saved.factor.lane[0];
        const real scale = factor * saved.ratio.lane[0];
        const real maximum = saved.maximum.lane[0];
        EACH_LANE (i, span) ys[d].lane[i] = scale * decay(ys[d].lane[i] - maximum);
        if (factor == 0) fill(ys[d], span, 0);
        store(sink(dy, o.y_type, before), span, ys[d]);
        continue;
      }
      Targets targets;
      if (o.label_type == kAbsent) {
        EACH_LANE (i, span) targets.label.lane[i] = is_class(first, i, span, label);
      }
      differentiate(ys[d], targets, saved, span, out, p, o, in);
      if (o.y_gradient != 0) store(sink(dy, o.y_type, before), span, ys[d]);
    }
  }
}

// Writes the gradients of every class at this thread's positions. `dy` is at the item's start.
INLINE void differentiate_positions(Span elements, thread const Saved& saved,
                                    thread const Indices& indices, Stage stage, uint row, Sink dy,
                                    TargetGradients out, constant ChannelLossParams& p,
                                    ChannelLossOptions o, LossInputs in) {
  const uint depth = DEPTH(4);
  for (uint first = 0; first < p.classes; first += depth) {
    Pack ys[depth];
    UNROLL
    for (uint d = 0; d < depth; ++d) {
      if (needs_y(o))
        load_class(ys[d], p, o, in, stage, row, min(first + d, p.classes - 1), elements);
    }
    UNROLL
    for (uint d = 0; d < depth; ++d) {
      const uint c = first + d;
      if (c >= p.classes) continue;
      const Span span = class_span(p, elements, c);
      Targets targets;
      if (o.label_type == kAbsent) {
        EACH_LANE (i, span) targets.label.lane[i] = uint(indices.lane[i]) == c ? real(1) : real(0);
      }
      differentiate(ys[d], targets, saved, span, out, p, o, in);
      if (o.y_gradient == 0) continue;
      if (o.staged != 0) {
        write_staged(staged_row(stage, row), o.y_type, c, ys[d].lane[0]);
      } else {
        prefetch_rows(Source{dy.data, dy.type}, p, elements, c);
        store(dy, span, ys[d]);
      }
    }
  }
}

// The same, with the rows end to end in packs.
INLINE void differentiate_packed_rows(Span positions, thread const Saved& saved,
                                      thread const Indices& indices, Sink dy, TargetGradients out,
                                      constant ChannelLossParams& p, ChannelLossOptions o,
                                      LossInputs in) {
  for (uint done = 0; done < positions.count;) {
    const Rows rows = rows_from(done, positions, p.classes);
    Pack y;
    Saved spread;
    Targets targets;
    if (needs_y(o)) load(y, in.y, rows.span);
    fill_rows(spread.factor, saved.factor, rows);
    if (o.cosine == 0) fill_rows(spread.maximum, saved.maximum, rows);
    if (o.cosine == 0) fill_rows(spread.ratio, saved.ratio, rows);
    if (needs_logs(o)) fill_rows(spread.logarithm, saved.logarithm, rows);
    if (o.label_type == kAbsent) mark_classes(targets.label, indices, rows);
    differentiate(y, targets, spread, rows.span, out, p, o, in);
    if (o.y_gradient != 0) store(dy, rows.span, y);
    done += rows.count;
  }
}

kernel void loss_positions_backward(
    constant ChannelLossParams& p [[buffer(0)]], device const uchar* y [[buffer(1)]],
    device const uchar* labels [[buffer(2)]], device const uchar* class_weights [[buffer(3)]],
    device const uchar* weights [[buffer(4)]], device const real* cotangent [[buffer(5)]],
    device const real* maxima [[buffer(6)]], device const real* ratios [[buffer(7)]],
    device const real* logs [[buffer(8)]], device uchar* dy [[buffer(9)]],
    device uchar* dlabels [[buffer(10)]], device uchar* dclass_weights [[buffer(11)]],
    threadgroup real* memory [[threadgroup(0)]], uint3 group [[threadgroup_position_in_grid]],
    uint3 groups [[threadgroups_per_grid]], uint index [[thread_index_in_threadgroup]]) {
  const ChannelLossOptions o = OPTIONS(p);
  const Place at = place_of(p.walk, true, group, groups, index);
  const LossInputs in = inputs_of(p, o, at.item, y, labels, class_weights, weights);
  const SavedArrays arrays = saved_arrays(p, o, at.item, cotangent, maxima, ratios, logs);
  const ulong before = at.item * p.positions * p.classes;
  const TargetGradients out = {sink(dlabels, o.label_type, before),
                               sink(dclass_weights, kReal, before)};
  // Every thread takes every step, since staging has barriers.
  for (uint k = 0; k < p.walk.slice_steps; ++k) {
    const Span positions = span_at(p.walk, at, k);
    const Stage stage = stage_of(p, o, at, k, memory);
    Saved saved;
    Indices indices;
    load_indices(indices, in, o, positions);
    load_saved(saved, positions, indices, arrays, p, o, in);
    if (o.staged != 0) stage_in(stage, y, index, p.walk.across);
    const Sink to = sink(dy, o.y_type, before);
    if (is_packed(o)) {
      differentiate_packed_rows(positions, saved, indices, to, out, p, o, in);
    } else if (positions.count != 0) {
      differentiate_positions(first_elements(p, at, positions), saved, indices, stage, at.x, to,
                              out, p, o, in);
    }
    if (o.staged != 0 && o.y_gradient != 0) stage_out(stage, dy, index, p.walk.across);
  }
}

// Parameters and helpers for the losses over classes: softmax cross entropy and cosine distance.
// The predictions y have the shape (outer, classes, inner). Each (outer, inner) pair is a position,
// and gives one term of the loss.
//
// For softmax cross entropy, let
//   a = the smoothed label times the class weight; sum(a) is called `mass`
//   M = max(y)
//   R = sum(exp(y - M)) - 1, the sum over all classes but the largest, called `other_exps`
// Then
//   term = sum(a * (M - y)) + sum(a) * log(1 + R)
//   dy = ((exp(y - M) * sum(a) - a) - a * R) / (1 + R)
// The forward pass saves M, R and sum(a) separately. Saving the log-sum-exp instead would round
// away log(1 + R) when M is large. Saving 1 + R would round away the whole term and gradient of a
// confident prediction.
//
// A z-loss adds z * L^2 to the term, where L = M + log(1 + R) is the log-sum-exp. The z-loss and
// L's own cotangent each add a multiple of the softmax to dy.
//
// For cosine distance, term = 1 - sum(y * label).
#pragma once

#include "../lib/broadcast.h"
#include "../lib/prefetch.h"
#include "../lib/walk.h"
#include "soft_cap.h"

#if LAYOUT == SOLO
#include "../lib/short_rows.h"
#endif

// If there are only a few long rows, one launch measures slices of them, and a second merges those.
enum Phase : uint { kWholeRows, kMeasureSlices, kMergeSlices };

// There are two families of kernels. In the row kernels, for many adjacent classes, a team takes
// one position and a pack holds some of its classes. In the position kernels, for all other shapes,
// a pack holds one class of several positions, and the thread steps through the classes.
struct LossOptions {
  uint cosine;
  // The labels are class indices, with neither smoothing nor class weights. The position kernels
  // also require `is_plain` to hold.
  uint one_hot;
  uint staged;      // position kernels on a GPU: rows pass through threadgroup memory
  uint padded;      // staged rows have padding between them, to avoid bank conflicts
  uint end_to_end;  // position kernels on a CPU: a pack holds whole rows
  uint chained;     // forward: a thread has so many steps that it needs a RunningChain
  uint capped;      // the logits have a soft cap
  uint has_z_loss;
  uint sliced;       // y is a shard of the classes, so a label's index may lie outside it
  uint has_padding;  // row kernels: the last classes are padding that aligns the rows
  uint ragged;       // row kernels: see `row_place`
  uint overhangs;    // if ragged: the last pack reaches beyond the array
  uint phase;        // for loss_rows: a Phase
  uint y_dtype;
  uint label_dtype;  // kAbsent for class indices
  uint class_weight_dtype;
  uint class_weight_broadcast;
  uint weight_dtype;
  uint weight_broadcast;
  uint cotangent_broadcast;
  uint has_logsumexp_cotangent;
  uint has_square_cotangent;  // in place: L^2 has a cotangent too
  uint finds_tops;            // forward: write each position's top class and its logit
  uint summed;                // forward: write partial sums and counts instead of the terms
  uint count_weights;         // forward: count only the positions that have a non-zero weight
  uint saves;                 // forward: write M, R and, unless it is 1, sum(a)
  uint y_gradient;            // backward: which gradients to write
  uint label_gradient;
  uint class_weight_gradient;
};

struct LossShared {
  uint y;
  uint labels;
  uint class_weights;
  uint weights;
  uint cotangent;
  uint logsumexp_cotangent;
  uint square_cotangent;
  uint maxima;
  uint other_exps;
  uint masses;
};

struct LossParams {
  LossOptions options;
  Walk walk;
  Broadcast class_weights;  // how they broadcast to the predictions
  Broadcast weights;        // how they broadcast to the positions
  ulong positions;
  ulong inner;
  uint classes;
  uint unpadded_classes;
  uint slices;   // slices in each row, unless the phase is kWholeRows
  uint ignores;  // whether `ignore_index` applies
  int ignore_index;
  real smoothing;
  real smoothed_floor;  // what smoothing adds to each class's label
  real z_loss;
  SoftCap cap;
  real out_of_range;  // NaN or 0, added to the results of a position whose label is no class
  real largest_real;
  LossShared shared;
};

// One item's inputs.
struct LossInputs {
  Source y;
  Source labels;
  device const int* indices;
  Source class_weights;
  Source weights;
};

INLINE LossInputs inputs_of(constant LossParams& p, LossOptions o, uint item, device const uchar* y,
                            device const uchar* labels, device const uchar* class_weights,
                            device const uchar* weights) {
  const ulong size = p.positions * p.classes;
  const uint label_item = ITEM_IN(p, labels, item);
  return LossInputs{source(y, o.y_dtype, ITEM_IN(p, y, item) * size),
                    source(labels, o.label_dtype, label_item * size),
                    (device const int*)labels + label_item * p.positions,
                    source(class_weights, o.class_weight_dtype,
                           ITEM_IN(p, class_weights, item) * p.class_weights.size),
                    source(weights, o.weight_dtype, ITEM_IN(p, weights, item) * p.weights.size)};
}

INLINE bool saves_masses(LossOptions o) {
  return o.label_dtype != kAbsent || o.class_weight_dtype != kAbsent || o.sliced != 0;
}

INLINE int index_at(LossInputs in, LossOptions o, ulong position) {
  return o.label_dtype == kAbsent ? in.indices[position] : 0;
}

INLINE bool is_ignored(constant LossParams& p, int index) {
  return (p.ignores != 0) & (index == p.ignore_index);
}

INLINE real weight_at(constant LossParams& p, LossOptions o, LossInputs in, ulong position) {
  if (o.weight_dtype == kAbsent) return 1;
  return read(in.weights,
              o.weight_broadcast == kFull ? position : operand_index(p.weights, position));
}

struct Indices {
  int element[PACK_SIZE];
};

INLINE void load_indices(thread Indices& indices, LossInputs in, LossOptions o, Span positions) {
  if (o.label_dtype != kAbsent) {
    EACH_ELEMENT (i, positions) indices.element[i] = 0;
    return;
  }
  device const int* first = in.indices + positions.offset;
  EACH_ELEMENT (i, positions)
    indices.element[i] = first[LAYOUT == STRIDED ? i * positions.stride : i];
}

INLINE void load_weights(thread Pack& weights, constant LossParams& p, LossOptions o, LossInputs in,
                         Span positions) {
  if (o.weight_dtype == kAbsent) {
    fill(weights, positions, 1);
  } else {
    load(weights, in.weights, o.weight_broadcast, p.weights, positions);
  }
}

// Returns this thread's place in a row kernel. Rows are `ragged` if their length is not a multiple
// of the pack size. They still get wide loads: a row's packs start at the aligned offset before it,
// so its first and last packs include elements of the neighbouring rows, which are masked out. The
// walk treats the rows as long enough to cover those packs.
INLINE Place row_place(constant LossParams& p, LossOptions o, uint3 threadgroup_position,
                       uint3 threadgroups, uint thread_index) {
  Place at = place_of(p.walk, true, threadgroup_position, threadgroups, thread_index);
  if (LAYOUT != ALIGNED || o.ragged == 0 || at.steps == 0) return at;
  const ulong start = ulong(at.plane) * p.classes;
  at.first = start / PACK_SIZE * PACK_SIZE + at.span.offset;
  if (at.first + (at.steps - 1) * p.walk.step_pitch >= start + p.classes) --at.steps;
  return at;
}

// Returns whether a wide load of the span would read past the end of the array.
INLINE bool overhangs(Span span, constant LossParams& p, LossOptions o) {
  return LAYOUT == ALIGNED && o.overhangs != 0 && span.offset + PACK_SIZE > p.positions * p.classes;
}

// `start_load` is a wide load that never leaves the array, and `finish_load` corrects the one pack
// that overhangs its end. If they were one function, the branch would make each load wait for the
// previous one.
INLINE void start_load(thread Pack& pack, Source from, Span span, constant LossParams& p,
                       LossOptions o) {
  if (overhangs(span, p, o)) span.offset = 0;
  load(pack, from, span);
}

INLINE void finish_load(thread Pack& pack, Source from, Span span, constant LossParams& p,
                        LossOptions o) {
  if (!overhangs(span, p, o)) return;
  EACH_ELEMENT (i, span)
    pack.element[i] = read(from, min(span.offset + i, p.positions * p.classes - 1));
}

struct Targets {
  Pack label;  // smoothed
  Pack class_weight;
  Pack product;  // label * class_weight, which the formulas call a
};

// Loads and smooths the labels, and applies the class weights. For class indices, the caller must
// first put the one-hot values in `targets.label`.
INLINE void load_targets(thread Targets& targets, constant LossParams& p, LossOptions o,
                         LossInputs in, Span span) {
  if (o.label_dtype != kAbsent) {
    start_load(targets.label, in.labels, span, p, o);
    finish_load(targets.label, in.labels, span, p, o);
  }
  if (o.cosine != 0) return;
  const real label_scale = 1 - p.smoothing;
  EACH_ELEMENT (i, span) {
    targets.product.element[i] = targets.label.element[i] =
        fma(targets.label.element[i], label_scale, p.smoothed_floor);
  }
  if (o.class_weight_dtype == kAbsent) return;
  load(targets.class_weight, in.class_weights, o.class_weight_broadcast, p.class_weights, span);
  EACH_ELEMENT (i, span) {
    targets.product.element[i] = times(targets.class_weight.element[i], targets.label.element[i]);
  }
}

// For the row kernels: returns the class of a span's first element. Before the start of a ragged
// row, the unsigned result wraps around, so it fails any test against the number of classes.
INLINE uint first_class(constant LossParams& p, thread const Place& at, Span span) {
  return uint(span.offset - ulong(at.plane) * p.classes);
}

// Returns the one-hot label of a span's element `i`.
INLINE real is_class(uint first, uint i, Span span, int index) {
  return first + (LAYOUT == STRIDED ? i * span.stride : i) == uint(index) ? 1 : 0;
}

// For the row kernels: returns whether a span includes padding or another row's elements.
INLINE bool has_out_of_row(Span span, uint first, constant LossParams& p, LossOptions o) {
  const bool is_within =
      first < p.unpadded_classes && first + span.count * span.stride <= p.unpadded_classes;
  return (o.has_padding | o.ragged) != 0 && !is_within;
}

// Replaces those elements with `value`.
INLINE void mask_out_of_row(thread Pack& pack, real value, Span span, uint first,
                            constant LossParams& p, LossOptions o) {
  if (!has_out_of_row(span, first, p, o)) return;
  EACH_ELEMENT (i, span) {
    const uint c = first + (LAYOUT == STRIDED ? i * span.stride : i);
    pack.element[i] = c < p.unpadded_classes ? pack.element[i] : value;
  }
}

// Stores a pack without overwriting the elements of other rows.
INLINE void store_in_row(Sink to, Span span, uint first, thread const Pack& pack,
                         constant LossParams& p, LossOptions o) {
  if (LAYOUT != ALIGNED || o.ragged == 0 || !has_out_of_row(span, first, p, o))
    return store(to, span, pack);
  to.data += span.offset * bytes_of(to.dtype);
  EACH_ELEMENT (i, span) {
    if (first + i < p.classes) write(to, i, pack.element[i]);
  }
}

// The position kernels walk the positions as (outer, inner), or as a single run if inner is 1. This
// returns the elements of class 0 at a span of positions.
INLINE Span first_elements(constant LossParams& p, thread const Place& at, Span positions) {
  Span elements = positions;
  if (p.inner == 1) {
    elements.offset *= p.classes;
    elements.stride *= p.classes;
  } else if (positions.count != 0) {
    elements.offset += ulong(at.plane) * (p.classes - 1) * p.inner;
  }
  return elements;
}

#if LAYOUT == SOLO
// Returns the index in the pack of a row's labelled class. A label that is out of range is clamped.
INLINE uint label_in(Rows rows, uint row, thread const Indices& indices) {
  return row * rows.length + min(uint(indices.element[rows.first + row]), rows.length - 1);
}

// For class indices: fills `label` with the one-hot values of rows that lie end to end.
INLINE void mark_classes(thread Pack& label, thread const Indices& indices, Rows rows) {
  fill(label, rows.span, 0);
  for (uint row = 0; row < rows.count; ++row) {
    const uint c = uint(indices.element[rows.first + row]);
    if (c < rows.length) label.element[row * rows.length + c] = 1;
  }
}
#endif

// Short rows that a GPU's threadgroup stages in its own memory, so that all accesses to device
// memory are wide and coalesced. Each thread then works on one row.
struct Stage {
  threadgroup uchar* memory;
  ulong first;  // the byte offset in the device buffer
  uint bytes;
  uint row_bytes;
  uint padding;  // bytes after each row
};

INLINE Stage stage_of(constant LossParams& p, LossOptions o, thread const Place& at, uint item,
                      uint step, threadgroup real* memory) {
  const ulong row = min((ulong(at.slice) * p.walk.slice_steps + step) * p.walk.across, p.positions);
  const uint row_bytes = p.classes * bytes_of(o.y_dtype);
  return Stage{(threadgroup uchar*)memory, (item * p.positions + row) * row_bytes,
               uint(min(p.positions - row, ulong(p.walk.across))) * row_bytes, row_bytes,
               o.padded != 0 ? 16u : 0u};
}

INLINE threadgroup uchar* staged_byte(Stage stage, uint byte) {
  return stage.memory + byte + (stage.padding != 0 ? byte / stage.row_bytes * stage.padding : 0);
}

// Returns how many of the stage's bytes can be copied in blocks of 16.
INLINE uint wide_bytes(Stage stage) { return stage.first % 16 == 0 ? stage.bytes / 16 * 16 : 0; }

// Copies the rows into threadgroup memory. Every thread must call this.
INLINE void stage_in(Stage stage, Source all_items, uint thread_index, uint threads) {
  typedef Wide<uint, 4> Block;
  const uint wide = wide_bytes(stage), element_bytes = bytes_of(all_items.dtype);
  device const uchar* from = all_items.data + stage.first;
  // The previous step may still be reading its rows.
  threadgroup_barrier(mem_flags::mem_threadgroup);
  const uint depth = DEPTH(3);
  Block blocks[depth];
  LOAD_AHEAD (turn, 16 * thread_index, wide, 16 * threads, depth) {
    if (turn.loads) {
      blocks[turn.slot] = read_wide<uint, 4>(from + min(turn.index, wide - 16), element_bytes);
    } else if (turn.index < wide) {
      *(threadgroup Block*)staged_byte(stage, turn.index) = blocks[turn.slot];
    }
  }
  for (uint byte = wide + 2 * thread_index; byte < stage.bytes; byte += 2 * threads) {
    *(threadgroup ushort*)staged_byte(stage, byte) = *(device const ushort*)(from + byte);
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
}

// Copies the rows back to device memory. Every thread must call this.
INLINE void stage_out(Stage stage, device uchar* to, uint thread_index, uint threads) {
  typedef Wide<uint, 4> Block;
  const uint wide = wide_bytes(stage);
  to += stage.first;
  threadgroup_barrier(mem_flags::mem_threadgroup);
  for (uint byte = 16 * thread_index; byte < wide; byte += 16 * threads) {
    *(device Block*)(to + byte) = *(threadgroup const Block*)staged_byte(stage, byte);
  }
  for (uint byte = wide + 2 * thread_index; byte < stage.bytes; byte += 2 * threads) {
    *(device ushort*)(to + byte) = *(threadgroup const ushort*)staged_byte(stage, byte);
  }
}

INLINE threadgroup uchar* staged_row(Stage stage, uint row) {
  return stage.memory + row * (stage.row_bytes + stage.padding);
}

INLINE real staged_class(Stage stage, LossOptions o, uint row, uint c) {
  return read_staged(staged_row(stage, row), o.y_dtype, c);
}

// For the position kernels: returns the span of class `c` at this thread's positions.
INLINE Span class_span(constant LossParams& p, Span elements, uint c) {
  elements.offset += c * p.inner;
#if LAYOUT == SOLO
  // Prefetch two classes ahead, which may be at the next positions. The classes' planes tend to
  // share cache sets, so more of them in flight would evict each other.
  const uint later = c + 2 < p.classes ? c + 2 : (c + 2) % p.classes;
  elements.ahead = (ulong(later) - c) * p.inner + (c + 2 < p.classes ? 0 : elements.count);
#endif
  return elements;
}

// While a CPU reads short rows one class at a time, this prefetches the rows that come next.
INLINE void prefetch_rows(Source array, constant LossParams& p, Span elements, uint c) {
#if LAYOUT == SOLO
  if (p.inner != 1) return;
  const uint bytes = elements.count * bytes_of(array.dtype);
  compat::prefetch(array.data,
                   elements.offset * bytes_of(array.dtype) + ulong(p.classes + c) * bytes, bytes);
#else
  (void)array, (void)p, (void)elements, (void)c;
#endif
}

INLINE void load_class(thread Pack& y, constant LossParams& p, LossOptions o, LossInputs in,
                       Stage stage, uint row, uint c, Span elements) {
  if (o.staged != 0) {
    y.element[0] = staged_class(stage, o, row, c);
  } else {
    prefetch_rows(in.y, p, elements, c);
    load(y, in.y, without_prefetch(class_span(p, elements, c)));
  }
}

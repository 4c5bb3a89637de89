// The losses with one term per position, of predictions y shaped (outer, classes, inner).
//
// Softmax cross entropy, with a the smoothed label times the class weight, M = max(y) and
// S = sum(exp(y - M)):
//   term = sum(a * (M - y)) + sum(a) * log(S)        dy = exp(y - M) * sum(a) / S - a
// M and sum(a) / S are saved apart: their log-sum-exp would lose log(S) beside a large M.
//
// Cosine distance: term = 1 - sum(y * label).
#pragma once

#include "broadcast.h"
#include "rows.h"
#include "walk.h"

// Two kinds of thread: in a row kernel lanes run along the classes of one position; in a position
// kernel each lane is a position, and the thread steps through the classes.
struct ChannelLossOptions {
  uint cosine;
  uint one_hot;  // class indices, with neither smoothing nor class weights
  uint staged;   // position kernels: rows pass through threadgroup memory
  uint padded;   // and are spread there, for class counts that would hit one bank
  uint packed;   // position kernels: a pack holds whole rows
  uint y_type;
  uint label_type;  // kAbsent for class indices
  uint class_weight_type;
  uint class_weight_spread;
  uint weight_type;
  uint weight_spread;
  uint cotangent_spread;
  uint summed;         // forward: write partial sums and counts in place of the terms
  uint count_weights;  // forward: count non-zero weights, not terms
  uint saves;          // forward: write the maxima and ratios
  uint saves_logs;     // forward: write log(S)
  uint y_gradient;     // backward: which gradients to write
  uint label_gradient;
  uint class_weight_gradient;
};

struct ChannelLossParams {
  ChannelLossOptions options;
  Walk walk;
  Broadcast class_weights;  // against the predictions
  Broadcast weights;        // against the positions
  ulong positions;
  ulong inner;
  uint classes;
  uint ignores;
  int ignore_index;
  real smoothing;
  real largest_real;
};

// One item's inputs.
struct LossInputs {
  Source y;
  Source labels;
  device const int* indices;
  Source class_weights;
  Source weights;
};

INLINE LossInputs inputs_of(constant ChannelLossParams& p, ChannelLossOptions o, uint item,
                            device const uchar* y, device const uchar* labels,
                            device const uchar* class_weights, device const uchar* weights) {
  const ulong first = item * p.positions * p.classes;
  return LossInputs{source(y, o.y_type, first), source(labels, o.label_type, first),
                    (device const int*)labels + item * p.positions,
                    source(class_weights, o.class_weight_type, item * p.class_weights.size),
                    source(weights, o.weight_type, item * p.weights.size)};
}

INLINE int index_at(LossInputs in, ChannelLossOptions o, ulong position) {
  return o.label_type == kAbsent ? in.indices[position] : 0;
}

INLINE bool is_ignored(constant ChannelLossParams& p, int index) {
  return (p.ignores != 0) & (index == p.ignore_index);
}

INLINE real weight_at(constant ChannelLossParams& p, ChannelLossOptions o, LossInputs in,
                      ulong position) {
  if (o.weight_type == kAbsent) return 1;
  return read(in.weights, o.weight_spread == kFull ? position : operand_index(p.weights, position));
}

struct Indices {
  int lane[WIDTH];
};

INLINE void load_indices(thread Indices& indices, LossInputs in, ChannelLossOptions o,
                         Span positions) {
  if (o.label_type != kAbsent) {
    EACH_LANE (i, positions) indices.lane[i] = 0;
    return;
  }
  device const int* first = in.indices + positions.offset;
  EACH_LANE (i, positions)
    indices.lane[i] = first[LAYOUT == INTERLEAVED ? i * positions.stride : i];
}

INLINE void load_weights(thread Pack& weights, constant ChannelLossParams& p, ChannelLossOptions o,
                         LossInputs in, Span positions) {
  if (o.weight_type == kAbsent) {
    fill(weights, positions, 1);
  } else {
    load(weights, in.weights, o.weight_spread, p.weights, positions);
  }
}

struct Targets {
  Pack label;  // smoothed
  Pack class_weight;
  Pack product;
};

// For class indices, the caller has put the one-hot values in `targets.label`.
INLINE void load_targets(thread Targets& targets, constant ChannelLossParams& p,
                         ChannelLossOptions o, LossInputs in, Span span) {
  if (o.label_type != kAbsent) load(targets.label, in.labels, span);
  if (o.cosine != 0) return;
  const real kept = 1 - p.smoothing;
  const real spread = p.smoothing / real(p.classes);
  EACH_LANE (i, span) {
    targets.product.lane[i] = targets.label.lane[i] = fma(targets.label.lane[i], kept, spread);
  }
  if (o.class_weight_type == kAbsent) return;
  load(targets.class_weight, in.class_weights, o.class_weight_spread, p.class_weights, span);
  EACH_LANE (i, span) {
    targets.product.lane[i] = times(targets.class_weight.lane[i], targets.label.lane[i]);
  }
}

// Row kernels: the class of lane 0, and the one-hot values of a span.
INLINE uint first_class(constant ChannelLossParams& p, thread const Place& at, Span span) {
  return uint(span.offset - ulong(at.channel) * p.classes);
}

INLINE real is_class(uint first, uint lane, Span span, int index) {
  return first + (LAYOUT == INTERLEAVED ? lane * span.stride : lane) == uint(index) ? 1 : 0;
}

// Position kernels walk the positions, as (outer, inner) or, if inner is 1, as a single run.
// This gives the elements of class 0 at a span of positions.
INLINE Span first_elements(constant ChannelLossParams& p, thread const Place& at, Span positions) {
  Span elements = positions;
  if (p.inner == 1) {
    elements.offset *= p.classes;
    elements.stride *= p.classes;
  } else if (positions.count != 0) {
    elements.offset += ulong(at.channel) * (p.classes - 1) * p.inner;
  }
  return elements;
}

// Only a CPU's packs are wide enough.
INLINE bool is_packed(ChannelLossOptions o) { return WIDTH > ROW_SLACK && o.packed != 0; }

// For class indices, puts the one-hot values of packed rows in `label`.
INLINE void mark_classes(thread Pack& label, thread const Indices& indices, Rows rows) {
  fill(label, rows.span, 0);
  for (uint row = 0; row < rows.count; ++row) {
    const uint c = uint(indices.lane[rows.first + row]);
    if (c < rows.length) label.lane[row * rows.length + c] = 1;
  }
}

// Short rows that a threadgroup holds in its memory, so that device memory sees only wide,
// adjacent accesses. Each thread has one row.
struct Stage {
  threadgroup uchar* memory;
  ulong first;  // byte, counted from the start of the buffer
  uint bytes;
  uint row_bytes;
  uint padding;  // after each row
};

INLINE Stage stage_of(constant ChannelLossParams& p, ChannelLossOptions o, thread const Place& at,
                      uint step, threadgroup real* memory) {
  const ulong row = min((ulong(at.slice) * p.walk.slice_steps + step) * p.walk.across, p.positions);
  const uint row_bytes = p.classes * bytes_of(o.y_type);
  return Stage{(threadgroup uchar*)memory, (at.item * p.positions + row) * row_bytes,
               uint(min(p.positions - row, ulong(p.walk.across))) * row_bytes, row_bytes,
               o.padded != 0 ? 16u : 0u};
}

INLINE threadgroup uchar* staged_byte(Stage stage, uint byte) {
  return stage.memory + byte + (stage.padding != 0 ? byte / stage.row_bytes * stage.padding : 0);
}

INLINE uint wide_bytes(Stage stage) { return stage.first % 16 == 0 ? stage.bytes / 16 * 16 : 0; }

INLINE void stage_in(Stage stage, device const uchar* from, uint index, uint threads) {
  typedef Wide<uint, 4> Block;
  from += stage.first;
  // The step before may still be reading its rows.
  threadgroup_barrier(mem_flags::mem_threadgroup);
  const uint depth = DEPTH(3);
  for (uint first = 16 * index; first < wide_bytes(stage); first += depth * 16 * threads) {
    Block blocks[depth];
    UNROLL
    for (uint d = 0; d < depth; ++d) {
      blocks[d] =
          *(device const Block*)(from + min(first + d * 16 * threads, wide_bytes(stage) - 16));
    }
    UNROLL
    for (uint d = 0; d < depth; ++d) {
      const uint byte = first + d * 16 * threads;
      if (byte < wide_bytes(stage)) *(threadgroup Block*)staged_byte(stage, byte) = blocks[d];
    }
  }
  for (uint byte = wide_bytes(stage) + 2 * index; byte < stage.bytes; byte += 2 * threads) {
    *(threadgroup ushort*)staged_byte(stage, byte) = *(device const ushort*)(from + byte);
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
}

INLINE void stage_out(Stage stage, device uchar* to, uint index, uint threads) {
  typedef Wide<uint, 4> Block;
  to += stage.first;
  threadgroup_barrier(mem_flags::mem_threadgroup);
  for (uint byte = 16 * index; byte < wide_bytes(stage); byte += 16 * threads) {
    *(device Block*)(to + byte) = *(threadgroup const Block*)staged_byte(stage, byte);
  }
  for (uint byte = wide_bytes(stage) + 2 * index; byte < stage.bytes; byte += 2 * threads) {
    *(device ushort*)(to + byte) = *(threadgroup const ushort*)staged_byte(stage, byte);
  }
}

INLINE threadgroup uchar* staged_row(Stage stage, uint row) {
  return stage.memory + row * (stage.row_bytes + stage.padding);
}

INLINE real staged_class(Stage stage, ChannelLossOptions o, uint row, uint c) {
  return read_staged(staged_row(stage, row), o.y_type, c);
}

// Position kernels: class `c` of this thread's positions.
INLINE Span class_span(constant ChannelLossParams& p, Span elements, uint c) {
  elements.offset += c * p.inner;
  return elements;
}

// While a CPU takes short rows a class at a time, it fetches the rows that come next.
INLINE void prefetch_rows(Source array, constant ChannelLossParams& p, Span elements, uint c) {
#if LAYOUT == SOLO
  if (p.inner != 1) return;
  const uint bytes = elements.count * bytes_of(array.type);
  compat::prefetch(array.data,
                   elements.offset * bytes_of(array.type) + ulong(p.classes + c) * bytes, bytes);
#else
  (void)array, (void)p, (void)elements, (void)c;
#endif
}

INLINE void load_class(thread Pack& y, constant ChannelLossParams& p, ChannelLossOptions o,
                       LossInputs in, Stage stage, uint row, uint c, Span elements) {
  if (o.staged != 0) {
    y.lane[0] = staged_class(stage, o, row, c);
  } else {
    prefetch_rows(in.y, p, elements, c);
    load(y, in.y, class_span(p, elements, c));
  }
}

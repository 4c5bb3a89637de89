// y = activation(x + bias) * (multiplier + multiplier_bias), where every part but x is optional.
// The backward pass recomputes the activation, and writes partial sums for the biases' gradients,
// which sum_partials finishes. A thread keeps its columns, so it loads the biases once.
#include "../lib/activation.h"
#include "../lib/broadcast.h"
#include "../lib/walk.h"

// Where x and the multiplier are. If they are the two halves of each row of one array, that array
// is bound as x, and its gradient as dx.
enum Halves : uint { kSeparate, kXFirst, kXSecond };

struct ActivateOptions {
  uint activation;
  uint planar;
  uint halves;
  uint x_dtype;
  uint multiplier_dtype;
  uint y_dtype;  // also the dtype of dy
  uint has_bias;
  uint has_multiplier_bias;
  uint bias_broadcast;
  uint sums;  // backward: write partial sums for the biases that are given
};

struct ActivateShared {
  uint x;
  uint multiplier;
  uint bias;
  uint multiplier_bias;
  uint dy;
};

struct ActivateParams {
  ActivateOptions options;
  Walk walk;
  Broadcast bias;
  real negative_slope;
  ActivateShared shared;
};

// A pack of x and one of the multiplier, or of their biases or gradients.
struct Factors {
  Pack x;
  Pack multiplier;
};

// The offsets at which one item of x and one of the multiplier start.
struct FactorStarts {
  ulong x;
  ulong multiplier;
};

INLINE FactorStarts factor_starts(constant Walk& walk, ActivateOptions o, uint x_item,
                                  uint multiplier_item) {
  if (o.halves == kSeparate) return FactorStarts{x_item * walk.size, multiplier_item * walk.size};
  const ulong first = 2 * walk.size * x_item, second = first + walk.row;
  return o.halves == kXFirst ? FactorStarts{first, second} : FactorStarts{second, first};
}

// Converts a span of y to one of x and the multiplier, whose rows may be twice as far apart.
INLINE Span factor_span(Span span, ActivateOptions o, thread const Place& at) {
  if (o.halves == kSeparate || span.count == 0) return span;
  span.offset += span.offset - at.span.offset;
  span.ahead *= 2;
  return span;
}

INLINE void load_biases(thread Factors& biases, device const real* bias,
                        device const real* multiplier_bias, constant ActivateParams& p,
                        ActivateOptions o, thread const Place& at) {
  Span span = span_at(p.walk, at, 0);
  span.ahead = 0;
  if (o.has_bias != 0) {
    bias += ITEM_IN(p, bias, at.item) * p.bias.size;
    load(biases.x, source(bias), o.bias_broadcast, p.bias, span);
  }
  if (o.has_multiplier_bias != 0) {
    multiplier_bias += ITEM_IN(p, multiplier_bias, at.item) * p.bias.size;
    load(biases.multiplier, source(multiplier_bias), o.bias_broadcast, p.bias, span);
  }
}

INLINE void load_factors(thread Factors& factors, device const uchar* x,
                         device const uchar* multiplier, constant ActivateParams& p,
                         ActivateOptions o, thread const Place& at, Span span) {
  const FactorStarts start =
      factor_starts(p.walk, o, ITEM_IN(p, x, at.item), ITEM_IN(p, multiplier, at.item));
  span = factor_span(span, o, at);
  load(factors.x, source(x, o.x_dtype, start.x), span);
  if (o.multiplier_dtype == kAbsent) return;
  load(factors.multiplier,
       source(o.halves == kSeparate ? multiplier : x, o.multiplier_dtype, start.multiplier), span);
}

// Adds each term that has a bias.
INLINE void add_biased(thread Factors& to, thread const Factors& terms, ActivateOptions o,
                       Span span) {
  if (o.has_bias != 0)
    EACH_ELEMENT (i, span) to.x.element[i] += terms.x.element[i];
  if (o.has_multiplier_bias != 0)
    EACH_ELEMENT (i, span) to.multiplier.element[i] += terms.multiplier.element[i];
}

kernel void activation_forward(constant ActivateParams& p [[buffer(0)]],
                               device const uchar* x [[buffer(1)]],
                               device const uchar* multiplier [[buffer(2)]],
                               device const real* bias [[buffer(3)]],
                               device const real* multiplier_bias [[buffer(4)]],
                               device uchar* y [[buffer(5)]],
                               uint3 threadgroup_position [[threadgroup_position_in_grid]],
                               uint3 threadgroups [[threadgroups_per_grid]],
                               uint thread_index [[thread_index_in_threadgroup]]) {
  const ActivateOptions o = OPTIONS(p);
  const uint depth = DEPTH(2);
  const Place at =
      place_of(p.walk, o.planar != 0, threadgroup_position, threadgroups, thread_index);
  Factors biases, loaded[depth];
  load_biases(biases, bias, multiplier_bias, p, o, at);
  LOAD_AHEAD (turn, 0, at.steps, 1, depth) {
    const Span span = span_at(p.walk, at, turn.index);
    thread Factors& in = loaded[turn.slot];
    if (turn.loads) {
      load_factors(in, x, multiplier, p, o, at, span);
    } else if (span.count != 0) {
      add_biased(in, biases, o, span);
      activate(in.x, span, o.activation, p.negative_slope);
      if (o.multiplier_dtype != kAbsent)
        EACH_ELEMENT (i, span) in.x.element[i] *= in.multiplier.element[i];
      store(sink(y, o.y_dtype, at.item * p.walk.size), span, in.x);
    }
  }
}

// Replaces dy, which is in `gradients.x`, with the two factors' gradients.
INLINE void propagate_factors(thread Factors& gradients, thread const Factors& in,
                              ActivateOptions o, real negative_slope, Span span) {
  if (o.multiplier_dtype != kAbsent) {
    thread Pack& activated = gradients.multiplier;
    EACH_ELEMENT (i, span) activated.element[i] = in.x.element[i];
    activate(activated, span, o.activation, negative_slope);
    // GCC would not vectorise one loop with both products.
    EACH_ELEMENT (i, span)
      activated.element[i] = product_or_zero(gradients.x.element[i], activated.element[i]);
    EACH_ELEMENT (i, span)
      gradients.x.element[i] = product_or_zero(gradients.x.element[i], in.multiplier.element[i]);
  }
  through_activation(gradients.x, in.x, span, o.activation, negative_slope);
}

kernel void activation_backward(
    constant ActivateParams& p [[buffer(0)]], device const uchar* x [[buffer(1)]],
    device const uchar* multiplier [[buffer(2)]], device const real* bias [[buffer(3)]],
    device const real* multiplier_bias [[buffer(4)]], device const uchar* dy [[buffer(5)]],
    device uchar* dx [[buffer(6)]], device uchar* dmultiplier [[buffer(7)]],
    device real* dbias [[buffer(8)]], device real* dmultiplier_bias [[buffer(9)]],
    threadgroup real* memory [[threadgroup(0)]],
    uint3 threadgroup_position [[threadgroup_position_in_grid]],
    uint3 threadgroups [[threadgroups_per_grid]],
    uint thread_index [[thread_index_in_threadgroup]]) {
  const ActivateOptions o = OPTIONS(p);
  const uint depth = DEPTH(2);
  const Place at =
      place_of(p.walk, o.planar != 0, threadgroup_position, threadgroups, thread_index);
  const FactorStarts start = factor_starts(p.walk, o, at.item, at.item);
  const Source dys = source(dy, o.y_dtype, ITEM_IN(p, dy, at.item) * p.walk.size);
  const Sink dxs = sink(dx, o.x_dtype, start.x);
  const Sink dmultipliers =
      sink(o.halves == kSeparate ? dmultiplier : dx, o.multiplier_dtype, start.multiplier);
  Factors biases, sums, loaded[depth], loaded_gradients[depth];
  load_biases(biases, bias, multiplier_bias, p, o, at);
  fill(sums.x, at.span, 0);
  fill(sums.multiplier, at.span, 0);

  LOAD_AHEAD (turn, 0, at.steps, 1, depth) {
    const Span span = span_at(p.walk, at, turn.index);
    thread Factors& in = loaded[turn.slot];
    thread Factors& gradients = loaded_gradients[turn.slot];
    if (turn.loads) {
      load_factors(in, x, multiplier, p, o, at, span);
      load(gradients.x, dys, span);
    } else if (span.count != 0) {
      add_biased(in, biases, o, span);
      propagate_factors(gradients, in, o, p.negative_slope, span);
      if (o.sums != 0) add_biased(sums, gradients, o, span);
      store(dxs, factor_span(span, o, at), gradients.x);
      if (o.multiplier_dtype != kAbsent)
        store(dmultipliers, factor_span(span, o, at), gradients.multiplier);
    }
  }

  if (o.sums == 0) return;
  if (o.has_bias != 0) store_partial_sums(dbias, sums.x, p.walk, at, memory);
  if (o.has_multiplier_bias != 0)
    store_partial_sums(dmultiplier_bias, sums.multiplier, p.walk, at, memory);
}

// Binary arithmetic and the elementwise losses, forward and backward.
//
// The kernel applies a formula from formulas.h to two broadcast operands, with optional weights. A
// launch has two outputs, `left` and `right`. Each is either stored element by element or summed
// over the axes that the walk reduces, in which case `sum_partials` finishes the sums.
#include "../lib/broadcast.h"
#include "../lib/walk.h"
#include "formulas.h"

// What an output holds. w is the weight and g is the cotangent; each is 1 if it is absent.
enum Quantity : uint {
  kNothing,
  kValue,      // g * w * formula
  kWrtFirst,   // g * w * the derivative with respect to the first operand
  kWrtSecond,  // the same for the second operand
  kWrtWeight,  // g * formula
  kHasWeight,  // 1 where w is not 0
};

struct OperandOptions {
  uint dtype;
  uint broadcast_kind;
};

struct OutputOptions {
  uint quantity;
  uint dtype;  // kAbsent if the output holds partial sums
};

struct ElementwiseOptions {
  uint formula;
  uint planar;
  OperandOptions first;
  OperandOptions second;
  OperandOptions weights;
  OperandOptions cotangent;
  OutputOptions left;
  OutputOptions right;
};

struct ElementwiseShared {
  uint first;
  uint second;
  uint weights;
  uint cotangent;
};

struct ElementwiseParams {
  ElementwiseOptions options;
  Walk walk;
  Broadcast first;
  Broadcast second;
  Broadcast weights;
  Broadcast cotangent;
  Constants constants;
  ElementwiseShared shared;
};

struct Operands {
  Pack first;
  Pack second;
  Pack weights;
  Pack cotangent;
};

// An absent or scalar operand is the same at every step. With `once` this function loads only such
// an operand, and without `once` it loads only the other kinds.
INLINE void load_operand(thread Pack& pack, device const uchar* data, OperandOptions o,
                         constant Broadcast& shape, uint item, Span span, bool once) {
  if (once != (o.dtype == kAbsent || o.broadcast_kind == kScalar)) return;
  if (o.dtype == kAbsent) {
    fill(pack, span, 1);
  } else {
    load(pack, source(data, o.dtype, item * shape.size), o.broadcast_kind, shape, span);
  }
}

// Computes one output's values for a pack.
INLINE void evaluate(thread Pack& out, uint quantity, thread const Operands& in,
                     ElementwiseOptions o, Constants c, Span span) {
  if (quantity == kHasWeight) {
    EACH_ELEMENT (i, span) out.element[i] = in.weights.element[i] != 0 ? real(1) : real(0);
    return;
  }
#define PART(function, part) \
  EACH_ELEMENT (i, span)     \
    out.element[i] = function(in.first.element[i], in.second.element[i], c).part;
#define EVALUATE(name, function)         \
  case name:                             \
    if (quantity == kWrtFirst) {         \
      PART(function, wrt_first)          \
    } else if (quantity == kWrtSecond) { \
      PART(function, wrt_second)         \
    } else {                             \
      PART(function, value)              \
    }                                    \
    break;
  switch (o.formula) { FORMULAS(EVALUATE) }

  // Multiply by the weight and the cotangent. A zero in either gives 0, even beside NaN.
  const bool is_weighted = o.weights.dtype != kAbsent && quantity != kWrtWeight;
  if (o.cotangent.dtype == kAbsent) {
    if (is_weighted)
      EACH_ELEMENT (i, span) out.element[i] = times(in.weights.element[i], out.element[i]);
  } else if (is_weighted) {
    EACH_ELEMENT (i, span) {
      const real factor = product_or_zero(in.cotangent.element[i], in.weights.element[i]);
      out.element[i] = product_or_zero(factor, out.element[i]);
    }
  } else {
    EACH_ELEMENT (i, span)
      out.element[i] = product_or_zero(in.cotangent.element[i], out.element[i]);
  }
}

INLINE bool is_summed(OutputOptions o) { return o.quantity != kNothing && o.dtype == kAbsent; }

kernel void elementwise(constant ElementwiseParams& p [[buffer(0)]],
                        device const uchar* first [[buffer(1)]],
                        device const uchar* second [[buffer(2)]],
                        device const uchar* weights [[buffer(3)]],
                        device const uchar* cotangent [[buffer(4)]],
                        device uchar* left [[buffer(5)]], device uchar* right [[buffer(6)]],
                        threadgroup real* memory [[threadgroup(0)]],
                        uint3 threadgroup_position [[threadgroup_position_in_grid]],
                        uint3 threadgroups [[threadgroups_per_grid]],
                        uint thread_index [[thread_index_in_threadgroup]]) {
  const ElementwiseOptions o = OPTIONS(p);
  const uint depth = DEPTH(2);
  const Place at =
      place_of(p.walk, o.planar != 0, threadgroup_position, threadgroups, thread_index);
  const Constants c = {p.constants.primary_scale, p.constants.secondary_scale,
                       p.constants.bias,          p.constants.minimum,
                       p.constants.maximum,       p.constants.smoothing,
                       p.constants.epsilon,       p.constants.delta};
#define LOAD_OPERAND(in, name, span, once) \
  load_operand(in.name, name, o.name, p.name, ITEM_IN(p, name, at.item), span, once)
#define LOAD_OPERANDS(in, span, once)    \
  LOAD_OPERAND(in, first, span, once);   \
  LOAD_OPERAND(in, second, span, once);  \
  LOAD_OPERAND(in, weights, span, once); \
  LOAD_OPERAND(in, cotangent, span, once)

  // Load the operands that are the same at every step.
  Operands in[depth];
  Pack sums[2];
  UNROLL
  for (uint d = 0; d < depth; ++d) {
    LOAD_OPERANDS(in[d], at.span, true);
  }
  EACH_ELEMENT (i, at.span) sums[0].element[i] = sums[1].element[i] = 0;

  // At each step, load the other operands, and store or accumulate both outputs.
  LOAD_AHEAD (turn, 0, at.steps, 1, depth) {
    const Span span = span_at(p.walk, at, turn.index);
    if (turn.loads) {
      LOAD_OPERANDS(in[turn.slot], span, false);
      continue;
    }
    UNROLL
    for (uint side = 0; side < 2; ++side) {
      const OutputOptions output = side == 0 ? o.left : o.right;
      if (output.quantity == kNothing) continue;
      Pack values;
      evaluate(values, output.quantity, in[turn.slot], o, c, span);
      if (span.count == 0) continue;
      if (is_summed(output)) {
        EACH_ELEMENT (i, span) sums[side].element[i] += values.element[i];
      } else {
        const ulong before = ulong(at.item) * p.walk.blocks * p.walk.size;
        store(sink(side == 0 ? left : right, output.dtype, before), span, values);
      }
    }
  }

  // Reduce the sums over the threadgroup.
  if (is_summed(o.left)) store_partial_sums((device real*)left, sums[0], p.walk, at, memory);
  if (is_summed(o.right)) store_partial_sums((device real*)right, sums[1], p.walk, at, memory);
}

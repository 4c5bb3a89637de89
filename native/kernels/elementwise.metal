// A formula of two broadcast operands, weighted, forward or backward. Each of a launch's two
// outputs is stored per element or summed over the axes that its walk reduces.
#include "broadcast.h"
#include "formulas.h"
#include "walk.h"

// With w the weight and g the cotangent, both 1 when absent.
enum Quantity : uint {
  kNothing,
  kValue,      // g * w * formula
  kByFirst,    // g * w * its slope by the first operand
  kBySecond,   // g * w * its slope by the second
  kByWeight,   // g * formula
  kHasWeight,  // 1 where w is not 0
};

struct OperandOptions {
  uint type;
  uint spread;
};

struct OutputOptions {
  uint quantity;
  uint type;  // kAbsent for partial sums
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

struct ElementwiseParams {
  ElementwiseOptions options;
  Walk walk;
  Broadcast first;
  Broadcast second;
  Broadcast weights;
  Broadcast cotangent;
  Constants constants;
};

struct Operands {
  Pack first;
  Pack second;
  Pack weights;
  Pack cotangent;
};

// An operand that is the same at every step is loaded once, when `once` is set.
INLINE void load_operand(thread Pack& pack, device const uchar* data, OperandOptions o,
                         constant Broadcast& shape, uint item, Span span, bool once) {
  if (once != (o.type == kAbsent || o.spread == kScalar)) return;
  if (o.type == kAbsent) {
    fill(pack, span, 1);
  } else {
    load(pack, source(data, o.type, item * shape.size), o.spread, shape, span);
  }
}

INLINE void evaluate(thread Pack& out, uint quantity, thread const Operands& in,
                     ElementwiseOptions o, Constants c, Span span) {
  if (quantity == kHasWeight) {
    EACH_LANE (i, span) out.lane[i] = in.weights.lane[i] != 0 ? real(1) : real(0);
    return;
  }
#define PART(function, part) \
  EACH_LANE (i, span) out.lane[i] = function(in.first.lane[i], in.second.lane[i], c).part;
#define EVALUATE(name, function)        \
  case name:                            \
    if (quantity == kByFirst) {         \
      PART(function, by_first)          \
    } else if (quantity == kBySecond) { \
      PART(function, by_second)         \
    } else {                            \
      PART(function, value)             \
    }                                   \
    break;
  switch (o.formula) { FORMULAS(EVALUATE) }
  if (o.weights.type != kAbsent && quantity != kByWeight) {
    EACH_LANE (i, span) out.lane[i] = times(in.weights.lane[i], out.lane[i]);
  }
  if (o.cotangent.type != kAbsent) {
    EACH_LANE (i, span) out.lane[i] = times(in.cotangent.lane[i], out.lane[i]);
  }
}

INLINE bool is_summed(OutputOptions o) { return o.quantity != kNothing && o.type == kAbsent; }

kernel void elementwise(
    constant ElementwiseParams& p [[buffer(0)]], device const uchar* first [[buffer(1)]],
    device const uchar* second [[buffer(2)]], device const uchar* weights [[buffer(3)]],
    device const uchar* cotangent [[buffer(4)]], device uchar* left [[buffer(5)]],
    device uchar* right [[buffer(6)]], threadgroup real* memory [[threadgroup(0)]],
    uint3 group [[threadgroup_position_in_grid]], uint3 groups [[threadgroups_per_grid]],
    uint index [[thread_index_in_threadgroup]]) {
  const ElementwiseOptions o = OPTIONS(p);
  const uint depth = DEPTH(2);
  const Place at = place_of(p.walk, o.planar != 0, group, groups, index);
  const Constants c = {p.constants.primary_scale, p.constants.secondary_scale,
                       p.constants.bias,          p.constants.minimum,
                       p.constants.maximum,       p.constants.smoothing,
                       p.constants.epsilon,       p.constants.delta};
#define LOAD_OPERANDS(in, span, once)                                           \
  load_operand(in.first, first, o.first, p.first, at.item, span, once);         \
  load_operand(in.second, second, o.second, p.second, at.item, span, once);     \
  load_operand(in.weights, weights, o.weights, p.weights, at.item, span, once); \
  load_operand(in.cotangent, cotangent, o.cotangent, p.cotangent, at.item, span, once)

  Operands in[depth];
  Pack sums[2];
  UNROLL
  for (uint d = 0; d < depth; ++d) {
    LOAD_OPERANDS(in[d], at.lanes, true);
  }
  EACH_LANE (i, at.lanes) sums[0].lane[i] = sums[1].lane[i] = 0;

  for (uint k = 0; k < at.steps; k += depth) {
    Span spans[depth];
    UNROLL
    for (uint d = 0; d < depth; ++d) {
      spans[d] = span_at(p.walk, at, k + d);
      LOAD_OPERANDS(in[d], spans[d], false);
    }
    UNROLL
    for (uint n = 0; n < 2 * depth; ++n) {
      const Span span = spans[n / 2];
      const OutputOptions output = n % 2 == 0 ? o.left : o.right;
      if (output.quantity == kNothing) continue;
      Pack values;
      evaluate(values, output.quantity, in[n / 2], o, c, span);
      if (span.count == 0) continue;
      if (is_summed(output)) {
        EACH_LANE (i, span) sums[n % 2].lane[i] += values.lane[i];
      } else {
        const ulong before = ulong(at.item) * p.walk.blocks * p.walk.size;
        store(sink(n % 2 == 0 ? left : right, output.type, before), span, values);
      }
    }
  }
  if (is_summed(o.left)) store_partial_sums((device real*)left, sums[0], p.walk, at, memory);
  if (is_summed(o.right)) store_partial_sums((device real*)right, sums[1], p.walk, at, memory);
}

// The activations fused into the norms. Each equals the jax.nn function of its name.
#pragma once

#include "storage.h"

enum Activation : uint { kIdentity, kRelu, kRelu6, kLeakyRelu, kSilu, kGelu };

struct Sigmoid {
  real value;
  real slope;
};

INLINE Sigmoid sigmoid(real z) {
  const real small = decay(-fabs(z));
  const real inverse = fast::divide(real(1), 1 + small);
  return Sigmoid{(z >= 0 ? real(1) : small) * inverse, small * inverse * inverse};
}

// The tanh form of GELU is z * sigmoid(z * (a + b * z^2)).
#define GELU_A real(1.5957691216057308)
#define GELU_B real(0.07135481627260025)

// The comparisons are written so that NaN passes through.
INLINE void activate(thread Pack& pack, Span span, uint activation, real leak) {
#define ACTIVATE(expression)     \
  EACH_LANE (i, span) {          \
    const real z = pack.lane[i]; \
    pack.lane[i] = expression;   \
  }                              \
  break
  switch (activation) {
    case kRelu: ACTIVATE(z < 0 ? real(0) : z);
    case kRelu6: ACTIVATE(z < 0 ? real(0) : (z > 6 ? real(6) : z));
    case kLeakyRelu: ACTIVATE(z * (z >= 0 ? real(1) : leak));
    case kSilu: ACTIVATE(z * sigmoid(z).value);
    case kGelu: ACTIVATE(z * sigmoid(z * fma(z * z, GELU_B, GELU_A)).value);
    default: break;
  }
}

// For the piecewise linear activations: whether the slope at z is 1.
INLINE bool passes(real z, uint activation) {
  if (activation == kLeakyRelu) return z >= 0;
  return activation == kRelu6 ? (z > 0) & (z < 6) : z > 0;
}

INLINE real gate(real gradient, bool open, uint activation, real leak) {
  const real closed = activation == kLeakyRelu ? leak * gradient : real(0);
  return open ? gradient : closed;
}

INLINE real silu_slope(real z) {
  const Sigmoid s = sigmoid(z);
  return fma(z, s.slope, s.value);
}

INLINE real gelu_slope(real z) {
  const Sigmoid s = sigmoid(z * fma(z * z, GELU_B, GELU_A));
  return s.value + times(s.slope, z * fma(z * z, 3 * GELU_B, GELU_A));
}

// Multiplies the gradient by the activation's slope at z.
INLINE void through_activation(thread Pack& gradient, thread const Pack& z, Span span,
                               uint activation, real leak) {
#define GATE(kind)                                                                  \
  EACH_LANE (i, span)                                                               \
    gradient.lane[i] = gate(gradient.lane[i], passes(z.lane[i], kind), kind, leak); \
  break
  switch (activation) {
    case kRelu: GATE(kRelu);
    case kRelu6: GATE(kRelu6);
    case kLeakyRelu: GATE(kLeakyRelu);
    case kSilu:
      EACH_LANE (i, span) gradient.lane[i] *= silu_slope(z.lane[i]);
      break;
    case kGelu:
      EACH_LANE (i, span) gradient.lane[i] *= gelu_slope(z.lane[i]);
      break;
    default: break;
  }
}

// Gates are passes() saved as one bit per element, which spares the backward pass reading the
// residual. Their spans are contiguous, and start and end on multiples of 8.
INLINE void store_gates(device uchar* gates, thread const Pack& z, Span span, uint activation) {
#if LAYOUT == SOLO
  Wide<uchar, WIDTH> open;
  if (activation == kRelu) {
    EACH_LANE (i, span) open.part[i] = passes(z.lane[i], kRelu);
  } else if (activation == kRelu6) {
    EACH_LANE (i, span) open.part[i] = passes(z.lane[i], kRelu6);
  } else {
    EACH_LANE (i, span) open.part[i] = passes(z.lane[i], kLeakyRelu);
  }
  // The product gathers the low bit of eight bytes in its top byte.
  for (uint b = 0; b < span.count / 8; ++b) {
    gates[span.offset / 8 + b] = uchar((((thread ulong*)open.part)[b] * 0x0102040810204080) >> 56);
  }
#else
  uint bits = 0;
  EACH_LANE (i, span) bits |= uint(passes(z.lane[i], activation)) << i;
  gates[span.offset / 8] = uchar(bits);
#endif
}

INLINE void through_gates(thread Pack& gradient, device const uchar* gates, Span span,
                          uint activation, real leak) {
#if LAYOUT == SOLO
  // The product copies a byte eight times, and the mask keeps another bit of each copy.
  Wide<uchar, WIDTH> open;
  for (uint b = 0; b < span.count / 8; ++b) {
    ((thread ulong*)open.part)[b] =
        (gates[span.offset / 8 + b] * ulong(0x0101010101010101)) & 0x8040201008040201;
  }
  EACH_LANE (i, span)
    gradient.lane[i] = gate(gradient.lane[i], open.part[i] != 0, activation, leak);
#else
  const uint bits = gates[span.offset / 8];
  EACH_LANE (i, span) {
    gradient.lane[i] = gate(gradient.lane[i], ((bits >> i) & 1) != 0, activation, leak);
  }
#endif
}

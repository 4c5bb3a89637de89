// The activations. Each equals the jax.nn function of the same name.
#pragma once

#include "normal.h"
#include "storage.h"

enum Activation : uint {
  kIdentity,
  kRelu,
  kRelu6,
  kLeakyRelu,
  kSilu,
  kGelu,
  kGeluExact,
  kHardSwish
};

struct Sigmoid {
  real value;
  real derivative;
};

INLINE Sigmoid sigmoid(real z) {
  const real small = exp_nonpositive(-fabs(z));
  const real inverse = fast::divide(real(1), 1 + small);
  return Sigmoid{(z >= 0 ? real(1) : small) * inverse, small * inverse * inverse};
}

// The tanh form of GELU is z * sigmoid(z * (a + b * z^2)).
#define GELU_A real(1.5957691216057308)
#define GELU_B real(0.07135481627260025)

// Here and below, the comparisons are written so that NaN passes through.
INLINE real relu6(real z) { return z < 0 ? real(0) : (z > 6 ? real(6) : z); }

INLINE real hard_swish_derivative(real z) {
  const real between = fma(z, real(1) / 3, real(0.5));
  return z <= -3 ? real(0) : (z >= 3 ? real(1) : between);
}

INLINE real gelu_exact_derivative(real z) {
  const Normal normal = standard_normal(z);
  return normal.cdf + times(normal.density, z);
}

// Applies the activation in place.
INLINE void activate(thread Pack& pack, Span span, uint activation, real negative_slope) {
#define ACTIVATE(expression)        \
  EACH_ELEMENT (i, span) {          \
    const real z = pack.element[i]; \
    pack.element[i] = expression;   \
  }                                 \
  break
  switch (activation) {
    case kRelu: ACTIVATE(z < 0 ? real(0) : z);
    case kRelu6: ACTIVATE(relu6(z));
    case kLeakyRelu: ACTIVATE(z * (z >= 0 ? real(1) : negative_slope));
    case kSilu: ACTIVATE(z * sigmoid(z).value);
    case kGelu: ACTIVATE(z * sigmoid(z * fma(z * z, GELU_B, GELU_A)).value);
    case kGeluExact: ACTIVATE(z * standard_normal(z).cdf);
    case kHardSwish: ACTIVATE(z * (relu6(z + 3) * (real(1) / 6)));
    default: break;
  }
}

// Returns whether a piecewise linear activation has the derivative 1 at z.
INLINE bool is_active(real z, uint activation) {
  if (activation == kLeakyRelu) return z >= 0;
  return activation == kRelu6 ? (z > 0) & (z < 6) : z > 0;
}

INLINE real masked_gradient(real gradient, bool active, uint activation, real negative_slope) {
  const real inactive_gradient =
      activation == kLeakyRelu ? times(negative_slope, gradient) : real(0);
  return active ? gradient : inactive_gradient;
}

INLINE real silu_derivative(real z) {
  const Sigmoid s = sigmoid(z);
  return fma(z, s.derivative, s.value);
}

INLINE real gelu_derivative(real z) {
  const Sigmoid s = sigmoid(z * fma(z * z, GELU_B, GELU_A));
  return s.value + times(s.derivative, z * fma(z * z, 3 * GELU_B, GELU_A));
}

// Multiplies the gradient by the activation's derivative at z.
INLINE void through_activation(thread Pack& gradient, thread const Pack& z, Span span,
                               uint activation, real negative_slope) {
#define PIECEWISE(kind)                                                                            \
  EACH_ELEMENT (i, span)                                                                           \
    gradient.element[i] =                                                                          \
        masked_gradient(gradient.element[i], is_active(z.element[i], kind), kind, negative_slope); \
  break
#define SMOOTH(derivative)                                                                \
  EACH_ELEMENT (i, span)                                                                  \
    gradient.element[i] = product_or_zero(gradient.element[i], derivative(z.element[i])); \
  break
  switch (activation) {
    case kRelu: PIECEWISE(kRelu);
    case kRelu6: PIECEWISE(kRelu6);
    case kLeakyRelu: PIECEWISE(kLeakyRelu);
    case kSilu: SMOOTH(silu_derivative);
    case kGelu: SMOOTH(gelu_derivative);
    case kGeluExact: SMOOTH(gelu_exact_derivative);
    case kHardSwish: SMOOTH(hard_swish_derivative);
    default: break;
  }
}

// The ReLU mask has one bit for each element, the result of `is_active`. The forward pass saves it
// so that the backward pass need not read the residual again. The span must be contiguous, and must
// start and end on a multiple of 8.
INLINE void store_relu_mask(device uchar* relu_mask, thread const Pack& z, Span span,
                            uint activation) {
#if LAYOUT == SOLO
  Wide<uchar, PACK_SIZE> active;
  if (activation == kRelu) {
    EACH_ELEMENT (i, span) active.part[i] = is_active(z.element[i], kRelu);
  } else if (activation == kRelu6) {
    EACH_ELEMENT (i, span) active.part[i] = is_active(z.element[i], kRelu6);
  } else {
    EACH_ELEMENT (i, span) active.part[i] = is_active(z.element[i], kLeakyRelu);
  }
  // The multiplication gathers the low bits of eight bytes into its top byte.
  for (uint b = 0; b < span.count / 8; ++b) {
    relu_mask[span.offset / 8 + b] =
        uchar((((thread ulong*)active.part)[b] * 0x0102040810204080) >> 56);
  }
#else
  uint bits = 0;
  EACH_ELEMENT (i, span) bits |= uint(is_active(z.element[i], activation)) << i;
  relu_mask[span.offset / 8] = uchar(bits);
#endif
}

// Like `through_activation`, but reads the saved ReLU mask instead of z.
INLINE void through_relu_mask(thread Pack& gradient, device const uchar* relu_mask, Span span,
                              uint activation, real negative_slope) {
#if LAYOUT == SOLO
  // The multiplication copies a byte eight times, and the & keeps a different bit of each copy.
  Wide<uchar, PACK_SIZE> active;
  for (uint b = 0; b < span.count / 8; ++b) {
    ((thread ulong*)active.part)[b] =
        (relu_mask[span.offset / 8 + b] * ulong(0x0101010101010101)) & 0x8040201008040201;
  }
  EACH_ELEMENT (i, span)
    gradient.element[i] =
        masked_gradient(gradient.element[i], active.part[i] != 0, activation, negative_slope);
#else
  const uint bits = relu_mask[span.offset / 8];
  EACH_ELEMENT (i, span) {
    gradient.element[i] =
        masked_gradient(gradient.element[i], ((bits >> i) & 1) != 0, activation, negative_slope);
  }
#endif
}

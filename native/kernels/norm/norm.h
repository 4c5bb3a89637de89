// Parameters and helpers for the forward and backward passes of batch, instance and group norm.
//
// y = activation((x - mean) * scale + beta + residual), where scale = gamma * rstd and rstd = 1 /
// sqrt(variance + epsilon). Statistics are always stored per channel, so the channels of one group
// hold the same values.
#pragma once

#include "../lib/activation.h"
#include "../lib/broadcast.h"
#include "../lib/moments.h"
#include "../lib/partials.h"
#include "../lib/prefetch.h"
#include "../lib/tiling.h"
#include "../lib/walk.h"

struct NormOptions {
  uint planar;
  uint direct;  // in a column walk: each column is a channel, so a pack's parameters are adjacent
  uint x_dtype;
  uint y_dtype;  // also the dtype of dy
  uint residual_dtype;
  uint mask_dtype;
  uint mask_broadcast;
  uint activation;
  uint uses_relu_mask;      // the forward pass saves it, and the backward pass reads it
  uint sums;                // backward: sum the gradients of gamma, beta and the statistics
  uint x_gradient;          // backward: write dx
  uint residual_gradient;   // backward: write dresidual
  uint through_statistics;  // backward: the statistics depend on x
  uint reduces_across_threadgroups;  // held tiles: several threadgroups share a statistic
  uint shifted;                      // norm_tiles: see shift.h
};

struct NormShared {
  uint x;
  uint residual;
  uint mask;
  uint dy;
  uint relu_mask;
  uint mean;
  uint variance;
  uint gamma;
  uint beta;
  uint count;
  uint offsets;
  uint slope_roots;
  uint shift;
};

struct VarianceOptions {
  real epsilon;
  real overflow_mark;  // -inf for a variance that the user gave, which is never a deviation
};

INLINE real rstd_of(real stored, constant VarianceOptions& options) {
  return rstd_of(stored, options.epsilon, options.overflow_mark);
}

struct NormParams {
  NormOptions options;
  Walk walk;
  Tiling tiling;
  Broadcast mask;
  VarianceOptions variance;
  real negative_slope;
  NormShared shared;
};

struct FinishShared {
  uint variance;
  uint gamma;
  uint count;
};

// The parameters of the launches that finish the gradients of gamma, beta and the statistics.
struct FinishParams {
  Partials partials;
  uint channels;
  uint group_size;
  uint feeds_back;  // write a Feedback instead of the statistics' gradients
  VarianceOptions variance;
  FinishShared shared;
};

// One item's x, and the inputs that have x's shape.
struct NormInputs {
  Source x;
  Source residual;
  Source mask;
};

INLINE NormInputs inputs_of(constant NormParams& p, NormOptions o, uint item, device const uchar* x,
                            device const uchar* residual, device const uchar* mask) {
  return NormInputs{source(x, o.x_dtype, ITEM_IN(p, x, item) * p.walk.size),
                    source(residual, o.residual_dtype, ITEM_IN(p, residual, item) * p.walk.size),
                    source(mask, o.mask_dtype, ITEM_IN(p, mask, item) * p.mask.size)};
}

// Returns one item's part of an array that has a number for each channel.
template <typename T>
INLINE device const T* item_channels(device const T* values, uint item, uint channels) {
  return values + ulong(item) * channels;
}

// One item's statistics and parameters.
struct ChannelArrays {
  device const real* mean;
  device const real* variance;
  device const real* gamma;
  device const real* beta;
};

INLINE ChannelArrays channel_arrays(constant NormParams& p, uint item, device const real* mean,
                                    device const real* variance, device const real* gamma,
                                    device const real* beta) {
  return ChannelArrays{item_channels(mean, ITEM_IN(p, mean, item), p.walk.planes),
                       item_channels(variance, ITEM_IN(p, variance, item), p.walk.planes),
                       item_channels(gamma, ITEM_IN(p, gamma, item), p.walk.planes),
                       item_channels(beta, ITEM_IN(p, beta, item), p.walk.planes)};
}

// The channel of each element in a thread's packs. In a planar walk every element is in channel
// `first`. In a `direct` walk the channels count up from `first`. Otherwise `of_element` lists
// them.
struct Channels {
  uint first;
  uint of_element[PACK_SIZE];
};

INLINE void find_channels(thread Channels& channels, constant Walk& walk, NormOptions o,
                          thread const Place& at) {
  channels.first = 0;
  if (at.planar) {
    channels.first = min(at.plane, walk.planes - 1);
  } else if (o.direct != 0) {
    channels.first = uint(at.span.offset) % walk.planes;
  } else {
    EACH_ELEMENT (i, at.span) {
      const uint column = uint(at.span.offset) + i * at.span.stride;
      channels.of_element[i] = column / uint(walk.inner) % walk.planes;
    }
  }
}

// Gives each element of a pack its channel's value.
template <typename T>
INLINE void load_channels(thread Pack& pack, device const T* values,
                          thread const Channels& channels, NormOptions o, thread const Place& at) {
  values += channels.first;
  if (at.planar) {
    fill(pack, at.span, real(values[0]));
  } else if (o.direct == 0) {
    EACH_ELEMENT (i, at.span) pack.element[i] = real(values[channels.of_element[i]]);
  } else if (LAYOUT == ALIGNED) {
    const Wide<T, PACK_SIZE> block =
        read_wide<T, PACK_SIZE>((device const uchar*)values, sizeof(T));
    EACH_ELEMENT (i, at.span) pack.element[i] = real(block.part[i]);
  } else {
    EACH_ELEMENT (i, at.span)
      pack.element[i] = real(values[LAYOUT == SOLO ? i : i * at.span.stride]);
  }
}

// The statistics and parameters for each element of a thread's packs.
struct Affine {
  Pack mean;
  Pack rstd;
  Pack scale;
  Pack beta;
};

INLINE void fill_scale(thread Affine& affine, Span span, real gamma, real variance,
                       constant VarianceOptions& options) {
  const real rstd = rstd_of(variance, options);
  fill(affine.rstd, span, rstd);
  fill(affine.scale, span, gamma * rstd);
}

INLINE void load_affine(thread Affine& affine, ChannelArrays from,
                        constant VarianceOptions& options, thread const Channels& channels,
                        NormOptions o, thread const Place& at) {
  if (at.planar) {
    fill_scale(affine, at.span, from.gamma[channels.first], from.variance[channels.first], options);
  } else {
    load_channels(affine.rstd, from.variance, channels, o, at);
    load_channels(affine.scale, from.gamma, channels, o, at);
    EACH_ELEMENT (i, at.span) {
      affine.rstd.element[i] = rstd_of(affine.rstd.element[i], options);
      affine.scale.element[i] *= affine.rstd.element[i];
    }
  }
  load_channels(affine.mean, from.mean, channels, o, at);
  load_channels(affine.beta, from.beta, channels, o, at);
}

// Computes z, the activation's argument. The forward and backward passes both call this, so they
// round alike and agree on the sign of z for a ReLU.
INLINE void preactivate(thread Pack& z, thread const Pack& x, thread const Affine& affine,
                        thread const Pack& residual, bool has_residual, Span span,
                        Prefetcher next) {
  EACH_ELEMENT_FETCHING (i, span, next) {
    z.element[i] =
        fma(x.element[i] - affine.mean.element[i], affine.scale.element[i], affine.beta.element[i]);
  }
  if (has_residual)
    EACH_ELEMENT (i, span) z.element[i] += residual.element[i];
}

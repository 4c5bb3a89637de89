// What the forward and backward passes of every norm share.
//
// y = activation((x - mean) * scale + beta + residual), with scale = gamma / sqrt(variance +
// epsilon). All statistics are stored per channel; the channels of one group hold the same values.
#pragma once

#include "activation.h"
#include "broadcast.h"
#include "partials.h"
#include "walk.h"

struct NormOptions {
  uint planar;
  uint direct;  // a thread's columns are adjacent channels
  uint x_type;
  uint y_type;  // and its cotangent's
  uint residual_type;
  uint mask_type;
  uint mask_spread;
  uint activation;
  uint gated;               // gates are saved, or read in place of the residual
  uint sums;                // backward: sum for the gradients of gamma, beta and the statistics
  uint x_gradient;          // backward: write it
  uint residual_gradient;   // backward: write it
  uint through_statistics;  // backward: the statistics depend on x
};

struct NormParams {
  NormOptions options;
  Walk walk;
  Broadcast mask;
  real epsilon;
  real leak;
};

// For the launches that finish statistics or their gradients.
struct FinishParams {
  Partials partials;
  uint channels;
  uint group_size;
  real epsilon;
};

// One item's x, and what has its shape.
struct NormInputs {
  Source x;
  Source residual;
  Source mask;
};

INLINE NormInputs inputs_of(constant NormParams& p, NormOptions o, uint item, device const uchar* x,
                            device const uchar* residual, device const uchar* mask) {
  return NormInputs{source(x, o.x_type, item * p.walk.size),
                    source(residual, o.residual_type, item * p.walk.size),
                    source(mask, o.mask_type, item * p.mask.size)};
}

// For each lane, its channel's index in the arrays of shape (items, channels).
struct Channels {
  ulong first;
  uint of_lane[WIDTH];
};

INLINE void find_channels(thread Channels& channels, constant Walk& walk, NormOptions o,
                          thread const Place& at) {
  channels.first = ulong(at.item) * walk.channels;
  if (at.planar) {
    channels.first += min(at.channel, walk.channels - 1);
  } else if (o.direct != 0) {
    channels.first += uint(at.lanes.offset) % walk.channels;
  } else {
    EACH_LANE (i, at.lanes) {
      const uint column = uint(at.lanes.offset) + i * at.lanes.stride;
      channels.of_lane[i] = column / uint(walk.inner) % walk.channels;
    }
  }
}

template <typename T>
INLINE void load_channels(thread Pack& pack, device const T* values,
                          thread const Channels& channels, NormOptions o, thread const Place& at) {
  values += channels.first;
  if (at.planar) {
    fill(pack, at.lanes, real(values[0]));
  } else if (o.direct == 0) {
    EACH_LANE (i, at.lanes) pack.lane[i] = real(values[channels.of_lane[i]]);
  } else if (LAYOUT == ALIGNED) {
    const Wide<T, WIDTH> block = *(device const Wide<T, WIDTH>*)values;
    EACH_LANE (i, at.lanes) pack.lane[i] = real(block.part[i]);
  } else {
    EACH_LANE (i, at.lanes) pack.lane[i] = real(values[LAYOUT == SOLO ? i : i * at.lanes.stride]);
  }
}

INLINE real scale_of(real gamma, real variance, real epsilon) {
  return gamma * rsqrt(variance + epsilon);
}

struct Affine {
  Pack mean;
  Pack scale;
  Pack beta;
};

INLINE void load_affine(thread Affine& affine, device const real* mean, device const real* variance,
                        device const real* gamma, device const real* beta, real epsilon,
                        thread const Channels& channels, NormOptions o, thread const Place& at) {
  if (at.planar) {
    fill(affine.scale, at.lanes,
         scale_of(gamma[channels.first], variance[channels.first], epsilon));
  } else {
    Pack variances;
    load_channels(variances, variance, channels, o, at);
    load_channels(affine.scale, gamma, channels, o, at);
    EACH_LANE (i, at.lanes) {
      affine.scale.lane[i] = scale_of(affine.scale.lane[i], variances.lane[i], epsilon);
    }
  }
  load_channels(affine.mean, mean, channels, o, at);
  load_channels(affine.beta, beta, channels, o, at);
}

// Both passes call this, so that a recomputed ReLU cannot flip.
INLINE void preactivate(thread Pack& z, thread const Pack& x, thread const Affine& affine,
                        thread const Pack& residual, bool has_residual, Span span) {
  EACH_LANE (i, span) {
    z.lane[i] = fma(x.lane[i] - affine.mean.lane[i], affine.scale.lane[i], affine.beta.lane[i]);
  }
  if (has_residual)
    EACH_LANE (i, span) z.lane[i] += residual.lane[i];
}

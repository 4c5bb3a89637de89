// The backward pass of batch, instance and group norm. With g the cotangent after the activation:
//   dbeta = sum(g)              dgamma = sum(g * (x - mean)) / sqrt(variance + epsilon)
//   dmean = -scale * dbeta      dvariance = -scale * dgamma / (2 * sqrt(variance + epsilon))
//   dx = scale * g + (dmean + 2 * dvariance * (x - mean)) / count
#include "norm.h"

struct BackwardArrays {
  NormInputs in;
  Source dy;
  device const uchar* gates;
  Sink dx;
  Sink dresidual;
};

INLINE BackwardArrays arrays_of(constant NormParams& p, NormOptions o, uint item, NormInputs in,
                                device const uchar* dy, device const uchar* gates, device uchar* dx,
                                device uchar* dresidual) {
  const ulong first = item * p.walk.size;
  return BackwardArrays{in, source(dy, o.y_type, first), gates + first / 8,
                        sink(dx, o.x_type, first), sink(dresidual, o.residual_type, first)};
}

// What reaches x through the statistics: offset + slope * (x - mean).
struct Feedback {
  Pack offset;
  Pack slope;
};

struct LaneSums {
  Pack plain;
  Pack centred;
};

// One pass over this thread's elements, which sums, or writes gradients, or both.
INLINE void propagate(thread LaneSums& sums, constant NormParams& p, NormOptions o,
                      thread const BackwardArrays& arrays, thread const Affine& affine,
                      thread const Feedback& feedback, thread const Place& at) {
  const uint depth = DEPTH(2);
  const bool has_dy = o.y_type != kAbsent;
  const bool masked = o.mask_type != kAbsent;
  const bool recompute = o.activation != kIdentity && o.gated == 0;
  const bool has_residual = recompute && o.residual_type != kAbsent;
  if (o.sums != 0)
    EACH_LANE (i, at.lanes) sums.plain.lane[i] = sums.centred.lane[i] = 0;

  for (uint k = 0; k < at.steps; k += depth) {
    Span spans[depth];
    Pack xs[depth], gs[depth], residuals[depth];
    UNROLL
    for (uint d = 0; d < depth; ++d) {
      spans[d] = span_at(p.walk, at, k + d);
      load(xs[d], arrays.in.x, spans[d]);
      if (has_dy) load(gs[d], arrays.dy, spans[d]);
      if (has_residual) load(residuals[d], arrays.in.residual, spans[d]);
      if (o.gated != 0) through_gates(gs[d], arrays.gates, spans[d], o.activation, p.leak);
    }
    UNROLL
    for (uint d = 0; d < depth; ++d) {
      const Span span = spans[d];
      thread Pack& x = xs[d];
      thread Pack& g = gs[d];
      if (span.count == 0) continue;
      if (!has_dy) fill(g, span, 0);

      // Padding may hold NaN: where it also has no cotangent, put harmless numbers in its place.
      Pack kept;
      if (masked) {
        load(kept, arrays.in.mask, o.mask_spread, p.mask, span);
        EACH_LANE (i, span) {
          const real value = x.lane[i], mean = affine.mean.lane[i];
          x.lane[i] = (kept.lane[i] == 0) & (g.lane[i] == 0) ? mean : value;
        }
        if (has_residual)
          EACH_LANE (i, span) {
            const real value = residuals[d].lane[i];
            residuals[d].lane[i] = (kept.lane[i] == 0) & (g.lane[i] == 0) ? real(0) : value;
          }
      }
      if (recompute) {
        Pack z;
        preactivate(z, x, affine, residuals[d], has_residual, span);
        through_activation(g, z, span, o.activation, p.leak);
      }

      if (o.sums != 0)
        EACH_LANE (i, span) {
          sums.plain.lane[i] += g.lane[i];
          sums.centred.lane[i] =
              fma(g.lane[i], x.lane[i] - affine.mean.lane[i], sums.centred.lane[i]);
        }
      if (o.residual_gradient != 0) store(arrays.dresidual, span, g);
      if (o.x_gradient == 0) continue;

      // The product is not fused into the sum, so that a statistic of one element gives exactly 0.
#define DIRECT(i) (affine.scale.lane[i] * g.lane[i])
#define INDIRECT(i) \
  fma(feedback.slope.lane[i], x.lane[i] - affine.mean.lane[i], feedback.offset.lane[i])
      if (o.through_statistics == 0) {
        EACH_LANE (i, span) g.lane[i] = DIRECT(i);
      } else if (masked) {
        EACH_LANE (i, span) g.lane[i] = DIRECT(i) + times(kept.lane[i], INDIRECT(i));
      } else {
        EACH_LANE (i, span) g.lane[i] = DIRECT(i) + INDIRECT(i);
      }
      store(arrays.dx, span, g);
    }
  }
}

struct ChannelGradients {
  real gamma;
  real mean;
  real variance;
};

// The order of the products keeps a zero sum zero, however large the reciprocal deviation.
INLINE ChannelGradients channel_gradients(Sums sums, real gamma, real variance, real epsilon) {
  const real reciprocal = rsqrt(variance + epsilon);
  const real scale = scale_of(gamma, variance, epsilon);
  const real dgamma = sums.second * reciprocal;
  return ChannelGradients{dgamma, -(scale * sums.first), dgamma * scale * reciprocal * real(-0.5)};
}

INLINE void divide_feedback(thread Feedback& feedback, uint i, real count) {
  const real inverse = fast::divide(real(1), count);
  feedback.offset.lane[i] *= inverse;
  feedback.slope.lane[i] *= 2 * inverse;
}

kernel void norm_backward(
    constant NormParams& p [[buffer(0)]], device const uchar* x [[buffer(1)]],
    device const uchar* residual [[buffer(2)]], device const uchar* mask [[buffer(3)]],
    device const uchar* dy [[buffer(4)]], device const uchar* gates [[buffer(5)]],
    device const real* mean [[buffer(6)]], device const real* variance [[buffer(7)]],
    device const real* gamma [[buffer(8)]], device const real* beta [[buffer(9)]],
    device const uint* count [[buffer(10)]], device const real* dmean [[buffer(11)]],
    device const real* dvariance [[buffer(12)]], device real* plain_sums [[buffer(13)]],
    device real* centred_sums [[buffer(14)]], device uchar* dx [[buffer(15)]],
    device uchar* dresidual [[buffer(16)]], threadgroup real* memory [[threadgroup(0)]],
    uint3 group [[threadgroup_position_in_grid]], uint3 groups [[threadgroups_per_grid]],
    uint index [[thread_index_in_threadgroup]]) {
  const NormOptions o = OPTIONS(p);
  const Place at = place_of(p.walk, o.planar != 0, group, groups, index);
  const NormInputs in = inputs_of(p, o, at.item, x, residual, mask);
  const BackwardArrays arrays = arrays_of(p, o, at.item, in, dy, gates, dx, dresidual);

  Channels channels;
  Affine affine;
  Feedback feedback;
  find_channels(channels, p.walk, o, at);
  if (o.y_type != kAbsent) {
    load_affine(affine, mean, variance, gamma, beta, p.epsilon, channels, o, at);
  } else {
    load_channels(affine.mean, mean, channels, o, at);
    fill(affine.scale, at.lanes, 0);
  }
  if (o.through_statistics != 0) {
    Pack counts;
    load_channels(counts, count, channels, o, at);
    load_channels(feedback.offset, dmean, channels, o, at);
    load_channels(feedback.slope, dvariance, channels, o, at);
    EACH_LANE (i, at.lanes) divide_feedback(feedback, i, max(counts.lane[i], real(1)));
  }

  LaneSums sums;
  propagate(sums, p, o, arrays, affine, feedback, at);
  if (o.sums == 0) return;
  store_partial_sums(plain_sums, sums.plain, p.walk, at, memory);
  store_partial_sums(centred_sums, sums.centred, p.walk, at, memory);
}

kernel void norm_backward_finish(
    constant FinishParams& p [[buffer(0)]], device const real* plain_sums [[buffer(1)]],
    device const real* centred_sums [[buffer(2)]], device const real* variance [[buffer(3)]],
    device const real* gamma [[buffer(4)]], device real* dgamma [[buffer(5)]],
    device real* dbeta [[buffer(6)]], device real* dmean [[buffer(7)]],
    device real* dvariance [[buffer(8)]], threadgroup real* memory [[threadgroup(0)]],
    uint3 group [[threadgroup_position_in_grid]], uint index [[thread_index_in_threadgroup]]) {
  const Gather gather = gather_of(p.partials, group, index);
  OutputSums sums;
  sum_both(sums, plain_sums, centred_sums, p.partials, gather, memory);
  if (gather.count == 0 || gather.team.member != 0) return;
  const Span channels = {ulong(group.y) * p.channels + gather.output, gather.outputs, 1};
  Pack dgammas, dmeans, dvariances;
  EACH_OUTPUT (i, gather) {
    const ChannelGradients d =
        channel_gradients(Sums{sums.first.lane[i], sums.second.lane[i]},
                          (gamma + channels.offset)[i], (variance + channels.offset)[i], p.epsilon);
    dgammas.lane[i] = d.gamma;
    dmeans.lane[i] = d.mean;
    dvariances.lane[i] = d.variance;
  }
  store(sink(dgamma), channels, dgammas);
  store(sink(dbeta), channels, sums.first);
  store(sink(dmean), channels, dmeans);
  store(sink(dvariance), channels, dvariances);
}

// Gives every channel the sum, over its group, of the statistics' gradients.
kernel void norm_backward_pool(
    constant FinishParams& p [[buffer(0)]], device const real* channel_dmean [[buffer(1)]],
    device const real* channel_dvariance [[buffer(2)]], device real* dmean [[buffer(3)]],
    device real* dvariance [[buffer(4)]], threadgroup real* memory [[threadgroup(0)]],
    uint3 group [[threadgroup_position_in_grid]], uint index [[thread_index_in_threadgroup]]) {
  const Gather gather = gather_of(p.partials, group, index);
  OutputSums sums;
  sum_both(sums, channel_dmean, channel_dvariance, p.partials, gather, memory);
  EACH_OUTPUT (i, gather) {
    const ulong first = gather.first + ulong(i) * p.group_size;
    for (uint c = gather.team.member; c < gather.count; c += gather.team.size) {
      dmean[first + c] = sums.first.lane[i];
      dvariance[first + c] = sums.second.lane[i];
    }
  }
}

// Both passes, for when a team sees the whole of a statistic: its second reads are from cache.
kernel void norm_plane_backward(
    constant NormParams& p [[buffer(0)]], device const uchar* x [[buffer(1)]],
    device const uchar* residual [[buffer(2)]], device const uchar* mask [[buffer(3)]],
    device const uchar* dy [[buffer(4)]], device const uchar* gates [[buffer(5)]],
    device const real* mean [[buffer(6)]], device const real* variance [[buffer(7)]],
    device const real* gamma [[buffer(8)]], device const real* beta [[buffer(9)]],
    device const uint* count [[buffer(10)]], device real* dgamma [[buffer(11)]],
    device real* dbeta [[buffer(12)]], device uchar* dx [[buffer(13)]],
    device uchar* dresidual [[buffer(14)]], threadgroup real* memory [[threadgroup(0)]],
    uint3 group [[threadgroup_position_in_grid]], uint3 groups [[threadgroups_per_grid]],
    uint index [[thread_index_in_threadgroup]]) {
  const NormOptions o = OPTIONS(p);
  Place at = place_of(p.walk, true, group, groups, index);
  const NormInputs in = inputs_of(p, o, at.item, x, residual, mask);
  const BackwardArrays arrays = arrays_of(p, o, at.item, in, dy, gates, dx, dresidual);
  Channels channels;
  Affine affine;
  Feedback feedback;
  LaneSums lanes;
  find_channels(channels, p.walk, o, at);
  load_affine(affine, mean, variance, gamma, beta, p.epsilon, channels, o, at);

  NormOptions pass = o;
  pass.sums = 1;
  pass.x_gradient = pass.residual_gradient = 0;
  propagate(lanes, p, pass, arrays, affine, feedback, at);
  const Sums own = {sum_lanes(lanes.plain, at.lanes), sum_lanes(lanes.centred, at.lanes)};
  const Sums sums = reduce(own, team_of(p.walk, at), memory);
  const ulong channel = channels.first;
  const ChannelGradients d = channel_gradients(sums, gamma[channel], variance[channel], p.epsilon);
  if (leads(p.walk, at)) {
    dgamma[channel] = d.gamma;
    dbeta[channel] = sums.first;
  }
  if (o.x_gradient == 0 && o.residual_gradient == 0) return;

  fill(feedback.offset, at.lanes, d.mean);
  fill(feedback.slope, at.lanes, d.variance);
  const real elements = max(real(count[channel]), real(1));
  EACH_LANE (i, at.lanes) divide_feedback(feedback, i, elements);
  pass = o;
  pass.sums = 0;
  walk_again(p.walk, at);
  propagate(lanes, p, pass, arrays, affine, feedback, at);
}

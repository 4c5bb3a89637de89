// The backward pass of batch, instance and group norm. propagate.h has the equations.
//
// In general it takes three or four launches:
//   norm_backward          writes partial sums for dgamma and dbeta
//   norm_backward_finish   merges them, and derives the gradients of the statistics
//   norm_backward_pool     for group norm, sums those gradients over each group
//   norm_backward          runs again, and writes dx
// If one team can cover a whole plane, norm_plane_backward does all of this in one launch.
// norm_tiles.metal has another single-launch version, for GPUs with large threadgroup memory.
#include "propagate.h"

// Reads x and dy once, in any walk. The options say whether it sums, writes gradients, or does
// both.
kernel void norm_backward(
    constant NormParams& p [[buffer(0)]], device const uchar* x [[buffer(1)]],
    device const uchar* residual [[buffer(2)]], device const uchar* mask [[buffer(3)]],
    device const uchar* dy [[buffer(4)]], device const uchar* relu_mask [[buffer(5)]],
    device const real* mean [[buffer(6)]], device const real* variance [[buffer(7)]],
    device const real* gamma [[buffer(8)]], device const real* beta [[buffer(9)]],
    device const real* offsets [[buffer(10)]], device const real* slope_roots [[buffer(11)]],
    device real* dbeta_partials [[buffer(12)]], device real* dgamma_partials [[buffer(13)]],
    device uchar* dx [[buffer(14)]], device uchar* dresidual [[buffer(15)]],
    threadgroup real* memory [[threadgroup(0)]],
    uint3 threadgroup_position [[threadgroup_position_in_grid]],
    uint3 threadgroups [[threadgroups_per_grid]],
    uint thread_index [[thread_index_in_threadgroup]]) {
  const NormOptions o = OPTIONS(p);
  const Place at =
      place_of(p.walk, o.planar != 0, threadgroup_position, threadgroups, thread_index);
  const NormInputs in = inputs_of(p, o, at.item, x, residual, mask);
  const BackwardArrays arrays = arrays_of(p, o, at.item, in, dy, relu_mask, dx, dresidual);

  // Load the statistics and parameters of this thread's channels.
  Channels channels;
  Affine affine;
  FeedbackPacks feedback;
  find_channels(channels, p.walk, o, at);
  const ChannelArrays given = channel_arrays(p, at.item, mean, variance, gamma, beta);
  if (o.y_dtype != kAbsent) {
    load_affine(affine, given, p.variance, channels, o, at);
  } else {
    load_channels(affine.mean, given.mean, channels, o, at);
    fill(affine.scale, at.span, 0);
  }
  if (o.through_statistics != 0) {
    offsets = item_channels(offsets, ITEM_IN(p, offsets, at.item), p.walk.planes);
    slope_roots = item_channels(slope_roots, ITEM_IN(p, slope_roots, at.item), p.walk.planes);
    load_channels(feedback.offset, offsets, channels, o, at);
    load_channels(feedback.root, slope_roots, channels, o, at);
  }

  // Take the steps, and then reduce the sums over the threadgroup.
  PackSums sums;
  propagate(sums, p, o, in.x, arrays.dy, arrays, affine, feedback, at);
  if (o.sums == 0) return;
  store_partial_sums(dbeta_partials, sums.dbeta, p.walk, at, memory);
  store_partial_sums(dgamma_partials, sums.dgamma, p.walk, at, memory);
}

// Merges the partial sums into dgamma and dbeta, and derives each channel's dmean and ddeviation.
// With `feeds_back`, the last two buffers get the channel's Feedback instead.
kernel void norm_backward_finish(
    constant FinishParams& p [[buffer(0)]], device const real* dbeta_partials [[buffer(1)]],
    device const real* dgamma_partials [[buffer(2)]], device const real* variance [[buffer(3)]],
    device const real* gamma [[buffer(4)]], device real* dgamma [[buffer(5)]],
    device real* dbeta [[buffer(6)]], device real* dmean [[buffer(7)]],
    device real* ddeviation [[buffer(8)]], device const uint* count [[buffer(9)]],
    threadgroup real* memory [[threadgroup(0)]],
    uint3 threadgroup_position [[threadgroup_position_in_grid]],
    uint thread_index [[thread_index_in_threadgroup]]) {
  const Gather gather = gather_of(p.partials, threadgroup_position, thread_index);
  OutputSums sums;
  sum_both(sums, dbeta_partials, dgamma_partials, p.partials, gather, memory);
  if (gather.count == 0 || gather.team.member != 0) return;
  const uint item = threadgroup_position.y;
  gamma = item_channels(gamma, ITEM_IN(p, gamma, item), p.channels) + gather.output;
  variance = item_channels(variance, ITEM_IN(p, variance, item), p.channels) + gather.output;
  count = item_channels(count, ITEM_IN(p, count, item), p.channels) + gather.output;
  const Span channels = {ulong(item) * p.channels + gather.output, gather.outputs, 1};
  Pack dmeans, ddeviations;
  EACH_OUTPUT (i, gather) {
    const real rstd = rstd_of(variance[i], p.variance), scale = gamma[i] * rstd;
    dmeans.element[i] = -(scale * sums.first.element[i]);
    ddeviations.element[i] = -(scale * sums.second.element[i]);
    if (p.feeds_back == 0) continue;
    const Feedback feedback =
        feedback_of(dmeans.element[i], ddeviations.element[i], rstd, count[i]);
    dmeans.element[i] = feedback.offset;
    ddeviations.element[i] = feedback.root;
  }
  store(sink(dgamma), channels, sums.second);
  store(sink(dbeta), channels, sums.first);
  store(sink(dmean), channels, dmeans);
  store(sink(ddeviation), channels, ddeviations);
}

// For group norm: sums dmean and ddeviation over each group, and gives every channel of the group
// the resulting Feedback.
kernel void norm_backward_pool(
    constant FinishParams& p [[buffer(0)]], device const real* channel_dmean [[buffer(1)]],
    device const real* channel_ddeviation [[buffer(2)]], device const real* variance [[buffer(3)]],
    device const uint* count [[buffer(4)]], device real* offsets [[buffer(5)]],
    device real* slope_roots [[buffer(6)]], threadgroup real* memory [[threadgroup(0)]],
    uint3 threadgroup_position [[threadgroup_position_in_grid]],
    uint thread_index [[thread_index_in_threadgroup]]) {
  const Gather gather = gather_of(p.partials, threadgroup_position, thread_index);
  OutputSums sums;
  sum_both(sums, channel_dmean, channel_ddeviation, p.partials, gather, memory);
  if (gather.count == 0) return;
  const uint item = threadgroup_position.y;
  variance = item_channels(variance, ITEM_IN(p, variance, item), p.channels);
  count = item_channels(count, ITEM_IN(p, count, item), p.channels);
  EACH_OUTPUT (i, gather) {
    const ulong channel = (gather.output + i) * p.group_size,
                first = ulong(item) * p.channels + channel;
    const Feedback feedback = feedback_of(sums.first.element[i], sums.second.element[i],
                                          rstd_of(variance[channel], p.variance), count[channel]);
    for (uint c = gather.team.member; c < gather.count; c += gather.team.size) {
      offsets[first + c] = feedback.offset;
      slope_roots[first + c] = feedback.root;
    }
  }
}

// The whole backward pass in one launch, for planes that are small enough for one team. It reads x
// and dy twice, and the second read comes from the cache.
kernel void norm_plane_backward(
    constant NormParams& p [[buffer(0)]], device const uchar* x [[buffer(1)]],
    device const uchar* residual [[buffer(2)]], device const uchar* mask [[buffer(3)]],
    device const uchar* dy [[buffer(4)]], device const uchar* relu_mask [[buffer(5)]],
    device const real* mean [[buffer(6)]], device const real* variance [[buffer(7)]],
    device const real* gamma [[buffer(8)]], device const real* beta [[buffer(9)]],
    device const uint* count [[buffer(10)]], device real* dgamma [[buffer(11)]],
    device real* dbeta [[buffer(12)]], device uchar* dx [[buffer(13)]],
    device uchar* dresidual [[buffer(14)]], threadgroup real* memory [[threadgroup(0)]],
    uint3 threadgroup_position [[threadgroup_position_in_grid]],
    uint3 threadgroups [[threadgroups_per_grid]],
    uint thread_index [[thread_index_in_threadgroup]]) {
  const NormOptions o = OPTIONS(p);
  Place at = place_of(p.walk, true, threadgroup_position, threadgroups, thread_index);
  const NormInputs in = inputs_of(p, o, at.item, x, residual, mask);
  const BackwardArrays arrays = arrays_of(p, o, at.item, in, dy, relu_mask, dx, dresidual);
  Channels channels;
  Affine affine;
  FeedbackPacks feedback;
  PackSums pack_sums;
  find_channels(channels, p.walk, o, at);
  const ChannelArrays given = channel_arrays(p, at.item, mean, variance, gamma, beta);
  load_affine(affine, given, p.variance, channels, o, at);

  // First read: sum dgamma and dbeta over the plane.
  NormOptions read_options = o;
  read_options.sums = 1;
  read_options.x_gradient = read_options.residual_gradient = 0;
  propagate(pack_sums, p, read_options, in.x, arrays.dy, arrays, affine, feedback, at);
  const Sums own = {sum_elements(pack_sums.dbeta, at.span),
                    sum_elements(pack_sums.dgamma, at.span)};
  const Sums sums = reduce(own, team_of(p.walk, at), memory);
  const uint channel = channels.first;
  if (is_team_leader(p.walk, at)) {
    const ulong output = ulong(at.item) * p.walk.planes + channel;
    dgamma[output] = sums.second;
    dbeta[output] = sums.first;
  }
  if (o.x_gradient == 0 && o.residual_gradient == 0) return;

  // Second read: write dx and dresidual.
  const real rstd = rstd_of(given.variance[channel], p.variance),
             scale = given.gamma[channel] * rstd;
  count = item_channels(count, ITEM_IN(p, count, at.item), p.walk.planes);
  const Feedback plane_feedback =
      feedback_of(-(scale * sums.first), -(scale * sums.second), rstd, count[channel]);
  fill(feedback.offset, at.span, plane_feedback.offset);
  fill(feedback.root, at.span, plane_feedback.root);
  read_options = o;
  read_options.sums = 0;
  start_second_pass(p.walk, at);
  propagate(pack_sums, p, read_options, in.x, arrays.dy, arrays, affine, feedback, at);
}

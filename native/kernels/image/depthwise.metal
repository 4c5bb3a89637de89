// Depthwise convolution of channels-last images. The backward kernel makes dx, and partial sums of
// the gradients of the weights and the bias, which sum.metal then adds up.
#include "depthwise.h"

#if LAYOUT == SOLO
#include "depthwise_cpu.h"
#else
#include "depthwise_gpu.h"
#endif

struct DepthwiseShared {
  uint x;
  uint dy;
  uint weights;
  uint bias;
};

struct DepthwiseParams {
  DepthwiseOptions options;
  Cover cover;
  DepthwiseShared shared;
};

// Each row of threads adds to its own set of partial sums.
INLINE void run_in_sections(constant Cover& cover, thread const DepthwiseOptions& o, Arrays arrays,
                            Share share) {
  if (!has_channels(share)) return;
  const long size = set_size(cover, o);
  const uint end = share.end_channel;
  arrays.partials = advanced(arrays.partials, (long(share.slice) * cover.down + share.row) * size);
  for (long row = 0; row < size; row += cover.channels) {
    for (uint channel = share.first_channel; channel < end; channel += LANES) {
      const uint count = min(LANES, end - channel);
      store_channels(arrays.partials, row + channel, count, Channels{});
    }
  }
  KEEP_ROLLED
  for (uint step = 0; step < cover.steps; ++step) {
    const Place place = place_at(cover, share, step);
    if (place.image >= cover.images) break;
    compute_block(cover, o, arrays, share, place);
    for (uint channel = share.first_channel; channel < end && sums_bias(o); channel += LANES) {
      const uint count = min(LANES, end - channel);
      const Channels sum = sum_of_share(cover, place, advanced(arrays.source, channel), count);
      add_to_partial(arrays.partials, bias_index(cover, o) + channel, count, sum);
    }
  }
}

INLINE void run(constant Cover& cover, thread const DepthwiseOptions& o, Arrays arrays,
                uint3 threadgroup_position, threadgroup real* memory, uint thread_index) {
  const Share share = share_of(cover, threadgroup_position, thread_index);
  arrays.results = streamed_if(cover.streams, arrays.results);
#if LAYOUT == SOLO
  (void)memory;
#else
  if (o.holds_window) return run_holding_window(cover, o, arrays, share, memory, thread_index);
#endif
  run_in_sections(cover, o, arrays, share);
}

INLINE ulong weights_size(constant Cover& cover) { return tap_index(cover, cover.rows.window, 0); }

kernel void depthwise_forward(constant DepthwiseParams& p [[buffer(0)]],
                              device const uchar* x [[buffer(1)]],
                              device const uchar* weights [[buffer(2)]],
                              device const uchar* bias [[buffer(3)]], device uchar* y [[buffer(4)]],
                              uint3 threadgroup_position [[threadgroup_position_in_grid]],
                              uint thread_index [[thread_index_in_threadgroup]]) {
  const DepthwiseOptions o = OPTIONS(p);
  const uint item = threadgroup_position.y;
  Arrays arrays = {};
  arrays.source = source(x, o.dtype, ITEM_IN(p, x, item) * source_size(p.cover));
  arrays.weights =
      source(weights, o.weights_dtype, ITEM_IN(p, weights, item) * weights_size(p.cover));
  arrays.bias = source(bias, o.has_bias ? o.weights_dtype : uint(kAbsent),
                       ulong(ITEM_IN(p, bias, item)) * p.cover.channels);
  arrays.results = sink(y, o.dtype, item * target_size(p.cover));
  run(p.cover, o, arrays, threadgroup_position, nullptr, thread_index);
}

kernel void depthwise_backward(constant DepthwiseParams& p [[buffer(0)]],
                               device const uchar* dy [[buffer(1)]],
                               device const uchar* x [[buffer(2)]],
                               device const uchar* weights [[buffer(3)]],
                               device uchar* dx [[buffer(4)]], device real* partials [[buffer(5)]],
                               threadgroup real* memory [[threadgroup(0)]],
                               uint3 threadgroup_position [[threadgroup_position_in_grid]],
                               uint thread_index [[thread_index_in_threadgroup]]) {
  const DepthwiseOptions o = OPTIONS(p);
  const uint item = threadgroup_position.y;
  const ulong sets = p.cover.slices * (o.holds_window ? 1 : p.cover.down);
  Arrays arrays = {};
  arrays.source = source(dy, o.dtype, ITEM_IN(p, dy, item) * source_size(p.cover));
  arrays.x = source(x, o.dtype, ITEM_IN(p, x, item) * target_size(p.cover));
  arrays.weights =
      source(weights, o.weights_dtype, ITEM_IN(p, weights, item) * weights_size(p.cover));
  arrays.results = sink(dx, o.dtype, item * target_size(p.cover));
  arrays.partials = sink(partials + item * sets * set_size(p.cover, o));
  run(p.cover, o, arrays, threadgroup_position, memory, thread_index);
}

// Depthwise convolution of channels-last images. The backward kernel makes dx, and partial sums of
// the gradients of the weights and the bias, which sum.metal then adds up.
//
// A GPU thread *holds* a small window: it keeps the weights and their sums in registers for all its
// blocks. For a large window, and on a CPU, those stay in memory and are taken a section at a time.
#include "depthwise.h"

// The width of a CPU's block, which is one row high.
#define CPU_BLOCK_PIXELS 8
// How many numbers each thread passes through threadgroup memory at a time.
#define EXCHANGED_REALS 16

struct DepthwiseOptions {
  BlockShape shape;
  uint dtype;  // of x, y and their gradients
  uint holds_window;
  uint fetches_whole_patch;
  uint convolves;   // whether y or dx is wanted
  uint correlates;  // whether the weights' gradient is wanted
  uint has_bias;    // in the backward pass, whether its gradient is wanted
};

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

INLINE bool sums_bias(DepthwiseOptions o) { return o.has_bias && o.shape.is_transposed; }

// The index of the bias's row in the partial sums.
INLINE long bias_index(constant Cover& cover, DepthwiseOptions o) {
  return o.correlates ? tap_index(cover, cover.rows.window, 0) : 0;
}

INLINE long partials_size(constant Cover& cover, DepthwiseOptions o) {
  return bias_index(cover, o) + (sums_bias(o) ? cover.channels : 0);
}

INLINE void add_to_partial(device real* partials, long index, uint lanes, Channels values) {
  const Channels before = load_channels(source(partials), index, lanes);
  store_channels(sink(partials), index, lanes, add_channels(before, values));
}

// Computes one block for some channels, a section at a time. `row` and `column` are the first.
INLINE void compute_in_sections(constant Cover& cover, Job job, thread const Arrays& arrays,
                                uint image, thread const Region& block, Section row,
                                Section column) {
  BlockValues values;
  start_block(values, job, arrays, block);
  EACH_SECTION(rows, cover.rows, job.shape.rows, row) {
    if (job.shape.rows.pixels * job.shape.rows.taps == 1 && !is_inside(rows.patch, 0)) continue;
    EACH_SECTION(columns, cover.columns, job.shape.columns, column) {
      const long first = tap_index(cover, rows.tap, columns.tap);
      SectionValues section;
      start_section(section, job, cover, arrays.weights, first);
      add_patch(values, section, job, arrays.source,
                region_of(image, rows.patch, columns.patch, cover.channels));
      EACH_TAP(i, tap_row, tap_column, job.shape) {
        if (!job.correlates) continue;
        add_to_partial(arrays.partials, first + tap_index(cover, tap_row, tap_column), job.lanes,
                       section.weight_sums[i]);
      }
      if (job.shape.columns.taps > 1) break;
    }
  }
  finish_block(values, job, arrays, block);
}

// Computes one block for the channels from `first` to `end`, `job.lanes` at a time.
INLINE void compute_channels(constant Cover& cover, Job job, thread const Arrays& arrays,
                             uint image, thread const Region& block, uint first, uint end) {
  const BlockShape shape = job.shape;
  const Section row = first_section(cover.rows, shape.rows, shape.is_transposed, block.rows.first);
  const Section column =
      first_section(cover.columns, shape.columns, shape.is_transposed, block.columns.first);
  for (uint channel = first; channel < end; channel += job.lanes) {
    compute_in_sections(cover, job, at_channel(arrays, channel), image, block, row, column);
  }
}

#if LAYOUT == SOLO
#include "depthwise_solo.h"
#else

INLINE Job job_of(DepthwiseOptions o) {
  return Job{o.shape, o.convolves != 0,    o.correlates != 0,         LANES,
             o.dtype, o.holds_window != 0, o.fetches_whole_patch != 0};
}

INLINE void compute_block(constant Cover& cover, DepthwiseOptions o, thread const Arrays& arrays,
                          Share share, Place place) {
  compute_channels(cover, job_of(o), arrays, place.image, block_at(cover, o.shape, place),
                   share.first_channel, share.first_channel + LANES);
}

// Returns the position in dy that a tap links with a position in x, or -1 if there is none.
INLINE int linked_output(constant WindowAxis& axis, int input, int tap) {
  const int distance = input + axis.before - tap * axis.dilation;
  const bool exists = distance >= 0 && distance % axis.stride == 0;
  return exists && distance / axis.stride < axis.source_size ? distance / axis.stride : -1;
}

// Computes a threadgroup's sum for one tap again, slowly, from only the products that exist.
INLINE Channels repaired_sum(constant Cover& cover, DepthwiseOptions o, thread const Arrays& arrays,
                             Share share, int tap) {
  Channels total = {};
  KEEP_ROLLED
  for (uint number = 0; number < cover.steps * cover.down; ++number) {
    share.row = number % cover.down;
    const Place place = place_at(cover, share, number / cover.down);
    if (place.image >= cover.images) break;
    const Region block = block_at(cover, o.shape, place);
    Channels sum = {};
    KEEP_ROLLED
    for (int i = 0; i < o.shape.rows.pixels * o.shape.columns.pixels; ++i) {
      const int row = i / o.shape.columns.pixels, column = i % o.shape.columns.pixels;
      const Positions rows = {
          linked_output(cover.rows, position_in(block.rows, row), tap / cover.columns.window), 1,
          cover.rows.source_size};
      const Positions columns = {linked_output(cover.columns, position_in(block.columns, column),
                                               tap % cover.columns.window),
                                 1, cover.columns.source_size};
      const Region output = region_of(place.image, rows, columns, cover.channels);
      if (!is_inside(block, row, column) || !is_inside(output, 0, 0)) continue;
      sum = fma_channels(load_channels(arrays.x, index_in(block, row, column), LANES),
                         load_channels(arrays.source, output.first, LANES), sum);
    }
    total = add_channels(total, sum);
    if (count_nans(total) == LANES) break;
  }
  return total;
}

INLINE Region whole_patch(constant Cover& cover, BlockShape shape, uint image,
                          thread const Region& block) {
  const Section row = first_section(cover.rows, shape.rows, shape.is_transposed, block.rows.first);
  const Section column =
      first_section(cover.columns, shape.columns, shape.is_transposed, block.columns.first);
  return region_of(image, row.patch, column.patch, cover.channels);
}

// Adds up the sums of the threads that have the same channels, and stores them as partial sums.
INLINE void store_held_sums(constant Cover& cover, DepthwiseOptions o, Share share,
                            thread const SectionValues& window, Channels bias_sum,
                            thread const Arrays& arrays, threadgroup real* memory,
                            uint thread_index) {
  const Sink partials = sink(arrays.partials + share.slice * partials_size(cover, o));
  ulong spoiled = 0;  // a bit for each tap whose sum has a NaN
  const uint taps = o.correlates ? o.shape.rows.taps * o.shape.columns.taps : 0;
  const uint count = taps + sums_bias(o), together = EXCHANGED_REALS / LANES;
  const uint threads = cover.across * cover.down;
  UNROLL
  for (uint first = 0; first < count; first += together) {
    const uint sums = min(together, count - first);
    if (first != 0) threadgroup_barrier(mem_flags::mem_threadgroup);
    UNROLL
    for (uint i = 0; i < sums; ++i) {
      const Channels own = first + i < taps ? window.weight_sums[first + i] : bias_sum;
      EACH_LANE(lane) { memory[(i * LANES + lane) * threads + thread_index] = own.lane[lane]; }
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    KEEP_ROLLED
    for (uint i = share.row; i < sums && share.first_channel < share.end_channel; i += cover.down) {
      Channels total = {};
      for (uint other = thread_index % cover.across; other < threads; other += cover.across) {
        EACH_LANE(lane) { total.lane[lane] += memory[(i * LANES + lane) * threads + other]; }
      }
      store_channels(partials, long(first + i) * cover.channels, LANES, total);
      if (first + i < taps && count_nans(total) != 0) spoiled |= ulong(1) << (first + i);
    }
  }
  KEEP_ROLLED
  for (int tap = 0; spoiled != 0; ++tap, spoiled >>= 1) {
    if (spoiled % 2 == 0) continue;
    const Channels total = repaired_sum(cover, o, arrays, share, tap);
    store_channels(partials, long(tap) * cover.channels, LANES, total);
  }
}

// The whole window is one section. Each threadgroup writes one set of partial sums.
INLINE void run_holding_window(constant Cover& cover, DepthwiseOptions o, Arrays all, Share share,
                               threadgroup real* memory, uint thread_index) {
  const Job job = job_of(o);
  const bool has_channels = share.first_channel < share.end_channel;
  const Arrays arrays = at_channel(all, has_channels ? share.first_channel : 0);
  SectionValues window;
  start_section(window, job, cover, arrays.weights, 0);
  Channels bias_sum = {};
  KEEP_ROLLED
  for (uint step = 0; step < cover.steps; ++step) {
    const Place place = place_at(cover, share, step);
    if (!has_channels || place.image >= cover.images) break;
    const Region block = block_at(cover, o.shape, place);
    BlockValues values;
    start_block(values, job, arrays, block);
    add_patch(values, window, job, arrays.source, whole_patch(cover, o.shape, place.image, block));
    finish_block(values, job, arrays, block);
    if (sums_bias(o)) {
      bias_sum = add_channels(bias_sum, sum_of_share(cover, place, arrays.source, LANES));
    }
  }
  store_held_sums(cover, o, share, window, bias_sum, arrays, memory, thread_index);
}

#endif

// Each row of threads adds to its own set of partial sums.
INLINE void run_in_sections(constant Cover& cover, DepthwiseOptions o, Arrays arrays, Share share) {
  if (share.first_channel >= share.end_channel) return;
  const long size = partials_size(cover, o);
  const uint end = share.end_channel;
  arrays.partials += (long(share.slice) * cover.down + share.row) * size;
  for (long row = 0; row < size; row += cover.channels) {
    for (uint channel = share.first_channel; channel < end; channel += LANES) {
      const uint count = min(LANES, end - channel);
      store_channels(sink(arrays.partials), row + channel, count, Channels{});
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

INLINE void run(constant Cover& cover, DepthwiseOptions o, Arrays arrays,
                uint3 threadgroup_position, threadgroup real* memory, uint thread_index) {
  const Share share = share_of(cover, threadgroup_position, thread_index);
#if LAYOUT == SOLO
  (void)memory;
  arrays.results.evict_first = cover.streams && compat::can_stream_lanes(arrays.results.data);
#else
  if (o.holds_window) return run_holding_window(cover, o, arrays, share, memory, thread_index);
#endif
  run_in_sections(cover, o, arrays, share);
}

INLINE ulong source_size(constant Cover& cover) {
  return ulong(cover.images) * cover.rows.source_size * cover.columns.source_size * cover.channels;
}

INLINE ulong target_size(constant Cover& cover) {
  return ulong(cover.images) * cover.rows.target_size * cover.columns.target_size * cover.channels;
}

INLINE Source weights_of(constant DepthwiseParams& p, device const real* weights, uint item) {
  return source(weights + ITEM_IN(p, weights, item) * tap_index(p.cover, p.cover.rows.window, 0));
}

kernel void depthwise_forward(constant DepthwiseParams& p [[buffer(0)]],
                              device const uchar* x [[buffer(1)]],
                              device const real* weights [[buffer(2)]],
                              device const uchar* bias [[buffer(3)]], device uchar* y [[buffer(4)]],
                              uint3 threadgroup_position [[threadgroup_position_in_grid]],
                              uint thread_index [[thread_index_in_threadgroup]]) {
  const DepthwiseOptions o = OPTIONS(p);
  const uint item = threadgroup_position.y;
  Arrays arrays = {};
  arrays.source = source(x, o.dtype, ITEM_IN(p, x, item) * source_size(p.cover));
  arrays.weights = weights_of(p, weights, item);
  arrays.bias =
      source(bias, o.has_bias ? kReal : kAbsent, ulong(ITEM_IN(p, bias, item)) * p.cover.channels);
  arrays.results = sink(y, o.dtype, item * target_size(p.cover));
  run(p.cover, o, arrays, threadgroup_position, nullptr, thread_index);
}

kernel void depthwise_backward(constant DepthwiseParams& p [[buffer(0)]],
                               device const uchar* dy [[buffer(1)]],
                               device const uchar* x [[buffer(2)]],
                               device const real* weights [[buffer(3)]],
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
  arrays.weights = weights_of(p, weights, item);
  arrays.results = sink(dx, o.dtype, item * target_size(p.cover));
  arrays.partials = partials + item * sets * partials_size(p.cover, o);
  run(p.cover, o, arrays, threadgroup_position, memory, thread_index);
}

// Picks the copy of the block's code that was compiled for a window's width and stride. A CPU needs
// this because its kernels are built ahead of time. Only depthwise.metal includes this file.
#pragma once

#define BLOCKS_AHEAD 1

// A CPU has too few registers to make dx and the weights' gradient together.
enum Pass : uint { kForwardPass, kInputPass, kWeightsPass };

INLINE Job job_of(Pass pass, Unrolled columns, uint lanes) {
  const BlockShape shape = {{1, 1, 1}, columns, pass != kForwardPass};
  return Job{shape, pass != kWeightsPass, pass == kWeightsPass, lanes};
}

// For channels that do not fill a vector, where a loop loads them. It goes a pixel and a tap at a
// time, which keeps its code small.
OUT_OF_LINE void compute_leftovers(constant Cover& cover, Pass pass, thread const Arrays& arrays,
                                   uint image, thread const Region& block, uint first, uint end) {
  for (int i = 0; i < CPU_BLOCK_PIXELS; ++i) {
    if (!is_inside(block.columns, i)) continue;
    Positions column = block.columns;
    column.first += i * column.spacing;
    compute_channels(cover, job_of(pass, {1, 1, 1}, end - first), arrays, image,
                     region_of(image, block.rows, column, cover.channels), first, end);
  }
}

// A block is read one vector of channels at a time, which a CPU's own prefetchers cannot follow. So
// with each vector, this prefetches the next few vectors of a later block, in the order of memory.
INLINE void prefetch_row(device const uchar* data, thread const Region& region, int row, int pixels,
                         uint channel) {
  const long first = index_in(region, row, BLOCKS_AHEAD * pixels) + long(channel) * pixels;
  compat::prefetch(data, first * sizeof(real), pixels * sizeof(Channels));
}

template <Pass kPass, int kTaps, int kStride>
OUT_OF_LINE void compute_pass(constant Cover& given, thread const Arrays& all, Share share,
                              Place place) {
  // Copies cannot alias the results, so they need not be read again after each store.
  const Cover cover = given;
  const Arrays arrays = all;
  Job job = job_of(kPass, {CPU_BLOCK_PIXELS, kTaps, kStride}, LANES);
  const Region block = block_at(cover, job.shape, place);
  const bool is_transposed = job.shape.is_transposed;
  const Section row = first_section(cover.rows, job.shape.rows, is_transposed, block.rows.first);
  const Section column =
      first_section(cover.columns, job.shape.columns, is_transposed, block.columns.first);
  // The patch of the block above has brought all but the last rows of this one into the cache.
  const int new_rows = is_transposed ? 1 : min(cover.rows.stride, cover.rows.window);
  Positions last_row = {row.patch.first, 1, row.patch.size};
  if (!is_transposed) last_row.first += (cover.rows.window - 1) * cover.rows.dilation;
  const Region newest = region_of(place.image, last_row, column.patch, cover.channels);
  for (uint channel = share.first_channel; channel < share.end_channel; channel += LANES) {
    const uint lanes = min(LANES, share.end_channel - channel);
    if (compat::kHasMaskedLoads && sizeof(real) == 4) {
      job.lanes = lanes;
    } else if (lanes < LANES) {
      return compute_leftovers(given, kPass, all, place.image, block, channel, share.end_channel);
    }
    const int pixels = is_transposed ? CPU_BLOCK_PIXELS / kStride : CPU_BLOCK_PIXELS * kStride;
    for (int i = 0; i < new_rows; ++i)
      prefetch_row(arrays.source.data, newest, -i, pixels, channel);
    if (kPass == kWeightsPass) {
      prefetch_row(arrays.x.data, block, 0, CPU_BLOCK_PIXELS, channel);
    } else if (!arrays.results.evict_first) {
      prefetch_row(arrays.results.data, block, 0, CPU_BLOCK_PIXELS, channel);
    }
    compute_in_sections(cover, job, at_channel(arrays, channel), place.image, block, row, column);
  }
}

template <int kTaps, int kStride>
INLINE void compute_passes(constant Cover& cover, DepthwiseOptions o, thread const Arrays& arrays,
                           Share share, Place place) {
  if (!o.shape.is_transposed) {
    return compute_pass<kForwardPass, kTaps, kStride>(cover, arrays, share, place);
  }
  if (o.convolves) compute_pass<kInputPass, kTaps, kStride>(cover, arrays, share, place);
  if (o.correlates) compute_pass<kWeightsPass, kTaps, kStride>(cover, arrays, share, place);
}

// The sections that are compiled, as pairs of taps and stride, besides one of a single tap. They
// are for float only.
#define CPU_SECTIONS \
  WITH(3, 1) WITH(3, 2) WITH(4, 1) WITH(4, 2) WITH(5, 1) WITH(5, 2) WITH(7, 1) WITH(7, 2)

INLINE void compute_block(constant Cover& cover, DepthwiseOptions o, thread const Arrays& arrays,
                          Share share, Place place) {
#define WITH(taps_, stride_)                                                                   \
  if (sizeof(real) == 4 && o.shape.columns.taps == taps_ && o.shape.columns.stride == stride_) \
    return compute_passes<taps_, stride_>(cover, o, arrays, share, place);
  CPU_SECTIONS
  compute_passes<1, 1>(cover, o, arrays, share, place);
}

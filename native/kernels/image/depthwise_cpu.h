// How a CPU computes a block of a depthwise convolution: one row of pixels, for one vector of
// channels after another. Its kernels are built ahead of time, so this file has a copy of the loops
// for each usual width and stride of the window.
#pragma once

#include "depthwise.h"

#define CPU_BLOCK_PIXELS 8

// A CPU has too few registers to make dx and the weights' gradient together.
enum Pass : uint { kForwardPass, kInputPass, kWeightsPass };

constexpr DepthwiseOptions options_of(Pass pass, Unrolled columns) {
  const BlockShape shape = {{1, 1, 1}, columns, pass != kForwardPass};
  return DepthwiseOptions{shape, kReal, kReal, pass != kWeightsPass, pass == kWeightsPass, 0, 0, 0};
}

#define ALL_INSIDE (~0u)

// Returns a bit for each of the first positions, set if it is in the image.
INLINE uint inside_bits(Positions positions, int count) {
  if (is_inside(positions, 0) && is_inside(positions, count - 1)) return ALL_INSIDE;
  uint bits = 0;
  for (int i = 0; i < count; ++i) bits |= uint(is_inside(positions, i)) << i;
  return bits;
}

// What all the channels of a block have in common.
struct BlockPlan {
  uint image;
  Region block;
  Sections first;
  uint block_inside;
  uint patch_inside;  // for the columns of the first section
};

INLINE BlockPlan plan_for(constant Cover& cover, BlockShape shape, uint image, Region block) {
  const Sections first = first_sections(cover, shape, block);
  const int patch_columns = patch_size(shape.columns, shape.is_transposed);
  return BlockPlan{image, block, first, inside_bits(block.columns, shape.columns.pixels),
                   inside_bits(first.columns.patch, patch_columns)};
}

template <typename Array>
INLINE Array next_pixel(Array array, long pitch) {
  array.data = compat::opaque(advanced(array, pitch).data);
  return array;
}

// Loops over the pixels of a region's first row, with `pixel` pointing at each in turn.
#define EACH_PIXEL(i, pixel, count, region) \
  UNROLL_BLOCK                              \
  for (int i = 0; i < (count); ++i, pixel = next_pixel(pixel, (region).column_pitch))

INLINE void compute_vector(constant Cover& cover, thread const DepthwiseOptions& o,
                           thread const Arrays& arrays, thread const BlockPlan& plan, uint lanes) {
  const int pixels = o.shape.columns.pixels;
  const int patch_columns = patch_size(o.shape.columns, o.shape.is_transposed);
  BlockValues values;
  const Channels bias = o.shape.is_transposed ? Channels{} : bias_or_zero(arrays, lanes);
  Source x = advanced(arrays.x, plan.block.first);
  EACH_PIXEL (i, x, pixels, plan.block) {
    values.results[i] = bias;
    values.x[i] = o.correlates && (plan.block_inside >> i & 1) ? fetch(x, 0, lanes) : Fetched{};
  }

  EACH_SECTION (rows, cover.rows, o.shape.rows, plan.first.rows) {
    if (!is_inside(rows.patch, 0)) continue;
    EACH_SECTION (columns, cover.columns, o.shape.columns, plan.first.columns) {
      const bool is_only_section = o.shape.columns.taps > 1;
      const uint inside = is_only_section ? plan.patch_inside : inside_bits(columns.patch, pixels);
      const Region patch = region_of(plan.image, rows.patch, columns.patch, cover.channels);
      const long first_tap = tap_index(cover, rows.tap, columns.tap);
      SectionValues section;
      start_section(section, cover, o, arrays.weights, first_tap, lanes);
      Source from = advanced(arrays.source, patch.first);
      EACH_PIXEL (i, from, patch_columns, patch) {
        if (inside >> i & 1) add_products(values, section, o, 0, i, load_channels(from, 0, lanes));
      }
      finish_section(section, cover, o, arrays.partials, first_tap, lanes);
      if (is_only_section) break;
    }
  }

  if (!o.convolves) return;
  Sink to = advanced(arrays.results, plan.block.first);
  EACH_PIXEL (i, to, pixels, plan.block) {
    if (plan.block_inside >> i & 1) store_channels(to, 0, lanes, values.results[i]);
  }
}

// For channels that do not fill a vector, on a CPU that loads those slowly. It goes a pixel and a
// tap at a time, which keeps its code small.
OUT_OF_LINE void compute_leftovers(constant Cover& cover, Pass pass, Arrays arrays, uint image,
                                   Region block, uint lanes) {
  const DepthwiseOptions o = options_of(pass, {1, 1, 1});
  for (int i = 0; i < CPU_BLOCK_PIXELS; ++i) {
    if (!is_inside(block.columns, i)) continue;
    const Positions column = {position_in(block.columns, i), 1, block.columns.size};
    const Region pixel = region_of(image, block.rows, column, cover.channels);
    compute_vector(cover, o, arrays, plan_for(cover, o.shape, image, pixel), lanes);
  }
}

// A block is read one vector of channels at a time, which a CPU's own prefetchers cannot follow. So
// with each vector, this prefetches a few vectors of the next block, in the order of memory.
INLINE void prefetch_next(device const uchar* data, thread const Region& region, int row,
                          int pixels, uint channel) {
  const long first = index_in(region, row, pixels) + long(channel) * pixels;
  compat::prefetch(data, first * sizeof(real), pixels * sizeof(Channels));
}

template <Pass kPass, int kTaps, int kStride>
OUT_OF_LINE void compute_pass(constant Cover& given, thread const Arrays& all, Share share,
                              Place place) {
  // Copies cannot alias the results, so they need not be read again after each store.
  const Cover cover = given;
  const Arrays arrays = all;
  constexpr DepthwiseOptions o = options_of(kPass, {CPU_BLOCK_PIXELS, kTaps, kStride});
  const Region block = block_at(cover, o.shape, place);
  const BlockPlan plan = plan_for(cover, o.shape, place.image, block);

  // The block above has brought all but the last rows of this patch into the cache.
  const bool is_forward = kPass == kForwardPass;
  const int new_rows = is_forward ? min(cover.rows.stride, cover.rows.window) : 1;
  const int new_columns = is_forward ? CPU_BLOCK_PIXELS * kStride : CPU_BLOCK_PIXELS / kStride;
  Positions last_row = {plan.first.rows.patch.first, 1, cover.rows.source_size};
  if (is_forward) last_row.first += (cover.rows.window - 1) * cover.rows.dilation;
  const Region newest = region_of(place.image, last_row, plan.first.columns.patch, cover.channels);

  const bool takes_any_lanes = compat::kHasMaskedLoads && sizeof(real) == 4;
  for (uint channel = share.first_channel; channel < share.end_channel; channel += LANES) {
    const uint lanes = min(LANES, share.end_channel - channel);
    if (lanes < LANES && !takes_any_lanes) {
      return compute_leftovers(given, kPass, at_channel(all, channel), place.image, block, lanes);
    }
    for (int i = 0; i < new_rows; ++i) {
      prefetch_next(arrays.source.data, newest, -i, new_columns, channel);
    }
    if (o.correlates || !arrays.results.evict_first) {
      device const uchar* target = o.correlates ? arrays.x.data : arrays.results.data;
      prefetch_next(target, block, 0, CPU_BLOCK_PIXELS, channel);
    }
    compute_vector(cover, o, at_channel(arrays, channel), plan, takes_any_lanes ? lanes : LANES);
  }
}

template <int kTaps, int kStride>
INLINE void compute_passes(constant Cover& cover, thread const DepthwiseOptions& o,
                           thread const Arrays& arrays, Share share, Place place) {
  if (!o.shape.is_transposed) {
    return compute_pass<kForwardPass, kTaps, kStride>(cover, arrays, share, place);
  }
  if (o.convolves) compute_pass<kInputPass, kTaps, kStride>(cover, arrays, share, place);
  if (o.correlates) compute_pass<kWeightsPass, kTaps, kStride>(cover, arrays, share, place);
}

// The widths and strides that have a copy, in float only. Others take one tap at a time.
// clang-format off
#define CPU_SECTIONS WITH(3, 1) WITH(3, 2) WITH(4, 1) WITH(4, 2) WITH(5, 1) WITH(5, 2) WITH(7, 1) WITH(7, 2)
// clang-format on

INLINE void compute_block(constant Cover& cover, thread const DepthwiseOptions& o,
                          thread const Arrays& arrays, Share share, Place place) {
#define WITH(taps_, stride_)                                                                   \
  if (sizeof(real) == 4 && o.shape.columns.taps == taps_ && o.shape.columns.stride == stride_) \
    return compute_passes<taps_, stride_>(cover, o, arrays, share, place);
  CPU_SECTIONS
  compute_passes<1, 1>(cover, o, arrays, share, place);
}

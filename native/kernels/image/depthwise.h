// The arithmetic of a depthwise convolution, for one block and one section of the window.
//
// Each link between a pixel of the patch and a pixel of the block takes part in two sums:
//
//   results[pixel]   += weights[tap] * patch        y in the forward pass, and dx in the backward
//   weight_sums[tap] += x[pixel] * patch            the weights' gradient, where the patch is dy
#pragma once

#include "window.h"

// What one pass over a patch computes, and how.
struct Job {
  BlockShape shape;
  bool convolves;   // whether it makes `results`
  bool correlates;  // whether it makes `weight_sums`
  uint lanes;
  uint dtype = kReal;
  bool holds_window = false;
  bool fetches_whole_patch = false;
};

// The arrays of one item, each starting at a thread's first channel.
struct Arrays {
  Source source;  // x in the forward pass, and dy in the backward
  Source x;
  Source weights;
  Source bias;  // kAbsent if there is none
  Sink results;
  device real* partials;  // a row of channels for each tap, and then one for the bias
};

INLINE Source advanced(Source from, uint elements) {
  return Source{from.data + elements * element_bytes(from.dtype), from.dtype};
}

INLINE Sink advanced(Sink to, uint elements) {
  return Sink{to.data + elements * element_bytes(to.dtype), to.dtype, to.evict_first};
}

INLINE Arrays at_channel(thread const Arrays& all, uint channel) {
  return Arrays{advanced(all.source, channel),  advanced(all.x, channel),
                advanced(all.weights, channel), advanced(all.bias, channel),
                advanced(all.results, channel), all.partials + channel};
}

struct BlockValues {
  Channels results[MOST_BLOCK_PIXELS];
  Fetched x[MOST_BLOCK_PIXELS];
};

struct SectionValues {
  Channels weights[MOST_TAPS];
  Channels weight_sums[MOST_TAPS];
};

// Loops over the pixels of a block or the taps of a section. `i` counts them in row-major order.
#define EACH_CELL(i, row, column, rows, columns)      \
  UNROLL_BLOCK                                        \
  for (int row = 0; row < (rows); ++row) UNROLL_BLOCK \
  for (int column = 0, i = row * (columns); column < (columns); ++column, ++i)

#define EACH_PIXEL(i, row, column, shape) \
  EACH_CELL (i, row, column, (shape).rows.pixels, (shape).columns.pixels)
#define EACH_TAP(i, row, column, shape) \
  EACH_CELL (i, row, column, (shape).rows.taps, (shape).columns.taps)

INLINE void start_block(thread BlockValues& values, Job job, thread const Arrays& arrays,
                        thread const Region& block) {
  Channels bias = {};
  if (arrays.bias.dtype != kAbsent) bias = load_channels(arrays.bias, 0, job.lanes);
  EACH_PIXEL(i, row, column, job.shape) {
    values.results[i] = bias;
    if (!job.correlates) continue;
    values.x[i] = fetch_pixel(arrays.x, block, row, column, job.lanes);
  }
}

INLINE void finish_block(thread const BlockValues& values, Job job, thread const Arrays& arrays,
                         thread const Region& block) {
  if (!job.convolves) return;
  EACH_PIXEL(i, row, column, job.shape) {
    if (!is_inside(block, row, column)) continue;
    store_channels(arrays.results, index_in(block, row, column), job.lanes, values.results[i]);
  }
}

// The index of a tap's row in the weights or in the partial sums.
INLINE long tap_index(constant Cover& cover, int row, int column) {
  return (long(row) * cover.columns.window + column) * cover.channels;
}

// `first` is the index of the section's first tap.
INLINE void start_section(thread SectionValues& values, Job job, constant Cover& cover,
                          Source weights, long first) {
  EACH_TAP(i, row, column, job.shape) {
    values.weight_sums[i] = Channels{};
    if (!job.convolves) continue;
    values.weights[i] = load_channels(weights, first + tap_index(cover, row, column), job.lanes);
  }
}

// Adds the products of one pixel of the patch.
INLINE void add_products(thread BlockValues& block, thread SectionValues& section, Job job,
                         int patch_row, int patch_column, Channels value) {
  const BlockShape shape = job.shape;
  UNROLL_BLOCK
  for (int row = 0; row < shape.rows.pixels; ++row) {
    const int tap_row = linking_tap(shape.rows, shape.is_transposed, row, patch_row);
    if (tap_row < 0) continue;
    UNROLL_BLOCK
    for (int column = 0; column < shape.columns.pixels; ++column) {
      const int tap_column = linking_tap(shape.columns, shape.is_transposed, column, patch_column);
      if (tap_column < 0) continue;
      const int pixel = row * shape.columns.pixels + column;
      const int tap = tap_row * shape.columns.taps + tap_column;
      thread Channels& result = block.results[pixel];
      thread Channels& sum = section.weight_sums[tap];
      if (job.convolves) result = fma_channels(section.weights[tap], value, result);
      if (job.correlates) sum = fma_channels(converted(block.x[pixel], job.dtype), value, sum);
    }
  }
}

INLINE void add_patch(thread BlockValues& block, thread SectionValues& section, Job job,
                      Source from, thread const Region& patch) {
  const int rows = patch_size(job.shape.rows, job.shape.is_transposed);
  const int columns = patch_size(job.shape.columns, job.shape.is_transposed);
#if LAYOUT == SOLO
  // A CPU predicts these branches, and starts later loads by itself.
  UNROLL_BLOCK
  for (int row = 0; row < rows; ++row) {
    if (!is_inside(patch.rows, row)) continue;
    UNROLL_BLOCK
    for (int column = 0; column < columns; ++column) {
      if (!is_inside(patch.columns, column)) continue;
      const Channels value = load_channels(from, index_in(patch, row, column), job.lanes);
      add_products(block, section, job, row, column, value);
    }
  }
#else
  // A GPU fetches the whole patch first if it has the registers, or else keeps one row ahead.
  const bool is_whole = job.fetches_whole_patch;
  Fetched fetched[MOST_FETCHED_PIXELS];
  EACH_CELL (i, row, column, is_whole ? rows : 1, columns) {
    fetched[i] = fetch_pixel(from, patch, row, column, LANES);
  }
  if (is_whole) keep_loads_above();
  EACH_CELL (i, row, column, rows, columns) {
    const Channels value = converted(fetched[is_whole ? i : column], from.dtype);
    if (!is_whole && row + 1 < rows)
      fetched[column] = fetch_pixel(from, patch, row + 1, column, LANES);
    // There is no output outside dy, so its zeros must not meet a NaN in x. This branch would slow
    // a held window by half, so that repairs its sums afterwards.
    if (job.correlates && !job.holds_window && !is_inside(patch, row, column)) continue;
    add_products(block, section, job, row, column, value);
  }
#endif
}

// Returns the sum of one block's share of dy. The blocks of an image divide dy evenly among them,
// so each share is near its block's patch, and already in the cache.
INLINE Channels sum_of_share(constant Cover& cover, Place place, Source dy, uint lanes) {
  const int rows = (cover.rows.source_size - 1) / int(cover.rows.blocks) + 1;
  const int columns = (cover.columns.source_size - 1) / int(cover.columns.blocks) + 1;
  const Region share = region_of(
      place.image, Positions{int(place.row) * rows, 1, cover.rows.source_size},
      Positions{int(place.column) * columns, 1, cover.columns.source_size}, cover.channels);
  Channels total = {};
  UNROLL
  for (int row = 0; row < rows; ++row) {
    Channels sum = {};
    UNROLL
    for (int column = 0; column < columns; ++column) {
      sum = add_channels(sum, converted(fetch_pixel(dy, share, row, column, lanes), dy.dtype));
    }
    total = add_channels(total, sum);
  }
  return total;
}

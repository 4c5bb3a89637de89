// The arithmetic of a depthwise convolution, which CPUs and GPUs share.
//
// Each link between a pixel of the patch and a pixel of the block takes part in two sums:
//
//   results[pixel]   += weights[tap] * patch        y in the forward pass, and dx in the backward
//   weight_sums[tap] += x[pixel] * patch            the weights' gradient, where the patch is dy
#pragma once

#include "window.h"

// Pass these by reference. GCC loses track of constants in a copy, and then unrolls nothing.
struct DepthwiseOptions {
  BlockShape shape;
  uint dtype;                // of x, y and their gradients
  uint weights_dtype;        // and the bias's
  uint convolves;            // whether it makes `results`
  uint correlates;           // whether it makes `weight_sums`
  uint has_bias;             // in the backward pass, whether its gradient is wanted
  uint holds_window;         // see depthwise_gpu.h
  uint fetches_whole_patch;  // or else a GPU fetches one row ahead
};

// The arrays of one item.
struct Arrays {
  Source source;  // x in the forward pass, and dy in the backward
  Source x;
  Source weights;
  Source bias;  // kAbsent if there is none
  Sink results;
  Sink partials;  // sets of partial sums, with a row for each tap and then one for the bias
};

INLINE Arrays at_channel(thread const Arrays& all, uint channel) {
  return Arrays{advanced(all.source, channel),  advanced(all.x, channel),
                advanced(all.weights, channel), advanced(all.bias, channel),
                advanced(all.results, channel), advanced(all.partials, channel)};
}

// The index of a tap's row in the weights or in a set of partial sums.
INLINE long tap_index(constant Cover& cover, int row, int column) {
  return (long(row) * cover.columns.window + column) * cover.channels;
}

INLINE bool sums_bias(thread const DepthwiseOptions& o) {
  return o.has_bias && o.shape.is_transposed;
}

INLINE long bias_index(constant Cover& cover, thread const DepthwiseOptions& o) {
  return o.correlates ? tap_index(cover, cover.rows.window, 0) : 0;
}

// The size of one set of partial sums.
INLINE long set_size(constant Cover& cover, thread const DepthwiseOptions& o) {
  return bias_index(cover, o) + (sums_bias(o) ? cover.channels : 0);
}

INLINE void add_to_partial(Sink partials, long index, uint lanes, Channels values) {
  const Channels before = load_channels(Source{partials.data, kReal}, index, lanes);
  store_channels(Sink{partials.data, kReal}, index, lanes, add_channels(before, values));
}

INLINE Channels bias_or_zero(thread const Arrays& arrays, uint lanes) {
  if (arrays.bias.dtype == kAbsent) return Channels{};
  return load_channels(arrays.bias, 0, lanes);
}

struct BlockValues {
  Channels results[MOST_BLOCK_PIXELS];
  Fetched x[MOST_BLOCK_PIXELS];
};

struct SectionValues {
  Channels weights[MOST_TAPS];
  Channels weight_sums[MOST_TAPS];
};

// `first` is the index of the section's first tap.
INLINE void start_section(thread SectionValues& values, constant Cover& cover,
                          thread const DepthwiseOptions& o, Source weights, long first,
                          uint lanes) {
  EACH_CELL (i, row, column, o.shape.rows.taps, o.shape.columns.taps) {
    values.weight_sums[i] = Channels{};
    if (!o.convolves) continue;
    values.weights[i] = load_channels(weights, first + tap_index(cover, row, column), lanes);
  }
}

INLINE void finish_section(thread const SectionValues& values, constant Cover& cover,
                           thread const DepthwiseOptions& o, Sink partials, long first,
                           uint lanes) {
  if (!o.correlates) return;
  EACH_CELL (i, row, column, o.shape.rows.taps, o.shape.columns.taps) {
    add_to_partial(partials, first + tap_index(cover, row, column), lanes, values.weight_sums[i]);
  }
}

// Adds the products of one pixel of the patch.
INLINE void add_products(thread BlockValues& block, thread SectionValues& section,
                         thread const DepthwiseOptions& o, int patch_row, int patch_column,
                         Channels value) {
  const BlockShape shape = o.shape;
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
      if (o.convolves) result = fma_channels(section.weights[tap], value, result);
      if (o.correlates) sum = fma_channels(converted(block.x[pixel], o.dtype), value, sum);
    }
  }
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

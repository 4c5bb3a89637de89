// How a GPU computes the blocks of a depthwise convolution.
//
// A thread *holds* a small window: it keeps the weights and their sums in registers for all its
// blocks. For a large window those stay in memory, and are taken a section at a time.
#pragma once

#include "depthwise.h"

// How many numbers each thread passes through threadgroup memory at a time.
#define EXCHANGED_REALS 16

INLINE void start_block(thread BlockValues& values, thread const DepthwiseOptions& o,
                        thread const Arrays& arrays, thread const Region& block) {
  const Channels bias = bias_or_zero(arrays, LANES);
  EACH_CELL (i, row, column, o.shape.rows.pixels, o.shape.columns.pixels) {
    values.results[i] = bias;
    if (o.correlates) values.x[i] = fetch_pixel(arrays.x, block, row, column, LANES);
  }
}

INLINE void finish_block(thread const BlockValues& values, thread const DepthwiseOptions& o,
                         Sink results, thread const Region& block) {
  if (!o.convolves) return;
  EACH_CELL (i, row, column, o.shape.rows.pixels, o.shape.columns.pixels) {
    if (!is_inside(block, row, column)) continue;
    store_channels(results, index_in(block, row, column), LANES, values.results[i]);
  }
}

INLINE void add_patch(thread BlockValues& block, thread SectionValues& section,
                      thread const DepthwiseOptions& o, Source from, thread const Region& patch) {
  const int rows = patch_size(o.shape.rows, o.shape.is_transposed);
  const int columns = patch_size(o.shape.columns, o.shape.is_transposed);
  const bool is_whole = o.fetches_whole_patch;
  Fetched fetched[MOST_FETCHED_PIXELS];
  EACH_CELL (i, row, column, is_whole ? rows : 1, columns) {
    fetched[i] = fetch_pixel(from, patch, row, column, LANES);
  }
  if (is_whole) keep_loads_above();
  EACH_CELL (i, row, column, rows, columns) {
    const Channels value = converted(fetched[is_whole ? i : column], from.dtype);
    if (!is_whole && row + 1 < rows) {
      fetched[column] = fetch_pixel(from, patch, row + 1, column, LANES);
    }
    // The zeros around dy stand for no output, so they must not carry a NaN from x to a tap that
    // never met it. This test would slow a held window by half, so that has repaired_sum instead.
    if (o.correlates && !o.holds_window && !is_inside(patch, row, column)) continue;
    add_products(block, section, o, row, column, value);
  }
}

// For a window that is not held.
INLINE void compute_block(constant Cover& cover, thread const DepthwiseOptions& o,
                          thread const Arrays& all, Share share, Place place) {
  const Arrays arrays = at_channel(all, share.first_channel);
  const Region block = block_at(cover, o.shape, place);
  const Sections first = first_sections(cover, o.shape, block);
  BlockValues values;
  start_block(values, o, arrays, block);
  EACH_SECTION (rows, cover.rows, o.shape.rows, first.rows) {
    if (o.shape.rows.pixels == 1 && !is_inside(rows.patch, 0)) continue;
    EACH_SECTION (columns, cover.columns, o.shape.columns, first.columns) {
      const long first_tap = tap_index(cover, rows.tap, columns.tap);
      SectionValues section;
      start_section(section, cover, o, arrays.weights, first_tap, LANES);
      const Region patch = region_of(place.image, rows.patch, columns.patch, cover.channels);
      add_patch(values, section, o, arrays.source, patch);
      finish_section(section, cover, o, arrays.partials, first_tap, LANES);
    }
  }
  finish_block(values, o, arrays.results, block);
}

// Returns the position in dy that a tap links with a position in x. It is outside if there is none.
INLINE Positions linked_output(constant WindowAxis& axis, int input, int tap) {
  const int distance = input + axis.before - tap * axis.dilation;
  return Positions{distance % axis.stride == 0 ? distance / axis.stride : -1, 1, axis.source_size};
}

// Computes a threadgroup's sum for one tap again, slowly, from only the products that exist.
INLINE Channels repaired_sum(constant Cover& cover, BlockShape shape, thread const Arrays& arrays,
                             Share share, int tap) {
  const int tap_row = tap / cover.columns.window, tap_column = tap % cover.columns.window;
  Channels total = {};
  KEEP_ROLLED
  for (uint number = 0; number < cover.steps * cover.down && count_nans(total) < LANES; ++number) {
    share.row = number % cover.down;
    const Place place = place_at(cover, share, number / cover.down);
    if (place.image >= cover.images) break;
    const Region block = block_at(cover, shape, place);
    Channels sum = {};
    KEEP_ROLLED
    for (int i = 0; i < shape.rows.pixels * shape.columns.pixels; ++i) {
      const int row = i / shape.columns.pixels, column = i % shape.columns.pixels;
      const Region output =
          region_of(place.image, linked_output(cover.rows, position_in(block.rows, row), tap_row),
                    linked_output(cover.columns, position_in(block.columns, column), tap_column),
                    cover.channels);
      if (!is_inside(block, row, column) || !is_inside(output, 0, 0)) continue;
      sum = fma_channels(load_channels(arrays.x, index_in(block, row, column), LANES),
                         load_channels(arrays.source, output.first, LANES), sum);
    }
    total = add_channels(total, sum);
  }
  return total;
}

// Adds up the sums of the threads that have the same channels, into the threadgroup's set.
INLINE void store_held_sums(constant Cover& cover, thread const DepthwiseOptions& o,
                            thread const Arrays& arrays, Share share,
                            thread const SectionValues& window, Channels bias_sum,
                            threadgroup real* memory, uint thread_index) {
  const Sink set = advanced(arrays.partials, share.slice * set_size(cover, o));
  const uint taps = o.correlates ? o.shape.rows.taps * o.shape.columns.taps : 0;
  const uint count = taps + sums_bias(o), together = EXCHANGED_REALS / LANES;
  const uint threads = cover.across * cover.down;
  ulong spoiled = 0;  // a bit for each tap whose sum has a NaN
  UNROLL
  for (uint first = 0; first < count; first += together) {
    const uint sums = min(together, count - first);
    if (first != 0) threadgroup_barrier(mem_flags::mem_threadgroup);
    UNROLL
    for (uint i = 0; i < sums; ++i) {
      const Channels own = first + i < taps ? window.weight_sums[first + i] : bias_sum;
      EACH_LANE (lane) memory[(i * LANES + lane) * threads + thread_index] = own.lane[lane];
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    // The rows of threads take the sums in turn.
    KEEP_ROLLED
    for (uint i = share.row; i < sums && has_channels(share); i += cover.down) {
      Channels total = {};
      for (uint other = thread_index % cover.across; other < threads; other += cover.across) {
        EACH_LANE (lane) total.lane[lane] += memory[(i * LANES + lane) * threads + other];
      }
      store_channels(set, long(first + i) * cover.channels, LANES, total);
      if (first + i < taps && count_nans(total) != 0) spoiled |= ulong(1) << (first + i);
    }
  }
  KEEP_ROLLED
  for (int tap = 0; spoiled != 0; ++tap, spoiled >>= 1) {
    if (spoiled % 2 == 0) continue;
    const Channels total = repaired_sum(cover, o.shape, arrays, share, tap);
    store_channels(set, long(tap) * cover.channels, LANES, total);
  }
}

// The whole window is one section.
INLINE void run_holding_window(constant Cover& cover, thread const DepthwiseOptions& o,
                               thread const Arrays& all, Share share, threadgroup real* memory,
                               uint thread_index) {
  const Arrays arrays = at_channel(all, has_channels(share) ? share.first_channel : 0);
  SectionValues window;
  start_section(window, cover, o, arrays.weights, 0, LANES);
  Channels bias_sum = {};
  KEEP_ROLLED
  for (uint step = 0; step < cover.steps; ++step) {
    const Place place = place_at(cover, share, step);
    if (!has_channels(share) || place.image >= cover.images) break;
    const Region block = block_at(cover, o.shape, place);
    const Sections only = first_sections(cover, o.shape, block);
    BlockValues values;
    start_block(values, o, arrays, block);
    const Region patch =
        region_of(place.image, only.rows.patch, only.columns.patch, cover.channels);
    add_patch(values, window, o, arrays.source, patch);
    finish_block(values, o, arrays.results, block);
    if (sums_bias(o)) {
      bias_sum = add_channels(bias_sum, sum_of_share(cover, place, arrays.source, LANES));
    }
  }
  store_held_sums(cover, o, arrays, share, window, bias_sum, memory, thread_index);
}

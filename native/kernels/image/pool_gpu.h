// How a GPU pools: each thread computes one block, and fetches each patch whole.
#pragma once

#include "pool.h"

// Does what `add_tap` would do for each tap of a row, given the result for that row alone.
INLINE void add_row(thread Running& running, thread const Running& row, int first_tap) {
  // A NaN anywhere in the row would have displaced the earlier winner.
  const Channels rival = where_equal(row.squares, row.squares, row.value, row.squares);
  const Channels winner = add_channels(row.winner, filled(real(first_tap)));
  running.winner = where_at_least(running.value, rival, running.winner, winner);
  running.value = where_at_least(running.value, rival, running.value, row.value);
  running.squares = add_channels(running.squares, row.squares);
}

// Windows above one another have rows in common, so this searches each row of the patch only once.
INLINE void find_maxima_by_rows(thread Running* block, thread const PoolOptions& o,
                                thread const Fetched* patch, int first_tap) {
  const BlockShape shape = o.shape;
  const int width = patch_size(shape.columns, false);
  EACH_CELL (i, patch_row, column, patch_size(shape.rows, false), shape.columns.pixels) {
    Running own = before_any_tap(o);
    UNROLL
    for (int tap = 0; tap < shape.columns.taps; ++tap) {
      const Fetched pixel = patch[patch_row * width + column * shape.columns.stride + tap];
      add_tap(own, o, filled(real(tap)), converted(pixel, o.dtype), Channels{});
    }
    UNROLL
    for (int row = 0; row < shape.rows.pixels; ++row) {
      const int tap_row = linking_tap(shape.rows, false, row, patch_row);
      if (tap_row < 0) continue;
      add_row(block[row * shape.columns.pixels + column], own,
              first_tap + tap_row * shape.columns.taps);
    }
  }
}

// Adds the taps of one section to the pixels of the block.
INLINE void add_section(thread Running* block, constant Cover& cover, thread const PoolOptions& o,
                        thread const PoolArrays& arrays, thread const Region& patch,
                        int first_tap) {
  const BlockShape shape = o.shape;
  const int rows = patch_size(shape.rows, shape.is_transposed);
  const int columns = patch_size(shape.columns, shape.is_transposed);
  const Fetched padding = as_if_fetched(padding_of(o), o.dtype);
  Fetched values[MOST_FETCHED_PIXELS], winners[MOST_FETCHED_PIXELS];
  EACH_CELL (i, row, column, rows, columns) {
    values[i] = fetch_pixel(arrays.source, patch, row, column, LANES, padding);
    winners[i] = Fetched{};
    if (reads_winners(o) && is_inside(patch, row, column)) {
      winners[i] = fetch_winners(o, arrays, index_in(patch, row, column), LANES);
    }
  }
  keep_loads_above();
  if (finds_maxima(o) && shape.rows.stride == 1 && shape.rows.taps > 2) {
    return find_maxima_by_rows(block, o, values, first_tap);
  }
  EACH_CELL (i, patch_row, patch_column, rows, columns) {
    const real weight = source_weight(cover, o, position_in(patch.rows, patch_row),
                                      position_in(patch.columns, patch_column));
    const Channels value = scaled(converted(values[i], o.dtype), weight);
    const Channels winner = converted_winners(o, winners[i]);
    EACH_CELL (pixel, row, column, shape.rows.pixels, shape.columns.pixels) {
      const int tap_row = linking_tap(shape.rows, shape.is_transposed, row, patch_row);
      const int tap_column = linking_tap(shape.columns, shape.is_transposed, column, patch_column);
      if (tap_row < 0 || tap_column < 0) continue;
      const int tap = first_tap + tap_row * shape.columns.taps + tap_column;
      add_tap(block[pixel], o, filled(real(tap)), value, winner);
    }
  }
}

template <bool kIsTransposed>
INLINE void pool(constant Cover& cover, thread const PoolOptions& o, PoolArrays arrays,
                 Share share) {
  const BlockShape shape = o.shape;
  const Place place = place_at(cover, share, 0);
  if (!has_channels(share) || place.image >= cover.images) return;
  const Region block = block_at(cover, shape, place);
  const Sections first = first_sections(cover, shape, block);
  Running running[MOST_BLOCK_PIXELS];
  EACH_CELL (i, row, column, shape.rows.pixels, shape.columns.pixels) {
    running[i] = before_any_tap(o);
  }
  EACH_SECTION (rows, cover.rows, shape.rows, first.rows) {
    EACH_SECTION (columns, cover.columns, shape.columns, first.columns) {
      Region patch = region_of(place.image, rows.patch, columns.patch, cover.channels);
      patch.first += share.first_channel;
      add_section(running, cover, o, arrays, patch, rows.tap * cover.columns.window + columns.tap);
    }
    EACH_CELL (i, row, column, shape.rows.pixels, shape.columns.pixels) end_row(running[i], o);
  }
  EACH_CELL (i, row, column, shape.rows.pixels, shape.columns.pixels) {
    if (!is_inside(block, row, column)) continue;
    const real weight =
        target_weight(cover, o, position_in(block.rows, row), position_in(block.columns, column));
    const long index = index_in(block, row, column) + share.first_channel;
    store_pixel(running[i], o, arrays, index, LANES, weight);
  }
}

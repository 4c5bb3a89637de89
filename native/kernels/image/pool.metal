// Max and average pooling of channels-last images.
//
// A max pool saves the *winner* of each window: the number of its largest tap, in row-major order.
// The backward pass then needs neither x nor y.
#include "window.h"

#define TAKES_WIDE_CHANNELS

// A CPU's kernels are built ahead of time, for blocks of one column and sections of one tap.
#define CPU_POOL_ROWS 4

// kAverageInside divides by the number of taps that are in the image.
enum Pooling : uint { kMaximum, kAverage, kAverageInside };

// A window of more than 256 taps has winners of type `real`.
enum Winners : uint { kNoWinners, kByteWinners, kRealWinners };

// Pass these by reference. GCC loses track of constants in a copy, and then unrolls nothing.
struct PoolOptions {
  BlockShape shape;
  uint dtype;
  uint pooling;
  uint winners;
};

struct PoolShared {
  uint x;
  uint dy;
  uint winners;
};

struct PoolParams {
  PoolOptions options;
  Cover cover;
  PoolShared shared;
};

// The arrays of one item. The winners have the shape of y, and are indexed from `first_winner`.
struct PoolArrays {
  Source source;  // x in the forward pass, and dy in the backward
  Sink results;
  device const uchar* saved_winners;
  device uchar* new_winners;
  long first_winner;
};

INLINE Fetched fetch_winners(thread const PoolOptions& o, thread const PoolArrays& arrays,
                             long index, uint lanes) {
  index += arrays.first_winner;
  if (o.winners == kByteWinners) return fetch_bytes(arrays.saved_winners + index, lanes);
  return fetch(Source{arrays.saved_winners, kReal}, index, lanes);
}

INLINE void store_winners(thread const PoolOptions& o, thread const PoolArrays& arrays, long index,
                          uint lanes, Channels winners) {
  index += arrays.first_winner;
  if (o.winners == kByteWinners) store_bytes(arrays.new_winners + index, lanes, winners);
  if (o.winners == kRealWinners) {
    store_channels(Sink{arrays.new_winners, kReal}, index, lanes, winners);
  }
}

// How many taps of an output's window are in an image of that size, along one axis.
INLINE int taps_inside(constant WindowAxis& axis, int size, int output) {
  const int first = output * axis.stride - axis.before;
  return max(0, min(first + axis.window, size) - max(first, 0));
}

// What kAverageInside divides by, for a pixel of a region of y or dy.
INLINE real count_inside(constant Cover& cover, bool is_transposed, thread const Region& outputs,
                         int row, int column) {
  const int rows = is_transposed ? cover.rows.target_size : cover.rows.source_size;
  const int columns = is_transposed ? cover.columns.target_size : cover.columns.source_size;
  return real(taps_inside(cover.rows, rows, position_in(outputs.rows, row))) *
         real(taps_inside(cover.columns, columns, position_in(outputs.columns, column)));
}

// What a thread keeps for one pixel of its block.
struct Running {
  Channels value;
  // The other two are for the forward pass of a max pool.
  Channels winner;
  Channels squares;  // their sum is NaN exactly if a tap was, and costs less than a comparison
};

INLINE void add_tap(thread Running& running, thread const PoolOptions& o, Channels tap,
                    Channels value, Channels winner) {
  if (o.pooling != kMaximum) {
    running.value = add_channels(running.value, value);
  } else if (o.shape.is_transposed) {
    running.value = where_equal(winner, tap, add_channels(running.value, value), running.value);
  } else {
    // This is XLA's rule. The first of equal taps wins, and a NaN yields to the next tap.
    running.winner = where_at_least(running.value, value, running.winner, tap);
    running.value = where_at_least(running.value, value, running.value, value);
    running.squares = fma_channels(value, value, running.squares);
  }
}

// Adds the taps of one section to the pixels of the block.
INLINE void add_section(thread Running* block, constant Cover& cover, thread const PoolOptions& o,
                        thread const PoolArrays& arrays, thread const Region& patch, int first_tap,
                        uint lanes) {
  const BlockShape shape = o.shape;
  const int rows = patch_size(shape.rows, shape.is_transposed);
  const int columns = patch_size(shape.columns, shape.is_transposed);
  const bool reads_winners = o.pooling == kMaximum && shape.is_transposed;
  const real padding = o.pooling == kMaximum && !shape.is_transposed ? -INFINITY : 0;
  Fetched values[MOST_FETCHED_PIXELS], winners[MOST_FETCHED_PIXELS];
  EACH_CELL (i, row, column, rows, columns) {
    values[i] = fetch_pixel(arrays.source, patch, row, column, lanes, as_if_fetched(padding, o.dtype));
    winners[i] = Fetched{};
    if (reads_winners && is_inside(patch, row, column)) {
      winners[i] = fetch_winners(o, arrays, index_in(patch, row, column), lanes);
    }
  }
  keep_loads_above();
  EACH_CELL (i, patch_row, patch_column, rows, columns) {
    Channels value = converted(values[i], o.dtype);
    if (o.pooling == kAverageInside && shape.is_transposed) {
      const real count = count_inside(cover, true, patch, patch_row, patch_column);
      value = scaled(value, fast::divide(real(1), max(count, real(1))));
    }
    const Channels winner =
        o.winners == kByteWinners ? converted_bytes(winners[i]) : converted(winners[i], kReal);
    EACH_CELL (pixel, row, column, shape.rows.pixels, shape.columns.pixels) {
      const int tap_row = linking_tap(shape.rows, shape.is_transposed, row, patch_row);
      const int tap_column = linking_tap(shape.columns, shape.is_transposed, column, patch_column);
      if (tap_row < 0 || tap_column < 0) continue;
      const int tap = first_tap + tap_row * shape.columns.taps + tap_column;
      add_tap(block[pixel], o, filled(real(tap)), value, winner);
    }
  }
}

INLINE void pool_block(constant Cover& cover, thread const PoolOptions& o,
                       thread const PoolArrays& arrays, uint image, thread const Region& block,
                       thread const Sections& first, uint channel, uint lanes) {
  const BlockShape shape = o.shape;
  const bool finds_maxima = o.pooling == kMaximum && !shape.is_transposed;
  Running running[MOST_BLOCK_PIXELS];
  EACH_CELL (i, row, column, shape.rows.pixels, shape.columns.pixels) {
    running[i] = Running{filled(finds_maxima ? -INFINITY : 0), Channels{}, Channels{}};
  }
  EACH_SECTION (rows, cover.rows, shape.rows, first.rows) {
    EACH_SECTION (columns, cover.columns, shape.columns, first.columns) {
      Region patch = region_of(image, rows.patch, columns.patch, cover.channels);
      patch.first += channel;
      const int first_tap = rows.tap * cover.columns.window + columns.tap;
      add_section(running, cover, o, arrays, patch, first_tap, lanes);
    }
  }
  const real share = 1 / real(cover.rows.window * cover.columns.window);
  EACH_CELL (i, row, column, shape.rows.pixels, shape.columns.pixels) {
    if (!is_inside(block, row, column)) continue;
    const long index = index_in(block, row, column) + channel;
    Channels value = running[i].value;
    if (finds_maxima) {
      const Channels squares = running[i].squares;
      value = where_equal(squares, squares, value, squares);
      store_winners(o, arrays, index, lanes, running[i].winner);
    } else if (o.pooling == kAverage) {
      value = scaled(value, share);
    } else if (o.pooling == kAverageInside && !shape.is_transposed) {
      value = scaled(value, fast::divide(real(1), count_inside(cover, false, block, row, column)));
    }
    store_channels(arrays.results, index, lanes, value);
  }
}

INLINE void pool_blocks(constant Cover& cover, thread const PoolOptions& o,
                        thread const PoolArrays& arrays, Share share) {
  EACH_PLACE (place, cover, share) {
    const Region block = block_at(cover, o.shape, place);
    const Sections first = first_sections(cover, o.shape, block);
    EACH_VECTOR (channel, lanes, share) {
      pool_block(cover, o, arrays, place.image, block, first, channel, lanes);
    }
  }
}

#if LAYOUT == SOLO
// A CPU gets a copy of the loops for each kind of pooling, with no branches on the options.
template <bool kIsTransposed, Pooling kPooling, Winners kWinners>
OUT_OF_LINE void pool_as(const Cover cover, const PoolArrays arrays, Share share) {
  constexpr BlockShape shape = {{CPU_POOL_ROWS, 1, 1}, {1, 1, 1}, kIsTransposed};
  constexpr PoolOptions o = {shape, kReal, kPooling, kWinners};
  pool_blocks(cover, o, arrays, share);
}
#endif

template <bool kIsTransposed>
INLINE void pool(constant Cover& cover, thread const PoolOptions& o, PoolArrays arrays,
                 Share share) {
  arrays.results = streamed_if(cover.streams, arrays.results);
#if LAYOUT == SOLO
#define WITH(pooling_, winners_)                       \
  if (o.pooling == pooling_ && o.winners == winners_) \
  pool_as<kIsTransposed, pooling_, winners_>(cover, arrays, share)
  if (!kIsTransposed) WITH(kMaximum, kNoWinners);
  WITH(kMaximum, kByteWinners);
  WITH(kMaximum, kRealWinners);
  WITH(kAverage, kNoWinners);
  WITH(kAverageInside, kNoWinners);
#else
  pool_blocks(cover, o, arrays, share);
#endif
}

kernel void pool_forward(constant PoolParams& p [[buffer(0)]], device const uchar* x [[buffer(1)]],
                         device uchar* y [[buffer(2)]], device uchar* winners [[buffer(3)]],
                         uint3 threadgroup_position [[threadgroup_position_in_grid]],
                         uint thread_index [[thread_index_in_threadgroup]]) {
  const PoolOptions o = OPTIONS(p);
  const uint item = threadgroup_position.y;
  PoolArrays arrays = {};
  arrays.source = source(x, o.dtype, ITEM_IN(p, x, item) * source_size(p.cover));
  arrays.results = sink(y, o.dtype, item * target_size(p.cover));
  arrays.new_winners = winners;
  arrays.first_winner = long(item * target_size(p.cover));
  pool<false>(p.cover, o, arrays, share_of(p.cover, threadgroup_position, thread_index));
}

kernel void pool_backward(constant PoolParams& p [[buffer(0)]],
                          device const uchar* dy [[buffer(1)]],
                          device const uchar* winners [[buffer(2)]], device uchar* dx [[buffer(3)]],
                          uint3 threadgroup_position [[threadgroup_position_in_grid]],
                          uint thread_index [[thread_index_in_threadgroup]]) {
  const PoolOptions o = OPTIONS(p);
  const uint item = threadgroup_position.y;
  PoolArrays arrays = {};
  arrays.source = source(dy, o.dtype, ITEM_IN(p, dy, item) * source_size(p.cover));
  arrays.results = sink(dx, o.dtype, item * target_size(p.cover));
  arrays.saved_winners = winners;
  arrays.first_winner = long(ITEM_IN(p, winners, item) * source_size(p.cover));
  pool<true>(p.cover, o, arrays, share_of(p.cover, threadgroup_position, thread_index));
}

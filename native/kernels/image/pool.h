// The arithmetic of pooling, which CPUs and GPUs share.
//
// A max pool saves the *winner* of each window: the number of its largest tap, in row-major order.
// The backward pass then needs neither x nor y.
#pragma once

#include "window.h"

#define TAKES_WIDE_CHANNELS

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

INLINE Channels converted_winners(thread const PoolOptions& o, Fetched fetched) {
  return o.winners == kByteWinners ? converted_bytes(fetched) : converted(fetched, kReal);
}

INLINE bool finds_maxima(thread const PoolOptions& o) {
  return o.pooling == kMaximum && !o.shape.is_transposed;
}

INLINE bool reads_winners(thread const PoolOptions& o) {
  return o.pooling == kMaximum && o.shape.is_transposed;
}

// What the pixels outside the source count as.
INLINE real padding_of(thread const PoolOptions& o) { return finds_maxima(o) ? -INFINITY : 0; }

// How many taps of an output's window are in an image of that size, along one axis.
INLINE int taps_inside(constant WindowAxis& axis, int size, int output) {
  const int first = output * axis.stride - axis.before;
  return max(0, min(first + axis.window, size) - max(first, 0));
}

// What kAverageInside divides a pixel of y or dy by.
INLINE real count_inside(constant Cover& cover, bool is_transposed, int row, int column) {
  const int rows = is_transposed ? cover.rows.target_size : cover.rows.source_size;
  const int columns = is_transposed ? cover.columns.target_size : cover.columns.source_size;
  return real(taps_inside(cover.rows, rows, row)) *
         real(taps_inside(cover.columns, columns, column));
}

// What a pixel of the source is multiplied by, before it is added to any of the target.
INLINE real source_weight(constant Cover& cover, thread const PoolOptions& o, int row, int column) {
  if (o.pooling != kAverageInside || !o.shape.is_transposed) return 1;
  return fast::divide(real(1), max(count_inside(cover, true, row, column), real(1)));
}

// What a pixel of the target is multiplied by, once it has all its taps.
INLINE real target_weight(constant Cover& cover, thread const PoolOptions& o, int row, int column) {
  if (o.pooling == kAverage) return 1 / real(cover.rows.window * cover.columns.window);
  if (o.pooling == kMaximum || o.shape.is_transposed) return 1;
  return fast::divide(real(1), count_inside(cover, false, row, column));
}

// What a thread keeps for one pixel of the target.
struct Running {
  Channels value;
  Channels earlier_rows;  // their sum, for an average
  // The other two are for the forward pass of a max pool.
  Channels winner;
  Channels squares;  // their sum is NaN exactly if a tap was, and costs less than a comparison
};

INLINE Running before_any_tap(thread const PoolOptions& o) {
  return Running{filled(padding_of(o)), Channels{}, Channels{}, Channels{}};
}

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

// Sums a window row by row, since one long chain of additions would lose digits.
INLINE void end_row(thread Running& running, thread const PoolOptions& o) {
  if (o.pooling == kMaximum) return;
  running.earlier_rows = add_channels(running.earlier_rows, running.value);
  running.value = Channels{};
}

INLINE void store_pixel(thread const Running& running, thread const PoolOptions& o,
                        thread const PoolArrays& arrays, long index, uint lanes, real weight) {
  Channels value = running.value;
  if (o.pooling != kMaximum) value = scaled(running.earlier_rows, weight);
  if (finds_maxima(o)) {
    value = where_equal(running.squares, running.squares, value, running.squares);
    store_winners(o, arrays, index, lanes, running.winner);
  }
  store_channels(arrays.results, index, lanes, value);
}

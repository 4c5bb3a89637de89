// How a CPU pools: it goes through a block in the order of memory, a pixel at a time. Its kernels
// are built ahead of time, so the loops over the taps stay rolled, and several vectors of channels
// share their cost.
#pragma once

#include "pool.h"

#define CPU_POOL_ROWS 4
#define CPU_POOL_COLUMNS 128
#define CPU_POOL_VECTORS 4

// The adjacent positions of the source that are linked with one of the target.
struct Links {
  int target;
  int first;
  int end;
  int first_tap;
};

INLINE Links links_of(constant WindowAxis& axis, bool is_transposed, int target) {
  if (!is_transposed) {
    const int first = target * axis.stride - axis.before;
    return Links{target, first, first + axis.window, 0};
  }
  const int padded = target + axis.before;
  const int first = max(0, padded - axis.window + axis.stride) / axis.stride;
  const int end = min(padded / axis.stride + 1, axis.source_size);
  return Links{target, first, end, padded - first * axis.stride};
}

// `first` is the index of the source's pixel at the first links, and `index` that of the target's.
template <int kVectors>
INLINE void pool_vectors(constant Cover& cover, thread const PoolOptions& o,
                         thread const PoolArrays& arrays, Links rows, Links columns, long first,
                         long index, uint lanes) {
  const bool is_transposed = o.shape.is_transposed;
  const long row_pitch = long(cover.columns.source_size) * cover.channels;
  Running running[kVectors];
  for (Running& own : running) own = before_any_tap(o);
  int tap_row = rows.first_tap;
  for (int row = rows.first; row < rows.end; ++row, first += row_pitch) {
    int tap = tap_row * cover.columns.window + columns.first_tap;
    long from = first;
    for (int column = columns.first; column < columns.end; ++column, from += cover.channels) {
      const bool is_inside = is_transposed || (uint(row) < uint(cover.rows.source_size) &&
                                               uint(column) < uint(cover.columns.source_size));
      const real weight = source_weight(cover, o, row, column);
      UNROLL_BLOCK
      for (int i = 0; i < kVectors; ++i) {
        Channels value = filled(padding_of(o)), winner = {};
        if (is_inside)
          value = scaled(fetch_in_order(arrays.source, from + i * LANES, lanes), weight);
        if (reads_winners(o)) winner = fetch_winners(o, arrays, from + i * LANES, lanes);
        add_tap(running[i], o, filled(real(tap)), value, winner);
      }
      tap += is_transposed ? -cover.columns.stride : 1;
    }
    for (Running& own : running) end_row(own, o);
    tap_row += is_transposed ? -cover.rows.stride : 1;
  }
  const real weight = target_weight(cover, o, rows.target, columns.target);
  UNROLL_BLOCK
  for (int i = 0; i < kVectors; ++i) {
    store_pixel(running[i], o, arrays, index + i * LANES, lanes, weight);
  }
}

// There is a copy of the loops for each kind of pooling, with no branches on the options.
template <bool kIsTransposed, Pooling kPooling, Winners kWinners>
OUT_OF_LINE void pool_block(const Cover cover, const PoolArrays arrays, Share share, Place place) {
  constexpr PoolOptions o = {{{}, {}, kIsTransposed}, kReal, kPooling, kWinners};
  const int top = int(place.row) * CPU_POOL_ROWS, left = int(place.column) * CPU_POOL_COLUMNS;
  const int width = min(CPU_POOL_COLUMNS, cover.columns.target_size - left);
  const Region source =
      whole_image(cover, place.image, cover.rows.source_size, cover.columns.source_size);
  const Region target =
      whole_image(cover, place.image, cover.rows.target_size, cover.columns.target_size);
  Links columns[CPU_POOL_COLUMNS];
  for (int i = 0; i < width; ++i) columns[i] = links_of(cover.columns, kIsTransposed, left + i);
  for (int row = top; row < min(top + CPU_POOL_ROWS, cover.rows.target_size); ++row) {
    const Links rows = links_of(cover.rows, kIsTransposed, row);
    for (int i = 0; i < width; ++i) {
      const long first = index_in(source, rows.first, columns[i].first);
      const long index = index_in(target, row, left + i);
      Share rest = share;
      const uint together = CPU_POOL_VECTORS * LANES;
      for (uint& at = rest.first_channel; at + together <= rest.end_channel; at += together) {
        pool_vectors<CPU_POOL_VECTORS>(cover, o, arrays, rows, columns[i], first + at, index + at,
                                       LANES);
      }
      EACH_VECTOR (at, lanes, rest) {
        pool_vectors<1>(cover, o, arrays, rows, columns[i], first + at, index + at, lanes);
      }
    }
  }
}

template <bool kIsTransposed>
INLINE void pool(constant Cover& cover, thread const PoolOptions& o, PoolArrays arrays,
                 Share share) {
  arrays.results = streamed_if(cover.streams, arrays.results);
#define POOL_IF(pooling_, winners_)                   \
  if (o.pooling == pooling_ && o.winners == winners_) \
  pool_block<kIsTransposed, pooling_, winners_>(cover, arrays, share, place)
  EACH_PLACE (place, cover, share) {
    if (!kIsTransposed) POOL_IF(kMaximum, kNoWinners);
    POOL_IF(kMaximum, kByteWinners);
    POOL_IF(kMaximum, kRealWinners);
    POOL_IF(kAverage, kNoWinners);
    POOL_IF(kAverageInside, kNoWinners);
  }
}

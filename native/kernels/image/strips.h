// For kernels that make a larger image from a smaller one, and for their backward passes.
//
// Their blocks are *strips*: a few rows of one column. Neighbouring threads then access
// neighbouring memory whatever the number of channels, and a thread finds its columns only once.
// Their `Cover` has a window of one tap, and only serves to number the strips.
#pragma once

#include "window.h"

#define TAKES_WIDE_CHANNELS

// The limit for a kernel that unrolls its loop over the rows.
#define MOST_STRIP_ROWS 4
// A CPU's kernels are built ahead of time, for strips of this length.
#define CPU_STRIP_ROWS 2

INLINE int strip_rows(int planned) { return LAYOUT == SOLO ? CPU_STRIP_ROWS : planned; }

// Loops over the first rows of a strip.
#define EACH_ROW(i, count) \
  UNROLL_BLOCK             \
  for (int i = 0; i < (count); ++i)

// The positions from `first` up to `end`. It may be empty.
struct Range {
  int first;
  int end;
};

INLINE int clamped(int position, int lowest, int highest) {
  return min(max(position, lowest), highest);
}

// Which inputs all items share. See ITEM_IN.
struct StripShared {
  uint x;
  uint dy;
};

INLINE ulong item_size(constant Cover& cover, int rows, int columns) {
  return ulong(cover.images) * rows * columns * cover.channels;
}

INLINE Region strip_at(constant Cover& cover, int rows, Place place) {
  return region_of(place.image, Positions{int(place.row) * rows, 1, cover.rows.target_size},
                   Positions{int(place.column), 1, cover.columns.target_size}, cover.channels);
}

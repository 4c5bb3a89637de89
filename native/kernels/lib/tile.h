// A GPU's threadgroup can hold its whole slice of a walk, and go over it several times.
//
// The layout is ALIGNED: narrow loads would be too few at a time to keep the memory busy.
// A cell is what such a tile has one sum for: a column in a column walk, and a plane in a planar
// one.
#pragma once

#include "cluster_reduce.h"
#include "walk.h"

// One array's elements, as they were stored. A thread touches only its own, so it needs no barrier.
struct Held {
  threadgroup uchar* data;
  uint dtype;
  uint thread_index;
  uint threads;
};

template <typename T, uint N>
INLINE Wide<T, N> load_wide(Held from, Span span) {
  return ((threadgroup const Wide<T, N>*)from.data)[uint(span.offset)];
}

// The copy is complete after `await_held`.
INLINE void hold(Held to, Source from, constant Walk& walk, thread const Place& at) {
  const uint bytes = PACK_SIZE * bytes_of(to.dtype);
  device const uchar* first = from.data + at.first * bytes_of(to.dtype);
  threadgroup uchar* place = to.data + to.thread_index * bytes;
  for (uint k = 0; k < at.steps; ++k) {
#ifdef JAXMPS_BACKGROUND_COPIES
    compat::start_copy(place, first, bytes);
#else
    typedef Wide<uint, 2> Block;
    for (uint i = 0; i < bytes / 8; ++i)
      ((threadgroup Block*)place)[i] = ((device const Block*)first)[i];
#endif
    first += walk.step_pitch * bytes_of(to.dtype);
    place += to.threads * bytes;
  }
}

INLINE void load_step(thread Pack& pack, Held from, Span span, uint k) {
  load(pack, from,
       Span{(span.count != 0 ? k : 0) * from.threads + from.thread_index, PACK_SIZE, 1});
}

INLINE void await_held() {
#ifdef JAXMPS_BACKGROUND_COPIES
  compat::await_copies();
#endif
}

// Fetches a thread's steps into the cache. Each element has that many bits.
INLINE void prefetch_steps(device const uchar* data, uint bits, constant Walk& walk,
                           thread const Place& at) {
#ifdef JAXMPS_PREFETCHES
  data += at.first * bits / 8;
  for (uint k = 0; k < at.steps; ++k, data += walk.step_pitch * bits / 8) compat::prefetch(data);
#else
  (void)data, (void)bits, (void)walk, (void)at;
#endif
}

// Which threadgroup this is. The last come first, since what wrote the array left its end in cache.
struct Member {
  uint item;
  uint cluster;
  uint number;  // in its cluster
};

INLINE Member member_of(constant Tiling& tiling, constant Walk& walk, uint3 threadgroup_position,
                        uint3 threadgroups) {
  const uint rank = threadgroups.x - 1 - threadgroup_position.x;
  const uint members = tiling.cluster_tiles * walk.slices;
  const uint cluster = small_quotient(rank, members);
  return Member{threadgroups.y - 1 - threadgroup_position.y, cluster, rank - cluster * members};
}

// What one member holds, and one thread's place in it.
struct Tile {
  Place at;
  uint first_cell;
  uint cells;
  uint first_entry;  // on its cluster's exchange buffer
};

INLINE Tile tile_of(constant Tiling& tiling, constant Walk& walk, bool planar, Member member,
                    uint thread_index) {
  const uint slice = small_quotient(member.number, tiling.cluster_tiles);
  const uint in_cluster = member.number - slice * tiling.cluster_tiles;
  const uint number = member.cluster * tiling.cluster_tiles + in_cluster;
  const uint first = number * tiling.tile_cells;
  return Tile{place_in(walk, planar, member.item, 0, slice, number, thread_index), first,
              min(tiling.tile_cells, tiling.all_cells - first),
              slice * tiling.cluster_cells + in_cluster * tiling.tile_cells};
}

// The number of the member that writes an entry.
INLINE uint author_of(constant Tiling& tiling, uint entry) {
  return entry / tiling.cluster_cells * tiling.cluster_tiles +
         entry % tiling.cluster_cells / tiling.tile_cells;
}

// A thread has the same cells in every such loop, so it needs no barrier to read what it wrote.
#define EACH_CELL(c, tile, walk)                                             \
  KEEP_ROLLED                                                                \
  for (uint c = (tile).at.y * (walk).across + (tile).at.x; c < (tile).cells; \
       c += (walk).across * (walk).down)

// How many elements a tile has in a cell.
INLINE uint count_in_cell(constant Walk& walk, thread const Tile& tile, uint c) {
  const uint along = small_quotient(tile.at.slice, walk.lines);
  const ulong start = along * walk.slice_pitch;
  if (tile.at.planar && walk.along_runs != 0)
    return uint(min(walk.slice_pitch, walk.inner - start));
  const ulong room = min(walk.slice_pitch, walk.size - start), column = tile.first_cell + c;
  if (!tile.at.planar) return uint(quotient(room + walk.row - 1 - column, walk.row));
  const ulong width = walk.across * walk.pack_elements, line = tile.at.slice - along * walk.lines;
  return uint(quotient(room, walk.row) * min(width, walk.inner - line * width));
}

// From an array with a number for each cell.
INLINE void load_cells(thread Pack& pack, threadgroup const real* cells, thread const Place& at) {
  if (at.planar) {
    fill(pack, at.span, cells[at.y]);
  } else {
    const Wide<real, PACK_SIZE> block = ((threadgroup const Wide<real, PACK_SIZE>*)cells)[at.x];
    EACH_ELEMENT (i, at.span) pack.element[i] = block.part[i];
  }
}

// Adds up the threads' packs for each cell. Every thread must call it, and the next call may follow
// at once. The numbers form a matrix, whose rows are first cut down to `lanes` numbers each.
INLINE void sum_cells(threadgroup real* totals, thread const Pack& sums, constant Tiling& tiling,
                      constant Walk& walk, thread const Tile& tile, threadgroup real* work) {
  const bool planar = tile.at.planar;
  const uint threads = walk.across * walk.down, own = tile.at.y * walk.across + tile.at.x;
  const uint rows = planar ? walk.down : PACK_SIZE, width = planar ? walk.across : threads;
  threadgroup real* parts = work + rows * width;
  if (planar) {
    work[own] = sum_elements(sums, tile.at.span);
  } else {
    EACH_ELEMENT (i, tile.at.span) work[i * threads + own] = sums.element[i];
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  KEEP_ROLLED
  for (uint n = own; n < rows * tiling.lanes; n += threads) {
    const uint row = n / tiling.lanes;
    real total = 0;
    for (uint k = n - row * tiling.lanes; k < width; k += tiling.lanes)
      total += work[row * width + k];
    parts[n] = total;
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  EACH_CELL (c, tile, walk) {
    const uint row = planar ? c : c % PACK_SIZE;
    const uint first = planar ? 0 : c / PACK_SIZE;
    real total = 0;
    for (uint k = first; k < tiling.lanes; k += planar ? 1 : walk.across)
      total += parts[row * tiling.lanes + k];
    totals[c] = total;
  }
}

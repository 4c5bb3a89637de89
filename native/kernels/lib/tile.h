// Held tiles: on a GPU, a threadgroup copies its whole slice of a walk into threadgroup memory, and
// can then read it several times without going back to device memory.
//
// The layout is always ALIGNED, because narrow loads would have too few bytes in flight to reach
// the memory bandwidth. A tile has one sum for each cell. A cell is a column in a column walk, and
// a plane in a planar walk.
#pragma once

#include "cluster_reduce.h"
#include "walk.h"

// A tile's copy of one array, in the array's own dtype. Each thread reads only the elements that it
// copied, so no barrier is needed.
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

// Starts copying this thread's steps into threadgroup memory. `await_held` waits for the copy.
INLINE void hold(Held to, Source from, constant Walk& walk, thread const Place& at) {
  const uint bytes = PACK_SIZE * bytes_of(to.dtype);
  device const uchar* first = from.data + at.first * bytes_of(to.dtype);
  threadgroup uchar* place = to.data + to.thread_index * bytes;
  for (uint k = 0; k < at.steps; ++k) {
#ifdef JAXMPS_ASYNC_COPIES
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
#ifdef JAXMPS_ASYNC_COPIES
  compat::await_copies();
#endif
}

// Prefetches this thread's steps into the cache. `bits` is the size of an element.
INLINE void prefetch_steps(device const uchar* data, uint bits, constant Walk& walk,
                           thread const Place& at) {
#ifdef JAXMPS_PREFETCHES
  data += at.first * bits / 8;
  for (uint k = 0; k < at.steps; ++k, data += walk.step_pitch * bits / 8) compat::prefetch(data);
#else
  (void)data, (void)bits, (void)walk, (void)at;
#endif
}

// A threadgroup, as a member of its cluster. Members are numbered from the end of the array,
// because the kernel that wrote the array left its end in the cache.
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

// The tile that one member holds, and this thread's place in it.
struct Tile {
  Place at;
  uint first_cell;
  uint cells;
  uint first_entry;  // in the cluster's exchange buffer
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

// Returns the number of the member that writes an entry of the exchange buffer.
INLINE uint writer_of(constant Tiling& tiling, uint entry) {
  return entry / tiling.cluster_cells * tiling.cluster_tiles +
         entry % tiling.cluster_cells / tiling.tile_cells;
}

// Loops over this thread's cells. It has the same cells in every such loop, so it needs no barrier
// to read what it wrote in an earlier one.
#define EACH_OWN_CELL(c, tile, walk)                                         \
  KEEP_ROLLED                                                                \
  for (uint c = (tile).at.y * (walk).across + (tile).at.x; c < (tile).cells; \
       c += (walk).across * (walk).down)

// Returns how many of the tile's elements are in cell `c`.
INLINE uint count_in_cell(constant Walk& walk, thread const Tile& tile, uint c) {
  const uint along = small_quotient(tile.at.slice, walk.lines);
  const ulong start = along * walk.slice_pitch;
  if (tile.at.planar && walk.along_runs != 0)
    return uint(min(walk.slice_pitch, walk.inner - start));
  const ulong remaining = min(walk.slice_pitch, walk.size - start), column = tile.first_cell + c;
  if (!tile.at.planar) return uint(quotient(remaining + walk.row - 1 - column, walk.row));
  const ulong width = walk.across * walk.pack_elements, line = tile.at.slice - along * walk.lines;
  return uint(quotient(remaining, walk.row) * min(width, walk.inner - line * width));
}

// Loads a pack from an array that has one number for each cell.
INLINE void load_cells(thread Pack& pack, threadgroup const real* cells, thread const Place& at) {
  if (at.planar) {
    fill(pack, at.span, cells[at.y]);
  } else {
    const Wide<real, PACK_SIZE> block = ((threadgroup const Wide<real, PACK_SIZE>*)cells)[at.x];
    EACH_ELEMENT (i, at.span) pack.element[i] = block.part[i];
  }
}

// Sums all threads' packs into one total for each cell. Every thread must call this, and no barrier
// is needed before the next call.
INLINE void sum_cells(threadgroup real* totals, thread const Pack& sums, constant Tiling& tiling,
                      constant Walk& walk, thread const Tile& tile, threadgroup real* work) {
  const bool planar = tile.at.planar;
  const uint threads = walk.across * walk.down, own = tile.at.y * walk.across + tile.at.x;
  const uint rows = planar ? walk.down : PACK_SIZE, width = planar ? walk.across : threads;
  threadgroup real* parts = work + rows * width;
  // Write the threads' values into a matrix.
  if (planar) {
    work[own] = sum_elements(sums, tile.at.span);
  } else {
    EACH_ELEMENT (i, tile.at.span) work[i * threads + own] = sums.element[i];
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  // Reduce each row of the matrix to `lanes` numbers.
  KEEP_ROLLED
  for (uint n = own; n < rows * tiling.lanes; n += threads) {
    const uint row = n / tiling.lanes;
    real total = 0;
    for (uint k = n - row * tiling.lanes; k < width; k += tiling.lanes)
      total += work[row * width + k];
    parts[n] = total;
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  // Sum those that belong to each cell.
  EACH_OWN_CELL (c, tile, walk) {
    const uint row = planar ? c : c % PACK_SIZE;
    const uint first = planar ? 0 : c / PACK_SIZE;
    real total = 0;
    for (uint k = first; k < tiling.lanes; k += planar ? 1 : walk.across)
      total += parts[row * tiling.lanes + k];
    totals[c] = total;
  }
}

// A walk says which elements each thread visits. docs/writing-kernels.md has pictures, and
// jaxmps/_plan/geometry chooses the numbers.
//
// The array has the shape (blocks, outer, planes, inner). A plane is the elements that one result
// of a reduction covers: all of `outer` and `inner`. It is a channel in a norm, and a row of
// classes in a loss. A run is `inner` adjacent elements.
//
// In a planar walk a team of threads takes one plane. It steps along a run, or from run to run.
// In a column walk a block is a matrix of `outer` rows. A thread keeps the same columns, and steps
// down the rows.
//
// In both kinds, a thread's steps are evenly spaced in memory. They are cut into slices, and each
// slice has its own threadgroups and its own partial results.
#pragma once

#include "storage.h"
#include "team.h"

struct Walk {
  ulong size;  // elements in a block
  ulong row;   // elements from one row to the next; several short rows may be joined as one
  ulong inner;
  ulong slice_pitch;  // elements from a slice's first step to the next slice's
  ulong step_pitch;   // elements from one step of a thread to its next
  ulong ahead;        // how many elements beyond a span a CPU prefetches
  uint blocks;
  uint planes;
  uint across;         // threads side by side in memory
  uint down;           // the threadgroup has across * down threads
  uint pack_elements;  // the most that a thread takes in one step
  uint tiles;          // threadgroups that together cover the planes, or one row
  uint lines;          // if planar: how many runs, or pieces of a run, are walked separately
  uint along_runs;     // if planar: steps go along a run, and not from run to run
  uint slices;         // the total over all lines
  uint slice_steps;
  uint reversed;  // start at the end of the array, which the previous launch left in the cache
  uint streams;   // a CPU's stores bypass the cache
};

// Where one thread is in a walk.
struct Place {
  uint item;
  uint block;
  uint slice;
  uint tile;
  uint x;       // less than `across`
  uint y;       // less than `down`
  uint plane;   // if planar
  Span span;    // one step's elements, counted from the start of a run or a row
  ulong first;  // the first step's first element, counted from the start of the item
  uint steps;
  uint last_count;  // elements in the last step, which can be short
  ulong ahead;
  bool planar;
  bool backwards;  // take the steps from last to first
};

// a / b. Most walks have one tile or one line, and a division costs a GPU twenty instructions.
INLINE uint small_quotient(uint a, uint b) { return b == 1 ? a : a / b; }

INLINE Place place_in(constant Walk& walk, bool planar, uint item, uint block, uint slice,
                      uint tile, uint thread_index) {
  Place at;
  at.item = item;
  at.block = block;
  at.slice = slice;
  at.tile = tile;
  at.planar = planar;
  at.backwards = false;
  at.ahead = walk.ahead;
  at.y = LAYOUT == SOLO || walk.down == 1 ? 0 : thread_index / walk.across;
  at.x = LAYOUT == SOLO ? 0 : thread_index - at.y * walk.across;
  at.plane = at.tile * walk.down + at.y;

  // Find the elements of the first step.
  const ulong tile_size = walk.across * walk.pack_elements;
  ulong base = at.block * walk.size;
  ulong limit = base + walk.size;
  if (planar) {
    const uint along = small_quotient(at.slice, walk.lines);
    const uint line = at.slice - along * walk.lines;
    const ulong start = walk.along_runs != 0 ? along * walk.slice_pitch : line * tile_size;
    at.span = span_of_thread(start, at.plane < walk.planes ? walk.inner : 0, at.x, walk.across,
                             walk.pack_elements);
    base += at.plane * walk.inner;
    base += walk.along_runs != 0 ? line * walk.row : along * walk.slice_pitch;
    if (walk.along_runs != 0) limit = base + walk.inner;
  } else {
    at.span = span_of_thread(at.tile * tile_size, walk.row, at.x, walk.across, walk.pack_elements);
    base += at.slice * walk.slice_pitch + at.y * walk.row;
  }
  at.first = base + at.span.offset;
  at.steps = at.last_count = 0;
  if (at.span.count == 0 || at.first >= limit) return at;

  // Count the steps, and the elements of the last one.
  ulong later_steps = walk.slice_steps - 1;
  const ulong remaining = limit - at.first;
  if (later_steps * walk.step_pitch >= remaining)
    later_steps = quotient(remaining - 1, walk.step_pitch);
  at.steps = uint(later_steps) + 1;
  at.last_count =
      span_of_thread(later_steps * walk.step_pitch, remaining, 0, walk.across, at.span.count).count;
  return at;
}

// Returns this thread's place, given its position in the grid.
INLINE Place place_of(constant Walk& walk, bool planar, uint3 threadgroup_position,
                      uint3 threadgroups, uint thread_index) {
  uint number = threadgroup_position.x, item = threadgroup_position.y;
  if (walk.reversed != 0) {
    // The previous launch went through all items at once, so start with the end of every item.
    const ulong rank = ulong(threadgroups.x) * threadgroups.y - 1 -
                       (ulong(threadgroup_position.y) * threadgroups.x + threadgroup_position.x);
    number = uint(threadgroups.y == 1 ? rank : quotient(rank, threadgroups.y));
    item = uint(rank - ulong(number) * threadgroups.y);
  }
  const uint rest = small_quotient(number, walk.tiles);
  const uint block = walk.blocks == 1 ? 0 : rest / walk.slices;
  return place_in(walk, planar, item, block, rest - block * walk.slices, number - rest * walk.tiles,
                  thread_index);
}

// Returns the elements of this thread's k-th step. The span is empty after the last step.
INLINE Span span_at(constant Walk& walk, thread const Place& at, uint k) {
  const uint step = at.backwards ? at.steps - 1 - k : k;
  const uint count = LAYOUT != ALIGNED && step + 1 == at.steps ? at.last_count : at.span.count;
  Span span = {k < at.steps ? at.first + step * walk.step_pitch : 0, k < at.steps ? count : 0,
               at.span.stride};
  span.ahead = at.ahead;
  span.streams = walk.streams != 0;
  return span;
}

// Loads step `k`, whose span is `span`. tile.h overloads this for an array in threadgroup memory.
INLINE void load_step(thread Pack& pack, Source from, Span span, uint) { load(pack, from, span); }

// Prepares to read the same elements a second time. A GPU goes backwards, because what it read last
// is most likely to be in the cache. A CPU has them all in the cache, so it prefetches the next
// plane.
INLINE void start_second_pass(constant Walk& walk, thread Place& at) {
  at.backwards = LAYOUT != SOLO;
  at.ahead = walk.inner;
}

INLINE Team team_of(constant Walk& walk, thread const Place& at) {
  return Team{at.y * walk.across + at.x, at.x, walk.across, 1};
}

// In a planar walk, returns whether this thread writes its plane's result.
INLINE bool is_team_leader(constant Walk& walk, thread const Place& at) {
  return at.x == 0 && at.plane < walk.planes;
}

// Partial results have the shape (items, blocks, slices, planes), or in a column walk
// (items, blocks, slices, row).
INLINE ulong first_partial(constant Walk& walk, thread const Place& at) {
  const ulong block = ulong(at.item) * walk.blocks + at.block;
  return (block * walk.slices + at.slice) * (at.planar ? walk.planes : walk.row);
}

// Writes a pack to `memory` as part of row `y` of a matrix that has this tile's columns.
INLINE void write_columns(threadgroup real* memory, thread const Pack& pack, constant Walk& walk,
                          thread const Place& at) {
  const uint first =
      at.y * walk.across * walk.pack_elements + (LAYOUT == ALIGNED ? at.x * PACK_SIZE : at.x);
  EACH_ELEMENT (i, at.span) memory[first + i * at.span.stride] = pack.element[i];
}

INLINE uint tile_columns(constant Walk& walk, thread const Place& at) {
  const ulong tile_size = walk.across * walk.pack_elements;
  return uint(min(tile_size, walk.row - at.tile * tile_size));
}

// Sums all threads' packs, and writes this threadgroup's partial results. Every thread must call
// this.
INLINE void store_partial_sums(device real* partials, thread const Pack& sums, constant Walk& walk,
                               thread const Place& at, threadgroup real* memory) {
  partials += first_partial(walk, at);
  const Team team = team_of(walk, at);
  if (at.planar) {
    const Sums total = reduce(Sums{sum_elements(sums, at.span), 0}, team, memory);
    if (is_team_leader(walk, at)) partials[at.plane] = total.first;
  } else if (LAYOUT == SOLO) {
    store(sink(partials), at.span, sums);
  } else {
    const uint tile_size = walk.across * walk.pack_elements;
    write_columns(memory, sums, walk, at);
    threadgroup_barrier(mem_flags::mem_threadgroup);
    for (uint c = team.thread_index; c < tile_columns(walk, at); c += walk.across * walk.down) {
      real total = 0;
      for (uint y = 0; y < walk.down; ++y) total += memory[y * tile_size + c];
      partials[ulong(at.tile) * tile_size + c] = total;
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
  }
}

// How threads share an array of shape (blocks, outer, channels, inner), to visit every element or
// to reduce over `outer` and `inner`. jaxmps/_geometry/ chooses the numbers.
//
// Planar: a team takes one channel, and its lanes lie along `inner`. It steps along a run, or from
// run to run.
// Otherwise: a block is a matrix, a thread keeps the same columns, and steps down the rows.
//
// Either way a thread's steps are evenly spaced in memory. They are cut into slices, each with its
// own threadgroups and partial results.
#pragma once

#include "storage.h"
#include "team.h"

struct Walk {
  ulong size;  // elements in a block
  ulong row;   // from one row to the next; short rows are folded together to make a long one
  ulong inner;
  ulong slice_pitch;  // from a slice's first step to the next slice's
  ulong step_pitch;
  ulong ahead;  // how far beyond a span a CPU prefetches
  uint blocks;
  uint channels;
  uint across;  // threads side by side in memory
  uint down;    // the threadgroup has across * down threads
  uint lanes;
  uint tiles;  // threadgroups that cover the channels, or a row
  uint lines;  // if planar: the runs, or the pieces of a run, that are each stepped through
  uint along_runs;
  uint slices;  // in all lines together
  uint slice_steps;
  uint reversed;  // start at the end, which the pass before left in cache
  uint streams;   // a CPU writes past the cache
};

struct Place {
  uint item;
  uint block;
  uint slice;
  uint tile;
  uint x;
  uint y;
  uint channel;  // if planar
  Span lanes;    // the lanes in use and, unless planar, their columns
  ulong first;   // element
  uint steps;
  uint last_count;  // the last step can be short
  ulong ahead;
  bool planar;
  bool backwards;  // take the steps from last to first
};

// Most walks have one tile or one line, and a division costs a GPU twenty instructions.
INLINE uint small_quotient(uint a, uint b) { return b == 1 ? a : a / b; }

INLINE Place place_of(constant Walk& walk, bool planar, uint3 group, uint3 groups, uint index) {
  uint number = group.x;
  Place at;
  at.item = group.y;
  if (walk.reversed != 0) {
    // The pass before swept all items at once, so take the end of every item first.
    const ulong rank = ulong(groups.x) * groups.y - 1 - (ulong(group.y) * groups.x + group.x);
    number = uint(groups.y == 1 ? rank : quotient(rank, groups.y));
    at.item = uint(rank - ulong(number) * groups.y);
  }
  at.planar = planar;
  at.backwards = false;
  at.ahead = walk.ahead;
  const uint rest = small_quotient(number, walk.tiles);
  at.tile = number - rest * walk.tiles;
  at.block = walk.blocks == 1 ? 0 : rest / walk.slices;
  at.slice = rest - at.block * walk.slices;
  at.y = LAYOUT == SOLO || walk.down == 1 ? 0 : index / walk.across;
  at.x = LAYOUT == SOLO ? 0 : index - at.y * walk.across;
  at.channel = at.tile * walk.down + at.y;

  const ulong width = walk.across * walk.lanes;
  ulong base = at.block * walk.size;
  ulong limit = base + walk.size;
  if (planar) {
    const uint along = small_quotient(at.slice, walk.lines);
    const uint line = at.slice - along * walk.lines;
    const ulong start = walk.along_runs != 0 ? along * walk.slice_pitch : line * width;
    at.lanes =
        share(start, at.channel < walk.channels ? walk.inner : 0, at.x, walk.across, walk.lanes);
    base += at.channel * walk.inner;
    base += walk.along_runs != 0 ? line * walk.row : along * walk.slice_pitch;
    if (walk.along_runs != 0) limit = base + walk.inner;
  } else {
    at.lanes = share(at.tile * width, walk.row, at.x, walk.across, walk.lanes);
    base += at.slice * walk.slice_pitch + at.y * walk.row;
  }
  at.first = base + at.lanes.offset;
  at.steps = at.last_count = 0;
  if (at.lanes.count == 0 || at.first >= limit) return at;

  ulong later = walk.slice_steps - 1;
  const ulong room = limit - at.first;
  if (later * walk.step_pitch >= room) later = quotient(room - 1, walk.step_pitch);
  at.steps = uint(later) + 1;
  at.last_count = share(later * walk.step_pitch, room, 0, walk.across, at.lanes.count).count;
  return at;
}

// The elements of this thread's k-th step; empty beyond its last.
INLINE Span span_at(constant Walk& walk, thread const Place& at, uint k) {
  const uint step = at.backwards ? at.steps - 1 - k : k;
  const uint count = LAYOUT != ALIGNED && step + 1 == at.steps ? at.last_count : at.lanes.count;
  Span span = {k < at.steps ? at.first + step * walk.step_pitch : 0, k < at.steps ? count : 0,
               at.lanes.stride};
  span.ahead = at.ahead;
  span.streams = walk.streams != 0;
  return span;
}

// For a second pass over the same elements. A GPU starts where the first ended, which is likeliest
// to be in cache. A CPU has them all there, and meanwhile fetches the next channel.
INLINE void walk_again(constant Walk& walk, thread Place& at) {
  at.backwards = LAYOUT != SOLO;
  at.ahead = walk.inner;
}

INLINE Team team_of(constant Walk& walk, thread const Place& at) {
  return Team{at.y * walk.across + at.x, at.x, walk.across, 1};
}

// Whether this thread writes its channel's result, if planar.
INLINE bool leads(constant Walk& walk, thread const Place& at) {
  return at.x == 0 && at.channel < walk.channels;
}

// Partial results have the shape (items, blocks, slices, channels), or unless planar
// (items, blocks, slices, row).
INLINE ulong first_partial(constant Walk& walk, thread const Place& at) {
  const ulong block = ulong(at.item) * walk.blocks + at.block;
  return (block * walk.slices + at.slice) * (at.planar ? walk.channels : walk.row);
}

// Lays a pack out in `memory` as row `y` of a matrix with this tile's columns.
INLINE void post_columns(threadgroup real* memory, thread const Pack& pack, constant Walk& walk,
                         thread const Place& at) {
  const uint first = at.y * walk.across * walk.lanes + (LAYOUT == ALIGNED ? at.x * WIDTH : at.x);
  EACH_LANE (i, at.lanes) memory[first + i * at.lanes.stride] = pack.lane[i];
}

INLINE uint tile_columns(constant Walk& walk, thread const Place& at) {
  const ulong width = walk.across * walk.lanes;
  return uint(min(width, walk.row - at.tile * width));
}

// Adds up the threads' lanes into this threadgroup's partial results. Every thread must call it.
INLINE void store_partial_sums(device real* partials, thread const Pack& sums, constant Walk& walk,
                               thread const Place& at, threadgroup real* memory) {
  partials += first_partial(walk, at);
  const Team team = team_of(walk, at);
  if (at.planar) {
    const Sums total = reduce(Sums{sum_lanes(sums, at.lanes), 0}, team, memory);
    if (leads(walk, at)) partials[at.channel] = total.first;
  } else if (LAYOUT == SOLO) {
    store(sink(partials), at.lanes, sums);
  } else {
    const uint width = walk.across * walk.lanes;
    post_columns(memory, sums, walk, at);
    threadgroup_barrier(mem_flags::mem_threadgroup);
    for (uint c = team.index; c < tile_columns(walk, at); c += walk.across * walk.down) {
      real total = 0;
      for (uint y = 0; y < walk.down; ++y) total += memory[y * width + c];
      partials[ulong(at.tile) * width + c] = total;
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
  }
}

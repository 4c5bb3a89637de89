// How threads share an array of shape (blocks, outer, channels, inner), to visit every element or
// to reduce over `outer` and `inner`. jaxmps/_runtime/walk.py chooses the numbers.
//
// Planar: a team takes one channel, and its lanes run along `inner`.
// Otherwise: a block is a matrix, a thread keeps the same columns, and steps down the rows.
// In both, the steps are cut into slices, each with its own threadgroups and partial results.
#pragma once

#include "storage.h"
#include "team.h"

struct Walk {
  ulong size;  // elements in a block
  ulong row;   // from one row to the next; short rows are folded together to make a long one
  ulong inner;
  uint blocks;
  uint channels;
  uint across;  // threads side by side in memory
  uint down;    // the threadgroup has across * down threads
  uint lanes;
  uint tiles;  // threadgroups that cover the channels, or a row
  uint slices;
  uint steps;
  uint steps_per_run;
  uint slice_pitch;  // slice s takes the steps s * slice_pitch + k * step_pitch
  uint step_pitch;
  uint slice_steps;
  uint reversed;  // start at the end, which the pass before left in cache
};

struct Place {
  uint item;
  uint block;
  uint slice;
  uint tile;
  uint x;
  uint y;
  uint channel;  // if planar
  uint steps;
  Span lanes;  // the lanes in use and, unless planar, their columns
  bool planar;
};

INLINE Place place_of(constant Walk& walk, bool planar, uint3 group, uint3 groups, uint index) {
  const uint number = walk.reversed != 0 ? groups.x - 1 - group.x : group.x;
  Place at;
  at.planar = planar;
  at.item = walk.reversed != 0 ? groups.y - 1 - group.y : group.y;
  at.tile = number % walk.tiles;
  at.slice = number / walk.tiles % walk.slices;
  at.block = number / walk.tiles / walk.slices;
  at.x = LAYOUT == SOLO ? 0 : index % walk.across;
  at.y = LAYOUT == SOLO ? 0 : index / walk.across;
  at.channel = at.tile * walk.down + at.y;
  const ulong start = planar ? 0 : ulong(at.tile) * walk.across * walk.lanes;
  at.lanes = share(start, planar ? walk.inner : walk.row, at.x, walk.across, walk.lanes);
  if (planar && at.channel >= walk.channels) at.lanes.count = 0;
  const uint left = walk.steps - at.slice * walk.slice_pitch;
  at.steps = min(walk.slice_steps, (left + walk.step_pitch - 1) / walk.step_pitch);
  if (at.lanes.count == 0) at.steps = 0;
  return at;
}

// The elements of this thread's k-th step; empty beyond its last.
INLINE Span span_at(constant Walk& walk, thread const Place& at, uint k) {
  const uint step = at.slice * walk.slice_pitch + k * walk.step_pitch;
  const ulong block = at.block * walk.size;
  const ulong width = walk.across * walk.lanes;
  ulong first, start, limit;
  if (at.planar) {
    const uint run = step / walk.steps_per_run;
    first = block + run * walk.row + at.channel * walk.inner;
    start = first + (step - run * walk.steps_per_run) * width;
    limit = first + walk.inner;
  } else {
    first = block + (ulong(step) * walk.down + at.y) * walk.row;
    start = first + at.tile * width;
    limit = min(first + walk.row, block + walk.size);
  }
  return share(start, k < at.steps ? limit : 0, at.x, walk.across, walk.lanes);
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

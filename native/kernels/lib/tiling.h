// The parameters of tile.h and cluster_reduce.h. jaxmps/_plan/geometry chooses their values.
#pragma once

#include "pack.h"

// The exchange buffer is a matrix, in which each output has `run` adjacent columns. Each team
// reduces one output at a time.
struct ReductionShape {
  uint rows;
  uint columns;
  uint run;
  uint teams;
  uint team_size;
};

// Offsets into threadgroup memory, counted in `real`s. The first held array starts at 0.
struct TileMemory {
  uint second_held;
  uint cells;          // several arrays, each with a number for each cell
  uint cell_pitch;     // the distance from one of those arrays to the next
  uint exchange;       // the exchange buffer, if the cluster is a single threadgroup
  uint totals;         // the results of the reduction
  uint missing_entry;  // two flags, which any thread may set
  uint work;           // scratch space for reductions
};

// A cluster is the threadgroups that reduce together: every slice of some adjacent tiles.
struct Tiling {
  TileMemory memory;
  ReductionShape channels;
  ReductionShape statistics;
  ReductionShape groups;  // sums the channels' totals for each group
  uint tile_cells;
  uint clusters;
  uint cluster_cells;
  uint cluster_tiles;
  uint all_cells;
  uint channel_cells;  // adjacent cells that belong to one channel
  uint group_size;     // channels in a statistic
  uint count;          // elements in a statistic
  uint lanes;          // see `sum_cells`
};

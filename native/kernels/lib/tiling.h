// The parameters of tile.h and cluster_reduce.h, which jaxmps/_plan/geometry/tiles.py chooses.
#pragma once

#include "pack.h"

// A exchange buffer is a matrix, in which each output owns `run` adjacent columns. Teams take an
// output each.
struct ReductionShape {
  uint rows;
  uint columns;
  uint run;
  uint teams;
  uint team_size;
};

// Where things are in threadgroup memory, in `real`s. The first array that is held starts at 0.
struct TileMemory {
  uint second_held;
  uint cells;  // several arrays, each with a number for each cell
  uint cell_pitch;
  uint exchange;  // if the threadgroup meets no other
  uint totals;
  uint missing_entry;
  uint work;
};

// A cluster is the threadgroups that meet: every slice of some adjacent tiles.
struct Tiling {
  TileMemory memory;
  ReductionShape channels;
  ReductionShape statistics;
  ReductionShape groups;  // over the channels' totals
  uint tile_cells;
  uint clusters;
  uint cluster_cells;
  uint cluster_tiles;
  uint all_cells;
  uint channel_cells;  // adjacent ones
  uint group_size;     // channels in a statistic
  uint count;          // elements in one
  uint lanes;          // see `sum_cells`
};

// How a finishing launch finds the partial results that a walk left.
#pragma once

#include "team.h"

// Each block's partial results form a matrix in which an output owns `width` adjacent columns.
struct Partials {
  ulong size;  // per item
  uint blocks;
  uint outputs;  // per block
  uint rows;
  uint width;
  uint teams;  // per threadgroup, one for each output; interleaved, so that reads are adjacent
  uint team_size;
};

struct Gather {
  Team team;
  ulong output;  // counted through the blocks of one item
  ulong first;   // partial result
  uint count;    // of partial results; 0 for a team with no output
};

INLINE Gather gather_of(constant Partials& partials, uint3 group, uint index) {
  Gather gather;
  gather.team = Team{index, index / partials.teams, partials.team_size, partials.teams};
  gather.output = ulong(group.x) * partials.teams + index % partials.teams;
  const ulong block = quotient(gather.output, partials.outputs);
  const ulong column = gather.output - block * partials.outputs;
  gather.first = group.y * partials.size +
                 (block * partials.rows * partials.outputs + column) * partials.width;
  gather.count = block < partials.blocks ? partials.rows * partials.width : 0;
  return gather;
}

// Beyond the end this gives the last one, so that loads need not wait for a branch.
INLINE ulong partial_index(constant Partials& partials, thread const Gather& gather, uint k) {
  k = min(k, gather.count - 1);
  const uint row = partials.width == 1 ? k : k / partials.width;
  return gather.first + ulong(row) * partials.outputs * partials.width + (k - row * partials.width);
}

// The sums of an output's partial results in two arrays, for every member of its team.
INLINE Sums sum_both(device const real* first, device const real* second,
                     constant Partials& partials, thread const Gather& gather,
                     threadgroup real* memory) {
  const uint depth = DEPTH(8);
  Total totals[2] = {{0, 0}, {0, 0}};
  for (uint k = gather.team.member; k < gather.count; k += depth * gather.team.size) {
    Sums loaded[depth];
    UNROLL
    for (uint d = 0; d < depth; ++d) {
      const ulong index = partial_index(partials, gather, k + d * gather.team.size);
      loaded[d] = Sums{first[index], second[index]};
    }
    UNROLL
    for (uint d = 0; d < depth; ++d) {
      if (k + d * gather.team.size >= gather.count) break;
      add(totals[0], loaded[d].first);
      add(totals[1], loaded[d].second);
    }
  }
  return reduce(Sums{value_of(totals[0]), value_of(totals[1])}, gather.team, memory);
}

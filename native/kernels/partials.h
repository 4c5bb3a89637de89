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
  uint lanes;  // adjacent outputs that a CPU thread takes; a GPU team takes one
};

struct Gather {
  Team team;
  ulong output;  // the first, counted through the blocks of one item
  uint outputs;
  ulong first;  // partial result
  uint count;   // of partial results; 0 for a team with no output
};

#define EACH_OUTPUT(i, gather) \
  for (uint i = 0, outputs_ = LAYOUT == SOLO ? (gather).outputs : 1; i < outputs_; ++i)

INLINE Gather gather_of(constant Partials& partials, uint3 group, uint index) {
  Gather gather;
  gather.team = Team{index, index / partials.teams, partials.team_size, partials.teams};
  const uint lanes = LAYOUT == SOLO ? partials.lanes : 1;
  const uint teams_per_block = (partials.outputs - 1) / lanes + 1;
  const ulong number = ulong(group.x) * partials.teams + index % partials.teams;
  const ulong block = quotient(number, teams_per_block);
  const ulong column = (number - block * teams_per_block) * lanes;
  gather.output = block * partials.outputs + column;
  gather.outputs = min(lanes, partials.outputs - uint(column));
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

struct OutputSums {
  Pack first;
  Pack second;
};

INLINE void add_in_lane(thread Pack& sums, thread Pack& errors, uint i, real value) {
  Total total = {sums.lane[i], errors.lane[i]};
  add(total, value);
  sums.lane[i] = total.sum;
  errors.lane[i] = total.error;
}

// The sums of each output's partial results in two arrays, for every member of its team.
INLINE void sum_both(thread OutputSums& sums, device const real* first, device const real* second,
                     constant Partials& partials, thread const Gather& gather,
                     threadgroup real* memory) {
  const uint depth = DEPTH(8);
  OutputSums errors;
  EACH_OUTPUT (i, gather) {
    sums.first.lane[i] = sums.second.lane[i] = errors.first.lane[i] = errors.second.lane[i] = 0;
  }
  for (uint k = gather.team.member; k < gather.count; k += depth * gather.team.size) {
    OutputSums loaded[depth];
    UNROLL
    for (uint d = 0; d < depth; ++d) {
      const ulong index = partial_index(partials, gather, k + d * gather.team.size);
      EACH_OUTPUT (i, gather) {
        loaded[d].first.lane[i] = first[index + ulong(i) * partials.width];
        loaded[d].second.lane[i] = second[index + ulong(i) * partials.width];
      }
    }
    UNROLL
    for (uint d = 0; d < depth; ++d) {
      if (k + d * gather.team.size >= gather.count) break;
      EACH_OUTPUT (i, gather) {
        add_in_lane(sums.first, errors.first, i, loaded[d].first.lane[i]);
        add_in_lane(sums.second, errors.second, i, loaded[d].second.lane[i]);
      }
    }
  }
  EACH_OUTPUT (i, gather) {
    const Sums own = {value_of(Total{sums.first.lane[i], errors.first.lane[i]}),
                      value_of(Total{sums.second.lane[i], errors.second.lane[i]})};
    const Sums total = reduce(own, gather.team, memory);
    sums.first.lane[i] = total.first;
    sums.second.lane[i] = total.second;
  }
}

// Helpers for the second launch of a reduction. The first launch wrote partial results, one set for
// each slice of its walk. In the second, one team of threads merges those of each output.
#pragma once

#include "team.h"

// Each block's partial results form a matrix, in which each output has `columns` adjacent columns.
struct Partials {
  ulong size;  // per item
  uint blocks;
  uint outputs;  // per block
  uint rows;
  uint columns;
  uint teams;  // per threadgroup; adjacent threads are in different teams and read adjacent data
  uint team_size;
  uint team_outputs;  // adjacent outputs that a team takes: several on a CPU, one on a GPU
};

// The partial results that one team merges.
struct Gather {
  Team team;
  ulong output;  // the index of its first output, counted through all blocks of one item
  uint outputs;  // how many outputs it has
  ulong first;   // the index of its first partial result
  uint count;    // partial results per output; 0 for a team with no output
};

#define EACH_OUTPUT(i, gather) \
  for (uint i = 0, outputs_ = LAYOUT == SOLO ? (gather).outputs : 1; i < outputs_; ++i)

INLINE Gather gather_of(constant Partials& partials, uint3 threadgroup_position,
                        uint thread_index) {
  Gather gather;
  gather.team =
      Team{thread_index, thread_index / partials.teams, partials.team_size, partials.teams};
  const uint team_outputs = LAYOUT == SOLO ? partials.team_outputs : 1;
  const uint teams_per_block = (partials.outputs - 1) / team_outputs + 1;
  const ulong number =
      ulong(threadgroup_position.x) * partials.teams + thread_index % partials.teams;
  const ulong block = quotient(number, teams_per_block);
  const ulong column = (number - block * teams_per_block) * team_outputs;
  gather.output = block * partials.outputs + column;
  gather.outputs = min(team_outputs, partials.outputs - uint(column));
  gather.first = threadgroup_position.y * partials.size +
                 (block * partials.rows * partials.outputs + column) * partials.columns;
  gather.count = block < partials.blocks ? partials.rows * partials.columns : 0;
  return gather;
}

// Returns the index of the k-th partial result. It clamps k, so that a load need not wait for a
// bounds check.
INLINE ulong partial_index(constant Partials& partials, thread const Gather& gather, uint k) {
  k = min(k, gather.count - 1);
  const uint row = partials.columns == 1 ? k : k / partials.columns;
  return gather.first + ulong(row) * partials.outputs * partials.columns +
         (k - row * partials.columns);
}

struct OutputSums {
  Pack first;
  Pack second;
};

INLINE void add_to_element(thread Pack& sums, thread Pack& errors, uint i, real value) {
  CompensatedSum total = {sums.element[i], errors.element[i]};
  add(total, value);
  sums.element[i] = total.sum;
  errors.element[i] = total.error;
}

// Sums each output's partial results, in two arrays at once. Every member of the team gets the
// sums.
INLINE void sum_both(thread OutputSums& sums, device const real* first, device const real* second,
                     constant Partials& partials, thread const Gather& gather,
                     threadgroup real* memory) {
  const uint depth = DEPTH(4);
  OutputSums errors;
  EACH_OUTPUT (i, gather) {
    sums.first.element[i] = sums.second.element[i] = errors.first.element[i] =
        errors.second.element[i] = 0;
  }

  // Each thread sums its share of the partial results, with compensation.
  OutputSums slots[depth];
  LOAD_AHEAD (turn, gather.team.member, gather.count, gather.team.size, depth) {
    thread OutputSums& loaded = slots[turn.slot];
    if (turn.loads) {
      const ulong index = partial_index(partials, gather, turn.index);
      EACH_OUTPUT (i, gather) {
        loaded.first.element[i] = first[index + ulong(i) * partials.columns];
        loaded.second.element[i] = second[index + ulong(i) * partials.columns];
      }
    } else if (turn.index < gather.count) {
      EACH_OUTPUT (i, gather) {
        add_to_element(sums.first, errors.first, i, loaded.first.element[i]);
        add_to_element(sums.second, errors.second, i, loaded.second.element[i]);
      }
    }
  }

  // Reduce over the team.
  EACH_OUTPUT (i, gather) {
    const Sums own = {value_of(CompensatedSum{sums.first.element[i], errors.first.element[i]}),
                      value_of(CompensatedSum{sums.second.element[i], errors.second.element[i]})};
    const Sums total = reduce(own, gather.team, memory);
    sums.first.element[i] = total.first;
    sums.second.element[i] = total.second;
  }
}

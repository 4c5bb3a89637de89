// Sums over a team with two barriers, whatever its size, for kernels that reduce at every step.
#pragma once

#include "storage.h"

#define MOST_SUMS 3

// `size` adjacent threads: one, or a multiple of four.
struct SummingTeam {
  uint thread_index;  // in the threadgroup
  uint threads;       // likewise
  uint number;        // of the team in its threadgroup
  uint member;
  uint size;
};

struct TeamSums {
  real of[MOST_SUMS];
};

// The sum of blocks `first`, `first + stride` and so on below `end`, each of four numbers.
INLINE real sum_quads(threadgroup const real* values, uint first, uint stride, uint end) {
  Wide<real, 4> total = ((threadgroup const Wide<real, 4>*)values)[first];
  for (uint gap = stride; gap < end; gap += stride) {
    if (end % stride != 0 && first + gap >= end) continue;
    const Wide<real, 4> next = ((threadgroup const Wide<real, 4>*)values)[first + gap];
    UNROLL
    for (uint i = 0; i < 4; ++i) total.part[i] += next.part[i];
  }
  return (total.part[0] + total.part[1]) + (total.part[2] + total.part[3]);
}

// Replaces the first `used` numbers with their sums over the team. Every thread of the threadgroup
// must call this. `memory` holds four numbers for each, and the next call may follow at once.
INLINE void sum_over_team(thread TeamSums& sums, uint used, SummingTeam team,
                          threadgroup real* memory) {
  if (LAYOUT == SOLO || team.size == 1) return;
  // A few members sum a part each, and then every member sums the parts.
  const uint parts = team.size >= 256 ? 8 : team.size >= 32 ? 4 : 1;
  threadgroup real* part_sums = memory + MOST_SUMS * (team.threads + team.number * parts);
  UNROLL
  for (uint q = 0; q < MOST_SUMS; ++q) {
    if (q < used) memory[q * team.threads + team.thread_index] = sums.of[q];
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  if (team.member < used * parts) {
    const uint first = team.member / parts * team.threads + team.number * team.size;
    part_sums[team.member] = sum_quads(memory + first, team.member % parts, parts, team.size / 4);
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  UNROLL
  for (uint q = 0; q < MOST_SUMS; ++q) {
    if (q < used)
      sums.of[q] = parts == 1 ? part_sums[q] : sum_quads(part_sums + q * parts, 0, 1, parts / 4);
  }
}

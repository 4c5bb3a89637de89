// Sums over a team that take only two barriers, whatever the team's size. They are for kernels that
// reduce at every step.
#pragma once

#include "storage.h"

#define MOST_SUMS 3

// A team of `size` adjacent threads. `size` is 1 or a multiple of 4.
struct SummingTeam {
  uint thread_index;  // in the threadgroup
  uint threads;       // in the threadgroup
  uint number;        // the team's index in its threadgroup
  uint member;
  uint size;
};

struct TeamSums {
  real of[MOST_SUMS];
};

// Sums the blocks `first`, `first + stride` and so on, up to `end`. Each block is four numbers.
INLINE real sum_quads(threadgroup const real* values, uint first, uint stride, uint end) {
  Wide<real, 4> total = ((threadgroup const Wide<real, 4>*)values)[first];
  for (uint distance = stride; distance < end; distance += stride) {
    if (end % stride != 0 && first + distance >= end) continue;
    const Wide<real, 4> next = ((threadgroup const Wide<real, 4>*)values)[first + distance];
    UNROLL
    for (uint i = 0; i < 4; ++i) total.part[i] += next.part[i];
  }
  return (total.part[0] + total.part[1]) + (total.part[2] + total.part[3]);
}

// Replaces the first `used` numbers with their sums over the team. Every thread of the threadgroup
// must call this. `memory` must have room for four numbers per thread. No barrier is needed before
// the next call.
INLINE void sum_over_team(thread TeamSums& sums, uint used, SummingTeam team,
                          threadgroup real* memory) {
  if (LAYOUT == SOLO || team.size == 1) return;
  // A few members each sum one part of the values, and then every member sums those parts.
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

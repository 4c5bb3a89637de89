// Reductions over a team of threads. They go through threadgroup memory in a fixed order, so they
// are deterministic and do not need SIMD-group functions.
#pragma once

#include "pack.h"

// A team is `size` threads that are `stride` apart in their threadgroup. `size` is a power of two.
struct Team {
  uint thread_index;  // in the threadgroup
  uint member;        // this thread's number in the team
  uint size;
  uint stride;
};

struct Sums {
  real first;
  real second;
};

INLINE Sums combine(Sums a, Sums b) { return Sums{a.first + b.first, a.second + b.second}; }

// A tree reduction with `combine`. Every thread of the threadgroup must call it, and each gets its
// own team's result. `memory` must have room for one T per thread.
template <typename T>
INLINE T reduce(T value, Team team, threadgroup real* memory) {
  if (LAYOUT == SOLO || team.size == 1) return value;
  threadgroup T* slots = (threadgroup T*)memory;
  slots[team.thread_index] = value;
  threadgroup_barrier(mem_flags::mem_threadgroup);
  for (uint distance = team.size / 2; distance != 0; distance /= 2) {
    if (team.member < distance) {
      const T other = slots[team.thread_index + distance * team.stride];
      value = combine(value, other);
      slots[team.thread_index] = value;
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
  }
  value = slots[team.thread_index - team.member * team.stride];
  threadgroup_barrier(mem_flags::mem_threadgroup);
  return value;
}

// A compensated sum tracks its own rounding error, so it stays accurate for any number of terms.
struct CompensatedSum {
  real sum;
  real error;
};

INLINE void add(thread CompensatedSum& total, real value) {
  const real sum = total.sum + value;
  const real taken = sum - total.sum;
  total.error += (total.sum - (sum - taken)) + (value - taken);
  total.sum = sum;
}

INLINE real value_of(CompensatedSum total) {
  return isfinite(total.sum) ? total.sum + total.error : total.sum;
}

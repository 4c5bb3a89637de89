// Reductions over a team of threads. They go through threadgroup memory in a fixed order, so
// they repeat to the bit and need nothing of a device's SIMD groups.
#pragma once

#include "pack.h"

// `size` threads, a power of two, that are `stride` apart in their threadgroup.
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

// Every thread of the threadgroup must call this, and gets its own team's result. `memory` holds
// one T per thread.
template <typename T>
INLINE T reduce(T value, Team team, threadgroup real* memory) {
  if (LAYOUT == SOLO || team.size == 1) return value;
  threadgroup T* slots = (threadgroup T*)memory;
  slots[team.thread_index] = value;
  threadgroup_barrier(mem_flags::mem_threadgroup);
  for (uint gap = team.size / 2; gap != 0; gap /= 2) {
    if (team.member < gap) {
      const T other = slots[team.thread_index + gap * team.stride];
      value = combine(value, other);
      slots[team.thread_index] = value;
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
  }
  value = slots[team.thread_index - team.member * team.stride];
  threadgroup_barrier(mem_flags::mem_threadgroup);
  return value;
}

// A compensated sum: it carries its rounding error along, so it may have any number of terms.
struct Total {
  real sum;
  real error;
};

INLINE void add(thread Total& total, real value) {
  const real sum = total.sum + value;
  const real taken = sum - total.sum;
  total.error += (total.sum - (sum - taken)) + (value - taken);
  total.sum = sum;
}

INLINE real value_of(Total total) {
  return isfinite(total.sum) ? total.sum + total.error : total.sum;
}

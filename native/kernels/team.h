// Reductions over a team of threads. They go through threadgroup memory in a fixed order, so
// they repeat to the bit and need nothing of a device's SIMD groups.
#pragma once

#include "pack.h"

// `size` threads, a power of two, that are `stride` apart in their threadgroup.
struct Team {
  uint index;  // of this thread in the threadgroup
  uint member;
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
  slots[team.index] = value;
  threadgroup_barrier(mem_flags::mem_threadgroup);
  for (uint gap = team.size / 2; gap != 0; gap /= 2) {
    if (team.member < gap) {
      const T other = slots[team.index + gap * team.stride];
      value = combine(value, other);
      slots[team.index] = value;
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
  }
  value = slots[team.index - team.member * team.stride];
  threadgroup_barrier(mem_flags::mem_threadgroup);
  return value;
}

// A sum that carries its rounding error along, for chains of any length.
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

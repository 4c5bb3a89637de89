// A reduction across the threadgroups of one launch. The threadgroups that take part are a cluster.
//
// Each threadgroup writes its partial results to an exchange buffer in device memory, and then
// spins until it can read those of the whole cluster. The previous launch sets every bit of the
// buffer to 1. A word therefore shows by itself whether it has been written, and no fence is
// needed.
//
// The reduction cannot deadlock, however few threadgroups run at once. A threadgroup that reaches
// the spin limit computes the missing results itself, bit for bit the same, and writes them.
#pragma once

#include "storage.h"
#include "team.h"
#include "tiling.h"

// How many times a thread rereads an unwritten entry. That takes about 0.1 ms, and the other
// threadgroups normally write within a tenth of that time.
#define SPIN_LIMIT 256

// A Word is an integer of the size of `real`. One with every bit set has not been written yet.
template <uint Bytes>
struct WordOfSize {
  typedef uint Type;
};

template <>
struct WordOfSize<8> {
  typedef ulong Type;
};

typedef WordOfSize<sizeof(real)>::Type Word;

// A struct of `real`s, as the exchange buffer stores it.
template <typename T>
using Entry = Wide<Word, sizeof(T) / sizeof(real)>;

// A cluster's exchange buffer. If the cluster is a single threadgroup, the buffer is `own`, in
// threadgroup memory, and the caller must put a barrier between writing and reading.
template <typename T>
struct Exchange {
  device Entry<T>* shared;
  threadgroup Entry<T>* own;
  bool is_shared;
};

template <typename T>
INLINE void write_entry(Exchange<T> exchange, uint index, T value) {
  Entry<T> entry;
  UNROLL
  for (uint i = 0; i < sizeof(T) / sizeof(real); ++i) {
    // A NaN could have every bit set and look unwritten, so all NaNs are stored as the standard
    // one.
    const real number = ((thread const real*)&value)[i];
    entry.part[i] = as_type<Word>(number == number ? number : real(NAN));
  }
  if (!exchange.is_shared) {
    exchange.own[index] = entry;
    return;
  }
#ifdef JAXMPS_COHERENT_ACCESS
  compat::store_coherently(exchange.shared + index, entry);
#else
  for (uint i = 0; i < sizeof(T) / sizeof(real); ++i)
    ((volatile device Word*)(exchange.shared + index))[i] = entry.part[i];
#endif
}

template <typename T>
INLINE Entry<T> read_entry(Exchange<T> exchange, uint index) {
  if (!exchange.is_shared) return exchange.own[index];
#ifdef JAXMPS_COHERENT_ACCESS
  return compat::load_coherently(exchange.shared + index);
#else
  Entry<T> entry;
  for (uint i = 0; i < sizeof(T) / sizeof(real); ++i)
    entry.part[i] = ((volatile device const Word*)(exchange.shared + index))[i];
  return entry;
#endif
}

template <typename T>
INLINE bool is_unwritten(Entry<T> entry) {
  Word largest = 0;
  UNROLL
  for (uint i = 0; i < sizeof(T) / sizeof(real); ++i) largest = max(largest, entry.part[i]);
  return largest == ~Word(0);
}

template <typename T>
INLINE T value_in(Entry<T> entry) {
  T value;
  UNROLL
  for (uint i = 0; i < sizeof(T) / sizeof(real); ++i)
    ((thread real*)&value)[i] = as_type<real>(entry.part[i]);
  return value;
}

// A thread beyond the last team gets a member number of `size` or more. It takes part in the
// barriers and does nothing else.
INLINE Team team_of(constant ReductionShape& reduction, uint thread_index) {
  return Team{thread_index, thread_index / reduction.teams, reduction.team_size, reduction.teams};
}

// Loops over the outputs of this thread's team. Every thread runs every iteration so that it
// reaches the barriers, so `output` may be out of range.
#define EACH_TURN_OF_TEAM(output, outputs, reduction, team)                          \
  KEEP_ROLLED                                                                        \
  for (uint done_ = 0, output = (team).thread_index - (team).member * (team).stride; \
       done_ < (outputs); done_ += (reduction).teams, output += (reduction).teams)

struct SpinState {
  uint spin_limit;  // how many rereads are left
  uint missing;     // 1 + the index of an entry that was still unwritten at the limit, or else 0
};

// Waits for one output's entries, and merges them in a fixed order. Every thread must call this,
// because it contains the barriers of `reduce`.
template <typename T>
INLINE T collect(Exchange<T> exchange, constant ReductionShape& reduction, uint output,
                 uint outputs, Team team, thread SpinState& spin, threadgroup real* memory) {
  const uint depth = 16 * 4 / sizeof(T);
  const uint count =
      output < outputs && team.member < team.size ? reduction.rows * reduction.run : 0;
  T total = {};
  KEEP_ROLLED
  for (uint first = team.member; first < count; first += depth * team.size) {
    uint indices[depth];
    Entry<T> entries[depth];
    UNROLL
    for (uint d = 0; d < depth; ++d) {
      const uint k = min(first + d * team.size, count - 1);
      const uint row = reduction.run == 1 ? k : k / reduction.run;
      indices[d] = row * reduction.columns + (output - row) * reduction.run + k;
      entries[d] = read_entry(exchange, indices[d]);
    }
    // Spin until all of these entries are written, or the limit is reached.
    while (exchange.is_shared) {
      uint missing = 0;
      UNROLL
      for (uint d = 0; d < depth; ++d)
        missing = is_unwritten<T>(entries[d]) ? indices[d] + 1 : missing;
      if (missing == 0) break;
      if (spin.spin_limit == 0) {
        spin.missing = missing;
        break;
      }
      --spin.spin_limit;
      UNROLL
      for (uint d = 0; d < depth; ++d) {
        if (is_unwritten<T>(entries[d])) entries[d] = read_entry(exchange, indices[d]);
      }
    }
    UNROLL
    for (uint d = 0; d < depth; ++d) {
      if (first + d * team.size < count) total = combine(total, value_in<T>(entries[d]));
    }
  }
  return reduce(total, team, memory);
}

// An atomic maximum. Any thread can use it to pass a flag to the others before a barrier.
INLINE void threadgroup_atomic_max(threadgroup uint* word, uint value) {
#ifdef JAXMPS_THREADGROUP_ATOMIC_MAX
  compat::threadgroup_atomic_max(word, value);
#else
  metal::atomic_fetch_max_explicit((threadgroup metal::atomic_uint*)word, value,
                                   metal::memory_order_relaxed);
#endif
}

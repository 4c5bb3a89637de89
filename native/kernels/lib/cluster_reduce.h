// Threadgroups of one launch exchange partial results on a exchange buffer in device memory, which
// the launch before has made blank. Each word says by itself whether it has come, so no fence is
// needed.
//
// Nothing here can hang, however few threadgroups run at once: waiting is limited. A threadgroup
// whose spin limit ends works out the missing results itself, to the same bits, and posts them.
#pragma once

#include "storage.h"
#include "team.h"
#include "tiling.h"

// How often a thread looks again. That is about 0.1 ms, and a partner is due within a tenth of it.
#define SPIN_LIMIT 256

// Has a real's size, and with all bits set it is blank.
template <uint Bytes>
struct WordOfSize {
  typedef uint Type;
};

template <>
struct WordOfSize<8> {
  typedef ulong Type;
};

typedef WordOfSize<sizeof(real)>::Type Word;

// A struct of `real`s, as it stands on a exchange buffer.
template <typename T>
using Entry = Wide<Word, sizeof(T) / sizeof(real)>;

// For a cluster of one, the exchange buffer is in threadgroup memory, and a barrier follows the
// posting.
template <typename T>
struct Exchange {
  device Entry<T>* shared;
  threadgroup Entry<T>* own;
  bool is_shared;
};

template <typename T>
INLINE void post(Exchange<T> exchange, uint index, T value) {
  Entry<T> entry;
  UNROLL
  for (uint i = 0; i < sizeof(T) / sizeof(real); ++i) {
    // Some NaN could look blank.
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
INLINE Entry<T> look(Exchange<T> exchange, uint index) {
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
INLINE bool is_blank(Entry<T> entry) {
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

// Threads beyond the last team are members beyond its size: they only keep up with the barriers.
INLINE Team team_of(constant ReductionShape& reduction, uint thread_index) {
  return Team{thread_index, thread_index / reduction.teams, reduction.team_size, reduction.teams};
}

// Every thread makes every round of this loop, so its `output` may lie beyond the last.
#define EACH_TURN_OF_TEAM(output, outputs, reduction, team)                          \
  KEEP_ROLLED                                                                        \
  for (uint done_ = 0, output = (team).thread_index - (team).member * (team).stride; \
       done_ < (outputs); done_ += (reduction).teams, output += (reduction).teams)

struct Waiting {
  uint spin_limit;
  uint missing;  // 1 more than an entry that did not come, or else 0
};

// An output's entries, merged in a fixed order. It has the barriers of `reduce`.
template <typename T>
INLINE T collect(Exchange<T> exchange, constant ReductionShape& reduction, uint output,
                 uint outputs, Team team, thread Waiting& waiting, threadgroup real* memory) {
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
      entries[d] = look(exchange, indices[d]);
    }
    while (exchange.is_shared) {
      uint missing = 0;
      UNROLL
      for (uint d = 0; d < depth; ++d) missing = is_blank<T>(entries[d]) ? indices[d] + 1 : missing;
      if (missing == 0) break;
      if (waiting.spin_limit == 0) {
        waiting.missing = missing;
        break;
      }
      --waiting.spin_limit;
      UNROLL
      for (uint d = 0; d < depth; ++d) {
        if (is_blank<T>(entries[d])) entries[d] = look(exchange, indices[d]);
      }
    }
    UNROLL
    for (uint d = 0; d < depth; ++d) {
      if (first + d * team.size < count) total = combine(total, value_in<T>(entries[d]));
    }
  }
  return reduce(total, team, memory);
}

// An atomic maximum, by which any thread can tell the others something before a barrier.
INLINE void raise_to(threadgroup uint* word, uint value) {
#ifdef JAXMPS_RAISES
  compat::raise_to(word, value);
#else
  metal::atomic_fetch_max_explicit((threadgroup metal::atomic_uint*)word, value,
                                   metal::memory_order_relaxed);
#endif
}

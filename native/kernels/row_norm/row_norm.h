// Parameters and helpers for the forward and backward passes of layer norm and RMS norm.
//
// y = activation(x_hat * gamma + beta), where x_hat = (x - mean) * rstd and rstd = 1 /
// sqrt(variance + epsilon). RMS norm takes the mean to be 0.
//
// A team holds a row in its registers, with a few packs in each thread. A thread keeps the same
// columns from row to row, so it also keeps its part of gamma and of the parameters' gradients.
#pragma once

#include "../lib/activation.h"
#include "../lib/broadcast.h"
#include "../lib/prefetch.h"
#include "../lib/team_sums.h"
#include "branch.h"

// The most packs that a thread holds. The limit is a GPU's registers, or a CPU's stack.
#define MOST_PACKS (LAYOUT == SOLO && sizeof(real) == 4 ? 8 : 4)

// What a launch does:
//   kWhole      the whole pass, for rows that fit in a team's registers
//   kMeasure    for longer rows, which are cut into tiles: write each tile's partial sums
//   kApply      for the same rows, in a later launch: write the results
//   kEndToEnd   the whole pass, for short rows on a CPU (end_to_end.h)
enum Stage : uint { kWhole, kMeasure, kApply, kEndToEnd };

struct RowOptions {
  uint stage;
  uint packs;  // how many packs a thread holds
  uint team_size;
  uint exact;    // every pack of every thread lies within the row
  uint centred;  // 1 for layer norm, and 0 for RMS norm
  uint x_dtype;
  BranchOptions branch;
  uint total_dtype;  // of the total and of its cotangent; kAbsent if there is none
  uint y_dtype;      // also the dtype of dy
  uint mask_dtype;
  uint mask_broadcast;
  uint has_gamma;
  uint has_beta;
  uint has_epsilon;  // forward: epsilon is in a buffer, and not among the parameters
  uint activation;
  uint saves;       // forward: write the statistics
  uint x_gradient;  // backward: which gradients to write
  uint gamma_gradient;
  uint beta_gradient;
  uint pooled;  // backward: a threadgroup's teams add their partial results together
};

// The teams that work on one tile are numbered across the whole grid. Team t takes the rows
//   t / period * team_pitch + t % period + step * step_pitch
// which all use the same row of gamma and beta.
struct RowWalk {
  ulong rows;
  ulong team_pitch;
  ulong step_pitch;
  ulong ahead;  // how many elements ahead to prefetch; 0 for none
  uint length;
  uint period;  // gamma and beta have this many rows, which repeat
  uint teams;
  uint threadgroup_teams;
  uint tiles;
  uint steps;
  uint pack_elements;
  uint reversed;  // start at the end of the array, which the previous launch left in the cache
  uint streams;   // a CPU's stores bypass the cache
};

struct RowShared {
  uint x;
  uint branch;
  uint branch_bias;
  uint branch_scale;
  uint branch_mask;
  uint mask;
  uint gamma;
  uint beta;
  uint dy;
  uint dtotal;
  uint means;
  uint rstds;
  uint counts;
  uint epsilon;
};

struct RowParams {
  RowOptions options;
  RowWalk walk;
  Broadcast mask;
  Broadcast branch_mask;
  real epsilon;
  real negative_slope;
  RowShared shared;
};

struct RowPlace {
  SummingTeam team;
  uint item;
  uint tile;
  uint slice;   // which of the tile's threadgroups this is
  uint number;  // the team's index among all the teams of its tile
  ulong first_row;
};

// The row that a team has at one step. After the last row, a team still takes part in the barriers.
struct Row {
  ulong index;  // 0 if the row does not exist
  bool exists;
};

#ifdef FIXED_OPTIONS
#define EACH_PACK(k, o) \
  UNROLL                \
  for (uint k = 0; k < (o).packs; ++k)
#else
#define EACH_PACK(k, o) \
  KEEP_ROLLED           \
  for (uint k = 0; k < (o).packs; ++k)
#endif

INLINE RowPlace place_of(constant RowWalk& walk, RowOptions o, uint3 threadgroup_position,
                         uint thread_index) {
  RowPlace at;
  const uint size = LAYOUT == SOLO ? 1 : o.team_size;
  at.team = SummingTeam{thread_index, size * walk.threadgroup_teams, thread_index / size,
                        thread_index % size, size};
  at.item = threadgroup_position.y;
  at.slice = o.stage == kWhole ? threadgroup_position.x : threadgroup_position.x / walk.tiles;
  at.tile = o.stage == kWhole ? 0 : threadgroup_position.x - at.slice * walk.tiles;
  at.number = at.slice * walk.threadgroup_teams + at.team.number;
  const uint cycle = walk.period == 1 ? at.number : at.number / walk.period;
  at.first_row = cycle * walk.team_pitch + (at.number - cycle * walk.period);
  if (at.number >= walk.teams) at.first_row = walk.rows;
  return at;
}

INLINE Row row_at(constant RowWalk& walk, thread const RowPlace& at, uint step) {
  const ulong index =
      at.first_row + (walk.reversed != 0 ? walk.steps - 1 - step : step) * walk.step_pitch;
  return Row{index < walk.rows ? index : 0, index < walk.rows};
}

INLINE uint pack_elements(constant RowWalk& walk) {
  return LAYOUT == SOLO ? walk.pack_elements : PACK_SIZE;
}

// Returns the first column of the team's k-th packs.
INLINE uint first_column(constant RowWalk& walk, RowOptions o, thread const RowPlace& at, uint k) {
  return (at.tile * o.packs + k) * at.team.size * pack_elements(walk);
}

// Returns the span of this thread's k-th pack of a row. Its offset is within the array even if the
// span is empty.
INLINE Span span_at(constant RowWalk& walk, RowOptions o, thread const RowPlace& at, Row row,
                    uint k) {
  const uint stride = LAYOUT == STRIDED ? at.team.size : 1;
  uint column = first_column(walk, o, at, k) + at.team.member * (LAYOUT == ALIGNED ? PACK_SIZE : 1);
  uint count = pack_elements(walk);
  if (o.exact == 0 && column >= walk.length) {
    column = count = 0;
  } else if (o.exact == 0 && LAYOUT != ALIGNED) {
    count = min(count, (walk.length - column + stride - 1) / stride);
  }
  return Span{row.index * walk.length + column, row.exists ? count : 0, stride, 0,
              walk.streams != 0};
}

// A GPU would leave the memory idle while it waits at barriers, so it prefetches a later row.
INLINE void prefetch_row(Source from, constant RowWalk& walk, RowOptions o,
                         thread const RowPlace& at, Row row) {
#ifdef JAXMPS_PREFETCHES
  const ulong start = row.index * walk.length + (walk.reversed != 0 ? -walk.ahead : walk.ahead);
  if (walk.ahead == 0 || !row.exists || start >= walk.rows * walk.length) return;
  EACH_PACK (k, o) {
    const uint column = first_column(walk, o, at, k) + at.team.member * PACK_SIZE;
    if (o.exact != 0 || column < walk.length)
      compat::prefetch(from.data + (start + column) * bytes_of(from.dtype));
  }
#else
  (void)from, (void)walk, (void)o, (void)at, (void)row;
#endif
}

// Points a CPU's prefetcher at a later row. The loops over the current row do the prefetching.
INLINE void aim_prefetcher(thread Prefetcher& next, uint dtype, constant RowWalk& walk,
                           RowOptions o, thread const RowPlace& at, Row row) {
  const ulong first = row.index * walk.length + first_column(walk, o, at, 0);
  next.fetched = (first + walk.ahead) * bytes_of(dtype);
}

// One thread's packs of a row.
struct Held {
  Pack pack[MOST_PACKS];
};

// A GPU loads the whole row here, before it computes on any of it. A CPU does nothing here: it gets
// each pack from `preloaded` when it needs it, without a copy where possible.
INLINE void preload_row(thread Held& held, Source from, constant RowWalk& walk, RowOptions o,
                        thread const RowPlace& at, Row row) {
  if (LAYOUT == SOLO) return;
  EACH_PACK (k, o) load(held.pack[k], from, span_at(walk, o, at, row, k));
  prefetch_row(from, walk, o, at, row);
}

INLINE thread const Pack& preloaded(thread Pack& held, Source from, Span span) {
#if LAYOUT == SOLO
  return borrow(held, from, span);
#else
  (void)from, (void)span;
  return held;
#endif
}

// Loads this thread's k-th pack of gamma or beta. If it is not `given`, uses `otherwise`.
INLINE void load_parameter(thread Pack& pack, bool given, real otherwise, device const real* values,
                           uint item, constant RowWalk& walk, RowOptions o,
                           thread const RowPlace& at, uint k) {
  const Row row = {ulong(item) * walk.period + (walk.period == 1 ? 0 : at.number % walk.period),
                   true};
  const Span span = span_at(walk, o, at, row, k);
  if (given) {
    load(pack, source(values), span);
  } else {
    fill(pack, span, otherwise);
  }
}

INLINE BranchArrays branch_arrays(constant RowParams& p, RowOptions o, uint item,
                                  device const uchar* values, device const real* bias,
                                  device const real* scale, device const uchar* mask) {
  const ulong size = p.walk.rows * p.walk.length,
              parameter_size = ulong(p.walk.period) * p.walk.length;
  return BranchArrays{source(values, o.branch.dtype, ITEM_IN(p, branch, item) * size),
                      source(mask, kBool, ITEM_IN(p, branch_mask, item) * p.branch_mask.size),
                      bias + ITEM_IN(p, branch_bias, item) * parameter_size,
                      scale + ITEM_IN(p, branch_scale, item) * parameter_size};
}

// One thread's packs of a branch. A CPU has one at a time.
struct HeldBranch {
  BranchPacks packs[LAYOUT == SOLO ? 1 : MOST_PACKS];
};

// Like `preload_row`, for a branch.
INLINE void preload_branch(thread HeldBranch& held, BranchArrays from, bool needs_values,
                           constant RowParams& p, RowOptions o, thread const RowPlace& at,
                           Row row) {
  if (LAYOUT == SOLO) return;
  EACH_PACK (k, o) {
    load_branch(held.packs[k], from, needs_values, p.branch_mask, o.branch,
                span_at(p.walk, o, at, row, k));
  }
  if (needs_values) prefetch_row(from.values, p.walk, o, at, row);
  if (o.branch.has_mask != 0 && o.branch.mask_broadcast == kFull)
    prefetch_row(from.mask, p.walk, o, at, row);
}

// Returns the k-th packs of the branch. The bias and the scale come from the cache for every row,
// since a GPU has no registers left to keep them in.
INLINE thread BranchPacks& preloaded_branch(thread HeldBranch& held, BranchArrays from,
                                            bool needs_values, constant RowParams& p, RowOptions o,
                                            thread const RowPlace& at, Row row, uint k) {
  thread BranchPacks& branch = held.packs[LAYOUT == SOLO ? 0 : k];
  if (LAYOUT == SOLO) {
    Span span = span_at(p.walk, o, at, row, k);
    span.ahead = p.walk.ahead;
    load_branch(branch, from, needs_values, p.branch_mask, o.branch, span);
  }
  if (o.branch.has_bias != 0) load_parameter(branch.bias, true, 0, from.bias, 0, p.walk, o, at, k);
  if (o.branch.has_scale != 0)
    load_parameter(branch.scale, true, 1, from.scale, 0, p.walk, o, at, k);
  return branch;
}

struct RowStatistics {
  real mean;
  real rstd;
};

// The forward and backward passes both use these two functions, so they round alike and agree on
// the sign of a ReLU's argument.
INLINE real standardised(real x, RowStatistics s) { return (x - s.mean) * s.rstd; }

INLINE real preactivation(real x_hat, real gamma, real beta) { return fma(x_hat, gamma, beta); }

// The forward pass of batch, instance and group norm. norm.h has the formula.
//
// In general it takes three launches:
//   norm_measure   writes the partial moments of each slice
//   norm_finish    merges them into means and variances
//   norm_apply     writes y; inference needs only this launch
// If one team can cover a whole plane, norm_plane does all of this in one launch. norm_tiles.metal
// has another single-launch version, for GPUs with large threadgroup memory.
#include "../lib/moments.h"
#include "apply.h"
#include "remeasure.h"
#include "shift.h"

// Returns the moments of this thread's elements in a planar walk. It measures one pack at a time,
// and the pivot is the thread's first unmasked element.
INLINE Moments measure_plane(constant NormParams& p, NormOptions o, NormInputs in,
                             thread const Place& at) {
  const uint depth = DEPTH(4);
  const bool masked = o.mask_dtype != kAbsent;
  Moments total = {0, 0, 0, 0};
  real pivot = 0;
  Pack xs[depth];
  LOAD_AHEAD (turn, 0, at.steps, 1, depth) {
    const Span span = span_at(p.walk, at, turn.index);
    thread Pack& x = xs[turn.slot];
    if (turn.loads) {
      if (LAYOUT != SOLO || masked) load(x, in.x, span);
      continue;
    }
    if (span.count == 0) continue;
    Moments next;
    if (masked) {
      Pack valid;
      load(valid, in.mask, o.mask_broadcast, p.mask, span);
      if (total.count == 0)
        EACH_ELEMENT (i, span) pivot = valid.element[i] != 0 ? x.element[i] : pivot;
      EACH_ELEMENT (i, span) x.element[i] = times(valid.element[i], x.element[i] - pivot);
      next.count = sum_elements(valid, span);
      next.offset = sum_elements(x, span) / max(next.count, real(1));
      EACH_ELEMENT (i, span) x.element[i] = times(valid.element[i], x.element[i] - next.offset);
      EACH_ELEMENT (i, span) x.element[i] *= x.element[i];
    } else {
      thread const Pack& given = borrow_step(x, in.x, span);
      Prefetcher prefetcher = prefetcher_for_step(in.x, span);
      if (turn.index == 0) pivot = given.element[0];
      EACH_ELEMENT_FETCHING (i, span, prefetcher) x.element[i] = given.element[i] - pivot;
      next.count = LAYOUT == ALIGNED ? PACK_SIZE : span.count;
      next.offset = sum_elements(x, span) * fast::divide(real(1), next.count);
      EACH_ELEMENT (i, span)
        x.element[i] = (x.element[i] - next.offset) * (x.element[i] - next.offset);
    }
    next.squares = sum_elements(x, span);
    next.pivot = pivot;
    total = combine(total, next);
  }
  return total;
}

struct ColumnMoments {
  Pack count;
  Pack pivot;
  Pack offset;
  Pack squares;
};

// One step of Welford's algorithm for column `i`. `weight` is 1 over the new count.
INLINE void welford(thread ColumnMoments& m, ulong i, real value, real weight) {
  const real delta = value - m.offset.element[i];
  m.offset.element[i] = fma(delta, weight, m.offset.element[i]);
  m.squares.element[i] = fma(delta, value - m.offset.element[i], m.squares.element[i]);
}

// Computes the moments of each of this thread's columns. The pivot is the column's first unmasked
// element.
INLINE void measure_columns(thread ColumnMoments& m, constant NormParams& p, NormOptions o,
                            NormInputs in, thread const Place& at) {
  const uint depth = DEPTH(4);
  const bool masked = o.mask_dtype != kAbsent;
  thread Pack& pivot = m.pivot;
  EACH_ELEMENT (i, at.span)
    pivot.element[i] = m.count.element[i] = m.offset.element[i] = m.squares.element[i] = 0;
  // Without a mask all columns have the same count, except that the last row can be short.
  real rows = 0;
  uint last_row_count = 0;
  Pack xs[depth];
  LOAD_AHEAD (turn, 0, at.steps, 1, depth) {
    const Span span = span_at(p.walk, at, turn.index);
    thread Pack& x = xs[turn.slot];
    if (turn.loads) {
      if (LAYOUT != SOLO || masked) load(x, in.x, span);
      continue;
    }
    if (span.count == 0) continue;
    if (masked) {
      Pack valid;
      load(valid, in.mask, o.mask_broadcast, p.mask, span);
      EACH_ELEMENT (i, span) {
        const real value = times(valid.element[i], x.element[i]);
        const real before = pivot.element[i];
        pivot.element[i] = m.count.element[i] == 0 ? value : before;
        m.count.element[i] += valid.element[i];
        const real shifted = value - pivot.element[i];
        const real mean = m.offset.element[i];
        welford(m, i, valid.element[i] != 0 ? shifted : mean,
                fast::divide(real(1), max(m.count.element[i], real(1))));
      }
    } else {
      thread const Pack& given = borrow_step(x, in.x, span);
      if (turn.index == 0)
        EACH_ELEMENT (i, span) pivot.element[i] = given.element[i];
      rows += 1;
      last_row_count = span.count;
      const real weight = fast::divide(real(1), rows);
      // A short last row must not change the other columns, so it cannot use the prefetching loop.
      Prefetcher prefetcher = prefetcher_for_step(in.x, span);
      if (LAYOUT == SOLO && span.count != at.span.count) {
        EACH_ELEMENT (i, span) welford(m, i, given.element[i] - pivot.element[i], weight);
      } else {
        EACH_ELEMENT_FETCHING (i, span, prefetcher)
          welford(m, i, given.element[i] - pivot.element[i], weight);
      }
    }
  }

  if (masked) return;
  const real one_fewer = max(rows - 1, real(0));
  EACH_ELEMENT (i, at.span) m.count.element[i] = i < last_row_count ? rows : one_fewer;
}

// `memory` has one matrix for each field of Moments, with a row for each row of threads. This
// merges one column. It finds the mean first and the squares second, so that neither loop divides.
INLINE Moments merge_column(threadgroup const real* memory, uint column, uint tile_size,
                            uint matrix) {
  threadgroup const real* counts = memory;
  threadgroup const real* pivots = memory + matrix;
  threadgroup const real* offsets = memory + 2 * matrix;
  threadgroup const real* squares = memory + 3 * matrix;
  Moments total = {0, 0, 0, 0};
  for (uint i = column; i < matrix; i += tile_size) {
    total.pivot = total.count == 0 ? pivots[i] : total.pivot;
    total.count += counts[i];
    total.offset += times(counts[i], (pivots[i] - total.pivot) + offsets[i]);
  }
  total.offset /= max(total.count, real(1));
  for (uint i = column; i < matrix; i += tile_size) {
    const real delta = (pivots[i] - total.pivot) + (offsets[i] - total.offset);
    total.squares += squares[i] + times(counts[i], delta * delta);
  }
  return total;
}

// Reads x once, in any walk, and writes the partial moments of this threadgroup's slice.
kernel void norm_measure(constant NormParams& p [[buffer(0)]], device const uchar* x [[buffer(1)]],
                         device const uchar* mask [[buffer(2)]],
                         device Moments* partials [[buffer(3)]],
                         threadgroup real* memory [[threadgroup(0)]],
                         uint3 threadgroup_position [[threadgroup_position_in_grid]],
                         uint3 threadgroups [[threadgroups_per_grid]],
                         uint thread_index [[thread_index_in_threadgroup]]) {
  const NormOptions o = OPTIONS(p);
  const Place at =
      place_of(p.walk, o.planar != 0, threadgroup_position, threadgroups, thread_index);
  const NormInputs in = inputs_of(p, o, at.item, x, x, mask);
  partials += first_partial(p.walk, at);

  // In a planar walk, each team reduces its plane.
  if (at.planar) {
    const Moments total = reduce(measure_plane(p, o, in, at), team_of(p.walk, at), memory);
    if (is_team_leader(p.walk, at)) partials[at.plane] = total;
    return;
  }

  // In a column walk, each thread measures its own columns.
  ColumnMoments m;
  measure_columns(m, p, o, in, at);
  const uint tile_size = p.walk.across * p.walk.pack_elements;
  partials += ulong(at.tile) * tile_size;
  if (LAYOUT == SOLO) {
    EACH_ELEMENT (i, at.span) {
      partials[i] = Moments{m.count.element[i], m.pivot.element[i], m.offset.element[i],
                            m.squares.element[i]};
    }
    return;
  }

  // On a GPU, merge the threads that share a column, through threadgroup memory.
  const uint matrix = tile_size * p.walk.down;
  write_columns(memory, m.count, p.walk, at);
  write_columns(memory + matrix, m.pivot, p.walk, at);
  write_columns(memory + 2 * matrix, m.offset, p.walk, at);
  write_columns(memory + 3 * matrix, m.squares, p.walk, at);
  threadgroup_barrier(mem_flags::mem_threadgroup);
  for (uint c = thread_index; c < tile_columns(p.walk, at); c += p.walk.across * p.walk.down) {
    partials[c] = merge_column(memory, c, tile_size, matrix);
  }
}

struct StatisticsShared {
  uint x;
  uint mask;
};

// x and the mask are read only in the rare case that a sum of squares overflows. Their dtypes are
// therefore ordinary parameters, not options, which would each need a compilation.
struct StatisticsParams {
  Partials partials;
  Broadcast mask;
  ulong size;
  ulong inner;
  uint channels;
  uint group_size;
  uint x_dtype;
  uint mask_dtype;
  StatisticsShared shared;
};

// Merges the partial moments of each channel or group, and writes its mean, variance and count.
kernel void norm_finish(constant StatisticsParams& p [[buffer(0)]],
                        device const Moments* partials [[buffer(1)]],
                        device real* mean [[buffer(2)]], device real* variance [[buffer(3)]],
                        device uint* count [[buffer(4)]], device const uchar* x [[buffer(5)]],
                        device const uchar* mask [[buffer(6)]],
                        threadgroup real* memory [[threadgroup(0)]],
                        uint3 threadgroup_position [[threadgroup_position_in_grid]],
                        uint thread_index [[thread_index_in_threadgroup]]) {
  const uint depth = DEPTH(4);
  const Gather gather = gather_of(p.partials, threadgroup_position, thread_index);

  // Each thread accumulates its share of the partial moments.
  MomentsAccumulator accumulators[PACK_SIZE];
  EACH_OUTPUT (i, gather) accumulators[i] = MomentsAccumulator{0, 0, {0, 0}, {0, 0}};
  Moments loaded[depth][PACK_SIZE];
  LOAD_AHEAD (turn, gather.team.member, gather.count, gather.team.size, depth) {
    if (turn.loads) {
      device const Moments* first = partials + partial_index(p.partials, gather, turn.index);
      EACH_OUTPUT (i, gather) loaded[turn.slot][i] = first[ulong(i) * p.partials.columns];
    } else if (turn.index < gather.count) {
      EACH_OUTPUT (i, gather) add(accumulators[i], loaded[turn.slot][i]);
    }
  }

  // Reduce over the team, measure again if the variance overflowed, and write to every channel.
  EACH_OUTPUT (i, gather) {
    const CountedMoments total = reduce(value_of(accumulators[i]), gather.team, memory);
    const uint item = threadgroup_position.y;
    const ulong channel = (gather.output + i) * p.group_size;
    const Statistic statistic = {source(x, p.x_dtype, ITEM_IN(p, x, item) * p.size),
                                 source(mask, p.mask_dtype, ITEM_IN(p, mask, item) * p.mask.size),
                                 channel * p.inner,
                                 p.group_size * p.inner,
                                 p.channels * p.inner,
                                 p.size};
    const real stored_variance =
        checked_variance(total.moments, statistic, p.mask, gather.team, memory);
    if (gather.count == 0) return;
    const ulong first = ulong(item) * p.channels + channel;
    for (uint c = gather.team.member; c < p.group_size; c += gather.team.size) {
      mean[first + c] = mean_of(total.moments);
      variance[first + c] = stored_variance;
      count[first + c] = total.count;
    }
  }
}

struct ShiftShared {
  uint shift;
};

struct ShiftParams {
  uint channels;
  uint group_size;
  uint threads;
  ShiftShared shared;
};

// For group norm of x + shift: combines the channels' own statistics into those of their groups, as
// shift.h describes. Each thread takes one channel.
kernel void norm_shift_pool(constant ShiftParams& p [[buffer(0)]],
                            device const real* own_mean [[buffer(1)]],
                            device const real* own_variance [[buffer(2)]],
                            device const uint* own_count [[buffer(3)]],
                            device const real* shift [[buffer(4)]], device real* mean [[buffer(5)]],
                            device real* variance [[buffer(6)]], device uint* count [[buffer(7)]],
                            device real* mean_differences [[buffer(8)]],
                            uint3 threadgroup_position [[threadgroup_position_in_grid]],
                            uint thread_index [[thread_index_in_threadgroup]]) {
  const uint item = threadgroup_position.y,
             channel = threadgroup_position.x * p.threads + thread_index;
  if (channel >= p.channels) return;
  const ulong before = ulong(item) * p.channels;
  const Shifted total = pool_shifted(MeasuredArrays{own_mean + before, own_variance + before},
                                     item_channels(shift, ITEM_IN(p, shift, item), p.channels),
                                     channel, p.group_size);
  mean[before + channel] = total.mean;
  variance[before + channel] = total.variance;
  count[before + channel] = own_count[before + channel] * p.group_size;
  mean_differences[before + channel] = total.mean_difference;
}

// Writes y from given statistics, in any walk.
kernel void norm_apply(constant NormParams& p [[buffer(0)]], device const uchar* x [[buffer(1)]],
                       device const uchar* residual [[buffer(2)]],
                       device const real* mean [[buffer(3)]],
                       device const real* variance [[buffer(4)]],
                       device const real* gamma [[buffer(5)]],
                       device const real* beta [[buffer(6)]], device uchar* y [[buffer(7)]],
                       device uchar* relu_mask [[buffer(8)]],
                       uint3 threadgroup_position [[threadgroup_position_in_grid]],
                       uint3 threadgroups [[threadgroups_per_grid]],
                       uint thread_index [[thread_index_in_threadgroup]]) {
  const NormOptions o = OPTIONS(p);
  const Place at =
      place_of(p.walk, o.planar != 0, threadgroup_position, threadgroups, thread_index);
  Channels channels;
  Affine affine;
  find_channels(channels, p.walk, o, at);
  load_affine(affine, channel_arrays(p, at.item, mean, variance, gamma, beta), p.variance, channels,
              o, at);
  const NormInputs in = inputs_of(p, o, at.item, x, residual, x);
  apply<DEPTH(2)>(p, o, in.x, in, affine, y, relu_mask, at);
}

// The whole forward pass in one launch, for planes that are small enough for one team. It reads x
// twice, and the second read comes from the cache.
kernel void norm_plane(constant NormParams& p [[buffer(0)]], device const uchar* x [[buffer(1)]],
                       device const uchar* residual [[buffer(2)]],
                       device const uchar* mask [[buffer(3)]],
                       device const real* gamma [[buffer(4)]],
                       device const real* beta [[buffer(5)]], device real* mean [[buffer(6)]],
                       device real* variance [[buffer(7)]], device uint* count [[buffer(8)]],
                       device uchar* y [[buffer(9)]], device uchar* relu_mask [[buffer(10)]],
                       threadgroup real* memory [[threadgroup(0)]],
                       uint3 threadgroup_position [[threadgroup_position_in_grid]],
                       uint3 threadgroups [[threadgroups_per_grid]],
                       uint thread_index [[thread_index_in_threadgroup]]) {
  const NormOptions o = OPTIONS(p);
  Place at = place_of(p.walk, true, threadgroup_position, threadgroups, thread_index);
  const NormInputs in = inputs_of(p, o, at.item, x, residual, mask);

  // First read: measure the plane.
  const Moments total = reduce(measure_plane(p, o, in, at), team_of(p.walk, at), memory);
  real stored_variance = variance_of(total);
  if (!isfinite(stored_variance)) {
    // Any other teams in this threadgroup may skip this branch, and would miss its barriers. Planes
    // are small when there are several teams, so each thread then measures the whole plane by
    // itself.
    Team team = team_of(p.walk, at);
    if (p.walk.down != 1) team = Team{thread_index, 0, 1, 1};
    const Statistic plane = {in.x,         in.mask,    at.plane * p.walk.inner,
                             p.walk.inner, p.walk.row, p.walk.size};
    stored_variance = checked_variance(total, plane, p.mask, team, memory);
  }
  if (at.steps == 0) return;
  const ulong channel = ulong(at.item) * p.walk.planes + at.plane;
  if (at.x == 0) {
    mean[channel] = mean_of(total);
    variance[channel] = stored_variance;
    count[channel] = uint(total.count);
  }

  // Second read: write y.
  const ChannelArrays given = channel_arrays(p, at.item, mean, variance, gamma, beta);
  Affine affine;
  fill(affine.mean, at.span, mean_of(total));
  fill_scale(affine, at.span, given.gamma[at.plane], stored_variance, p.variance);
  fill(affine.beta, at.span, given.beta[at.plane]);
  start_second_pass(p.walk, at);
  apply<DEPTH(2)>(p, o, in.x, in, affine, y, relu_mask, at);
}

// Each pass of a norm in one launch that reads its arrays once. A threadgroup holds a tile, sums
// it, meets the others that have a part in its statistics, and writes from what it holds.
#define ALIGNED_ONLY

#include "../lib/tile.h"
#include "apply.h"
#include "propagate.h"
#include "remeasure.h"
#include "shift.h"

// Arrays with a number for each cell of the tile.
struct Cells {
  threadgroup real* mean;
  threadgroup real* rstd;
  threadgroup real* scale;
  threadgroup real* beta;
  threadgroup real* first;  // two sums; in the backward pass, they make way for the Feedback
  threadgroup real* second;
};

INLINE Cells cells_in(threadgroup real* memory, constant TileMemory& places) {
  threadgroup real* first = memory + places.cells;
  const uint n = places.cell_pitch;
  return Cells{first, first + n, first + 2 * n, first + 3 * n, first + 4 * n, first + 5 * n};
}

INLINE void load_affine(thread Affine& affine, Cells cells, thread const Place& at) {
  load_cells(affine.mean, cells.mean, at);
  load_cells(affine.rstd, cells.rstd, at);
  load_cells(affine.scale, cells.scale, at);
  load_cells(affine.beta, cells.beta, at);
}

INLINE uint channel_of(constant NormParams& p, thread const Tile& tile, uint c) {
  const uint number = small_quotient(tile.first_cell + c, p.tiling.channel_cells);
  return number < p.walk.planes ? number : number % p.walk.planes;
}

// The channels of a cluster, which are whole groups.
struct Band {
  uint first;
  uint channels;
  uint group_size;
  uint groups;
};

INLINE Band band_of(constant NormParams& p, Member member, uint group_size) {
  const uint most = small_quotient(p.tiling.channels.columns, p.tiling.channel_cells);
  const uint channels = min(most, p.walk.planes - member.cluster * most);
  return Band{member.cluster * most, channels, group_size, small_quotient(channels, group_size)};
}

template <typename T>
INLINE Exchange<T> exchange_of(constant NormParams& p, NormOptions o, Member member,
                               device uchar* exchange_buffer, threadgroup real* memory) {
  const ulong cluster = ulong(member.item) * p.tiling.clusters + member.cluster;
  return Exchange<T>{
      (device Entry<T>*)exchange_buffer + cluster * p.walk.slices * p.tiling.cluster_cells,
      (threadgroup Entry<T>*)(memory + p.tiling.memory.exchange),
      o.reduces_across_threadgroups != 0};
}

// Ends a round of holding, posting and collecting, with a barrier. It is the last if no entry was
// missing and the tile was this member's own. If not, `standing_for` says whose tile comes next.
INLINE bool is_settled(thread Member& standing_for, Member own, thread Waiting& waiting,
                       constant NormParams& p, NormOptions o, threadgroup uint* missing_entry) {
  if (waiting.missing != 0) raise_to(missing_entry, waiting.missing);
  threadgroup_barrier(mem_flags::mem_threadgroup);
  if (o.reduces_across_threadgroups == 0) return true;
  const uint missing = *missing_entry;
  if (missing == 0 && standing_for.number == own.number) return true;
  standing_for.number = missing == 0 ? own.number : author_of(p.tiling, missing - 1);
  waiting = Waiting{0, 0};
  threadgroup_barrier(mem_flags::mem_threadgroup);
  return false;
}

// Posts each cell's moments. A first pass finds a centre, and a second the distances from it.
INLINE void measure_tile(Exchange<Moments> exchange, Held x, Cells cells, constant NormParams& p,
                         thread const Tile& tile, threadgroup real* work) {
  thread const Place& at = tile.at;
  // A cell has fewer elements than this, so their sum cannot overflow.
  const real most = 131072;
  Pack values, centre, deltas, squares;
  fill(centre, at.span, 0);
  for (uint k = 0; k < at.steps; ++k) {
    const Span span = span_at(p.walk, at, k);
    load_step(values, x, span, k);
    EACH_ELEMENT (i, span) centre.element[i] = fma(values.element[i], 1 / most, centre.element[i]);
  }
  sum_cells(cells.mean, centre, p.tiling, p.walk, tile, work);
  EACH_CELL (c, tile, p.walk)
    cells.mean[c] *= fast::divide(most, real(max(count_in_cell(p.walk, tile, c), 1u)));
  threadgroup_barrier(mem_flags::mem_threadgroup);

  load_cells(centre, cells.mean, at);
  EACH_ELEMENT (i, at.span) deltas.element[i] = squares.element[i] = 0;
  for (uint k = 0; k < at.steps; ++k) {
    const Span span = span_at(p.walk, at, k);
    load_step(values, x, span, k);
    EACH_ELEMENT (i, span) {
      const real delta = values.element[i] - centre.element[i];
      deltas.element[i] += delta;
      squares.element[i] = fma(delta, delta, squares.element[i]);
    }
  }
  sum_cells(cells.first, deltas, p.tiling, p.walk, tile, work);
  sum_cells(cells.second, squares, p.tiling, p.walk, tile, work);
  EACH_CELL (c, tile, p.walk) {
    const real count = real(count_in_cell(p.walk, tile, c));
    const real offset = cells.first[c] / max(count, real(1));
    const real centred = cells.second[c] - cells.first[c] * offset;
    post(exchange, tile.first_entry + c,
         Moments{count, cells.mean[c], offset, isfinite(centred) ? fabs(centred) : real(NAN)});
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
}

// Puts right the variances that overflowed. They then stand as the squares of a single element.
INLINE void remeasure(threadgroup Moments* found, Band band, NormInputs in, constant NormParams& p,
                      uint thread_index, threadgroup real* work) {
  const Team team = team_of(p.tiling.statistics, thread_index);
  const ulong run = band.group_size * p.walk.inner;
  EACH_TURN_OF_TEAM (group, band.groups, p.tiling.statistics, team) {
    const bool takes_part = group < band.groups && team.member < team.size;
    Moments total = {0, 0, 0, 0};
    if (takes_part) total = found[group];
    const Statistic statistic = {in.x,
                                 in.mask,
                                 band.first * p.walk.inner + group * run,
                                 run,
                                 p.walk.planes * p.walk.inner,
                                 p.walk.size};
    const real checked = checked_variance(total, statistic, p.mask, team, work);
    if (takes_part && team.member == 0)
      found[group] = Moments{1, total.pivot, total.offset, checked};
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
}

kernel void norm_tiles(constant NormParams& p [[buffer(0)]], device const uchar* x [[buffer(1)]],
                       device const uchar* residual [[buffer(2)]],
                       device const real* gamma [[buffer(3)]],
                       device const real* beta [[buffer(4)]], device real* mean [[buffer(5)]],
                       device real* variance [[buffer(6)]], device uint* count [[buffer(7)]],
                       device uchar* y [[buffer(8)]], device uchar* relu_mask [[buffer(9)]],
                       device uchar* exchange_buffer [[buffer(10)]],
                       device const real* shift [[buffer(11)]],
                       device real* mean_differences [[buffer(12)]],
                       threadgroup real* memory [[threadgroup(0)]],
                       uint3 threadgroup_position [[threadgroup_position_in_grid]],
                       uint3 threadgroups [[threadgroups_per_grid]],
                       uint thread_index [[thread_index_in_threadgroup]]) {
  const NormOptions o = OPTIONS(p);
  constant Tiling& tiling = p.tiling;
  const Member own = member_of(tiling, p.walk, threadgroup_position, threadgroups);
  const NormInputs in = inputs_of(p, o, own.item, x, residual, x);
  const ChannelArrays given = channel_arrays(p, own.item, mean, variance, gamma, beta);
  const Held held = {(threadgroup uchar*)memory, o.x_dtype, thread_index,
                     p.walk.across * p.walk.down};
  const Cells cells = cells_in(memory, tiling.memory);
  const Exchange<Moments> exchange = exchange_of<Moments>(p, o, own, exchange_buffer, memory);
  const Band band = band_of(p, own, o.shifted != 0 ? 1 : tiling.group_size);
  threadgroup Moments* found = (threadgroup Moments*)(memory + tiling.memory.totals);
  threadgroup uint* missing_entry = (threadgroup uint*)(memory + tiling.memory.missing_entry);
  threadgroup uint* overflowed = missing_entry + 1;
  threadgroup real* work = memory + tiling.memory.work;

  Member member = own;
  Waiting waiting = {SPIN_LIMIT, 0};
  Tile tile;
  do {
    tile = tile_of(tiling, p.walk, o.planar != 0, member, thread_index);
    hold(held, in.x, p.walk, tile.at);
    if (thread_index == 0) *missing_entry = *overflowed = 0;
    EACH_CELL (c, tile, p.walk) {
      cells.scale[c] = given.gamma[channel_of(p, tile, c)];
      cells.beta[c] = given.beta[channel_of(p, tile, c)];
    }
    await_held();
    if (o.residual_dtype != kAbsent)
      prefetch_steps(in.residual.data, 8 * bytes_of(o.residual_dtype), p.walk, tile.at);
    measure_tile(exchange, held, cells, p, tile, work);

    const Team team = team_of(tiling.statistics, thread_index);
    EACH_TURN_OF_TEAM (group, band.groups, tiling.statistics, team) {
      const Moments total =
          collect(exchange, tiling.statistics, group, band.groups, team, waiting, work);
      if (team.member != 0 || group >= band.groups) continue;
      found[group] = total;
      if (has_overflowed(total)) raise_to(overflowed, 1);
    }
  } while (!is_settled(member, own, waiting, p, o, missing_entry));
  if (*overflowed != 0) remeasure(found, band, in, p, thread_index, work);

  EACH_CELL (c, tile, p.walk) {
    const uint channel = channel_of(p, tile, c);
    Shifted total;
    if (o.shifted != 0) {
      total = pool_shifted(
          (threadgroup const Moments*)found,
          item_channels(shift, ITEM_IN(p, shift, own.item), p.walk.planes) + band.first,
          channel - band.first, tiling.group_size);
    } else {
      const Measured group = measured(found, small_quotient(channel - band.first, band.group_size));
      total = Shifted{group.mean, finite_or_nan(group.variance), 0};
    }
    cells.mean[c] = total.mean;
    cells.scale[c] *= rstd_of(total.variance, p.variance);
    if (tile.at.slice != 0 || tile.first_cell + c != channel * tiling.channel_cells) continue;
    const ulong output = ulong(own.item) * p.walk.planes + channel;
    if (o.shifted != 0) mean_differences[output] = total.gap;
    mean[output] = total.mean;
    variance[output] = total.variance;
    count[output] = tiling.count;
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  Affine affine;
  load_affine(affine, cells, tile.at);
  apply<4>(p, o, held, in, affine, y, relu_mask, tile.at);
}

kernel void norm_tiles_backward(
    constant NormParams& p [[buffer(0)]], device const uchar* x [[buffer(1)]],
    device const uchar* residual [[buffer(2)]], device const uchar* dy [[buffer(3)]],
    device const uchar* relu_mask [[buffer(4)]], device const real* mean [[buffer(5)]],
    device const real* variance [[buffer(6)]], device const real* gamma [[buffer(7)]],
    device const real* beta [[buffer(8)]], device real* dgamma [[buffer(9)]],
    device real* dbeta [[buffer(10)]], device uchar* dx [[buffer(11)]],
    device uchar* dresidual [[buffer(12)]], device uchar* exchange_buffer [[buffer(13)]],
    threadgroup real* memory [[threadgroup(0)]],
    uint3 threadgroup_position [[threadgroup_position_in_grid]],
    uint3 threadgroups [[threadgroups_per_grid]],
    uint thread_index [[thread_index_in_threadgroup]]) {
  const NormOptions o = OPTIONS(p);
  constant Tiling& tiling = p.tiling;
  const Member own = member_of(tiling, p.walk, threadgroup_position, threadgroups);
  const NormInputs in = inputs_of(p, o, own.item, x, residual, x);
  const BackwardArrays arrays = arrays_of(p, o, own.item, in, dy, relu_mask, dx, dresidual);
  const ChannelArrays given = channel_arrays(p, own.item, mean, variance, gamma, beta);
  const uint threads = p.walk.across * p.walk.down;
  const Held held_x = {(threadgroup uchar*)memory, o.x_dtype, thread_index, threads};
  const Held held_dy = {(threadgroup uchar*)(memory + tiling.memory.second_held), o.y_dtype,
                        thread_index, threads};
  const Cells cells = cells_in(memory, tiling.memory);
  const Exchange<Sums> exchange = exchange_of<Sums>(p, o, own, exchange_buffer, memory);
  const Band band = band_of(p, own, tiling.group_size);
  // The gradients of the mean and the deviation, from each channel and then from each group.
  const Exchange<Sums> found = {exchange.shared,
                                (threadgroup Entry<Sums>*)(memory + tiling.memory.totals), false};
  threadgroup uint* missing_entry = (threadgroup uint*)(memory + tiling.memory.missing_entry);
  threadgroup real* work = memory + tiling.memory.work;

  Member member = own;
  Waiting waiting = {SPIN_LIMIT, 0};
  Tile tile;
  Affine affine;
  FeedbackPacks feedback;
  PackSums sums;
  NormOptions pass = o;
  pass.sums = 1;
  pass.x_gradient = pass.residual_gradient = 0;
  do {
    tile = tile_of(tiling, p.walk, o.planar != 0, member, thread_index);
    hold(held_x, in.x, p.walk, tile.at);
    hold(held_dy, arrays.dy, p.walk, tile.at);
    if (o.uses_relu_mask != 0) {
      prefetch_steps(arrays.relu_mask, 1, p.walk, tile.at);
    } else if (o.activation != kIdentity && o.residual_dtype != kAbsent) {
      prefetch_steps(in.residual.data, 8 * bytes_of(o.residual_dtype), p.walk, tile.at);
    }
    if (thread_index == 0) *missing_entry = 0;
    EACH_CELL (c, tile, p.walk) {
      const uint channel = channel_of(p, tile, c);
      const real rstd = rstd_of(given.variance[channel], p.variance);
      cells.mean[c] = given.mean[channel];
      cells.rstd[c] = rstd;
      cells.scale[c] = given.gamma[channel] * rstd;
      cells.beta[c] = given.beta[channel];
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    load_affine(affine, cells, tile.at);
    await_held();
    propagate(sums, p, pass, held_x, held_dy, arrays, affine, feedback, tile.at);
    sum_cells(cells.first, sums.plain, tiling, p.walk, tile, work);
    sum_cells(cells.second, sums.standard, tiling, p.walk, tile, work);
    EACH_CELL (c, tile, p.walk)
      post(exchange, tile.first_entry + c, Sums{cells.first[c], cells.second[c]});
    threadgroup_barrier(mem_flags::mem_threadgroup);

    const Team team = team_of(tiling.channels, thread_index);
    EACH_TURN_OF_TEAM (number, band.channels, tiling.channels, team) {
      const uint channel = band.first + min(number, band.channels - 1);
      const real scale = given.gamma[channel] * rstd_of(given.variance[channel], p.variance);
      const Sums total =
          collect(exchange, tiling.channels, number, band.channels, team, waiting, work);
      if (team.member != 0 || number >= band.channels) continue;
      post(found, number, Sums{-(scale * total.first), -(scale * total.second)});
      if (own.number != 0) continue;
      dbeta[ulong(own.item) * p.walk.planes + channel] = total.first;
      dgamma[ulong(own.item) * p.walk.planes + channel] = total.second;
    }
  } while (!is_settled(member, own, waiting, p, o, missing_entry));

  uint first_group = 0;
  if (tiling.group_size != 1) {
    first_group = band.channels;
    const Team team = team_of(tiling.groups, thread_index);
    EACH_TURN_OF_TEAM (group, band.groups, tiling.groups, team) {
      const Sums total = collect(found, tiling.groups, group, band.groups, team, waiting, work);
      if (team.member == 0 && group < band.groups) post(found, first_group + group, total);
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
  }
  EACH_CELL (c, tile, p.walk) {
    const uint group = small_quotient(channel_of(p, tile, c) - band.first, tiling.group_size);
    const Sums total = value_in<Sums>(look(found, first_group + group));
    const Feedback fed = feedback_of(total.first, total.second, cells.rstd[c], tiling.count);
    cells.first[c] = fed.offset;
    cells.second[c] = fed.root;
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  load_affine(affine, cells, tile.at);
  load_cells(feedback.offset, cells.first, tile.at);
  load_cells(feedback.root, cells.second, tile.at);
  pass = o;
  pass.sums = 0;
  propagate(sums, p, pass, held_x, held_dy, arrays, affine, feedback, tile.at);
}

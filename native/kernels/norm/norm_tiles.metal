// Batch, instance and group norm with held tiles, for GPUs with large threadgroup memory. The
// forward and the backward pass each take one launch, and read their arrays only once.
//
// A threadgroup copies a tile into threadgroup memory and sums it. It reduces those sums with the
// other threadgroups that share its statistics (cluster_reduce.h), and then writes its results from
// the copy. Masks are not supported.
#define ALIGNED_ONLY

#include "../lib/tile.h"
#include "apply.h"
#include "propagate.h"
#include "remeasure.h"
#include "shift.h"

// Arrays in threadgroup memory, each with one number for each cell of the tile.
struct Cells {
  threadgroup real* mean;
  threadgroup real* rstd;
  threadgroup real* scale;
  threadgroup real* beta;
  threadgroup real* first;  // two sums; the backward pass later keeps the Feedback here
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

// The channels that a cluster covers. They are always whole groups.
struct ClusterChannels {
  uint first;
  uint channels;
  uint group_size;
  uint groups;
};

INLINE ClusterChannels channels_of(constant NormParams& p, Member member, uint group_size) {
  const uint max_count = small_quotient(p.tiling.channels.columns, p.tiling.channel_cells);
  const uint channels = min(max_count, p.walk.planes - member.cluster * max_count);
  return ClusterChannels{member.cluster * max_count, channels, group_size,
                         small_quotient(channels, group_size)};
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

// Ends one round of copying a tile, writing its sums and reading the cluster's sums, with a
// barrier. Returns true if no entry was missing and the threadgroup holds its own tile. Otherwise
// it sets `member` to the owner of the tile for the next round: the member that is late, or finally
// itself.
INLINE bool finish_round(thread Member& member, Member own, thread SpinState& spin,
                         constant NormParams& p, NormOptions o, threadgroup uint* missing_entry) {
  if (spin.missing != 0) threadgroup_atomic_max(missing_entry, spin.missing);
  threadgroup_barrier(mem_flags::mem_threadgroup);
  if (o.reduces_across_threadgroups == 0) return true;
  const uint missing = *missing_entry;
  if (missing == 0 && member.number == own.number) return true;
  member.number = missing == 0 ? own.number : writer_of(p.tiling, missing - 1);
  spin = SpinState{0, 0};
  threadgroup_barrier(mem_flags::mem_threadgroup);
  return false;
}

// Writes each cell's moments to the exchange buffer. It reads the tile twice: first to find a rough
// mean, and then to sum the differences from that mean and their squares.
INLINE void measure_tile(Exchange<Moments> exchange, Held x, Cells cells, constant NormParams& p,
                         thread const Tile& tile, threadgroup real* work) {
  thread const Place& at = tile.at;
  // A cell has fewer elements than this. They are divided by it so that their sum cannot overflow.
  const real max_count = 131072;
  Pack values, centre, deltas, squares;
  fill(centre, at.span, 0);
  for (uint k = 0; k < at.steps; ++k) {
    const Span span = span_at(p.walk, at, k);
    load_step(values, x, span, k);
    EACH_ELEMENT (i, span)
      centre.element[i] = fma(values.element[i], 1 / max_count, centre.element[i]);
  }
  sum_cells(cells.mean, centre, p.tiling, p.walk, tile, work);
  EACH_OWN_CELL (c, tile, p.walk)
    cells.mean[c] *= fast::divide(max_count, real(max(count_in_cell(p.walk, tile, c), 1u)));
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
  EACH_OWN_CELL (c, tile, p.walk) {
    const real count = real(count_in_cell(p.walk, tile, c));
    const real offset = cells.first[c] / max(count, real(1));
    const real centred = cells.second[c] - cells.first[c] * offset;
    write_entry(
        exchange, tile.first_entry + c,
        Moments{count, cells.mean[c], offset, isfinite(centred) ? fabs(centred) : real(NAN)});
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
}

// Measures again any variances that overflowed. Every result is stored with a count of 1, so that
// `squares` is the variance.
INLINE void remeasure(threadgroup Moments* totals, ClusterChannels covered, NormInputs in,
                      constant NormParams& p, uint thread_index, threadgroup real* work) {
  const Team team = team_of(p.tiling.statistics, thread_index);
  const ulong run = covered.group_size * p.walk.inner;
  EACH_TURN_OF_TEAM (group, covered.groups, p.tiling.statistics, team) {
    const bool takes_part = group < covered.groups && team.member < team.size;
    Moments total = {0, 0, 0, 0};
    if (takes_part) total = totals[group];
    const Statistic statistic = {in.x,
                                 in.mask,
                                 covered.first * p.walk.inner + group * run,
                                 run,
                                 p.walk.planes * p.walk.inner,
                                 p.walk.size};
    const real checked = checked_variance(total, statistic, p.mask, team, work);
    if (takes_part && team.member == 0)
      totals[group] = Moments{1, total.pivot, total.offset, checked};
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
}

// The forward pass. It writes y and the statistics.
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
  const ClusterChannels covered = channels_of(p, own, o.shifted != 0 ? 1 : tiling.group_size);
  threadgroup Moments* totals = (threadgroup Moments*)(memory + tiling.memory.totals);
  threadgroup uint* missing_entry = (threadgroup uint*)(memory + tiling.memory.missing_entry);
  threadgroup uint* overflowed = missing_entry + 1;
  threadgroup real* work = memory + tiling.memory.work;

  // This loop runs once, unless another member is late and this one has to sum its tile too.
  Member member = own;
  SpinState spin = {SPIN_LIMIT, 0};
  Tile tile;
  do {
    // Copy the tile, and meanwhile load gamma and beta.
    tile = tile_of(tiling, p.walk, o.planar != 0, member, thread_index);
    hold(held, in.x, p.walk, tile.at);
    if (thread_index == 0) *missing_entry = *overflowed = 0;
    EACH_OWN_CELL (c, tile, p.walk) {
      cells.scale[c] = given.gamma[channel_of(p, tile, c)];
      cells.beta[c] = given.beta[channel_of(p, tile, c)];
    }
    await_held();
    if (o.residual_dtype != kAbsent)
      prefetch_steps(in.residual.data, 8 * bytes_of(o.residual_dtype), p.walk, tile.at);

    // Publish the tile's moments, and merge those of the whole cluster.
    measure_tile(exchange, held, cells, p, tile, work);

    const Team team = team_of(tiling.statistics, thread_index);
    EACH_TURN_OF_TEAM (group, covered.groups, tiling.statistics, team) {
      const Moments total =
          collect(exchange, tiling.statistics, group, covered.groups, team, spin, work);
      if (team.member != 0 || group >= covered.groups) continue;
      totals[group] = total;
      if (has_overflowed(total)) threadgroup_atomic_max(overflowed, 1);
    }
  } while (!finish_round(member, own, spin, p, o, missing_entry));
  if (*overflowed != 0) remeasure(totals, covered, in, p, thread_index, work);

  // Work out each cell's mean and scale. One cell of each channel writes the statistics.
  EACH_OWN_CELL (c, tile, p.walk) {
    const uint channel = channel_of(p, tile, c);
    Shifted total;
    if (o.shifted != 0) {
      total = pool_shifted(
          (threadgroup const Moments*)totals,
          item_channels(shift, ITEM_IN(p, shift, own.item), p.walk.planes) + covered.first,
          channel - covered.first, tiling.group_size);
    } else {
      const Measured group =
          measured(totals, small_quotient(channel - covered.first, covered.group_size));
      total = Shifted{group.mean, finite_or_nan(group.variance), 0};
    }
    cells.mean[c] = total.mean;
    cells.scale[c] *= rstd_of(total.variance, p.variance);
    if (tile.at.slice != 0 || tile.first_cell + c != channel * tiling.channel_cells) continue;
    const ulong output = ulong(own.item) * p.walk.planes + channel;
    if (o.shifted != 0) mean_differences[output] = total.mean_difference;
    mean[output] = total.mean;
    variance[output] = total.variance;
    count[output] = tiling.count;
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);

  // Write y from the copy of x.
  Affine affine;
  load_affine(affine, cells, tile.at);
  apply<4>(p, o, held, in, affine, y, relu_mask, tile.at);
}

// The backward pass. It writes dgamma, dbeta, dx and dresidual.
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
  const ClusterChannels covered = channels_of(p, own, tiling.group_size);
  // `totals` gets dmean and ddeviation for each channel, followed by their sums for each group.
  const Exchange<Sums> totals = {exchange.shared,
                                 (threadgroup Entry<Sums>*)(memory + tiling.memory.totals), false};
  threadgroup uint* missing_entry = (threadgroup uint*)(memory + tiling.memory.missing_entry);
  threadgroup real* work = memory + tiling.memory.work;

  Member member = own;
  SpinState spin = {SPIN_LIMIT, 0};
  Tile tile;
  Affine affine;
  FeedbackPacks feedback;
  PackSums sums;
  NormOptions read_options = o;
  read_options.sums = 1;
  read_options.x_gradient = read_options.residual_gradient = 0;

  // This loop runs once, unless another member is late and this one has to sum its tile too.
  do {
    // Copy the tiles of x and dy, and meanwhile load the statistics and parameters.
    tile = tile_of(tiling, p.walk, o.planar != 0, member, thread_index);
    hold(held_x, in.x, p.walk, tile.at);
    hold(held_dy, arrays.dy, p.walk, tile.at);
    if (o.uses_relu_mask != 0) {
      prefetch_steps(arrays.relu_mask, 1, p.walk, tile.at);
    } else if (o.activation != kIdentity && o.residual_dtype != kAbsent) {
      prefetch_steps(in.residual.data, 8 * bytes_of(o.residual_dtype), p.walk, tile.at);
    }
    if (thread_index == 0) *missing_entry = 0;
    EACH_OWN_CELL (c, tile, p.walk) {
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

    // Sum dgamma and dbeta over the tile, and publish the sums.
    propagate(sums, p, read_options, held_x, held_dy, arrays, affine, feedback, tile.at);
    sum_cells(cells.first, sums.dbeta, tiling, p.walk, tile, work);
    sum_cells(cells.second, sums.dgamma, tiling, p.walk, tile, work);
    EACH_OWN_CELL (c, tile, p.walk)
      write_entry(exchange, tile.first_entry + c, Sums{cells.first[c], cells.second[c]});
    threadgroup_barrier(mem_flags::mem_threadgroup);

    // Merge the cluster's sums for each channel. Its first member writes dgamma and dbeta.
    const Team team = team_of(tiling.channels, thread_index);
    EACH_TURN_OF_TEAM (number, covered.channels, tiling.channels, team) {
      const uint channel = covered.first + min(number, covered.channels - 1);
      const real scale = given.gamma[channel] * rstd_of(given.variance[channel], p.variance);
      const Sums total =
          collect(exchange, tiling.channels, number, covered.channels, team, spin, work);
      if (team.member != 0 || number >= covered.channels) continue;
      write_entry(totals, number, Sums{-(scale * total.first), -(scale * total.second)});
      if (own.number != 0) continue;
      dbeta[ulong(own.item) * p.walk.planes + channel] = total.first;
      dgamma[ulong(own.item) * p.walk.planes + channel] = total.second;
    }
  } while (!finish_round(member, own, spin, p, o, missing_entry));

  // Sum dmean and ddeviation over each group, and work out each cell's Feedback.
  uint first_group = 0;
  if (tiling.group_size != 1) {
    first_group = covered.channels;
    const Team team = team_of(tiling.groups, thread_index);
    EACH_TURN_OF_TEAM (group, covered.groups, tiling.groups, team) {
      const Sums total = collect(totals, tiling.groups, group, covered.groups, team, spin, work);
      if (team.member == 0 && group < covered.groups)
        write_entry(totals, first_group + group, total);
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
  }
  EACH_OWN_CELL (c, tile, p.walk) {
    const uint group = small_quotient(channel_of(p, tile, c) - covered.first, tiling.group_size);
    const Sums total = value_in<Sums>(read_entry(totals, first_group + group));
    const Feedback cell_feedback =
        feedback_of(total.first, total.second, cells.rstd[c], tiling.count);
    cells.first[c] = cell_feedback.offset;
    cells.second[c] = cell_feedback.root;
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);

  // Write dx and dresidual from the copies.
  load_affine(affine, cells, tile.at);
  load_cells(feedback.offset, cells.first, tile.at);
  load_cells(feedback.root, cells.second, tile.at);
  read_options = o;
  read_options.sums = 0;
  propagate(sums, p, read_options, held_x, held_dy, arrays, affine, feedback, tile.at);
}

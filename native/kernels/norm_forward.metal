// The forward pass of batch, instance and group norm: measure, finish, apply.
#include "moments.h"
#include "norm.h"

// This thread's moments in a planar walk, a pack at a time, relative to its first element.
INLINE Moments measure_plane(constant NormParams& p, NormOptions o, NormInputs in,
                             thread const Place& at) {
  const uint depth = DEPTH(4);
  const bool masked = o.mask_type != kAbsent;
  Moments total = {0, 0, 0, 0};
  real pivot = 0;
  for (uint k = 0; k < at.steps; k += depth) {
    Span spans[depth];
    Pack xs[depth];
    UNROLL
    for (uint d = 0; d < depth; ++d) {
      spans[d] = span_at(p.walk, at, k + d);
      load(xs[d], in.x, spans[d]);
    }
    UNROLL
    for (uint d = 0; d < depth; ++d) {
      const Span span = spans[d];
      thread Pack& x = xs[d];
      if (span.count == 0) continue;
      Moments next;
      if (masked) {
        Pack kept;
        load(kept, in.mask, o.mask_spread, p.mask, span);
        if (total.count == 0)
          EACH_LANE (i, span) pivot = kept.lane[i] != 0 ? x.lane[i] : pivot;
        EACH_LANE (i, span) x.lane[i] = times(kept.lane[i], x.lane[i] - pivot);
        next.count = sum_lanes(kept, span);
        next.offset = sum_lanes(x, span) / max(next.count, real(1));
        EACH_LANE (i, span) x.lane[i] = times(kept.lane[i], x.lane[i] - next.offset);
        EACH_LANE (i, span) x.lane[i] *= x.lane[i];
      } else {
        if (k + d == 0) pivot = x.lane[0];
        EACH_LANE (i, span) x.lane[i] -= pivot;
        next.count = LAYOUT == ALIGNED ? WIDTH : span.count;
        next.offset = sum_lanes(x, span) * fast::divide(real(1), next.count);
        EACH_LANE (i, span) x.lane[i] = (x.lane[i] - next.offset) * (x.lane[i] - next.offset);
      }
      next.squares = sum_lanes(x, span);
      next.pivot = pivot;
      total = combine(total, next);
    }
  }
  return total;
}

struct LaneMoments {
  Pack count;
  Pack pivot;
  Pack offset;
  Pack squares;
};

INLINE void welford(thread LaneMoments& m, uint i, real value, real weight) {
  const real gap = value - m.offset.lane[i];
  m.offset.lane[i] = fma(gap, weight, m.offset.lane[i]);
  m.squares.lane[i] = fma(gap, value - m.offset.lane[i], m.squares.lane[i]);
}

// The moments of each of this thread's columns, relative to the column's first element.
INLINE void measure_columns(thread LaneMoments& m, constant NormParams& p, NormOptions o,
                            NormInputs in, thread const Place& at) {
  const uint depth = DEPTH(4);
  const bool masked = o.mask_type != kAbsent;
  thread Pack& pivot = m.pivot;
  EACH_LANE (i, at.lanes)
    pivot.lane[i] = m.count.lane[i] = m.offset.lane[i] = m.squares.lane[i] = 0;
  // Without a mask all lanes have one count, except that the last row can be short.
  real rows = 0;
  uint last_row_lanes = 0;
  for (uint k = 0; k < at.steps; k += depth) {
    Span spans[depth];
    Pack xs[depth];
    UNROLL
    for (uint d = 0; d < depth; ++d) {
      spans[d] = span_at(p.walk, at, k + d);
      load(xs[d], in.x, spans[d]);
    }
    UNROLL
    for (uint d = 0; d < depth; ++d) {
      const Span span = spans[d];
      thread const Pack& x = xs[d];
      if (span.count == 0) continue;
      if (masked) {
        Pack kept;
        load(kept, in.mask, o.mask_spread, p.mask, span);
        EACH_LANE (i, span) {
          const real value = times(kept.lane[i], x.lane[i]);
          const real before = pivot.lane[i];
          pivot.lane[i] = m.count.lane[i] == 0 ? value : before;
          m.count.lane[i] += kept.lane[i];
          const real shifted = value - pivot.lane[i];
          const real mean = m.offset.lane[i];
          welford(m, i, kept.lane[i] != 0 ? shifted : mean,
                  fast::divide(real(1), max(m.count.lane[i], real(1))));
        }
      } else {
        if (k + d == 0)
          EACH_LANE (i, span) pivot.lane[i] = x.lane[i];
        rows += 1;
        last_row_lanes = span.count;
        const real weight = fast::divide(real(1), rows);
        EACH_LANE (i, span) welford(m, i, x.lane[i] - pivot.lane[i], weight);
      }
    }
  }

  if (masked) return;
  const real one_fewer = max(rows - 1, real(0));
  EACH_LANE (i, at.lanes) m.count.lane[i] = i < last_row_lanes ? rows : one_fewer;
}

INLINE void apply(constant NormParams& p, NormOptions o, NormInputs in, thread const Affine& affine,
                  device uchar* y, device uchar* gates, thread const Place& at) {
  const uint depth = DEPTH(2);
  const Sink out = sink(y, o.y_type, at.item * p.walk.size);
  const bool has_residual = o.residual_type != kAbsent;
  for (uint k = 0; k < at.steps; k += depth) {
    Span spans[depth];
    Pack xs[depth], residuals[depth];
    UNROLL
    for (uint d = 0; d < depth; ++d) {
      spans[d] = span_at(p.walk, at, k + d);
      load(xs[d], in.x, spans[d]);
      if (has_residual) load(residuals[d], in.residual, spans[d]);
    }
    UNROLL
    for (uint d = 0; d < depth; ++d) {
      const Span span = spans[d];
      Pack z;
      preactivate(z, xs[d], affine, residuals[d], has_residual, span);
      if (span.count == 0) continue;
      if (o.gated != 0) store_gates(gates + at.item * p.walk.size / 8, z, span, o.activation);
      activate(z, span, o.activation, p.leak);
      store(out, span, z);
    }
  }
}

// Merges a column of the matrices in `memory`, in two passes with no division in either loop.
INLINE Moments merge_column(threadgroup const real* memory, uint column, uint width, uint matrix) {
  threadgroup const real* counts = memory;
  threadgroup const real* pivots = memory + matrix;
  threadgroup const real* offsets = memory + 2 * matrix;
  threadgroup const real* squares = memory + 3 * matrix;
  Moments total = {0, 0, 0, 0};
  for (uint i = column; i < matrix; i += width) {
    total.pivot = total.count == 0 ? pivots[i] : total.pivot;
    total.count += counts[i];
    total.offset += times(counts[i], (pivots[i] - total.pivot) + offsets[i]);
  }
  total.offset /= max(total.count, real(1));
  for (uint i = column; i < matrix; i += width) {
    const real gap = (pivots[i] - total.pivot) + (offsets[i] - total.offset);
    total.squares += squares[i] + times(counts[i], gap * gap);
  }
  return total;
}

kernel void norm_measure(constant NormParams& p [[buffer(0)]], device const uchar* x [[buffer(1)]],
                         device const uchar* mask [[buffer(2)]],
                         device Moments* partials [[buffer(3)]],
                         threadgroup real* memory [[threadgroup(0)]],
                         uint3 group [[threadgroup_position_in_grid]],
                         uint3 groups [[threadgroups_per_grid]],
                         uint index [[thread_index_in_threadgroup]]) {
  const NormOptions o = OPTIONS(p);
  const Place at = place_of(p.walk, o.planar != 0, group, groups, index);
  const NormInputs in = inputs_of(p, o, at.item, x, x, mask);
  partials += first_partial(p.walk, at);
  if (at.planar) {
    const Moments total = reduce(measure_plane(p, o, in, at), team_of(p.walk, at), memory);
    if (leads(p.walk, at)) partials[at.channel] = total;
    return;
  }

  LaneMoments m;
  measure_columns(m, p, o, in, at);
  const uint width = p.walk.across * p.walk.lanes;
  partials += ulong(at.tile) * width;
  if (LAYOUT == SOLO) {
    EACH_LANE (i, at.lanes) {
      partials[i] = Moments{m.count.lane[i], m.pivot.lane[i], m.offset.lane[i], m.squares.lane[i]};
    }
    return;
  }
  const uint matrix = width * p.walk.down;
  post_columns(memory, m.count, p.walk, at);
  post_columns(memory + matrix, m.pivot, p.walk, at);
  post_columns(memory + 2 * matrix, m.offset, p.walk, at);
  post_columns(memory + 3 * matrix, m.squares, p.walk, at);
  threadgroup_barrier(mem_flags::mem_threadgroup);
  for (uint c = index; c < tile_columns(p.walk, at); c += p.walk.across * p.walk.down) {
    partials[c] = merge_column(memory, c, width, matrix);
  }
}

kernel void norm_finish(constant FinishParams& p [[buffer(0)]],
                        device const Moments* partials [[buffer(1)]],
                        device real* mean [[buffer(2)]], device real* variance [[buffer(3)]],
                        device uint* count [[buffer(4)]],
                        threadgroup real* memory [[threadgroup(0)]],
                        uint3 group [[threadgroup_position_in_grid]],
                        uint index [[thread_index_in_threadgroup]]) {
  const uint depth = DEPTH(4);
  const Gather gather = gather_of(p.partials, group, index);
  MomentsChain chains[WIDTH];
  EACH_OUTPUT (i, gather) chains[i] = MomentsChain{0, 0, {0, 0}, {0, 0}};
  for (uint k = gather.team.member; k < gather.count; k += depth * gather.team.size) {
    EACH_OUTPUT (i, gather) {
      device const Moments* own = partials + ulong(i) * p.partials.width;
      Moments loaded[depth];
      UNROLL
      for (uint d = 0; d < depth; ++d) {
        loaded[d] = own[partial_index(p.partials, gather, k + d * gather.team.size)];
      }
      UNROLL
      for (uint d = 0; d < depth; ++d) {
        if (k + d * gather.team.size < gather.count) add(chains[i], loaded[d]);
      }
    }
  }
  EACH_OUTPUT (i, gather) {
    const CountedMoments total = reduce(value_of(chains[i]), gather.team, memory);
    if (gather.count == 0) return;
    const ulong first = ulong(group.y) * p.channels + (gather.output + i) * p.group_size;
    for (uint c = gather.team.member; c < p.group_size; c += gather.team.size) {
      mean[first + c] = mean_of(total.moments);
      variance[first + c] = variance_of(total.moments);
      count[first + c] = total.count;
    }
  }
}

kernel void norm_apply(
    constant NormParams& p [[buffer(0)]], device const uchar* x [[buffer(1)]],
    device const uchar* residual [[buffer(2)]], device const real* mean [[buffer(3)]],
    device const real* variance [[buffer(4)]], device const real* gamma [[buffer(5)]],
    device const real* beta [[buffer(6)]], device uchar* y [[buffer(7)]],
    device uchar* gates [[buffer(8)]], uint3 group [[threadgroup_position_in_grid]],
    uint3 groups [[threadgroups_per_grid]], uint index [[thread_index_in_threadgroup]]) {
  const NormOptions o = OPTIONS(p);
  const Place at = place_of(p.walk, o.planar != 0, group, groups, index);
  Channels channels;
  Affine affine;
  find_channels(channels, p.walk, o, at);
  load_affine(affine, mean, variance, gamma, beta, p.epsilon, channels, o, at);
  apply(p, o, inputs_of(p, o, at.item, x, residual, x), affine, y, gates, at);
}

// All three steps, for when a team sees the whole of a statistic: its second read is from cache.
kernel void norm_plane(constant NormParams& p [[buffer(0)]], device const uchar* x [[buffer(1)]],
                       device const uchar* residual [[buffer(2)]],
                       device const uchar* mask [[buffer(3)]],
                       device const real* gamma [[buffer(4)]],
                       device const real* beta [[buffer(5)]], device real* mean [[buffer(6)]],
                       device real* variance [[buffer(7)]], device uint* count [[buffer(8)]],
                       device uchar* y [[buffer(9)]], device uchar* gates [[buffer(10)]],
                       threadgroup real* memory [[threadgroup(0)]],
                       uint3 group [[threadgroup_position_in_grid]],
                       uint3 groups [[threadgroups_per_grid]],
                       uint index [[thread_index_in_threadgroup]]) {
  const NormOptions o = OPTIONS(p);
  Place at = place_of(p.walk, true, group, groups, index);
  const NormInputs in = inputs_of(p, o, at.item, x, residual, mask);
  const Moments total = reduce(measure_plane(p, o, in, at), team_of(p.walk, at), memory);
  if (at.steps == 0) return;
  const ulong channel = ulong(at.item) * p.walk.channels + at.channel;
  if (at.x == 0) {
    mean[channel] = mean_of(total);
    variance[channel] = variance_of(total);
    count[channel] = uint(total.count);
  }
  Affine affine;
  fill(affine.mean, at.lanes, mean_of(total));
  fill(affine.scale, at.lanes, scale_of(gamma[channel], variance_of(total), p.epsilon));
  fill(affine.beta, at.lanes, beta[channel]);
  walk_again(p.walk, at);
  apply(p, o, in, affine, y, gates, at);
}

// The forward pass of layer norm and RMS norm, with the sum that may come before them.
#include "../lib/moments.h"
#include "../lib/partials.h"
#include "row_norm.h"

#if LAYOUT == SOLO
#include "end_to_end.h"
#endif

struct RowMoments {
  Moments moments;
  real shrunk_squares;
};

// Where a row's packs are.
struct RowView {
  thread const Pack* pack[MOST_PACKS];
};

// One item's statistics. Counts are kept only under a mask.
struct SavedRows {
  device real* means;
  device real* rstds;
  device real* counts;
};

INLINE RowStatistics statistics_of(RowMoments m, real epsilon) {
  const real share = fast::divide(real(1), max(m.moments.count, real(1)));
  real variance = m.moments.squares * share;
  if (!isfinite(variance)) variance = unshrunk_variance(m.shrunk_squares * share);
  return RowStatistics{mean_of(m.moments), rstd_of(variance, epsilon, OVERFLOW_MARK)};
}

INLINE void save(SavedRows to, ulong row, RowStatistics s, real count, RowOptions o) {
  if (o.centred != 0) to.means[row] = s.mean;
  to.rstds[row] = s.rstd;
  if (o.mask_dtype != kAbsent) to.counts[row] = count;
}

INLINE void add_squares(thread TeamSums& sums, thread const Pack& gaps, Span span) {
  const real squares = sum_products(gaps, gaps, span);
  sums.of[0] += squares;
  if (isfinite(squares)) {
    sums.of[1] += squares * SHRINK * SHRINK;
    return;
  }
  Pack shrunk;
  EACH_ELEMENT (i, span) shrunk.element[i] = gaps.element[i] * SHRINK;
  sums.of[1] += sum_products(shrunk, shrunk, span);
}

// Rounding can take a little too much from a constant row. NaN passes through.
INLINE real not_negative(real value) { return value < 0 ? real(0) : value; }

// From sums over the gaps between the elements and the pivot.
INLINE RowMoments moments_about(real pivot, real count, real sum, real squares,
                                real shrunk_squares) {
  const real offset = sum * fast::divide(real(1), max(count, real(1)));
  return RowMoments{{count, pivot, offset, not_negative(squares - offset * sum)},
                    not_negative(shrunk_squares - (offset * SHRINK) * (sum * SHRINK))};
}

// The moments of the team's tile. A rough mean comes first, and is the pivot for the rest.
INLINE RowMoments measure(thread const RowView& x, thread Upcoming& next, Source mask,
                          constant RowParams& p, RowOptions o, thread const RowPlace& at, Row row,
                          threadgroup real* memory) {
  const bool is_masked = o.mask_dtype != kAbsent;
  const uint start = first_column(p.walk, o, at, 0);
  real count = real(min(p.walk.length, first_column(p.walk, o, at, o.packs)) - start);
  real pivot = 0;
  Held kept;
  Pack gaps;
  if (o.centred != 0 || is_masked) {
    TeamSums sums = {{0, 0, 0}};
    EACH_PACK (k, o) {
      const Span span = span_at(p.walk, o, at, row, k);
      if (span.count == 0) continue;
      if (!is_masked) {
        sums.of[0] += sum_elements(*x.pack[k], span);
        continue;
      }
      load(kept.pack[k], mask, o.mask_broadcast, p.mask, span);
      EACH_ELEMENT (i, span)
        gaps.element[i] = times(kept.pack[k].element[i], x.pack[k]->element[i]);
      sums.of[0] += sum_elements(gaps, span);
      sums.of[1] += sum_elements(kept.pack[k], span);
    }
    sum_over_team(sums, is_masked ? 2 : 1, at.team, memory);
    if (is_masked) count = sums.of[1];
    if (o.centred != 0) pivot = sums.of[0] * fast::divide(real(1), max(count, real(1)));
  }

  TeamSums sums = {{0, 0, 0}};
  EACH_PACK (k, o) {
    const Span span = span_at(p.walk, o, at, row, k);
    if (span.count == 0) continue;
    EACH_ELEMENT_FETCHING (i, span, next) gaps.element[i] = x.pack[k]->element[i] - pivot;
    if (is_masked)
      EACH_ELEMENT (i, span) gaps.element[i] = times(kept.pack[k].element[i], gaps.element[i]);
    add_squares(sums, gaps, span);
    if (o.centred != 0) sums.of[2] += sum_elements(gaps, span);
  }
  sum_over_team(sums, o.centred != 0 ? 3 : 2, at.team, memory);
  if (o.centred == 0) return RowMoments{{count, 0, 0, sums.of[0]}, sums.of[1]};
  return moments_about(pivot, count, sums.of[2], sums.of[0], sums.of[1]);
}

// The norm sees the sum as it is stored.
INLINE void add_branch(thread RowView& x, thread Held& held, Source branch, Sink total,
                       constant RowWalk& walk, RowOptions o, thread const RowPlace& at, Row row) {
  Upcoming next = upcoming(branch, 1);
  aim(next, branch.dtype, walk, o, at, row);
  Held added;
  preload_row(added, branch, walk, o, at, row);
  EACH_PACK (k, o) {
    const Span span = span_at(walk, o, at, row, k);
    if (span.count == 0) continue;
    thread const Pack& other = preloaded(added.pack[k], branch, span);
    thread Pack& sum = held.pack[k];
    EACH_ELEMENT_FETCHING (i, span, next) sum.element[i] = x.pack[k]->element[i] + other.element[i];
    round_to(sum, total.dtype, span);
    store(total, span, sum);
    x.pack[k] = &sum;
  }
}

#if LAYOUT == SOLO
// What `measure` and `statistics_of` do, for all the rows of a band. `each` counts those.
INLINE void measure_band(thread Pack& means, thread Pack& rstds, thread const Pack& x, Rows rows,
                         Span each, bool centred, real epsilon) {
  const real count = real(rows.length), share = 1 / count;
  Pack pivots, gaps, sums, terms, squares, shrunk;
  if (centred) {
    sum_rows(pivots, x, rows);
    EACH_ELEMENT (r, each) pivots.element[r] *= share;
    fill_rows(gaps, pivots, rows);
    EACH_ELEMENT (i, rows.span) gaps.element[i] = x.element[i] - gaps.element[i];
    sum_rows(sums, gaps, rows);
  } else {
    fill(pivots, each, 0);
    fill(sums, each, 0);
    EACH_ELEMENT (i, rows.span) gaps.element[i] = x.element[i];
  }
  EACH_ELEMENT (i, rows.span) terms.element[i] = gaps.element[i] * gaps.element[i];
  sum_rows(squares, terms, rows);
  fill(shrunk, each, 0);
  if (!isfinite(sum_elements(squares, each))) {
    EACH_ELEMENT (i, rows.span)
      terms.element[i] = (gaps.element[i] * SHRINK) * (gaps.element[i] * SHRINK);
    sum_rows(shrunk, terms, rows);
  }
  EACH_ELEMENT (r, each) {
    const RowMoments m = moments_about(pivots.element[r], count, sums.element[r],
                                       squares.element[r], shrunk.element[r]);
    const RowStatistics s = statistics_of(m, epsilon);
    means.element[r] = s.mean;
    rstds.element[r] = s.rstd;
  }
}

OUT_OF_LINE void normalize_bands(constant RowParams& p, Band band, Source xs, Source branches,
                                 device const real* gamma, device const real* beta, Sink y,
                                 Sink total, SavedRows saved) {
  const RowOptions o = OPTIONS(p);
  Pack gammas, betas, x, added, means, rstds;
  load_band_parameter(gammas, o.has_gamma != 0, 1, gamma, ITEM_IN(p, gamma, band.item), p.walk,
                      band);
  load_band_parameter(betas, o.has_beta != 0, 0, beta, ITEM_IN(p, beta, band.item), p.walk, band);
  for (uint step = 0; step < p.walk.steps; ++step) {
    const Span each = rows_at(p.walk, band, step);
    if (each.count == 0) return;
    const Rows rows = rows_from(0, each, p.walk.length);
    const Span span = rows.span;
    load(x, xs, span);
    if (o.branch_dtype != kAbsent) {
      load(added, branches, span);
      EACH_ELEMENT (i, span) x.element[i] += added.element[i];
      round_to(x, total.dtype, span);
      store(total, span, x);
    }
    measure_band(means, rstds, x, rows, each, o.centred != 0, p.epsilon);
    if (o.saves != 0 && o.centred != 0) store(sink(saved.means), each, means);
    if (o.saves != 0) store(sink(saved.rstds), each, rstds);
    standardise(x, means, rstds, rows);
    EACH_ELEMENT (i, span)
      x.element[i] = preactivation(x.element[i], gammas.element[i], betas.element[i]);
    activate(x, span, o.activation, p.negative_slope);
    store(y, span, x);
  }
}
#endif

// `partials` has the shape (items, tiles, rows).
kernel void row_norm(constant RowParams& p [[buffer(0)]], device const uchar* x [[buffer(1)]],
                     device const uchar* branch [[buffer(2)]],
                     device const uchar* mask [[buffer(3)]], device const real* gamma [[buffer(4)]],
                     device const real* beta [[buffer(5)]], device uchar* y [[buffer(6)]],
                     device uchar* total [[buffer(7)]], device real* means [[buffer(8)]],
                     device real* rstds [[buffer(9)]], device real* counts [[buffer(10)]],
                     device RowMoments* partials [[buffer(11)]],
                     threadgroup real* memory [[threadgroup(0)]],
                     uint3 threadgroup_position [[threadgroup_position_in_grid]],
                     uint thread_index [[thread_index_in_threadgroup]]) {
  const RowOptions o = OPTIONS(p);
  const RowPlace at = place_of(p.walk, o, threadgroup_position, thread_index);
  const ulong size = p.walk.rows * p.walk.length, rows_before = at.item * p.walk.rows;
  const SavedRows saved = {means + rows_before, rstds + rows_before, counts + rows_before};
  const Source xs = source(x, o.x_dtype, ITEM_IN(p, x, at.item) * size);
  const Source branches = source(branch, o.branch_dtype, ITEM_IN(p, branch, at.item) * size);
#if LAYOUT == SOLO
  if (o.stage == kEndToEnd) {
    return normalize_bands(p, band_of(p.walk, threadgroup_position), xs, branches, gamma, beta,
                           sink(y, o.y_dtype, at.item * size),
                           sink(total, o.total_dtype, at.item * size), saved);
  }
#endif
  Upcoming next = upcoming(xs, o.stage == kWhole ? 2 : 1);
  Held gammas, betas;
  if (o.stage != kMeasure) {
    EACH_PACK (k, o) {
      load_parameter(gammas.pack[k], o.has_gamma != 0, 1, gamma, ITEM_IN(p, gamma, at.item), p.walk,
                     o, at, k);
      load_parameter(betas.pack[k], o.has_beta != 0, 0, beta, ITEM_IN(p, beta, at.item), p.walk, o,
                     at, k);
    }
  }

  KEEP_ROLLED
  for (uint step = 0; step < p.walk.steps; ++step) {
    const Row row = row_at(p.walk, at, step);
    const bool leads = row.exists && at.team.member == 0;
    aim(next, o.x_dtype, p.walk, o, at, row);
    Held held;
    preload_row(held, xs, p.walk, o, at, row);
    // Past the last row, measuring the first again takes fewer instructions than skipping it.
    const Row measured = {row.index, true};
    RowView view;
    EACH_PACK (k, o)
      view.pack[k] = &preloaded(held.pack[k], xs, span_at(p.walk, o, at, measured, k));
    if (o.branch_dtype != kAbsent) {
      add_branch(view, held, branches, sink(total, o.total_dtype, at.item * size), p.walk, o, at,
                 row);
    }

    RowStatistics s;
    if (o.stage == kApply) {
      s = RowStatistics{o.centred != 0 ? saved.means[row.index] : real(0), saved.rstds[row.index]};
    } else {
      const Source kept = source(mask, o.mask_dtype, ITEM_IN(p, mask, at.item) * p.mask.size);
      const RowMoments m = measure(view, next, kept, p, o, at, measured, memory);
      if (o.stage == kMeasure) {
        if (leads) partials[rows_before * p.walk.tiles + at.tile * p.walk.rows + row.index] = m;
        continue;
      }
      s = statistics_of(m, p.epsilon);
      if (leads && o.saves != 0) save(saved, row.index, s, m.moments.count, o);
    }

    EACH_PACK (k, o) {
      const Span span = span_at(p.walk, o, at, row, k);
      if (span.count == 0) continue;
      Pack z;
      EACH_ELEMENT_FETCHING (i, span, next) {
        z.element[i] = preactivation(standardised(view.pack[k]->element[i], s),
                                     gammas.pack[k].element[i], betas.pack[k].element[i]);
      }
      activate(z, span, o.activation, p.negative_slope);
      store(sink(y, o.y_dtype, at.item * size), span, z);
    }
  }
}

struct RowFinishParams {
  RowOptions options;
  Partials partials;
  real epsilon;
};

// Merges the tiles of long rows.
kernel void row_norm_finish(constant RowFinishParams& p [[buffer(0)]],
                            device const RowMoments* partials [[buffer(1)]],
                            device real* means [[buffer(2)]], device real* rstds [[buffer(3)]],
                            device real* counts [[buffer(4)]],
                            threadgroup real* memory [[threadgroup(0)]],
                            uint3 threadgroup_position [[threadgroup_position_in_grid]],
                            uint thread_index [[thread_index_in_threadgroup]]) {
  const RowOptions o = OPTIONS(p);
  const Gather gather = gather_of(p.partials, threadgroup_position, thread_index);
  EACH_OUTPUT (i, gather) {
    MomentsChain plain = {0, 0, {0, 0}, {0, 0}}, shrunk = plain;
    for (uint tile = gather.team.member; tile < gather.count; tile += gather.team.size) {
      const RowMoments part = partials[partial_index(p.partials, gather, tile) + i];
      const Moments m = part.moments;
      add(plain, m);
      add(shrunk, Moments{m.count, m.pivot * SHRINK, m.offset * SHRINK, part.shrunk_squares});
    }
    const Moments all = reduce(value_of(plain), gather.team, memory).moments;
    const RowMoments both = {all, reduce(value_of(shrunk), gather.team, memory).moments.squares};
    if (gather.count == 0 || gather.team.member != 0) continue;
    const ulong row = ulong(threadgroup_position.y) * p.partials.outputs + gather.output + i;
    save(SavedRows{means, rstds, counts}, row, statistics_of(both, p.epsilon), all.count, o);
  }
}

// The forward pass of layer norm and RMS norm, with an optional residual addition before it.
// row_norm.h and branch.h have the formulas.
//
// Usually one launch of row_norm does everything. Rows that are too long for a team's registers
// take three launches: row_norm measures each tile, row_norm_finish merges the tiles, and row_norm
// writes y.
#include "../lib/moments.h"
#include "../lib/partials.h"
#include "row_norm.h"

#if LAYOUT == SOLO
#include "end_to_end.h"
#endif

struct RowMoments {
  Moments moments;
  real shrunk_squares;  // `moments.squares` of the elements times SHRINK, in case it overflows
};

// Pointers to a row's packs, which a CPU may use in place in the input.
struct RowView {
  thread const Pack* pack[MOST_PACKS];
};

// One item's saved statistics. Counts are saved only if there is a mask.
struct SavedRows {
  device real* means;
  device real* rstds;
  device real* counts;
};

INLINE RowStatistics statistics_of(RowMoments m, real epsilon) {
  const real inverse_count = fast::divide(real(1), max(m.moments.count, real(1)));
  real variance = m.moments.squares * inverse_count;
  if (!isfinite(variance)) variance = unshrunk_variance(m.shrunk_squares * inverse_count);
  return RowStatistics{mean_of(m.moments), rstd_of(variance, epsilon, OVERFLOW_MARK)};
}

INLINE void save(SavedRows to, ulong row, RowStatistics s, real count, RowOptions o) {
  if (o.centred != 0) to.means[row] = s.mean;
  to.rstds[row] = s.rstd;
  if (o.mask_dtype != kAbsent) to.counts[row] = count;
}

// Adds the pack's sum of squares to `sums.of[0]`, and the same times SHRINK^2 to `sums.of[1]`.
INLINE void add_squares(thread TeamSums& sums, thread const Pack& deltas, Span span) {
  const real squares = sum_products(deltas, deltas, span);
  sums.of[0] += squares;
  if (isfinite(squares)) {
    sums.of[1] += squares * SHRINK * SHRINK;
    return;
  }
  Pack shrunk;
  EACH_ELEMENT (i, span) shrunk.element[i] = deltas.element[i] * SHRINK;
  sums.of[1] += sum_products(shrunk, shrunk, span);
}

// Rounding can make a constant row's variance slightly negative. NaN passes through.
INLINE real not_negative(real value) { return value < 0 ? real(0) : value; }

// Returns the moments, given the sum and the sum of squares of x - pivot.
INLINE RowMoments moments_about(real pivot, real count, real sum, real squares,
                                real shrunk_squares) {
  const real offset = sum * fast::divide(real(1), max(count, real(1)));
  return RowMoments{{count, pivot, offset, not_negative(squares - offset * sum)},
                    not_negative(shrunk_squares - (offset * SHRINK) * (sum * SHRINK))};
}

// Returns the moments of the team's row, or of its tile of a long row. Every thread must call this.
INLINE RowMoments measure(thread const RowView& x, thread Prefetcher& next, Source mask,
                          constant RowParams& p, RowOptions o, thread const RowPlace& at, Row row,
                          threadgroup real* memory) {
  const bool is_masked = o.mask_dtype != kAbsent;
  const uint start = first_column(p.walk, o, at, 0);
  real count = real(min(p.walk.length, first_column(p.walk, o, at, o.packs)) - start);
  real pivot = 0;
  Held valid;
  Pack deltas;

  // First reduction: find a rough mean to use as the pivot, and count the unmasked elements.
  if (o.centred != 0 || is_masked) {
    TeamSums sums = {{0, 0, 0}};
    EACH_PACK (k, o) {
      const Span span = span_at(p.walk, o, at, row, k);
      if (span.count == 0) continue;
      if (!is_masked) {
        sums.of[0] += sum_elements(*x.pack[k], span);
        continue;
      }
      load(valid.pack[k], mask, o.mask_broadcast, p.mask, span);
      EACH_ELEMENT (i, span)
        deltas.element[i] = times(valid.pack[k].element[i], x.pack[k]->element[i]);
      sums.of[0] += sum_elements(deltas, span);
      sums.of[1] += sum_elements(valid.pack[k], span);
    }
    sum_over_team(sums, is_masked ? 2 : 1, at.team, memory);
    if (is_masked) count = sums.of[1];
    if (o.centred != 0) pivot = sums.of[0] * fast::divide(real(1), max(count, real(1)));
  }

  // Second reduction: sum the differences from the pivot, and their squares.
  TeamSums sums = {{0, 0, 0}};
  EACH_PACK (k, o) {
    const Span span = span_at(p.walk, o, at, row, k);
    if (span.count == 0) continue;
    EACH_ELEMENT_FETCHING (i, span, next) deltas.element[i] = x.pack[k]->element[i] - pivot;
    if (is_masked)
      EACH_ELEMENT (i, span) deltas.element[i] = times(valid.pack[k].element[i], deltas.element[i]);
    add_squares(sums, deltas, span);
    if (o.centred != 0) sums.of[2] += sum_elements(deltas, span);
  }
  sum_over_team(sums, o.centred != 0 ? 3 : 2, at.team, memory);
  if (o.centred == 0) return RowMoments{{count, 0, 0, sums.of[0]}, sums.of[1]};
  return moments_about(pivot, count, sums.of[2], sums.of[0], sums.of[1]);
}

// Stores the total of x and the branch, and points `x` at it. The sum is first rounded to its
// dtype, so the norm sees exactly what is stored.
INLINE void add_branch(thread RowView& x, thread Held& held, BranchArrays branch, Sink total,
                       constant RowParams& p, RowOptions o, thread const RowPlace& at, Row row) {
  Prefetcher next = prefetcher_for(branch.values, 1);
  aim_prefetcher(next, o.branch.dtype, p.walk, o, at, row);
  HeldBranch added;
  preload_branch(added, branch, true, p, o, at, row);
  EACH_PACK (k, o) {
    const Span span = span_at(p.walk, o, at, row, k);
    if (span.count == 0) continue;
    // A CPU reads a plain branch in place.
    const bool is_plain = !has_parts(o.branch);
    thread BranchPacks& packs = preloaded_branch(added, branch, !is_plain, p, o, at, row, k);
    finish_branch(packs, o.branch, span);
    thread const Pack& other =
        is_plain ? preloaded(packs.values, branch.values, span) : packs.values;
    thread Pack& sum = held.pack[k];
    EACH_ELEMENT_FETCHING (i, span, next) sum.element[i] = x.pack[k]->element[i] + other.element[i];
    round_to(sum, total.dtype, span);
    store(total, span, sum);
    x.pack[k] = &sum;
  }
}

#if LAYOUT == SOLO
// Does the work of `measure` and `statistics_of` for all the rows of a band. `each` is a span with
// one element per row.
INLINE void measure_band(thread Pack& means, thread Pack& rstds, thread const Pack& x, Rows rows,
                         Span each, bool centred, real epsilon) {
  const real count = real(rows.length), inverse_count = 1 / count;
  Pack pivots, deltas, sums, terms, squares, shrunk;
  if (centred) {
    sum_rows(pivots, x, rows);
    EACH_ELEMENT (r, each) pivots.element[r] *= inverse_count;
    fill_rows(deltas, pivots, rows);
    EACH_ELEMENT (i, rows.span) deltas.element[i] = x.element[i] - deltas.element[i];
    sum_rows(sums, deltas, rows);
  } else {
    fill(pivots, each, 0);
    fill(sums, each, 0);
    EACH_ELEMENT (i, rows.span) deltas.element[i] = x.element[i];
  }
  EACH_ELEMENT (i, rows.span) terms.element[i] = deltas.element[i] * deltas.element[i];
  sum_rows(squares, terms, rows);
  fill(shrunk, each, 0);
  if (!isfinite(sum_elements(squares, each))) {
    EACH_ELEMENT (i, rows.span)
      terms.element[i] = (deltas.element[i] * SHRINK) * (deltas.element[i] * SHRINK);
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

// The whole forward pass for short rows on a CPU.
OUT_OF_LINE void normalize_bands(constant RowParams& p, Band band, Source xs, BranchArrays branches,
                                 device const real* gamma, device const real* beta, Sink y,
                                 Sink total, SavedRows saved, real epsilon) {
  const RowOptions o = OPTIONS(p);
  Pack gammas, betas, x, means, rstds;
  BranchPacks added;
  load_band_parameters(added, branches, o.branch, p.walk, band);
  load_band_parameter(gammas, o.has_gamma != 0, 1, gamma, ITEM_IN(p, gamma, band.item), p.walk,
                      band);
  load_band_parameter(betas, o.has_beta != 0, 0, beta, ITEM_IN(p, beta, band.item), p.walk, band);
  for (uint step = 0; step < p.walk.steps; ++step) {
    const Span each = rows_at(p.walk, band, step);
    if (each.count == 0) return;
    const Rows rows = rows_from(0, each, p.walk.length);
    const Span span = rows.span;
    load(x, xs, span);
    if (o.branch.dtype != kAbsent) {
      load_branch(added, branches, true, p.branch_mask, o.branch, span);
      finish_branch(added, o.branch, span);
      EACH_ELEMENT (i, span) x.element[i] += added.values.element[i];
      round_to(x, total.dtype, span);
      store(total, span, x);
    }
    measure_band(means, rstds, x, rows, each, o.centred != 0, epsilon);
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

// Each team takes one row, or one tile of a row, at each step. The kMeasure stage writes
// `partials`, which has the shape (items, tiles, rows).
kernel void row_norm(constant RowParams& p [[buffer(0)]], device const uchar* x [[buffer(1)]],
                     device const uchar* branch [[buffer(2)]],
                     device const uchar* mask [[buffer(3)]], device const real* gamma [[buffer(4)]],
                     device const real* beta [[buffer(5)]], device uchar* y [[buffer(6)]],
                     device uchar* total [[buffer(7)]], device real* means [[buffer(8)]],
                     device real* rstds [[buffer(9)]], device real* counts [[buffer(10)]],
                     device RowMoments* partials [[buffer(11)]],
                     device const real* epsilon [[buffer(12)]],
                     device const real* branch_bias [[buffer(13)]],
                     device const real* branch_scale [[buffer(14)]],
                     device const uchar* branch_mask [[buffer(15)]],
                     threadgroup real* memory [[threadgroup(0)]],
                     uint3 threadgroup_position [[threadgroup_position_in_grid]],
                     uint thread_index [[thread_index_in_threadgroup]]) {
  const RowOptions o = OPTIONS(p);
  const RowPlace at = place_of(p.walk, o, threadgroup_position, thread_index);
  const ulong size = p.walk.rows * p.walk.length, rows_before = at.item * p.walk.rows;
  const SavedRows saved = {means + rows_before, rstds + rows_before, counts + rows_before};
  const Source xs = source(x, o.x_dtype, ITEM_IN(p, x, at.item) * size);
  const BranchArrays branches =
      branch_arrays(p, o, at.item, branch, branch_bias, branch_scale, branch_mask);
  const real own_epsilon = o.has_epsilon != 0 ? epsilon[ITEM_IN(p, epsilon, at.item)] : p.epsilon;
#if LAYOUT == SOLO
  if (o.stage == kEndToEnd) {
    return normalize_bands(p, band_of(p.walk, threadgroup_position), xs, branches, gamma, beta,
                           sink(y, o.y_dtype, at.item * size),
                           sink(total, o.total_dtype, at.item * size), saved, own_epsilon);
  }
#endif

  // Load this thread's columns of gamma and beta, which are the same at every step.
  Prefetcher next = prefetcher_for(xs, o.stage == kWhole ? 2 : 1);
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
    // Load the row, and add the branch.
    const Row row = row_at(p.walk, at, step);
    const bool is_leader = row.exists && at.team.member == 0;
    aim_prefetcher(next, o.x_dtype, p.walk, o, at, row);
    Held held;
    preload_row(held, xs, p.walk, o, at, row);
    // After the last row, measuring row 0 again takes fewer instructions than skipping it.
    const Row measured = {row.index, true};
    RowView view;
    EACH_PACK (k, o)
      view.pack[k] = &preloaded(held.pack[k], xs, span_at(p.walk, o, at, measured, k));
    if (o.branch.dtype != kAbsent)
      add_branch(view, held, branches, sink(total, o.total_dtype, at.item * size), p, o, at, row);

    // Measure the row, or read the statistics that an earlier launch found.
    RowStatistics s;
    if (o.stage == kApply) {
      s = RowStatistics{o.centred != 0 ? saved.means[row.index] : real(0), saved.rstds[row.index]};
    } else {
      const Source valid = source(mask, o.mask_dtype, ITEM_IN(p, mask, at.item) * p.mask.size);
      const RowMoments m = measure(view, next, valid, p, o, at, measured, memory);
      if (o.stage == kMeasure) {
        if (is_leader) partials[rows_before * p.walk.tiles + at.tile * p.walk.rows + row.index] = m;
        continue;
      }
      s = statistics_of(m, own_epsilon);
      if (is_leader && o.saves != 0) save(saved, row.index, s, m.moments.count, o);
    }

    // Normalise, activate and store.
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
  RowShared shared;
};

// For long rows: merges the moments of each row's tiles, and writes the row's statistics.
kernel void row_norm_finish(constant RowFinishParams& p [[buffer(0)]],
                            device const RowMoments* partials [[buffer(1)]],
                            device real* means [[buffer(2)]], device real* rstds [[buffer(3)]],
                            device real* counts [[buffer(4)]],
                            device const real* epsilon [[buffer(5)]],
                            threadgroup real* memory [[threadgroup(0)]],
                            uint3 threadgroup_position [[threadgroup_position_in_grid]],
                            uint thread_index [[thread_index_in_threadgroup]]) {
  const RowOptions o = OPTIONS(p);
  const Gather gather = gather_of(p.partials, threadgroup_position, thread_index);
  const real own_epsilon =
      o.has_epsilon != 0 ? epsilon[ITEM_IN(p, epsilon, threadgroup_position.y)] : p.epsilon;
  EACH_OUTPUT (i, gather) {
    MomentsAccumulator unscaled = {0, 0, {0, 0}, {0, 0}}, shrunk = unscaled;
    for (uint tile = gather.team.member; tile < gather.count; tile += gather.team.size) {
      const RowMoments part = partials[partial_index(p.partials, gather, tile) + i];
      const Moments m = part.moments;
      add(unscaled, m);
      add(shrunk, Moments{m.count, m.pivot * SHRINK, m.offset * SHRINK, part.shrunk_squares});
    }
    const Moments all = reduce(value_of(unscaled), gather.team, memory).moments;
    const RowMoments both = {all, reduce(value_of(shrunk), gather.team, memory).moments.squares};
    if (gather.count == 0 || gather.team.member != 0) continue;
    const ulong row = ulong(threadgroup_position.y) * p.partials.outputs + gather.output + i;
    save(SavedRows{means, rstds, counts}, row, statistics_of(both, own_epsilon), all.count, o);
  }
}

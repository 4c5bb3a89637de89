// The backward pass of layer norm and RMS norm. Let g be the cotangent of the activation's
// argument, h = g * gamma, and n the number of elements that the statistics cover:
//   dx = rstd * (h - x_hat * sum(h * x_hat) / n - sum(h) / n) + dtotal
//   dgamma = the sum over rows of g * x_hat
//   dbeta = the sum over rows of g
// RMS norm has no sum(h) term, and a masked element has neither of the two sums. After a sum, x is
// the total, and branch.h takes dx further back through the branch.
//
// Usually one launch writes dx and partial results for the parameters, which sum_partials
// finishes. Rows that are too long for a team's registers first need a launch for their two sums.
#include "row_norm.h"

#if LAYOUT == SOLO
#include "end_to_end.h"
#endif

// One thread's part of the sums over rows.
struct ParameterSums {
  Held gamma;
  Held beta;
  Held branch_bias;
  Held branch_scale;
};

// Where the partial results of those sums go.
struct ParameterPartials {
  device real* gamma;
  device real* beta;
  device real* branch_bias;
  device real* branch_scale;
};

// Computes h, which may overwrite g, and adds the pack to the row's two sums and to dgamma and
// dbeta. A GPU's compiler removes any sums that the options do not need.
INLINE void accumulate(thread Pack& h, thread const Pack& g, thread const Pack& x_hat,
                       thread const Pack& gamma, thread Pack& dgamma, thread Pack& dbeta,
                       thread TeamSums& sums, Span span, thread Prefetcher& next, RowOptions o) {
  EACH_ELEMENT_FETCHING (i, span, next) dbeta.element[i] += g.element[i];
  if (o.mask_dtype == kAbsent) {
    EACH_ELEMENT_FETCHING (i, span, next) {
      const real cotangent = g.element[i];
      dgamma.element[i] = fma(cotangent, x_hat.element[i], dgamma.element[i]);
      h.element[i] = cotangent * gamma.element[i];
    }
    sums.of[0] += sum_products(h, x_hat, span);
  } else {
    // Padding may hold NaN, so a cotangent of 0 must give 0 whatever x is.
    Pack products;
    EACH_ELEMENT (i, span) {
      dgamma.element[i] += times(g.element[i], x_hat.element[i]);
      h.element[i] = g.element[i] * gamma.element[i];
      products.element[i] = times(h.element[i], x_hat.element[i]);
    }
    sums.of[0] += sum_elements(products, span);
  }
  if (o.centred != 0) sums.of[1] += sum_elements(h, span);
}

// Returns dx without dtotal, for an unmasked row. `slope` and `shift` are the row's two sums
// divided by n.
INLINE real input_gradient(real h, real x_hat, real slope, real shift, real rstd) {
  return (h - fma(x_hat, slope, shift)) * rstd;
}

// Writes this threadgroup's partial results for one parameter. Every thread must call it.
INLINE void store_partials(device real* partials, thread const Held& sums, constant RowWalk& walk,
                           RowOptions o, thread const RowPlace& at, uint slices,
                           threadgroup real* memory) {
  const Row own = {ulong(at.item) * walk.teams + at.number, at.number < walk.teams};
  const uint width = at.team.size * PACK_SIZE;
  EACH_PACK (k, o) {
    if (LAYOUT == SOLO || o.pooled == 0) {
      Span span = span_at(walk, o, at, own, k);
      span.streams = false;
      if (span.count != 0) store(sink(partials), span, sums.pack[k]);
      continue;
    }
    const Span span = span_at(walk, o, at, Row{0, true}, k);
    const uint first =
        at.team.number * width + at.team.member * (LAYOUT == ALIGNED ? PACK_SIZE : 1);
    threadgroup_barrier(mem_flags::mem_threadgroup);
    EACH_ELEMENT (i, span) memory[first + i * span.stride] = sums.pack[k].element[i];
    threadgroup_barrier(mem_flags::mem_threadgroup);
    const uint start = first_column(walk, o, at, k);
    for (uint c = at.team.thread_index; c < width && start + c < walk.length;
         c += at.team.threads) {
      real total = 0;
      for (uint team = 0; team < walk.threadgroup_teams; ++team) total += memory[team * width + c];
      partials[(ulong(at.item) * slices + at.slice) * walk.length + start + c] = total;
    }
  }
}

#if LAYOUT == SOLO
// One item's arrays, except for gamma, beta and the parameters' gradients.
struct BandArrays {
  Source x;
  Source dy;
  Source dtotal;
  Source means;
  Source rstds;
  BranchArrays branch;
  Sink dx;
  Sink dbranch;
};

// Replaces h with dx, without dtotal.
INLINE void propagate_band(thread Pack& h, thread const Pack& x_hat, thread const Pack& rstds,
                           Rows rows, bool centred) {
  const real inverse_count = 1 / real(rows.length);
  Pack terms, sums, slope, shift;
  EACH_ELEMENT (i, rows.span) terms.element[i] = h.element[i] * x_hat.element[i];
  sum_rows(sums, terms, rows);
  fill_rows(slope, sums, rows);
  if (centred) {
    sum_rows(sums, h, rows);
    fill_rows(shift, sums, rows);
  } else {
    fill(shift, rows.span, 0);
  }
  fill_rows(terms, rstds, rows);
  EACH_ELEMENT (i, rows.span) {
    h.element[i] = input_gradient(h.element[i], x_hat.element[i], slope.element[i] * inverse_count,
                                  shift.element[i] * inverse_count, terms.element[i]);
  }
}

// The whole backward pass for short rows on a CPU.
OUT_OF_LINE void propagate_bands(constant RowParams& p, Band band, BandArrays arrays,
                                 device const real* gamma, device const real* beta,
                                 ParameterPartials partials) {
  const RowOptions o = OPTIONS(p);
  Pack gammas, betas, x_hat, g, spare;
  Pack means = {}, rstds, gamma_sums = {}, beta_sums = {}, bias_sums = {}, scale_sums = {};
  BranchPacks branch;
  load_band_parameters(branch, arrays.branch, o.branch, p.walk, band);
  load_band_parameter(gammas, o.has_gamma != 0, 1, gamma, ITEM_IN(p, gamma, band.item), p.walk,
                      band);
  load_band_parameter(betas, o.has_beta != 0, 0, beta, ITEM_IN(p, beta, band.item), p.walk, band);
  for (uint step = 0; step < p.walk.steps; ++step) {
    const Span each = rows_at(p.walk, band, step);
    if (each.count == 0) break;
    const Rows rows = rows_from(0, each, p.walk.length);
    const Span span = rows.span;
    if (o.centred != 0) load(means, arrays.means, each);
    load(rstds, arrays.rstds, each);
    load(x_hat, arrays.x, span);
    load(g, arrays.dy, span);
    standardise(x_hat, means, rstds, rows);
    if (o.activation != kIdentity) {
      EACH_ELEMENT (i, span)
        spare.element[i] = preactivation(x_hat.element[i], gammas.element[i], betas.element[i]);
      through_activation(g, spare, span, o.activation, p.negative_slope);
    }
    EACH_ELEMENT (i, span) {
      beta_sums.element[i] += g.element[i];
      gamma_sums.element[i] = fma(g.element[i], x_hat.element[i], gamma_sums.element[i]);
      g.element[i] *= gammas.element[i];
    }
    if (o.x_gradient == 0) continue;
    propagate_band(g, x_hat, rstds, rows, o.centred != 0);
    if (o.total_dtype != kAbsent) {
      load(spare, arrays.dtotal, span);
      EACH_ELEMENT (i, span) g.element[i] += spare.element[i];
    }
    store(arrays.dx, span, g);
    load_branch(branch, arrays.branch, o.branch.scale_gradient != 0, p.branch_mask, o.branch, span);
    propagate_branch(g, bias_sums, scale_sums, branch, o.branch, span);
    if (o.branch.dtype != kAbsent) store(arrays.dbranch, span, g);
  }
  if (o.gamma_gradient != 0) store_band_partials(partials.gamma, gamma_sums, p.walk, band);
  if (o.beta_gradient != 0) store_band_partials(partials.beta, beta_sums, p.walk, band);
  if (o.branch.has_bias != 0) store_band_partials(partials.branch_bias, bias_sums, p.walk, band);
  if (o.branch.scale_gradient != 0)
    store_band_partials(partials.branch_scale, scale_sums, p.walk, band);
}
#endif

// Each team takes one row, or one tile of a row, at each step. `slopes` and `shifts` hold the two
// sums of long rows. The kMeasure stage writes them for each tile, in the shape (items, tiles,
// rows), and the kApply stage reads their totals.
kernel void row_norm_backward(
    constant RowParams& p [[buffer(0)]], device const uchar* x [[buffer(1)]],
    device const uchar* mask [[buffer(2)]], device const real* gamma [[buffer(3)]],
    device const real* beta [[buffer(4)]], device const uchar* dy [[buffer(5)]],
    device const uchar* dtotal [[buffer(6)]], device const real* means [[buffer(7)]],
    device const real* rstds [[buffer(8)]], device const real* counts [[buffer(9)]],
    device real* slopes [[buffer(10)]], device real* shifts [[buffer(11)]],
    device uchar* dx [[buffer(12)]], device real* dgamma [[buffer(13)]],
    device real* dbeta [[buffer(14)]], device const uchar* branch [[buffer(15)]],
    device const real* branch_bias [[buffer(16)]], device const real* branch_scale [[buffer(17)]],
    device const uchar* branch_mask [[buffer(18)]], device uchar* dbranch [[buffer(19)]],
    device real* dbranch_bias [[buffer(20)]], device real* dbranch_scale [[buffer(21)]],
    threadgroup real* memory [[threadgroup(0)]],
    uint3 threadgroup_position [[threadgroup_position_in_grid]],
    uint3 threadgroups [[threadgroups_per_grid]],
    uint thread_index [[thread_index_in_threadgroup]]) {
  const RowOptions o = OPTIONS(p);
  const RowPlace at = place_of(p.walk, o, threadgroup_position, thread_index);
  const ulong rows = p.walk.rows, size = rows * p.walk.length;
  const Source dtotal_rows = source(dtotal, o.total_dtype, ITEM_IN(p, dtotal, at.item) * size);
  const Source x_rows = source(x, o.x_dtype, ITEM_IN(p, x, at.item) * size);
  const Source dy_rows = source(dy, o.y_dtype, ITEM_IN(p, dy, at.item) * size);
  const BranchArrays branches =
      branch_arrays(p, o, at.item, branch, branch_bias, branch_scale, branch_mask);
  const Sink dx_rows = sink(dx, o.x_dtype, at.item * size);
  const Sink dbranch_rows = sink(dbranch, o.branch.dtype, at.item * size);
  const bool needs_branch = o.branch.scale_gradient != 0;
#if LAYOUT == SOLO
  if (o.stage == kEndToEnd) {
    const BandArrays arrays = {x_rows,
                               dy_rows,
                               dtotal_rows,
                               source(means + ITEM_IN(p, means, at.item) * rows),
                               source(rstds + ITEM_IN(p, rstds, at.item) * rows),
                               branches,
                               dx_rows,
                               dbranch_rows};
    return propagate_bands(p, band_of(p.walk, threadgroup_position), arrays, gamma, beta,
                           ParameterPartials{dgamma, dbeta, dbranch_bias, dbranch_scale});
  }
#endif

  // Load this thread's columns of gamma, and clear its sums for the parameters' gradients.
  Prefetcher next_x = prefetcher_for(x_rows, 2), next_dy = prefetcher_for(dy_rows, 2);
  Held gammas;
  ParameterSums over_rows;
  EACH_PACK (k, o) {
    load_parameter(gammas.pack[k], o.has_gamma != 0, 1, gamma, ITEM_IN(p, gamma, at.item), p.walk,
                   o, at, k);
    const Span columns = span_at(p.walk, o, at, Row{0, true}, k);
    fill(over_rows.gamma.pack[k], columns, 0);
    fill(over_rows.beta.pack[k], columns, 0);
    if (!has_parts(o.branch)) continue;
    fill(over_rows.branch_bias.pack[k], columns, 0);
    fill(over_rows.branch_scale.pack[k], columns, 0);
  }

  KEEP_ROLLED
  for (uint step = 0; step < p.walk.steps; ++step) {
    // Load the row and its statistics.
    const Row row = row_at(p.walk, at, step);
    const RowStatistics s = {
        o.centred != 0 ? means[ITEM_IN(p, means, at.item) * rows + row.index] : real(0),
        rstds[ITEM_IN(p, rstds, at.item) * rows + row.index]};
    aim_prefetcher(next_x, o.x_dtype, p.walk, o, at, row);
    aim_prefetcher(next_dy, o.y_dtype, p.walk, o, at, row);
    Held xs, gs, dtotals;
    HeldBranch held_branch;
    Pack spare;
    preload_row(xs, x_rows, p.walk, o, at, row);
    preload_row(gs, dy_rows, p.walk, o, at, row);
    if (o.total_dtype != kAbsent) preload_row(dtotals, dtotal_rows, p.walk, o, at, row);
    preload_branch(held_branch, branches, needs_branch, p, o, at, row);

    // Recompute x_hat, go back through the activation, and accumulate the sums.
    TeamSums sums = {{0, 0, 0}};
    EACH_PACK (k, o) {
      const Span span = span_at(p.walk, o, at, row, k);
      if (span.count == 0) continue;
      thread Pack& x_hat = xs.pack[k];
      thread const Pack& given = preloaded(xs.pack[k], x_rows, span);
      thread const Pack* g = &preloaded(gs.pack[k], dy_rows, span);
      EACH_ELEMENT_FETCHING (i, span, next_x) x_hat.element[i] = standardised(given.element[i], s);
      if (o.activation != kIdentity) {
        load_parameter(spare, o.has_beta != 0, 0, beta, ITEM_IN(p, beta, at.item), p.walk, o, at,
                       k);
        EACH_ELEMENT (i, span) {
          spare.element[i] =
              preactivation(x_hat.element[i], gammas.pack[k].element[i], spare.element[i]);
          gs.pack[k].element[i] = g->element[i];
        }
        g = &gs.pack[k];
        through_activation(gs.pack[k], spare, span, o.activation, p.negative_slope);
      }
      accumulate(gs.pack[k], *g, x_hat, gammas.pack[k], over_rows.gamma.pack[k],
                 over_rows.beta.pack[k], sums, span, next_dy, o);
    }
    if (o.x_gradient == 0) continue;

    // Reduce the row's two sums over the team, or read the totals of an earlier launch.
    if (o.stage == kApply) {
      sums.of[0] = slopes[at.item * rows + row.index];
      sums.of[1] = shifts[at.item * rows + row.index];
    } else {
      sum_over_team(sums, o.centred != 0 ? 2 : 1, at.team, memory);
    }
    if (o.stage == kMeasure) {
      const ulong partial = (ulong(at.item) * p.walk.tiles + at.tile) * rows + row.index;
      if (row.exists && at.team.member == 0) slopes[partial] = sums.of[0];
      if (row.exists && at.team.member == 0) shifts[partial] = sums.of[1];
      continue;
    }

    // Write dx, and go back through the branch.
    const real count = o.mask_dtype == kAbsent
                           ? real(p.walk.length)
                           : counts[ITEM_IN(p, counts, at.item) * rows + row.index];
    const real inverse_count = fast::divide(real(1), max(count, real(1)));
    const real slope = sums.of[0] * inverse_count,
               shift = o.centred != 0 ? sums.of[1] * inverse_count : real(0);
    EACH_PACK (k, o) {
      const Span span = span_at(p.walk, o, at, row, k);
      if (span.count == 0) continue;
      thread const Pack& h = gs.pack[k];
      Pack result;
      thread const Pack& x_hat = xs.pack[k];
      if (o.mask_dtype == kAbsent) {
        EACH_ELEMENT_FETCHING (i, span, next_x)
          result.element[i] = input_gradient(h.element[i], x_hat.element[i], slope, shift, s.rstd);
      } else {
        load(spare, source(mask, kBool, ITEM_IN(p, mask, at.item) * p.mask.size), o.mask_broadcast,
             p.mask, span);
        EACH_ELEMENT (i, span) {
          const real through_statistics =
              times(spare.element[i], times(slope, x_hat.element[i]) + shift);
          result.element[i] = times(h.element[i] - through_statistics, s.rstd);
        }
      }
      if (o.total_dtype != kAbsent) {
        thread const Pack& added =
            preloaded(LAYOUT == SOLO ? spare : dtotals.pack[k], dtotal_rows, span);
        EACH_ELEMENT (i, span) result.element[i] += added.element[i];
      }
      store(dx_rows, span, result);
      if (!has_parts(o.branch)) continue;
      propagate_branch(result, over_rows.branch_bias.pack[k], over_rows.branch_scale.pack[k],
                       preloaded_branch(held_branch, branches, needs_branch, p, o, at, row, k),
                       o.branch, span);
      if (o.branch.dtype != kAbsent) store(dbranch_rows, span, result);
    }
  }

  // Write the partial results for the parameters' gradients.
  const uint slices = threadgroups.x / p.walk.tiles;
  if (o.gamma_gradient != 0) store_partials(dgamma, over_rows.gamma, p.walk, o, at, slices, memory);
  if (o.beta_gradient != 0) store_partials(dbeta, over_rows.beta, p.walk, o, at, slices, memory);
  if (o.branch.has_bias != 0)
    store_partials(dbranch_bias, over_rows.branch_bias, p.walk, o, at, slices, memory);
  if (needs_branch)
    store_partials(dbranch_scale, over_rows.branch_scale, p.walk, o, at, slices, memory);
}

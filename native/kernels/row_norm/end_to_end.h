// Helpers for short rows on a CPU. Taken one at a time, such rows would spend most of their time
// waiting for their reductions. So at each step a thread takes a band: several rows, end to end in
// one pack. A step covers whole periods of gamma and beta. If a period does not fit in a pack,
// several threads each take one band of it. The statistics cannot be masked.
#pragma once

#include "../lib/short_rows.h"
#include "row_norm.h"

struct Band {
  uint item;
  uint slice;
  uint first;  // the band's first row, among the rows of one step
  uint count;
};

INLINE Band band_of(constant RowWalk& walk, uint3 threadgroup_position) {
  const uint most = walk.pack_elements / walk.length, rows = uint(walk.step_pitch);
  const uint bands = (rows + most - 1) / most, first = threadgroup_position.x % bands * most;
  return Band{threadgroup_position.y, threadgroup_position.x / bands, first,
              min(most, rows - first)};
}

// Returns the band's rows at one step, as a span that counts rows. It is empty after the last row.
INLINE Span rows_at(constant RowWalk& walk, Band band, uint step) {
  const ulong first = band.slice * walk.team_pitch + step * walk.step_pitch + band.first;
  if (first >= walk.rows) return Span{0, 0, 1};
  return Span{first, uint(min(ulong(band.count), walk.rows - first)), 1};
}

// Returns where the band's parameters are, in the n-th of several arrays that have gamma's shape.
INLINE Span parameter_span(constant RowWalk& walk, Band band, ulong n) {
  return Span{(n * walk.period + band.first) * walk.length,
              min(band.count, walk.period) * walk.length, 1};
}

// Loads gamma or beta and repeats it to fill the band. If it is not `given`, uses `otherwise`.
INLINE void load_band_parameter(thread Pack& pack, bool given, real otherwise,
                                device const real* values, uint item, constant RowWalk& walk,
                                Band band) {
  const Span once = parameter_span(walk, band, item);
  if (given) {
    load(pack, source(values), once);
  } else {
    fill(pack, once, otherwise);
  }
  for (uint i = once.count; i < band.count * walk.length; ++i)
    pack.element[i] = pack.element[i - once.count];
}

INLINE void load_band_parameters(thread BranchPacks& branch, BranchArrays from, BranchOptions o,
                                 constant RowWalk& walk, Band band) {
  if (o.has_bias != 0) load_band_parameter(branch.bias, true, 0, from.bias, 0, walk, band);
  if (o.has_scale != 0) load_band_parameter(branch.scale, true, 1, from.scale, 0, walk, band);
}

// Sums the band's periods pairwise, and writes the partial result.
INLINE void store_band_partials(device real* partials, thread Pack& sums, constant RowWalk& walk,
                                Band band) {
  const ulong slices = (walk.rows + walk.team_pitch - 1) / walk.team_pitch;
  const Span once = parameter_span(walk, band, band.item * slices + band.slice);
  for (uint periods = band.count / walk.period; periods > 1; periods -= periods / 2) {
    const uint added = periods / 2 * once.count, start = periods * once.count - added;
    for (uint i = 0; i < added; ++i) sums.element[i] += sums.element[start + i];
  }
  store(sink(partials), once, sums);
}

INLINE void standardise(thread Pack& x, thread const Pack& means, thread const Pack& rstds,
                        Rows rows) {
  Pack mean, rstd;
  fill_rows(mean, means, rows);
  fill_rows(rstd, rstds, rows);
  EACH_ELEMENT (i, rows.span) {
    x.element[i] = standardised(x.element[i], RowStatistics{mean.element[i], rstd.element[i]});
  }
}

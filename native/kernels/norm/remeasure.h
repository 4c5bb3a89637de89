// A sum of squares can overflow although the elements can be normalised. That is rare, so the fast
// kernels let it happen, and the statistic is then measured again here, slowly, on a smaller scale.
#pragma once

#include "../lib/broadcast.h"
#include "../lib/moments.h"

// The elements of one statistic: `run` adjacent ones from `first`, and again every `row`.
struct Statistic {
  Source x;
  Source mask;
  ulong first;
  ulong run;
  ulong row;
  ulong size;  // of all of x
};

// One member's share of the squares, of the elements times SHRINK.
INLINE real shrunk_squares(Moments moments, Statistic in, constant Broadcast& mask, Team team) {
  Total total = {0, 0};
  KEEP_ROLLED
  for (ulong k = team.member;; k += team.size) {
    const ulong runs = quotient(k, in.run);
    const ulong index = in.first + runs * in.row + (k - runs * in.run);
    if (index >= in.size) return total.sum;
    if (in.mask.dtype != kAbsent && read(in.mask, operand_index(mask, index)) == 0) continue;
    const real gap = ((read(in.x, index) - moments.pivot) - moments.offset) * SHRINK;
    // The error goes back into the sum, since over millions of terms it would lose digits itself.
    const real term = fma(gap, gap, total.error);
    total.error = 0;
    add(total, term);
  }
}

INLINE bool has_overflowed(Moments moments) {
  return !isfinite(moments.squares) && isfinite(mean_of(moments));
}

// The variance to store. It has the barriers of `reduce`.
INLINE real checked_variance(Moments moments, Statistic in, constant Broadcast& mask, Team team,
                             threadgroup real* memory) {
  const real variance = variance_of(moments);
  const bool overflowed = has_overflowed(moments);
  const Sums own = {overflowed ? shrunk_squares(moments, in, mask, team) : real(0), 0};
  const real squares = reduce(own, team, memory).first;
  return overflowed ? unshrunk_variance(squares / moments.count) : finite_or_nan(variance);
}

// A sum of squares can overflow although its average does not. That is rare, so the fast kernels
// let it happen, and the statistic is then measured again here, slowly, on a smaller scale.
#pragma once

#include "../lib/broadcast.h"
#include "../lib/moments.h"

// Its square is more than any count.
#define HEADROOM real(131072)

// The elements of one statistic: `run` adjacent ones from `first`, and again every `row`.
struct Statistic {
  Source x;
  Source mask;
  ulong first;
  ulong run;
  ulong row;
  ulong size;  // of all of x
};

// One member's share of the squares, each over HEADROOM squared.
INLINE real shrunk_squares(Moments moments, Statistic in, constant Broadcast& mask, Team team) {
  Total total = {0, 0};
  KEEP_ROLLED
  for (ulong k = team.member;; k += team.size) {
    const ulong runs = quotient(k, in.run);
    const ulong index = in.first + runs * in.row + (k - runs * in.run);
    if (index >= in.size) return total.sum;
    if (in.mask.dtype != kAbsent && read(in.mask, operand_index(mask, index)) == 0) continue;
    const real gap = ((read(in.x, index) - moments.pivot) - moments.offset) * (1 / HEADROOM);
    // The error goes back into the sum, since over millions of terms it would lose digits itself.
    const real term = fma(gap, gap, total.error);
    total.error = 0;
    add(total, term);
  }
}

INLINE bool has_overflowed(Moments moments) {
  return !isfinite(moments.squares) && isfinite(mean_of(moments));
}

// The variance, or NaN if it is out of range. It has the barriers of `reduce`.
INLINE real checked_variance(Moments moments, Statistic in, constant Broadcast& mask, Team team,
                             threadgroup real* memory) {
  const real variance = variance_of(moments);
  const bool overflowed = has_overflowed(moments);
  const Sums own = {overflowed ? shrunk_squares(moments, in, mask, team) : real(0), 0};
  const real squares = reduce(own, team, memory).first;
  return finite_or_nan(overflowed ? squares / moments.count * (HEADROOM * HEADROOM) : variance);
}

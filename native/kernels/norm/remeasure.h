// A sum of squares can overflow even though the elements can be normalised. That is rare, so the
// fast kernels let it happen. This slow path then measures the statistic again with the elements
// scaled down.
#pragma once

#include "../lib/broadcast.h"
#include "../lib/moments.h"

// The elements of one statistic: `run` adjacent ones from `first`, repeated every `row` elements.
struct Statistic {
  Source x;
  Source mask;
  ulong first;
  ulong run;
  ulong row;
  ulong size;  // the number of elements in all of x
};

// Returns this thread's share of the centred sum of squares of the elements times SHRINK.
INLINE real shrunk_squares(Moments moments, Statistic in, constant Broadcast& mask, Team team) {
  CompensatedSum total = {0, 0};
  KEEP_ROLLED
  for (ulong k = team.member;; k += team.size) {
    const ulong runs = quotient(k, in.run);
    const ulong index = in.first + runs * in.row + (k - runs * in.run);
    if (index >= in.size) return total.sum;
    if (in.mask.dtype != kAbsent && read(in.mask, operand_index(mask, index)) == 0) continue;
    const real delta = ((read(in.x, index) - moments.pivot) - moments.offset) * SHRINK;
    // The error is folded into the next term. Over millions of terms it would otherwise grow
    // inaccurate.
    const real term = fma(delta, delta, total.error);
    total.error = 0;
    add(total, term);
  }
}

INLINE bool has_overflowed(Moments moments) {
  return !isfinite(moments.squares) && isfinite(mean_of(moments));
}

// Returns the variance to store, measured again if it overflowed. Every thread must call this,
// because it contains the barriers of `reduce`.
INLINE real checked_variance(Moments moments, Statistic in, constant Broadcast& mask, Team team,
                             threadgroup real* memory) {
  const real variance = variance_of(moments);
  const bool overflowed = has_overflowed(moments);
  const Sums own = {overflowed ? shrunk_squares(moments, in, mask, team) : real(0), 0};
  const real squares = reduce(own, team, memory).first;
  return overflowed ? unshrunk_variance(squares / moments.count) : finite_or_nan(variance);
}

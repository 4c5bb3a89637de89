// Group norm of x + shift, where the shift has one number for each channel. No element is shifted:
// each channel is measured by itself, and gets a mean of its own from its group's.
#pragma once

#include "../lib/moments.h"

struct Measured {
  real mean;
  real variance;
};

struct MeasuredArrays {
  device const real* mean;
  device const real* variance;
};

INLINE Measured measured(MeasuredArrays from, uint channel) {
  return Measured{from.mean[channel], from.variance[channel]};
}

INLINE Measured measured(threadgroup const Moments* from, uint channel) {
  return Measured{mean_of(from[channel]), variance_of(from[channel])};
}

struct Shifted {
  real mean;  // the group's, less this channel's shift
  real variance;
  real gap;  // from that mean to the channel's own
};

template <typename Channels>
INLINE Shifted pool_shifted(Channels channels, device const real* shift, uint own, uint size) {
  const uint first = own / size * size;
  const real pivot = measured(channels, first).mean;
  const real share = 1 / real(size);
#define DISTANCE(c) ((measured(channels, c).mean - pivot) + (shift[c] - shift[first]))
  real centre = 0;
  for (uint c = first; c < first + size; ++c) centre = fma(DISTANCE(c), share, centre);
  const real own_gap = DISTANCE(own) - centre;
  const real mean = finite_or_nan(measured(channels, own).mean - own_gap);
  for (real unit = 1;; unit = SHRINK) {
    real variance = 0;
    for (uint c = first; c < first + size; ++c) {
      const real gap = (DISTANCE(c) - centre) * unit;
      variance +=
          fma(gap * share, gap, scaled_variance(measured(channels, c).variance, unit) * share);
    }
    if (unit != 1) return Shifted{mean, unshrunk_variance(variance), own_gap};
    if (isfinite(variance)) return Shifted{mean, variance, own_gap};
  }
}

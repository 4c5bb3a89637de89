// Group norm of x + shift, where the shift has one number for each channel. The shift is never
// added to the elements. Each channel of x is measured by itself, and the shift is applied to those
// statistics. Each channel is then normalised with its group's mean minus its own shift.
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
  real mean;  // the group's mean minus this channel's shift
  real variance;
  real mean_difference;  // the channel's own mean minus `mean`
};

// Returns the statistics for channel `own`, in a group of `size` channels.
template <typename Channels>
INLINE Shifted pool_shifted(Channels channels, device const real* shift, uint own, uint size) {
  const uint first = own / size * size;
  const real pivot = measured(channels, first).mean;
  const real inverse_size = 1 / real(size);
// Find the group's mean, relative to the shifted mean of its first channel.
#define DISTANCE(c) ((measured(channels, c).mean - pivot) + (shift[c] - shift[first]))
  real centre = 0;
  for (uint c = first; c < first + size; ++c) centre = fma(DISTANCE(c), inverse_size, centre);
  const real own_difference = DISTANCE(own) - centre;
  const real mean = finite_or_nan(measured(channels, own).mean - own_difference);
  // Add the variance within the channels to that between them. If it overflows, try again scaled
  // down.
  for (real unit = 1;; unit = SHRINK) {
    real variance = 0;
    for (uint c = first; c < first + size; ++c) {
      const real delta = (DISTANCE(c) - centre) * unit;
      variance += fma(delta * inverse_size, delta,
                      scaled_variance(measured(channels, c).variance, unit) * inverse_size);
    }
    if (unit != 1) return Shifted{mean, unshrunk_variance(variance), own_difference};
    if (isfinite(variance)) return Shifted{mean, variance, own_difference};
  }
}

// Bilinear upsampling of channels-last images.
//
// Along an axis, *gap* g lies between pixels g - 1 and g of x. The first and the last gap lie
// outside x, and repeat its edge. A thread interpolates along a row first, and then uses that
// result for all the rows of y in the two gaps next to it.
#include "strips.h"

#define MOST_BILINEAR_TAPS 32

// Pixel i of y lies at (i * step + offset) / unit in x. Whole numbers keep that exact at any size.
struct Scale {
  int size;  // of x
  int upsampled_size;
  int step;
  int offset;
  int unit;
};

struct BilinearOptions {
  int strip_rows;  // gaps in the forward pass, and rows of dx in the backward
  int taps;        // the most columns of dy that reach one of dx, or 0 if too many
  uint dtype;
};

struct BilinearParams {
  BilinearOptions options;
  Cover cover;
  Scale rows;
  Scale columns;
  StripShared shared;
};

// Returns the gap in which a position of y lies.
INLINE int gap_of(constant Scale& scale, int position) {
  return int(ulong(long(position) * scale.step + scale.offset + scale.unit) / uint(scale.unit));
}

// Returns the first position of y that lies in the gap or after it.
INLINE int start_of(constant Scale& scale, int gap) {
  if (gap == 0) return 0;
  if (gap > scale.size) return scale.upsampled_size;
  return int(ulong(long(gap - 1) * scale.unit - scale.offset + scale.step - 1) / uint(scale.step));
}

// Returns how far a position of y lies after one of x, in units. The two must be near each other.
// The products may then wrap around, since their difference is small.
INLINE int distance_from(constant Scale& scale, int in_x, int in_y) {
  return int(uint(in_y) * uint(scale.step) + uint(scale.offset) - uint(in_x) * uint(scale.unit));
}

// Returns the weight that links a position of x with one of y in a gap next to it.
INLINE real weight_of(constant Scale& scale, int in_x, int in_y) {
  const int distance = distance_from(scale, in_x, in_y);
  const bool is_past_edge = distance < 0 ? in_x == 0 : in_x == scale.size - 1;
  const int share = distance < 0 ? scale.unit + distance : scale.unit - distance;
  return is_past_edge ? 1 : real(share) * (1 / real(scale.unit));
}

// Returns how far into its gap a position of y lies, from 0 to 1.
INLINE real fraction_of(constant Scale& scale, int gap, int position) {
  return real(distance_from(scale, gap - 1, position)) * (1 / real(scale.unit));
}

// Here and below, a pixel with no weight is left out, so that it cannot pass on a NaN.
INLINE Channels blend(Channels before, Channels after, real fraction) {
  if (fraction == 0) return before;
  return fma_channels(after, filled(fraction), scaled(before, 1 - fraction));
}

kernel void bilinear_forward(constant BilinearParams& p [[buffer(0)]],
                             device const uchar* x [[buffer(1)]], device uchar* y [[buffer(2)]],
                             uint3 threadgroup_position [[threadgroup_position_in_grid]],
                             uint thread_index [[thread_index_in_threadgroup]]) {
  const BilinearOptions o = OPTIONS(p);
  const uint item = threadgroup_position.y;
  const int gaps = strip_rows(o.strip_rows);
  const ulong x_size = item_size(p.cover, p.rows.size, p.columns.size);
  const ulong y_size = item_size(p.cover, p.rows.upsampled_size, p.columns.upsampled_size);
  const Source from = source(x, o.dtype, ITEM_IN(p, x, item) * x_size);
  const Sink to = streamed_if(p.cover.streams, sink(y, o.dtype, item * y_size));
  const Share share = share_of(p.cover, threadgroup_position, thread_index);
  EACH_PLACE (place, p.cover, share) {
    const Region small = whole_image(p.cover, place.image, p.rows.size, p.columns.size);
    const Region large =
        whole_image(p.cover, place.image, p.rows.upsampled_size, p.columns.upsampled_size);
    const int first_gap = int(place.row) * gaps, column = int(place.column);
    const int column_gap = gap_of(p.columns, column);
    const int left = max(column_gap - 1, 0), right = min(column_gap, p.columns.size - 1);
    const real across = fraction_of(p.columns, column_gap, column);
    int starts[MOST_STRIP_ROWS + 1];
    EACH_ROW (i, gaps + 1) starts[i] = start_of(p.rows, first_gap + i);
    EACH_VECTOR (channel, lanes, share) {
      Fetched lefts[MOST_STRIP_ROWS + 1], rights[MOST_STRIP_ROWS + 1];
      EACH_ROW (i, gaps + 1) {
        const int row = clamped(first_gap + i - 1, 0, p.rows.size - 1);
        lefts[i] = fetch(from, index_in(small, row, left) + channel, lanes);
        rights[i] = fetch_in_order(from, index_in(small, row, right) + channel, lanes);
      }
      keep_loads_above();
      Channels above = {};
      long pixel = index_in(large, starts[0], column) + channel;
      EACH_ROW (i, gaps + 1) {
        const Channels below =
            blend(converted(lefts[i], o.dtype), converted(rights[i], o.dtype), across);
        KEEP_ROLLED
        for (int row = starts[max(i - 1, 0)]; row < starts[i]; ++row) {
          const real down = fraction_of(p.rows, first_gap + i - 1, row);
          store_channels(to, pixel, lanes, blend(above, below, down));
          pixel += large.row_pitch;
        }
        above = below;
      }
    }
  }
}

// The columns of dy that reach one column of dx.
struct ColumnLinks {
  int column;  // of dx
  int first;
  int count;
  real weights[MOST_BILINEAR_TAPS];  // unless there are too many
};

INLINE real link_weight(constant Scale& scale, thread const ColumnLinks& links, int i) {
  const real weight = weight_of(scale, links.column, links.first + i);
  return i < links.count ? weight : 0;
}

// Returns the weighted sum over the links in one row of dy. `first` is the index of the first.
INLINE Channels sum_along_row(constant BilinearParams& p, thread const BilinearOptions& o,
                              Source dy, long first, thread const ColumnLinks& links, uint lanes) {
  const int fetched_ahead = LAYOUT == SOLO ? 0 : o.taps;
  const long pitch = p.cover.channels;
  Fetched pixels[MOST_BILINEAR_TAPS];
  UNROLL
  for (int i = 0; i < fetched_ahead; ++i) {
    pixels[i] = Fetched{};
    if (links.weights[i] > 0) pixels[i] = fetch(dy, first + i * pitch, lanes);
  }
  keep_loads_above();
  Channels sum = {};
  UNROLL
  for (int i = 0; i < fetched_ahead; ++i) {
    sum = fma_channels(converted(pixels[i], o.dtype), filled(links.weights[i]), sum);
  }
  for (int i = 0; i < links.count && fetched_ahead == 0; ++i) {
    const real weight = o.taps != 0 ? links.weights[i] : link_weight(p.columns, links, i);
    if (weight == 0) continue;
    const Channels value = converted(fetch_in_order(dy, first + i * pitch, lanes), o.dtype);
    sum = fma_channels(value, filled(weight), sum);
  }
  return sum;
}

kernel void bilinear_backward(constant BilinearParams& p [[buffer(0)]],
                              device const uchar* dy [[buffer(1)]], device uchar* dx [[buffer(2)]],
                              uint3 threadgroup_position [[threadgroup_position_in_grid]],
                              uint thread_index [[thread_index_in_threadgroup]]) {
  const BilinearOptions o = OPTIONS(p);
  const uint item = threadgroup_position.y;
  const ulong y_size = item_size(p.cover, p.rows.upsampled_size, p.columns.upsampled_size);
  const Source from = source(dy, o.dtype, ITEM_IN(p, dy, item) * y_size);
  const Sink to = streamed_if(p.cover.streams, sink(dx, o.dtype, item * target_size(p.cover)));
  const Share share = share_of(p.cover, threadgroup_position, thread_index);
  EACH_PLACE (place, p.cover, share) {
    const int rows = strip_rows(o.strip_rows);
    const Region strip = strip_at(p.cover, rows, place);
    const Region large =
        whole_image(p.cover, place.image, p.rows.upsampled_size, p.columns.upsampled_size);
    const int first_gap = strip.rows.first, last_gap = min(first_gap + rows, p.rows.size);
    ColumnLinks links;
    links.column = strip.columns.first;
    links.first = start_of(p.columns, links.column);
    links.count = start_of(p.columns, links.column + 2) - links.first;
    UNROLL
    for (int i = 0; i < o.taps; ++i) links.weights[i] = link_weight(p.columns, links, i);
    EACH_VECTOR (channel, lanes, share) {
      int row = start_of(p.rows, first_gap);
      long line = index_in(large, row, links.first) + channel;
      Channels above = {};
      KEEP_ROLLED
      for (int gap = first_gap; gap <= last_gap; ++gap) {
        Channels below = {};
        for (const int end = start_of(p.rows, gap + 1); row < end; ++row) {
          const Channels sum = sum_along_row(p, o, from, line, links, lanes);
          // In the first and the last gap, all of the weight goes to the edge.
          const real down = gap == 0 ? 1 : gap == p.rows.size ? 0 : fraction_of(p.rows, gap, row);
          above = fma_channels(sum, filled(1 - down), above);
          if (down != 0) below = fma_channels(sum, filled(down), below);
          line += large.row_pitch;
        }
        if (gap > first_gap) {
          store_channels(to, index_in(strip, gap - 1 - first_gap, 0) + channel, lanes, above);
        }
        above = below;
      }
    }
  }
}

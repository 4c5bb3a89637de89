// Nearest upsampling and padding of channels-last images, or the one followed by the other. Each
// pixel of y is a copy of a pixel of x, and each pixel of dx is the sum of dy over its copies.
//
// Along an axis, a padded image is a row of *tiles*. Tile 0 is the upsampled image, tiles -1 and 1
// are its mirror images, and so on. The copies of one pixel within one tile are adjacent.
#include "strips.h"

// These are jnp.pad's modes. With kEdge, tiles -1 and 1 are all of the padding.
enum PadMode : uint { kEdge, kReflect, kSymmetric };

// What is compiled in for one axis.
struct Replication {
  int factor;
  uint mode;
  int first_tile;
  int last_tile;
};

struct ReplicateOptions {
  Replication rows;
  Replication columns;
  int strip_rows;
  uint dtype;
};

struct PaddedAxis {
  int size;  // of x
  int before;
  int padded_size;  // of y
};

struct ReplicateParams {
  ReplicateOptions options;
  Cover cover;
  PaddedAxis rows;
  PaddedAxis columns;
  StripShared shared;
};

// Returns the position in x of which a position in y is a copy.
INLINE int original_of(Replication how, constant PaddedAxis& axis, int position) {
  const int size = axis.size * how.factor;
  position -= axis.before;
  if (how.mode == kEdge) {
    position = clamped(position, 0, size - 1);
  } else if (uint(position) >= uint(size)) {
    const int repeats_edge = how.mode == kSymmetric, period = 2 * (size - 1 + repeats_edge);
    if (position < 0) position = -position - repeats_edge;
    if (how.first_tile < -1 || how.last_tile > 1) position %= period;
    if (position >= size) position = period - repeats_edge - position;
  }
  return how.factor == 1 ? position : int(uint(position) / uint(how.factor));
}

// Returns the positions in one tile of y that are copies of a position in x.
INLINE Range copies_of(Replication how, constant PaddedAxis& axis, int position, int tile) {
  const int size = axis.size * how.factor;
  if (tile != 0 && how.mode == kEdge) {
    if (position != (tile < 0 ? 0 : axis.size - 1)) return Range{0, 0};
    return tile < 0 ? Range{0, axis.before} : Range{axis.before + size, axis.padded_size};
  }
  const int shares_edge = how.mode == kReflect, start = axis.before + tile * (size - shares_edge);
  const int pixel = tile % 2 == 0 ? position : axis.size - 1 - position;
  Range copies = {start + pixel * how.factor, start + (pixel + 1) * how.factor};
  // An edge that two tiles share belongs to the one nearer to tile 0.
  if (shares_edge && tile > 0 && pixel == 0) ++copies.first;
  if (shares_edge && tile < 0 && pixel == axis.size - 1) --copies.end;
  return Range{max(copies.first, 0), min(copies.end, axis.padded_size)};
}

// Whether a position in x may have a copy in the padding.
INLINE bool reaches_padding(Replication how, constant PaddedAxis& axis, int position) {
  const int size = axis.size * how.factor, after = axis.padded_size - axis.before - size;
  return (how.first_tile < 0 && position * how.factor <= axis.before) ||
         (how.last_tile > 0 && (position + 1) * how.factor >= size - after);
}

// Returns the sum of dy over a pixel's copies in the padding.
INLINE Channels sum_in_padding(constant ReplicateParams& p, thread const ReplicateOptions& o,
                               Source dy, thread const Region& image, int row, int column,
                               uint lanes) {
  Channels total = {};
  KEEP_ROLLED
  for (int row_tile = o.rows.first_tile; row_tile <= o.rows.last_tile; ++row_tile) {
    const Range rows = copies_of(o.rows, p.rows, row, row_tile);
    KEEP_ROLLED
    for (int i = rows.first; i < rows.end; ++i) {
      Channels sum = {};
      for (int tile = o.columns.first_tile; tile <= o.columns.last_tile; ++tile) {
        if (row_tile == 0 && tile == 0) continue;
        const Range columns = copies_of(o.columns, p.columns, column, tile);
        KEEP_ROLLED
        for (int j = columns.first; j < columns.end; ++j) {
          sum = add_channels(sum, load_channels(dy, index_in(image, i, j), lanes));
        }
      }
      total = add_channels(total, sum);
    }
  }
  return total;
}

kernel void replicate_forward(constant ReplicateParams& p [[buffer(0)]],
                              device const uchar* x [[buffer(1)]], device uchar* y [[buffer(2)]],
                              uint3 threadgroup_position [[threadgroup_position_in_grid]],
                              uint thread_index [[thread_index_in_threadgroup]]) {
  const ReplicateOptions o = OPTIONS(p);
  const uint item = threadgroup_position.y;
  const int rows = strip_rows(o.strip_rows);
  const ulong x_size = item_size(p.cover, p.rows.size, p.columns.size);
  const Source from = source(x, o.dtype, ITEM_IN(p, x, item) * x_size);
  const Sink to = streamed_if(p.cover.streams, sink(y, o.dtype, item * target_size(p.cover)));
  const Share share = share_of(p.cover, threadgroup_position, thread_index);
  EACH_PLACE (place, p.cover, share) {
    const Region strip = strip_at(p.cover, rows, place);
    const Region image = whole_image(p.cover, place.image, p.rows.size, p.columns.size);
    const int column = original_of(o.columns, p.columns, strip.columns.first);
    long originals[MOST_STRIP_ROWS];
    EACH_ROW (i, rows) {
      const int row = min(position_in(strip.rows, i), p.rows.padded_size - 1);
      originals[i] = index_in(image, original_of(o.rows, p.rows, row), column);
    }
    EACH_VECTOR (channel, lanes, share) {
      Fetched pixels[MOST_STRIP_ROWS];
      EACH_ROW (i, rows) pixels[i] = fetch_in_order(from, originals[i] + channel, lanes);
      keep_loads_above();
      EACH_ROW (i, rows) {
        if (!is_inside(strip.rows, i)) continue;
        store_channels(to, index_in(strip, i, 0) + channel, lanes, converted(pixels[i], o.dtype));
      }
    }
  }
}

kernel void replicate_backward(constant ReplicateParams& p [[buffer(0)]],
                               device const uchar* dy [[buffer(1)]], device uchar* dx [[buffer(2)]],
                               uint3 threadgroup_position [[threadgroup_position_in_grid]],
                               uint thread_index [[thread_index_in_threadgroup]]) {
  const ReplicateOptions o = OPTIONS(p);
  const uint item = threadgroup_position.y;
  const int rows = strip_rows(o.strip_rows);
  const ulong y_size = item_size(p.cover, p.rows.padded_size, p.columns.padded_size);
  const Source from = source(dy, o.dtype, ITEM_IN(p, dy, item) * y_size);
  const Sink to = streamed_if(p.cover.streams, sink(dx, o.dtype, item * target_size(p.cover)));
  const Share share = share_of(p.cover, threadgroup_position, thread_index);
  EACH_PLACE (place, p.cover, share) {
    const Region strip = strip_at(p.cover, rows, place);
    const Region image =
        whole_image(p.cover, place.image, p.rows.padded_size, p.columns.padded_size);
    const int first_row = strip.rows.first, column = strip.columns.first;
    const bool is_border_column = reaches_padding(o.columns, p.columns, column);
    long first_copies[MOST_STRIP_ROWS];
    EACH_ROW (i, rows) {
      const int row = min(first_row + i, p.rows.size - 1);
      first_copies[i] = index_in(image, p.rows.before + row * o.rows.factor,
                                 p.columns.before + column * o.columns.factor);
    }
    EACH_VECTOR (channel, lanes, share) {
      const Source own = advanced(from, channel);
      Channels totals[MOST_STRIP_ROWS];
      EACH_ROW (i, rows) totals[i] = Channels{};
      // A compiler unrolls these two loops by itself if the factors are small.
      for (int down = 0; down < o.rows.factor; ++down) {
        Channels sums[MOST_STRIP_ROWS];
        EACH_ROW (i, rows) sums[i] = Channels{};
        for (int right = 0; right < o.columns.factor; ++right) {
          const long offset = down * image.row_pitch + right * image.column_pitch;
          EACH_ROW (i, rows) {
            const Fetched fetched = fetch_in_order(own, first_copies[i] + offset, lanes);
            sums[i] = add_channels(sums[i], converted(fetched, o.dtype));
          }
        }
        EACH_ROW (i, rows) totals[i] = add_channels(totals[i], sums[i]);
      }
      EACH_ROW (i, rows) {
        if (!is_inside(strip.rows, i)) continue;
        if (is_border_column || reaches_padding(o.rows, p.rows, first_row + i)) {
          const Channels more = sum_in_padding(p, o, own, image, first_row + i, column, lanes);
          totals[i] = add_channels(totals[i], more);
        }
        store_channels(to, index_in(strip, i, 0) + channel, lanes, totals[i]);
      }
    }
  }
}

// How threads cover channels-last images with a sliding window. docs/writing-kernels.md has a
// picture, and jaxmps/_plan/geometry/windows.py chooses the sizes.
//
// Along each axis, a *tap* of the window links one pixel of the input with one of the output:
//
//   input = output * stride + tap * dilation - padding before
//
// A thread computes a *block* of the *target*, from the *patch* of the *source* that the taps link
// it with. A forward pass has the output as its target. A backward pass is *transposed*: its target
// is the input, so it gathers and needs no atomics.
//
// The window is taken in *sections*, whose sizes are known when the kernel is compiled. Along each
// axis a section is either the whole window or one tap. Loops within a section are unrolled, so
// that the block stays in registers and each pixel of the patch is loaded once.
#pragma once

#include "channels.h"

// The limits of a section, of a block, and of the part of a patch that is fetched ahead.
#define MOST_TAPS 49
#define MOST_BLOCK_PIXELS 64
#define MOST_FETCHED_PIXELS 81

// For loops whose bounds follow from a BlockShape. GCC unrolls them only for a CPU, since the
// simulator reads that shape at run time.
#if LAYOUT == SOLO && !defined(__clang__)
#define UNROLL_BLOCK _Pragma("GCC unroll 32")
#else
#define UNROLL_BLOCK UNROLL
#endif

// Loops over a block, a patch or a section. `i` counts in row-major order.
// clang-format off
#define EACH_CELL(i, row, column, rows, columns) \
  UNROLL_BLOCK                                   \
  for (int row = 0; row < (rows); ++row)         \
    UNROLL_BLOCK                                 \
    for (int column = 0, i = row * (columns); column < (columns); ++column, ++i)
// clang-format on

// The sizes along one axis that are compiled in.
struct Unrolled {
  int pixels;  // of a block
  int taps;    // of a section
  int stride;  // the window's, or 1 if a section is one tap
};

struct BlockShape {
  Unrolled rows;
  Unrolled columns;
  uint is_transposed;
};

// The sizes along one axis that may be read at run time.
struct WindowAxis {
  int source_size;
  int target_size;
  int window;
  int stride;
  int dilation;
  int before;          // the padding
  int start;           // where the first block starts; it may be before the image
  int target_spacing;  // between the pixels of a block; that many blocks interleave
  int source_spacing;  // between the pixels of a patch
  int tap_step;        // from one section of a single tap to the next
  int source_step;     // from that section's patch to the next one's
  uint blocks;
};

// A threadgroup has `down` rows of `across` threads. Those in a row share a block, and each takes
// its own channels. In each step, the rows take consecutive blocks.
struct Cover {
  WindowAxis rows;
  WindowAxis columns;
  uint images;
  uint channels;
  uint thread_channels;  // how many adjacent channels one thread takes
  uint across;
  uint down;
  uint steps;
  uint slices;         // how many threadgroups have the same channels
  uint channel_parts;  // how many threadgroups lie side by side over the channels
  uint flat_threads;   // if not 0, threadgroups have this many threads: see share_of
  uint streams;        // whether a CPU's stores should bypass its cache
};

// The sizes of one item's arrays.
INLINE ulong source_size(constant Cover& cover) {
  return ulong(cover.images) * cover.rows.source_size * cover.columns.source_size * cover.channels;
}

INLINE ulong target_size(constant Cover& cover) {
  return ulong(cover.images) * cover.rows.target_size * cover.columns.target_size * cover.channels;
}

// One thread's share of the work.
struct Share {
  uint slice;  // its threadgroup's number among those with the same channels
  uint row;    // within its threadgroup
  uint first_channel;
  uint end_channel;  // at most `first_channel` for an idle thread
};

INLINE bool has_channels(Share share) { return share.first_channel < share.end_channel; }

INLINE Share share_of(constant Cover& cover, uint3 threadgroup_position, uint thread_index) {
  // In a *flat* cover the rows of threads run on from one threadgroup into the next. Each SIMD
  // group then writes whole sectors of memory, even if a pixel ends within one.
  if (LAYOUT != SOLO && cover.flat_threads != 0) {
    const uint number = threadgroup_position.x * cover.flat_threads + thread_index;
    const uint first = number % cover.across * cover.thread_channels;
    return Share{number / cover.across, 0, first, first + cover.thread_channels};
  }
  const uint part = threadgroup_position.x % cover.channel_parts;
  const uint first = (part * cover.across + thread_index % cover.across) * cover.thread_channels;
  return Share{threadgroup_position.x / cover.channel_parts, thread_index / cover.across, first,
               min(first + cover.thread_channels, cover.channels)};
}

// Evenly spaced positions along an axis. Some may lie outside the image.
struct Positions {
  int first;
  int spacing;
  int size;  // of the image
};

INLINE int position_in(Positions positions, int i) {
  return positions.first + i * positions.spacing;
}

INLINE bool is_inside(Positions positions, int i) {
  return uint(position_in(positions, i)) < uint(positions.size);
}

// A rectangle of pixels: a block or a patch.
struct Region {
  Positions rows;
  Positions columns;
  long first;  // the index of its first pixel's channel 0
  long row_pitch;
  long column_pitch;
};

INLINE Region region_of(uint image, Positions rows, Positions columns, uint channels) {
  const long row = long(columns.size) * channels;
  const long first = (long(image) * rows.size + rows.first) * row + long(columns.first) * channels;
  return Region{rows, columns, first, rows.spacing * row, long(columns.spacing) * channels};
}

// All the pixels of one image.
INLINE Region whole_image(constant Cover& cover, uint image, int rows, int columns) {
  return region_of(image, Positions{0, 1, rows}, Positions{0, 1, columns}, cover.channels);
}

INLINE bool is_inside(thread const Region& region, int row, int column) {
  const bool has_row = is_inside(region.rows, row), has_column = is_inside(region.columns, column);
  return has_row & has_column;
}

INLINE long index_in(thread const Region& region, int row, int column) {
  return region.first + row * region.row_pitch + column * region.column_pitch;
}

// Gives `outside` if the pixel is not in the image.
INLINE Fetched fetch_pixel(Source from, thread const Region& region, int row, int column,
                           uint lanes, Fetched outside = Fetched{}) {
  Fetched fetched = outside;
  if (is_inside(region, row, column)) fetched = fetch(from, index_in(region, row, column), lanes);
  return fetched;
}

// Where a block is, counted in blocks.
struct Place {
  uint image;  // at least `Cover::images` if there is no such block
  uint row;
  uint column;
};

INLINE Place place_at(constant Cover& cover, Share share, uint step) {
  // A CPU's threadgroup reads on through memory. A GPU's all move through it together.
  const uint turn =
      LAYOUT == SOLO ? share.slice * cover.steps + step : step * cover.slices + share.slice;
  const uint number = turn * cover.down + share.row;
  const uint line = number / cover.columns.blocks;
  return Place{line / cover.rows.blocks, line % cover.rows.blocks, number % cover.columns.blocks};
}

// For kernels that keep nothing from one block to the next. Runs its body for each of a thread's
// blocks, which on a GPU is at most one.
// clang-format off
#define EACH_PLACE(place, cover, share)                                                 \
  for (uint step_ = 0; step_ < (LAYOUT == SOLO ? (cover).steps : 1); ++step_)           \
    for (Place place = place_at(cover, share, step_);                                   \
         place.image < (cover).images && has_channels(share); place.image = (cover).images)

// Loops over a thread's channels, `lanes` at a time. A GPU's thread takes them all at once.
#define EACH_VECTOR(channel, lanes, share)                                              \
  for (uint channel = (share).first_channel, lanes = lanes_from(channel, share); lanes; \
       channel += lanes, lanes = LAYOUT == SOLO ? lanes_from(channel, share) : 0)
// clang-format on

INLINE uint lanes_from(uint channel, Share share) {
  return LAYOUT == SOLO ? min(LANES, share.end_channel - channel) : LANES;
}

INLINE Positions block_positions(constant WindowAxis& axis, int pixels, uint number) {
  const uint phase = axis.target_spacing == 1 ? 0 : number % uint(axis.target_spacing);
  const int first = axis.start + int(number - phase) * pixels + int(phase);
  return Positions{first, axis.target_spacing, axis.target_size};
}

INLINE Region block_at(constant Cover& cover, BlockShape shape, Place place) {
  return region_of(place.image, block_positions(cover.rows, shape.rows.pixels, place.row),
                   block_positions(cover.columns, shape.columns.pixels, place.column),
                   cover.channels);
}

// How many pixels of a transposed patch come before the one that tap 0 links with pixel 0.
INLINE int lead(Unrolled axis) { return (axis.taps - 1) / axis.stride; }

INLINE int patch_size(Unrolled axis, bool is_transposed) {
  return is_transposed ? lead(axis) + (axis.pixels - 1) / axis.stride + 1
                       : (axis.pixels - 1) * axis.stride + axis.taps;
}

// Returns the tap that links a pixel of the block with one of the patch, or -1 if there is none.
INLINE int linking_tap(Unrolled axis, bool is_transposed, int in_block, int in_patch) {
  const int tap = is_transposed ? in_block - (in_patch - lead(axis)) * axis.stride
                                : in_patch - in_block * axis.stride;
  return tap >= 0 && tap < axis.taps ? tap : -1;
}

// A section along one axis.
struct Section {
  int tap;  // its first; at least the window's size after the last section
  Positions patch;
};

// Transposed, a stride leaves some taps with no pixel to link. `tap_step` skips those.
INLINE Section first_section(constant WindowAxis& axis, Unrolled unrolled, bool is_transposed,
                             int first_target) {
  int tap = 0, source = first_target * axis.stride - axis.before;
  if (is_transposed) {
    source = first_target + axis.before;
    if (unrolled.taps == 1 && axis.stride != 1) {
      if (axis.dilation == 1 && source > 0) source -= tap = source % axis.stride;
      for (; tap < axis.window && source % axis.stride != 0; ++tap) source -= axis.dilation;
    }
    source =
        (axis.stride == 1 ? source : source / axis.stride) - lead(unrolled) * axis.source_spacing;
  }
  return Section{tap, Positions{source, axis.source_spacing, axis.source_size}};
}

struct Sections {
  Section rows;
  Section columns;
};

INLINE Sections first_sections(constant Cover& cover, BlockShape shape,
                               thread const Region& block) {
  return Sections{
      first_section(cover.rows, shape.rows, shape.is_transposed, block.rows.first),
      first_section(cover.columns, shape.columns, shape.is_transposed, block.columns.first)};
}

INLINE Section next_section(constant WindowAxis& axis, Unrolled unrolled, Section section) {
  section.tap = unrolled.taps > 1 ? axis.window : section.tap + axis.tap_step;
  section.patch.first += axis.source_step;
  return section;
}

#define EACH_SECTION(section, axis, unrolled, first)           \
  for (Section section = (first); section.tap < (axis).window; \
       section = next_section(axis, unrolled, section))

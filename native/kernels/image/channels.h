// A few adjacent channels of one pixel, which a thread handles together: up to four on a GPU, and
// one vector register on a CPU. Unlike a pack, they are small enough to keep dozens in registers.
//
// In memory they are `real` or, on a GPU, also half or bfloat. `lanes` says how many there are. On
// a GPU it is 1, 2 or 4, and divides their index.
#pragma once

#include "../lib/storage.h"

// The build compiles these kernels for one pack size only, since they use no packs.
#define NO_PACKS

#if LAYOUT == SOLO

typedef compat::Register<real>::Vector Channels;
// What a load returns, before it is converted.
typedef Channels Fetched;

INLINE Channels fma_channels(Channels a, Channels b, Channels c) {
  return compat::fma_lanes(a, b, c);
}

INLINE Channels add_channels(Channels a, Channels b) { return a + b; }

INLINE ulong element_bytes(uint) { return sizeof(real); }

INLINE Fetched fetch(Source from, long index, uint lanes) {
  return compat::load_lanes((device const real*)from.data + index, lanes);
}

INLINE Channels converted(Fetched fetched, uint) { return fetched; }

INLINE void store_channels(Sink to, long index, uint lanes, Channels values) {
  device real* first = (device real*)to.data + index;
  if (to.evict_first) return compat::stream_lanes(first, values);
  compat::store_lanes(first, values, lanes);
}

#else

#define MOST_LANES 4

// Arithmetic covers every lane. The compiler drops the lanes that are never stored.
#define EACH_LANE(i) \
  UNROLL             \
  for (uint i = 0; i < MOST_LANES; ++i)

struct Channels {
  real lane[MOST_LANES];
};

// What a load returns. A thread stalls at the first use of a load, so the conversion comes later.
struct Fetched {
  Channels reals;
  uint pairs[MOST_LANES / 2];  // of half or bfloat
};

INLINE Channels fma_channels(Channels a, Channels b, Channels c) {
  EACH_LANE(i) c.lane[i] = fma(a.lane[i], b.lane[i], c.lane[i]);
  return c;
}

INLINE Channels add_channels(Channels a, Channels b) {
  EACH_LANE(i) a.lane[i] += b.lane[i];
  return a;
}

INLINE uint count_nans(Channels values, uint lanes) {
  uint count = 0;
  EACH_LANE(i) count += i < lanes && values.lane[i] != values.lane[i];
  return count;
}

INLINE ulong element_bytes(uint dtype) { return bytes_of(dtype); }

template <uint N, typename T>
INLINE void fetch_words(thread T* words, device const uchar* first, uint bytes) {
  const Wide<T, N> block = read_wide<T, N>(first, bytes);
  UNROLL
  for (uint i = 0; i < N; ++i) words[i] = block.part[i];
}

template <uint N, typename T>
INLINE void store_words(device uchar* first, thread const T* words) {
  Wide<T, N> block;
  UNROLL
  for (uint i = 0; i < N; ++i) block.part[i] = words[i];
  *(device Wide<T, N>*)first = block;
}

INLINE Fetched fetch(Source from, long index, uint lanes) {
  const uint bytes = bytes_of(from.dtype);
  device const uchar* first = from.data + index * long(bytes);
  Fetched fetched = {};
  if (bytes == 2) {
    if (lanes == 1) fetched.pairs[0] = *(device const ushort*)first;
    if (lanes == 2) fetch_words<1>(fetched.pairs, first, bytes);
    if (lanes == 4) fetch_words<2>(fetched.pairs, first, bytes);
  } else {
    if (lanes == 1) fetch_words<1>(fetched.reals.lane, first, bytes);
    if (lanes == 2) fetch_words<2>(fetched.reals.lane, first, bytes);
    if (lanes == 4) fetch_words<4>(fetched.reals.lane, first, bytes);
  }
  return fetched;
}

INLINE Channels converted(Fetched fetched, uint dtype) {
  if (bytes_of(dtype) != 2) return fetched.reals;
  Channels values;
  EACH_LANE(i) {
    const uint bits = fetched.pairs[i / 2] >> (i % 2 * 16);
    values.lane[i] = dtype == kHalf ? from_half(bits) : from_bfloat(bits);
  }
  return values;
}

INLINE void store_channels(Sink to, long index, uint lanes, Channels values) {
  const uint bytes = bytes_of(to.dtype);
  device uchar* first = to.data + index * long(bytes);
  if (lanes == 1) {
    write_element(first, to.dtype, 0, values.lane[0]);
  } else if (bytes == 2) {
    const uint pairs[] = {to_pair(values.lane[0], values.lane[1], to.dtype),
                          to_pair(values.lane[2], values.lane[3], to.dtype)};
    if (lanes == 2) store_words<1>(first, pairs);
    if (lanes == 4) store_words<2>(first, pairs);
  } else {
    if (lanes == 2) store_words<2>(first, values.lane);
    if (lanes == 4) store_words<4>(first, values.lane);
  }
}

#endif

INLINE Channels load_channels(Source from, long index, uint lanes) {
  return converted(fetch(from, index, lanes), from.dtype);
}

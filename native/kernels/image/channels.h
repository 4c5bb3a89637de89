// A few adjacent channels of one pixel, which a thread handles together: PACK_SIZE on a GPU, and
// one vector register on a CPU. Unlike a CPU's pack, they are small enough to keep dozens in
// registers.
//
// In memory they are `real` or, on a GPU, also half or bfloat. A GPU's are aligned to their size.
// A CPU's may be fewer than LANES, and `lanes` says how many.
#pragma once

#include "../lib/storage.h"

// This tells the build which variants to compile.
#define TAKES_CHANNELS

#if LAYOUT == SOLO

#define LANES compat::Register<real>::kLanes

typedef compat::Register<real>::Vector Channels;
// What a load returns, before it is converted.
typedef Channels Fetched;

INLINE Channels fma_channels(Channels a, Channels b, Channels c) {
  return compat::fma_lanes(a, b, c);
}

INLINE Channels add_channels(Channels a, Channels b) { return a + b; }

INLINE long element_bytes(uint) { return sizeof(real); }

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

#define LANES uint(PACK_SIZE)
#define PAIRS ((PACK_SIZE + 1) / 2)

#define EACH_LANE(i) \
  UNROLL             \
  for (uint i = 0; i < LANES; ++i)

struct Channels {
  real lane[LANES];
};

// What a load returns. A thread stalls at the first use of a load, so the conversion comes later.
struct Fetched {
  Wide<real, LANES> reals;
  Wide<uint, PAIRS> pairs;  // of half or bfloat
};

INLINE Channels fma_channels(Channels a, Channels b, Channels c) {
  EACH_LANE (i) c.lane[i] = fma(a.lane[i], b.lane[i], c.lane[i]);
  return c;
}

INLINE Channels add_channels(Channels a, Channels b) {
  EACH_LANE (i) a.lane[i] += b.lane[i];
  return a;
}

INLINE uint count_nans(Channels values) {
  uint count = 0;
  EACH_LANE (i) count += values.lane[i] != values.lane[i];
  return count;
}

// Makes the loads before this point start together. NVIDIA's assembler would otherwise delay some
// to save registers, which can halve the speed.
INLINE void keep_loads_above() {
#ifdef JAXMPS_LOAD_BARRIER
  compat::load_barrier();
#endif
}

INLINE long element_bytes(uint dtype) { return bytes_of(dtype); }

INLINE Fetched fetch(Source from, long index, uint) {
  const uint bytes = bytes_of(from.dtype);
  device const uchar* first = from.data + index * long(bytes);
  Fetched fetched = {};
  if (bytes != 2) {
    fetched.reals = read_wide<real, LANES>(first, bytes);
  } else if (LANES == 1) {
    fetched.pairs.part[0] = *(device const ushort*)first;
  } else {
    fetched.pairs = read_wide<uint, PAIRS>(first, bytes);
  }
  return fetched;
}

INLINE Channels converted(Fetched fetched, uint dtype) {
  Channels values;
  EACH_LANE (i) {
    const uint bits = fetched.pairs.part[i / 2] >> (i % 2 * 16);
    const real widened = dtype == kHalf ? from_half(bits) : from_bfloat(bits);
    values.lane[i] = bytes_of(dtype) == 2 ? widened : fetched.reals.part[i];
  }
  return values;
}

INLINE void store_channels(Sink to, long index, uint, Channels values) {
  const uint bytes = bytes_of(to.dtype);
  device uchar* first = to.data + index * long(bytes);
  if (LANES == 1) {
    write_element(first, to.dtype, 0, values.lane[0]);
  } else if (bytes == 2) {
    Wide<uint, PAIRS> pairs = {};
    UNROLL
    for (uint i = 1; i < LANES; i += 2) {
      pairs.part[i / 2] = to_pair(values.lane[i - 1], values.lane[i], to.dtype);
    }
    *(device Wide<uint, PAIRS>*)first = pairs;
  } else {
    Wide<real, LANES> reals;
    EACH_LANE (i) reals.part[i] = values.lane[i];
    *(device Wide<real, LANES>*)first = reals;
  }
}

#endif

INLINE Channels load_channels(Source from, long index, uint lanes) {
  return converted(fetch(from, index, lanes), from.dtype);
}

INLINE Source advanced(Source from, long elements) {
  return Source{from.data + elements * element_bytes(from.dtype), from.dtype};
}

INLINE Sink advanced(Sink to, long elements) {
  return Sink{to.data + elements * element_bytes(to.dtype), to.dtype, to.evict_first};
}

// A few adjacent channels of one pixel, which a thread handles together: PACK_SIZE on a GPU, and
// one vector register on a CPU. Unlike a CPU's pack, they are small enough to keep dozens in
// registers.
//
// In memory they are `real` or, on a GPU, also half or bfloat. A GPU's are aligned to their size.
// A CPU's may be fewer than LANES, and `lanes` says how many.
#pragma once

#include "../lib/storage.h"

// This tells the build which variants to compile. TAKES_WIDE_CHANNELS adds packs of 4 and 8.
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

INLINE Channels scaled(Channels values, real factor) { return values * factor; }

INLINE Channels filled(real value) { return value - Channels{}; }

INLINE Channels where_equal(Channels a, Channels b, Channels then, Channels otherwise) {
  return a == b ? then : otherwise;
}

INLINE Channels where_at_least(Channels a, Channels b, Channels then, Channels otherwise) {
  return a >= b ? then : otherwise;
}

INLINE long element_bytes(uint) { return sizeof(real); }

INLINE Fetched fetch(Source from, long index, uint lanes) {
  return compat::load_lanes((device const real*)from.data + index, lanes);
}

INLINE Channels converted(Fetched fetched, uint) { return fetched; }

INLINE Fetched as_if_fetched(real value, uint) { return filled(value); }

INLINE void store_channels(Sink to, long index, uint lanes, Channels values) {
  device real* first = (device real*)to.data + index;
  if (to.evict_first) return compat::stream_lanes(first, values);
  compat::store_lanes(first, values, lanes);
}

INLINE Fetched fetch_bytes(device const uchar* first, uint lanes) {
  return compat::load_byte_lanes<real>(first, lanes);
}

INLINE Channels converted_bytes(Fetched fetched) { return fetched; }

INLINE void store_bytes(device uchar* first, uint lanes, Channels values) {
  compat::store_byte_lanes<real>(first, values, lanes);
}

#else

#define LANES uint(PACK_SIZE)
#define PAIRS ((PACK_SIZE + 1) / 2)
#define QUADS ((PACK_SIZE + 3) / 4)

#define EACH_LANE(i) \
  UNROLL             \
  for (uint i = 0; i < LANES; ++i)

struct Channels {
  real lane[LANES];
};

// What a load returns. A thread stalls at the first use of a load, so the conversion comes later.
struct Fetched {
  Wide<real, LANES> reals;
  Wide<uint, PAIRS> pairs;  // of half or bfloat, or else bytes, four to a word
};

INLINE Channels fma_channels(Channels a, Channels b, Channels c) {
  EACH_LANE (i) c.lane[i] = fma(a.lane[i], b.lane[i], c.lane[i]);
  return c;
}

INLINE Channels add_channels(Channels a, Channels b) {
  EACH_LANE (i) a.lane[i] += b.lane[i];
  return a;
}

INLINE Channels scaled(Channels values, real factor) {
  EACH_LANE (i) values.lane[i] *= factor;
  return values;
}

INLINE Channels filled(real value) {
  Channels values;
  EACH_LANE (i) values.lane[i] = value;
  return values;
}

INLINE Channels where_equal(Channels a, Channels b, Channels then, Channels otherwise) {
  EACH_LANE (i) a.lane[i] = a.lane[i] == b.lane[i] ? then.lane[i] : otherwise.lane[i];
  return a;
}

INLINE Channels where_at_least(Channels a, Channels b, Channels then, Channels otherwise) {
  EACH_LANE (i) a.lane[i] = a.lane[i] >= b.lane[i] ? then.lane[i] : otherwise.lane[i];
  return a;
}

INLINE uint count_nans(Channels values) {
  uint count = 0;
  EACH_LANE (i) count += values.lane[i] != values.lane[i];
  return count;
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

INLINE Fetched as_if_fetched(real value, uint dtype) {
  Fetched fetched;
  EACH_LANE (i) {
    fetched.reals.part[i] = value;
    fetched.pairs.part[i / 2] = to_pair(value, value, dtype);
  }
  return fetched;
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

// These three are for whole numbers below 256, which are stored as one byte each.
INLINE Fetched fetch_bytes(device const uchar* first, uint) {
  Fetched fetched = {};
  if (LANES < 4) {
    EACH_LANE (i) fetched.pairs.part[0] |= uint(first[i]) << (8 * i);
  } else {
    const Wide<uint, QUADS> words = read_wide<uint, QUADS>(first, 1);
    EACH_LANE (i) fetched.pairs.part[i / 4] = words.part[i / 4];
  }
  return fetched;
}

INLINE Channels converted_bytes(Fetched fetched) {
  Channels values;
  EACH_LANE (i) values.lane[i] = real(fetched.pairs.part[i / 4] >> (i % 4 * 8) & 0xff);
  return values;
}

INLINE void store_bytes(device uchar* first, uint, Channels values) {
  if (LANES < 4) {
    EACH_LANE (i) first[i] = uchar(values.lane[i]);
  } else {
    Wide<uint, QUADS> words = {};
    EACH_LANE (i) words.part[i / 4] += uint(values.lane[i]) << (i % 4 * 8);
    *(device Wide<uint, QUADS>*)first = words;
  }
}

#endif

// Makes the loads before this point start together. NVIDIA's assembler would otherwise delay some
// to save registers, which can halve the speed.
INLINE void keep_loads_above() {
#ifdef JAXMPS_LOAD_BARRIER
  compat::load_barrier();
#endif
}

// Lets a CPU's stores bypass its cache, if the plan asks for that.
INLINE Sink streamed_if(bool streams, Sink to) {
#if LAYOUT == SOLO
  to.evict_first = streams && compat::can_stream_lanes(to.data);
#else
  (void)streams;
#endif
  return to;
}

// For an array that is read in the order of memory. A CPU prefetches what comes a little later.
INLINE Fetched fetch_in_order(Source from, long index, uint lanes) {
#if LAYOUT == SOLO
  compat::prefetch(from.data, index * sizeof(real) + 2048, 1);
#endif
  return fetch(from, index, lanes);
}

INLINE Channels load_channels(Source from, long index, uint lanes) {
  return converted(fetch(from, index, lanes), from.dtype);
}

INLINE Source advanced(Source from, long elements) {
  return Source{from.data + elements * element_bytes(from.dtype), from.dtype};
}

INLINE Sink advanced(Sink to, long elements) {
  return Sink{to.data + elements * element_bytes(to.dtype), to.dtype, to.evict_first};
}

// Moves packs between memory, in any stored type, and a thread, where they are `real`.
#pragma once

#include "pack.h"

// kReal is how a float64 launch names float64, which Metal does not have.
enum Type : uint { kAbsent, kFloat, kHalf, kBfloat, kReal, kBool };

INLINE uint bytes_of(uint type) {
  switch (type) {
    case kFloat: return 4;
    case kHalf: return 2;
    case kBfloat: return 2;
    case kReal: return sizeof(real);
    case kBool: return 1;
    default: return 0;
  }
}

struct Source {
  device const uchar* data;
  uint type;
};

struct Sink {
  device uchar* data;
  uint type;
};

INLINE Source source(device const uchar* data, uint type, ulong first) {
  return Source{data + first * bytes_of(type), type};
}

INLINE Source source(device const real* data) { return Source{(device const uchar*)data, kReal}; }

INLINE Sink sink(device uchar* data, uint type, ulong first) {
  return Sink{data + first * bytes_of(type), type};
}

INLINE Sink sink(device real* data) { return Sink{(device uchar*)data, kReal}; }

// bfloat is kept as its bits, since not every Metal device has the type.
INLINE real from_bfloat(uint bits) { return as_type<float>(bits << 16); }
INLINE real from_half(uint bits) { return float(as_type<half>(ushort(bits))); }
INLINE uint to_half(real value) { return as_type<ushort>(half(float(value))); }

INLINE uint to_bfloat(real value) {
#ifdef JAXMPS_BFLOAT_PAIRS
  return compat::bfloat_pair(float(value), 0);
#else
  const uint bits = as_type<uint>(float(value));
  const uint nearest_even = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  return value == value ? nearest_even : 0x7fc0;
#endif
}

INLINE uint to_pair(real low, real high, uint type) {
  if (type == kHalf) return to_half(low) | (to_half(high) << 16);
#ifdef JAXMPS_BFLOAT_PAIRS
  return compat::bfloat_pair(float(low), float(high));
#else
  return to_bfloat(low) | (to_bfloat(high) << 16);
#endif
}

// Single elements, in either address space. Other compilers cannot overload on that.
#define ELEMENT_ACCESS(space, read_element, write_element)                           \
  INLINE real read_element(space const uchar* data, uint type, ulong index) {        \
    switch (type) {                                                                  \
      case kFloat: return ((space const float*)data)[index];                         \
      case kHalf: return from_half(((space const ushort*)data)[index]);              \
      case kBfloat: return from_bfloat(((space const ushort*)data)[index]);          \
      case kReal: return ((space const real*)data)[index];                           \
      default: return data[index] != 0;                                              \
    }                                                                                \
  }                                                                                  \
  INLINE void write_element(space uchar* data, uint type, ulong index, real value) { \
    switch (type) {                                                                  \
      case kFloat: ((space float*)data)[index] = float(value); break;                \
      case kHalf: ((space ushort*)data)[index] = ushort(to_half(value)); break;      \
      case kBfloat: ((space ushort*)data)[index] = ushort(to_bfloat(value)); break;  \
      default: ((space real*)data)[index] = value;                                   \
    }                                                                                \
  }
ELEMENT_ACCESS(device, read_element, write_element)
ELEMENT_ACCESS(threadgroup, read_staged, write_staged)

INLINE real read(Source from, ulong index) { return read_element(from.data, from.type, index); }

INLINE void write(Sink to, ulong index, real value) {
  write_element(to.data, to.type, index, value);
}

// A block that one or two instructions move.
template <typename T, uint N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Wide {
  T part[N];
};

#if LAYOUT == ALIGNED

template <typename T, uint N>
INLINE Wide<T, N> load_wide(Source from, Span span) {
  return *(device const Wide<T, N>*)(from.data + span.offset * bytes_of(from.type));
}

template <typename T, uint N>
INLINE void store_wide(Sink to, Span span, Wide<T, N> block) {
  *(device Wide<T, N>*)(to.data + span.offset * bytes_of(to.type)) = block;
}

INLINE void load(thread Pack& pack, Source from, Span span) {
  if (from.type == kFloat) {
    const Wide<float, WIDTH> block = load_wide<float, WIDTH>(from, span);
    EACH_LANE (i, span) pack.lane[i] = block.part[i];
  } else if (from.type == kReal) {
    const Wide<real, WIDTH> block = load_wide<real, WIDTH>(from, span);
    EACH_LANE (i, span) pack.lane[i] = block.part[i];
  } else if (from.type == kBool) {
    const Wide<uint, WIDTH / 4> block = load_wide<uint, WIDTH / 4>(from, span);
    EACH_LANE (i, span) pack.lane[i] = ((block.part[i / 4] >> (i % 4 * 8)) & 0xff) != 0;
  } else {
    const Wide<uint, WIDTH / 2> block = load_wide<uint, WIDTH / 2>(from, span);
    EACH_LANE (i, span) {
      const uint bits = block.part[i / 2] >> (i % 2 * 16);
      pack.lane[i] = from.type == kHalf ? from_half(bits) : from_bfloat(bits);
    }
  }
}

INLINE void store(Sink to, Span span, thread const Pack& pack) {
  if (to.type == kFloat) {
    Wide<float, WIDTH> block;
    EACH_LANE (i, span) block.part[i] = float(pack.lane[i]);
    store_wide(to, span, block);
  } else if (to.type == kReal) {
    Wide<real, WIDTH> block;
    EACH_LANE (i, span) block.part[i] = pack.lane[i];
    store_wide(to, span, block);
  } else {
    Wide<uint, WIDTH / 2> block;
    UNROLL
    for (uint i = 0; i < WIDTH / 2; ++i) {
      block.part[i] = to_pair(pack.lane[2 * i], pack.lane[2 * i + 1], to.type);
    }
    store_wide(to, span, block);
  }
}

#elif LAYOUT == INTERLEAVED

// Idle lanes read lane 0's element: behind a branch, each load would wait for the one before.
INLINE void load(thread Pack& pack, Source from, Span span) {
  device const uchar* first = from.data + span.offset * bytes_of(from.type);
  UNROLL
  for (uint i = 0; i < WIDTH; ++i) {
    pack.lane[i] = read_element(first, from.type, i < span.count ? i * span.stride : 0);
  }
}

INLINE void store(Sink to, Span span, thread const Pack& pack) {
  device uchar* first = to.data + span.offset * bytes_of(to.type);
  EACH_LANE (i, span) write_element(first, to.type, i * span.stride, pack.lane[i]);
}

#else
#include "storage_solo.h"
#endif

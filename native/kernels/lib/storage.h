// Loads and stores of packs. Elements have any dtype in memory, and are `real` in a thread.
#pragma once

#include "pack.h"

// kReal is the launch's `real`. It is the only name for float64, which Metal does not have.
enum Dtype : uint { kAbsent, kFloat, kHalf, kBfloat, kReal, kBool };

INLINE uint bytes_of(uint dtype) {
  switch (dtype) {
    case kFloat: return 4;
    case kHalf: return 2;
    case kBfloat: return 2;
    case kReal: return sizeof(real);
    case kBool: return 1;
    default: return 0;
  }
}

// The `shared` field of a parameter struct has a flag for each input, set if all items read the
// same copy of it. CUDA compiles the flags in as bits, because a separate offset for each input
// would cost registers. Metal cannot, because it compiles a kernel before the flags are known.
#ifdef FIXED_SHARED
#define IS_SHARED(p, input) (FIXED_SHARED >> (&(p).shared.input - (constant uint*)&(p).shared) & 1)
#else
#define IS_SHARED(p, input) (p).shared.input
#endif

// The item to read from an input: 0 if the input is shared.
#define ITEM_IN(p, input, item) (IS_SHARED(p, input) != 0 ? 0u : (item))

// A Source is an array to read, and a Sink is an array to write.
struct Source {
  device const uchar* data;
  uint dtype;
};

struct Sink {
  device uchar* data;
  uint dtype;
  bool evict_first =
      false;  // a hint that nothing reads these stores soon, so the cache need not keep them
};

INLINE Source source(device const uchar* data, uint dtype, ulong first) {
  return Source{data + first * bytes_of(dtype), dtype};
}

INLINE Source source(device const real* data) { return Source{(device const uchar*)data, kReal}; }

INLINE Sink sink(device uchar* data, uint dtype, ulong first) {
  return Sink{data + first * bytes_of(dtype), dtype};
}

INLINE Sink sink(device real* data) { return Sink{(device uchar*)data, kReal}; }

// bfloat is handled as raw bits, because not every Metal device has the type.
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

// Packs two values into one word, as half or bfloat.
INLINE uint to_pair(real low, real high, uint dtype) {
  if (dtype == kHalf) return to_half(low) | (to_half(high) << 16);
#ifdef JAXMPS_BFLOAT_PAIRS
  return compat::bfloat_pair(float(low), float(high));
#else
  return to_bfloat(low) | (to_bfloat(high) << 16);
#endif
}

// Rounds the elements as storing them in that dtype would.
INLINE void round_to(thread Pack& pack, uint dtype, Span span) {
  if (dtype == kHalf) {
    EACH_ELEMENT (i, span) pack.element[i] = from_half(to_half(pack.element[i]));
  } else if (dtype == kBfloat) {
    EACH_ELEMENT (i, span) pack.element[i] = from_bfloat(to_bfloat(pack.element[i]));
  } else if (dtype == kFloat && sizeof(real) != 4) {
    EACH_ELEMENT (i, span) pack.element[i] = float(pack.element[i]);
  }
}

// Defines functions that read and write one element. Only Metal can overload on the address space,
// so each address space gets its own names.
#define ELEMENT_ACCESS(space, read_element, write_element)                            \
  INLINE real read_element(space const uchar* data, uint dtype, ulong index) {        \
    switch (dtype) {                                                                  \
      case kFloat: return ((space const float*)data)[index];                          \
      case kHalf: return from_half(((space const ushort*)data)[index]);               \
      case kBfloat: return from_bfloat(((space const ushort*)data)[index]);           \
      case kReal: return ((space const real*)data)[index];                            \
      default: return data[index] != 0;                                               \
    }                                                                                 \
  }                                                                                   \
  INLINE void write_element(space uchar* data, uint dtype, ulong index, real value) { \
    switch (dtype) {                                                                  \
      case kFloat: ((space float*)data)[index] = float(value); break;                 \
      case kHalf: ((space ushort*)data)[index] = ushort(to_half(value)); break;       \
      case kBfloat: ((space ushort*)data)[index] = ushort(to_bfloat(value)); break;   \
      default: ((space real*)data)[index] = value;                                    \
    }                                                                                 \
  }
ELEMENT_ACCESS(device, read_element, write_element)
ELEMENT_ACCESS(threadgroup, read_staged, write_staged)

INLINE real read(Source from, ulong index) { return read_element(from.data, from.dtype, index); }

INLINE void write(Sink to, ulong index, real value) {
  write_element(to.data, to.dtype, index, value);
}

// A block of memory that one or two instructions can load or store.
template <typename T, uint N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Wide {
  T part[N];
};

// Every wide read of an input must use this function. MLX passes a slice as an offset into its
// parent array, so on jax-mps an input is aligned only to its element size. There the elements are
// read one by one, as in MLX's own kernels.
template <typename T, uint N>
INLINE Wide<T, N> read_wide(device const uchar* first, uint element_bytes) {
#ifdef JAXMPS_UNALIGNED_INPUTS
  Wide<T, N> block;
  UNROLL
  for (uint i = 0; i < N; ++i) {
    device const uchar* bytes = first + 4 * i;
    uint word;
    if (element_bytes == 1) {
      word = bytes[0] | uint(bytes[1]) << 8 | uint(bytes[2]) << 16 | uint(bytes[3]) << 24;
    } else if (element_bytes == 2) {
      word = ((device const ushort*)bytes)[0] | uint(((device const ushort*)bytes)[1]) << 16;
    } else {
      word = *(device const uint*)bytes;
    }
    block.part[i] = as_type<T>(word);
  }
  return block;
#else
  (void)element_bytes;
  return *(device const Wide<T, N>*)first;
#endif
}

#if LAYOUT == ALIGNED

template <typename T, uint N>
INLINE Wide<T, N> load_wide(Source from, Span span) {
  const uint bytes = bytes_of(from.dtype);
  return read_wide<T, N>(from.data + span.offset * bytes, bytes);
}

template <typename T, uint N>
INLINE void store_wide(Sink to, Span span, Wide<T, N> block) {
  device uchar* first = to.data + span.offset * bytes_of(to.dtype);
#ifdef JAXMPS_EVICT_FIRST_STORES
  if (to.evict_first && sizeof(block) == 16) return compat::store_evict_first(first, &block);
#endif
  *(device Wide<T, N>*)first = block;
}

template <typename From>
INLINE void load(thread Pack& pack, From from, Span span) {
  if (from.dtype == kFloat) {
    const Wide<float, PACK_SIZE> block = load_wide<float, PACK_SIZE>(from, span);
    EACH_ELEMENT (i, span) pack.element[i] = block.part[i];
  } else if (from.dtype == kReal) {
    const Wide<real, PACK_SIZE> block = load_wide<real, PACK_SIZE>(from, span);
    EACH_ELEMENT (i, span) pack.element[i] = block.part[i];
  } else if (from.dtype == kBool) {
    const Wide<uint, PACK_SIZE / 4> block = load_wide<uint, PACK_SIZE / 4>(from, span);
    EACH_ELEMENT (i, span) pack.element[i] = ((block.part[i / 4] >> (i % 4 * 8)) & 0xff) != 0;
  } else {
    const Wide<uint, PACK_SIZE / 2> block = load_wide<uint, PACK_SIZE / 2>(from, span);
    EACH_ELEMENT (i, span) {
      const uint bits = block.part[i / 2] >> (i % 2 * 16);
      pack.element[i] = from.dtype == kHalf ? from_half(bits) : from_bfloat(bits);
    }
  }
}

INLINE void store(Sink to, Span span, thread const Pack& pack) {
  if (to.dtype == kFloat) {
    Wide<float, PACK_SIZE> block;
    EACH_ELEMENT (i, span) block.part[i] = float(pack.element[i]);
    store_wide(to, span, block);
  } else if (to.dtype == kReal) {
    Wide<real, PACK_SIZE> block;
    EACH_ELEMENT (i, span) block.part[i] = pack.element[i];
    store_wide(to, span, block);
  } else {
    Wide<uint, PACK_SIZE / 2> block;
    UNROLL
    for (uint i = 0; i < PACK_SIZE / 2; ++i) {
      block.part[i] = to_pair(pack.element[2 * i], pack.element[2 * i + 1], to.dtype);
    }
    store_wide(to, span, block);
  }
}

#elif LAYOUT == STRIDED

// Past the end of the span, this reads the first element again. A branch around each load would
// make it wait for the previous one.
INLINE void load(thread Pack& pack, Source from, Span span) {
  device const uchar* first = from.data + span.offset * bytes_of(from.dtype);
  UNROLL
  for (uint i = 0; i < PACK_SIZE; ++i) {
    pack.element[i] = read_element(first, from.dtype, i < span.count ? i * span.stride : 0);
  }
}

INLINE void store(Sink to, Span span, thread const Pack& pack) {
  device uchar* first = to.data + span.offset * bytes_of(to.dtype);
  EACH_ELEMENT (i, span) write_element(first, to.dtype, i * span.stride, pack.element[i]);
}

#else
#include "storage_solo.h"
#endif

// One vector register of a CPU, for kernels that keep many sums in registers. Compilers would keep
// an array of such sums in memory.
#pragma once

namespace compat {

template <typename T>
struct Register {
  typedef T Vector __attribute__((vector_size(kVectorBytes)));
  typedef T Unaligned __attribute__((vector_size(kVectorBytes), aligned(sizeof(T))));
  static constexpr uint kLanes = kVectorBytes / sizeof(T);
};

// Fuses where metal::fma does. The build forbids compilers to fuse a * b + c by themselves.
template <typename Vector>
JAXMPS_INLINE Vector fma_lanes(Vector a, Vector b, Vector c) {
#if defined(__FMA__)
  if constexpr (sizeof(c[0]) == 4) asm("vfmadd231ps %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
  if constexpr (sizeof(c[0]) == 8) asm("vfmadd231pd %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
  return c;
#elif defined(__aarch64__)
  if constexpr (sizeof(c[0]) == 4) asm("fmla %0.4s, %1.4s, %2.4s" : "+w"(c) : "w"(a), "w"(b));
  if constexpr (sizeof(c[0]) == 8) asm("fmla %0.2d, %1.2d, %2.2d" : "+w"(c) : "w"(a), "w"(b));
  return c;
#else
  return a * b + c;
#endif
}

// Hides where a pointer came from. A compiler then steps it along with one addition, where it would
// otherwise keep an offset for each step and run out of registers.
template <typename T>
JAXMPS_INLINE T* opaque(T* pointer) {
  asm("" : "+r"(pointer));
  return pointer;
}

// Whether part of a vector of floats loads as fast as a whole one.
#if defined(__AVX512F__)
constexpr bool kHasMaskedLoads = true;
#else
constexpr bool kHasMaskedLoads = false;
#endif

// Reads only the first `count` lanes. The others are 0.
template <typename T>
JAXMPS_INLINE typename Register<T>::Vector load_lanes(const T* from, uint count) {
  typename Register<T>::Vector vector = {};
#if defined(__AVX512F__)
  if constexpr (sizeof(T) == 4) {
    return __builtin_ia32_loadups512_mask(from, vector, ushort((1u << count) - 1));
  }
#endif
  if (count == Register<T>::kLanes) return *(const typename Register<T>::Unaligned*)from;
  for (uint i = 0; i < count; ++i) vector[i] = from[i];
  return vector;
}

// Writes only the first `count` lanes.
template <typename T>
JAXMPS_INLINE void store_lanes(T* to, typename Register<T>::Vector vector, uint count) {
#if defined(__AVX512F__)
  if constexpr (sizeof(T) == 4) {
    return __builtin_ia32_storeups512_mask(to, vector, ushort((1u << count) - 1));
  }
#endif
  if (count == Register<T>::kLanes) {
    *(typename Register<T>::Unaligned*)to = vector;
  } else {
    for (uint i = 0; i < count; ++i) to[i] = vector[i];
  }
}

// For a vector whose lanes are whole numbers below 256, and take one byte each in memory.
template <typename T>
struct ByteLanes {
  typedef uchar Bytes __attribute__((vector_size(Register<T>::kLanes)));
  typedef short Shorts __attribute__((vector_size(Register<T>::kLanes * sizeof(short))));
  typedef int Integers __attribute__((vector_size(Register<T>::kLanes * sizeof(int))));
};

template <typename T>
JAXMPS_INLINE typename Register<T>::Vector load_byte_lanes(const uchar* from, uint count) {
  typedef typename Register<T>::Vector Vector;
  typename ByteLanes<T>::Bytes bytes = {};
#if defined(__AVX512F__)
  if constexpr (sizeof(T) == 4) {
    typename ByteLanes<T>::Integers integers;
    asm("vpmovzxbd %1, %0%{%2%}%{z%}"
        : "=v"(integers)
        : "m"(*(const uchar(*)[sizeof(bytes)])from), "Yk"(ushort((1u << count) - 1)));
    return __builtin_convertvector(integers, Vector);
  }
#endif
  if (count == sizeof(bytes)) {
    __builtin_memcpy(&bytes, from, sizeof(bytes));
  } else {
    for (uint i = 0; i < count; ++i) bytes[i] = from[i];
  }
  // GCC converts a lane at a time unless each step at most doubles the width.
  const auto shorts = __builtin_convertvector(bytes, typename ByteLanes<T>::Shorts);
  const auto integers = __builtin_convertvector(shorts, typename ByteLanes<T>::Integers);
  return __builtin_convertvector(integers, Vector);
}

template <typename T>
JAXMPS_INLINE void store_byte_lanes(uchar* to, typename Register<T>::Vector vector, uint count) {
  const auto integers = __builtin_convertvector(vector, typename ByteLanes<T>::Integers);
#if defined(__AVX512F__)
  if constexpr (sizeof(T) == 4) {
    asm("vpmovdb %1, %0%{%2%}"
        : "+m"(*(uchar(*)[Register<T>::kLanes])to)
        : "v"(integers), "Yk"(ushort((1u << count) - 1)));
    return;
  }
#endif
  const auto shorts = __builtin_convertvector(integers, typename ByteLanes<T>::Shorts);
  const auto bytes = __builtin_convertvector(shorts, typename ByteLanes<T>::Bytes);
  if (count == sizeof(bytes)) {
    __builtin_memcpy(to, &bytes, sizeof(bytes));
  } else {
    for (uint i = 0; i < count; ++i) to[i] = bytes[i];
  }
}

// Whether vectors can be written to this array without reading their cache lines first. That pays
// only if each one fills a line.
JAXMPS_INLINE bool can_stream_lanes(const void* array) {
  return kVectorBytes == kLineBytes && ulong(array) % kLineBytes == 0;
}

template <typename T>
JAXMPS_INLINE void stream_lanes(T* to, typename Register<T>::Vector vector) {
  if constexpr (kVectorBytes == kLineBytes) stream_line((uchar*)to, (const uchar*)&vector);
}

}  // namespace compat

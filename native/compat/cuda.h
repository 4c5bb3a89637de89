// Metal's types and functions on NVIDIA GPUs. NVRTC supplies uint3 and the maths functions.
//
// `compat` has the primitives that Metal lacks. Each comes with a JAXMPS_ macro, which a kernel
// tests so that it can fall back to plain MSL.
#pragma once

#if __CUDA_ARCH__ >= 700
#define JAXMPS_PARAMS __grid_constant__ const
#else
#define JAXMPS_PARAMS const
#endif

// Promising that buffers do not overlap lets loads go through the read-only cache.
#ifdef BUFFERS_OVERLAP
#define JAXMPS_RESTRICT
#else
#define JAXMPS_RESTRICT __restrict__
#endif

// The launch bound. A kernel may use as many registers as a block of this many threads could.
#ifndef RESIDENT_THREADS
#define RESIDENT_THREADS THREADS_BOUND
#endif

namespace metal {

using ::exp, ::fabs, ::fma, ::fmax, ::isfinite, ::log, ::max, ::min, ::rsqrt, ::uint3;

template <typename To, typename From>
inline To as_type(From from) {
  static_assert(sizeof(To) == sizeof(From), "as_type needs types of one size");
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

struct half {
  half() = default;
  explicit half(float value) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value)); }
  operator float() const {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }
  ushort bits;
};

enum class mem_flags { mem_none, mem_device, mem_threadgroup };

inline void threadgroup_barrier(mem_flags) { __syncthreads(); }

namespace fast {
inline float divide(float a, float b) { return __fdividef(a, b); }
inline double divide(double a, double b) { return a / b; }
inline float exp(float x) { return __expf(x); }
inline double exp(double x) { return ::exp(x); }
inline float log(float x) { return __logf(x); }
inline double log(double x) { return ::log(x); }
}  // namespace fast

}  // namespace metal

namespace compat {

#if __CUDA_ARCH__ >= 800
#define JAXMPS_BFLOAT_PAIRS
inline uint bfloat_pair(float low, float high) {
  uint bits;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
}
#endif

// Returns the parameter struct, as compile-time constants if the launch defines FIXED_PARAMS.
#ifdef FIXED_PARAMS
template <typename T>
inline T parameters(const T&) {
  struct Words {
    uint word[sizeof(T) / 4];
  };
  return metal::as_type<T>(Words{{FIXED_PARAMS}});
}
#else
template <typename T>
inline const T& parameters(const T& given) {
  return given;
}
#endif

// Prefetches into the L2 cache. Unlike an early load, this does not occupy a register.
#define JAXMPS_PREFETCHES
inline void prefetch(const void* data) { asm volatile("prefetch.global.L2 [%0];" : : "l"(data)); }

// The assembler moves no load across this instruction, which only ticks a profiler's counter.
#define JAXMPS_LOAD_BARRIER
inline void load_barrier() { asm volatile("pmevent 0;" : : : "memory"); }

// Stores 16 bytes, and marks their line as the first for the L2 cache to evict.
#define JAXMPS_EVICT_FIRST_STORES
inline void store_evict_first(void* to, const void* from) {
  uint words[4];
  memcpy(words, from, sizeof(words));
  asm volatile("st.global.cs.v4.b32 [%0], {%1, %2, %3, %4};"
               :
               : "l"(to), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

#if __CUDA_ARCH__ >= 800
// Starts an asynchronous copy from device memory to threadgroup memory, which uses no registers.
// The size is 8 bytes or a multiple of 16. The rest of the cache line is fetched into L2 as well,
// for the neighbouring threadgroup that will soon need it.
#define JAXMPS_ASYNC_COPIES
inline void start_copy(void* to, const void* from, uint bytes) {
  const uint place = uint(__cvta_generic_to_shared(to));
  if (bytes == 8)
    asm volatile("cp.async.ca.shared.global [%0], [%1], 8;" : : "r"(place), "l"(from) : "memory");
  for (uint i = 0; i + 16 <= bytes; i += 16) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;"
                 :
                 : "r"(place + i), "l"((const uchar*)from + i)
                 : "memory");
  }
}

inline void await_copies() { asm volatile("cp.async.wait_all;" : : : "memory"); }
#endif

#if __CUDA_ARCH__ >= 700
// Loads and stores that are visible to the other threadgroups of the launch. Each 8-byte word is
// atomic.
#define JAXMPS_COHERENT_ACCESS
template <typename T>
inline T load_coherently(const T* from) {
  ulong words[sizeof(T) / 8];
  if (sizeof(T) == 8)
    asm volatile("ld.relaxed.gpu.global.b64 %0, [%1];" : "=l"(words[0]) : "l"(from) : "memory");
  for (uint i = 0; i + 1 < sizeof(T) / 8; i += 2) {
    asm volatile("ld.relaxed.gpu.global.v2.b64 {%0, %1}, [%2];"
                 : "=l"(words[i]), "=l"(words[i + 1])
                 : "l"((const ulong*)from + i)
                 : "memory");
  }
  T value;
  memcpy(&value, words, sizeof(T));
  return value;
}

template <typename T>
inline void store_coherently(T* to, T value) {
  ulong words[sizeof(T) / 8];
  memcpy(words, &value, sizeof(T));
  if (sizeof(T) == 8)
    asm volatile("st.relaxed.gpu.global.b64 [%0], %1;" : : "l"(to), "l"(words[0]) : "memory");
  for (uint i = 0; i + 1 < sizeof(T) / 8; i += 2) {
    asm volatile("st.relaxed.gpu.global.v2.b64 [%0], {%1, %2};"
                 :
                 : "l"((ulong*)to + i), "l"(words[i]), "l"(words[i + 1])
                 : "memory");
  }
}
#endif

// An atomic maximum in threadgroup memory.
#define JAXMPS_THREADGROUP_ATOMIC_MAX
inline void threadgroup_atomic_max(uint* word, uint value) { atomicMax(word, value); }

}  // namespace compat

#include "cuda_launch.h"

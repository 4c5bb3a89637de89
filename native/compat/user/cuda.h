// The primitives that the rest of this library is built on, for NVIDIA GPUs.
#pragma once

#define JAXMPS_LIBM(name) ::name
#define JAXMPS_UNROLL _Pragma("unroll")
#define JAXMPS_SITE const char *file = nullptr, int line = 0
#define JAXMPS_THREADGROUP(Holder, name) __shared__ __align__(16) decltype(Holder::name) name

#if __CUDA_ARCH__ >= 700
#define JAXMPS_PARAMS __grid_constant__ const
#else
#define JAXMPS_PARAMS const
#endif

namespace compat {

// Blocks are whole warps, and a vote does not wait for threads that have exited.
constexpr uint kWarp = 0xffffffff;

inline void barrier(const char*, int) { __syncthreads(); }
inline void order_memory(uint active) { __syncwarp(active); }
inline uint own_lane() { return threadIdx.x % 32; }

// The driver prints the message, and the launch fails.
inline void fail(const char* what, const char*, int) {
  __assertfail(what, "jaxmps.metal_kernel", 0, "the kernel", sizeof(char));
}

// The lanes of a warp may run independently, so __activemask() does not say which of them took the
// same path. Instead, every SIMD call starts with a vote among all live lanes. Lanes that skipped
// the call wait here and vote no. When all lanes are waiting, those at the earliest position
// continue.
inline void join(uint position) {
#if __CUDA_ARCH__ >= 700
  while (true) {
    if (__ballot_sync(kWarp, false) != 0) continue;
    uint earliest = ~0u;
    while (const uint earlier = __ballot_sync(kWarp, position < earliest)) {
      earliest = __shfl_sync(kWarp, position, __ffs(earlier) - 1);
    }
    if (position == earliest) return;
  }
#endif
}

inline uint active_lanes() {
#if __CUDA_ARCH__ >= 700
  return __ballot_sync(kWarp, true);
#else
  return __activemask();
#endif
}

template <typename T>
T shuffle(uint active, T value, uint source) {
  uint words[(sizeof(T) + 3) / 4] = {};
  memcpy(words, &value, sizeof(T));
  JAXMPS_UNROLL
  for (uint i = 0; i < sizeof(words) / 4; ++i) words[i] = __shfl_sync(active, words[i], source);
  memcpy(&value, words, sizeof(T));
  return value;
}

// The value that each lane of the SIMD group passed to a call. All of those lanes must call `at`
// together.
template <typename T>
struct Lanes {
  Lanes(T value, const char*, int) : own(value), active(active_lanes()), lane(own_lane()) {}

  T at(uint source) const {
    const bool is_active = active >> source & 1;
    const T value = shuffle(active, own, is_active ? source : lane);
    return is_active ? value : T();
  }

  uint ballot() const { return __ballot_sync(active, own) & active; }

  T own;
  uint active;
  uint lane;
};

inline int count_ones(ulong bits) { return __popcll(bits); }
inline int leading_zeros(ulong bits) { return __clzll(bits); }
inline ulong high_product(ulong a, ulong b) { return __umul64hi(a, b); }

// Returns the word's previous value.
inline uint compare_and_swap(uint* word, uint expected, uint desired) {
  return atomicCAS(word, expected, desired);
}
inline ulong compare_and_swap(ulong* word, ulong expected, ulong desired) {
  return atomicCAS((unsigned long long*)word, expected, desired);
}

}  // namespace compat

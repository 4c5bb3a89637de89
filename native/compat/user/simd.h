// Barriers, and the functions of SIMD groups and quad groups. They act on the active lanes: those
// that exist, have not returned, and took the same path.
#pragma once

namespace compat {

// Reconverges the lanes that leave a function, whichever return statement each takes.
struct JoinOnExit {
  ~JoinOnExit() { join(position); }
  uint position;
};

// Combines, in order, the active lanes below `end` in this lane's group of `Width` lanes.
template <uint Width, typename T, typename Combine>
T fold(const Lanes<T>& lanes, uint end, T if_none, Combine combine) {
  bool started = false;
  T total = if_none;
  for (uint i = 0; i < Width; ++i) {
    const uint source = lanes.lane / Width * Width + i;
    const T value = lanes.at(source);
    if (source >= end || !(lanes.active >> source & 1)) continue;
    total = started ? T(combine(total, value)) : value;
    started = true;
  }
  return total;
}

template <uint Width, typename T, typename Combine>
T reduce(const Lanes<T>& lanes, Combine combine) {
#ifdef __CUDACC_RTC__
  if (lanes.active == kWarp) {
    T total = lanes.own;
    JAXMPS_UNROLL
    for (uint gap = Width / 2; gap != 0; gap /= 2) {
      total = T(combine(total, shuffle(kWarp, total, lanes.lane ^ gap)));
    }
    return total;
  }
#endif
  return fold<Width>(lanes, 32, T(), combine);
}

template <uint Width, bool Inclusive, typename T, typename Combine>
T scan(const Lanes<T>& lanes, T identity, Combine combine) {
#ifdef __CUDACC_RTC__
  if (lanes.active == kWarp) {
    T total = lanes.own;
    JAXMPS_UNROLL
    for (uint gap = 1; gap < Width; gap *= 2) {
      const T earlier = shuffle(kWarp, total, (lanes.lane - gap) % 32);
      if (lanes.lane % Width >= gap) total = T(combine(earlier, total));
    }
    if (Inclusive) return total;
    total = shuffle(kWarp, total, (lanes.lane - 1) % 32);
    return lanes.lane % Width == 0 ? identity : total;
  }
#endif
  return fold<Width>(lanes, lanes.lane + Inclusive, identity, combine);
}

}  // namespace compat

namespace metal {

enum class mem_flags { mem_none = 0, mem_device = 1, mem_threadgroup = 2, mem_texture = 4 };

constexpr mem_flags operator|(mem_flags a, mem_flags b) { return mem_flags(int(a) | int(b)); }

inline void threadgroup_barrier(mem_flags, JAXMPS_SITE) { compat::barrier(file, line); }

inline void simdgroup_barrier(mem_flags, JAXMPS_SITE) {
  compat::order_memory(compat::Lanes<bool>(true, file, line).active);
}

#define JAXMPS_REDUCTION(name, width, ...)                              \
  template <typename T, compat::IfNumbers<T> = 0>                       \
  T name(T value, JAXMPS_SITE) {                                        \
    return compat::reduce<width>(compat::Lanes<T>(value, file, line),   \
                                 [](T a, T b) { return __VA_ARGS__; }); \
  }
#define JAXMPS_SCAN(name, width, inclusive, identity, op)                                   \
  template <typename T, compat::IfNumbers<T> = 0>                                           \
  T name(T value, JAXMPS_SITE) {                                                            \
    return compat::scan<width, inclusive>(compat::Lanes<T>(value, file, line), T(identity), \
                                          [](T a, T b) { return a op b; });                 \
  }
// The last argument computes the source lane from this `lane` and the caller's `n`.
#define JAXMPS_SHUFFLE(name, width, ...)                            \
  template <typename T, compat::If<__is_trivially_copyable(T)> = 0> \
  T name(T value, ushort n, JAXMPS_SITE) {                          \
    const compat::Lanes<T> lanes(value, file, line);                \
    const uint lane = lanes.lane % width;                           \
    return lanes.at(lanes.lane - lane + uint(__VA_ARGS__) % width); \
  }

#define JAXMPS_GROUP_FUNCTIONS(group, width)                                      \
  JAXMPS_REDUCTION(group##_sum, width, a + b)                                     \
  JAXMPS_REDUCTION(group##_product, width, a* b)                                  \
  JAXMPS_REDUCTION(group##_min, width, min(a, b))                                 \
  JAXMPS_REDUCTION(group##_max, width, max(a, b))                                 \
  JAXMPS_REDUCTION(group##_and, width, a& b)                                      \
  JAXMPS_REDUCTION(group##_or, width, a | b)                                      \
  JAXMPS_REDUCTION(group##_xor, width, a ^ b)                                     \
  JAXMPS_SCAN(group##_prefix_inclusive_sum, width, true, 0, +)                    \
  JAXMPS_SCAN(group##_prefix_exclusive_sum, width, false, 0, +)                   \
  JAXMPS_SCAN(group##_prefix_inclusive_product, width, true, 1, *)                \
  JAXMPS_SCAN(group##_prefix_exclusive_product, width, false, 1, *)               \
  JAXMPS_SHUFFLE(group##_broadcast, width, n)                                     \
  JAXMPS_SHUFFLE(group##_shuffle, width, n)                                       \
  JAXMPS_SHUFFLE(group##_shuffle_xor, width, lane ^ n)                            \
  JAXMPS_SHUFFLE(group##_shuffle_up, width, lane >= n ? lane - n : lane)          \
  JAXMPS_SHUFFLE(group##_shuffle_down, width, lane + n < width ? lane + n : lane) \
  JAXMPS_SHUFFLE(group##_shuffle_rotate_up, width, lane - n)                      \
  JAXMPS_SHUFFLE(group##_shuffle_rotate_down, width, lane + n)
JAXMPS_GROUP_FUNCTIONS(simd, 32)
JAXMPS_GROUP_FUNCTIONS(quad, 4)

template <typename T, compat::IfNumbers<T> = 0>
T simd_broadcast_first(T value, JAXMPS_SITE) {
  const compat::Lanes<T> lanes(value, file, line);
  return lanes.at(ctz(lanes.active));
}

struct simd_vote {
  typedef ulong vote_t;
  explicit constexpr simd_vote(vote_t bits = 0) : bits_(bits) {}
  explicit constexpr operator vote_t() const { return bits_; }
  bool any() const { return bits_ != 0; }
  bool all() const { return bits_ == 0xffffffff; }
  vote_t bits_;
};

inline simd_vote simd_ballot(bool vote, JAXMPS_SITE) {
  return simd_vote(compat::Lanes<bool>(vote, file, line).ballot());
}
inline simd_vote simd_active_threads_mask(JAXMPS_SITE) { return simd_ballot(true, file, line); }
inline bool simd_any(bool vote, JAXMPS_SITE) { return simd_ballot(vote, file, line).any(); }
inline bool simd_all(bool vote, JAXMPS_SITE) { return !simd_any(!vote, file, line); }

inline bool simd_is_first(JAXMPS_SITE) {
  const compat::Lanes<bool> lanes(true, file, line);
  return (lanes.active & ((1u << lanes.lane) - 1)) == 0;
}

}  // namespace metal

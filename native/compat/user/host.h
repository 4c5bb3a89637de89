// The primitives that the rest of this library is built on, for CPUs.
#pragma once

#define JAXMPS_LIBM(name) __builtin_##name
#define JAXMPS_UNROLL

// Errors name the line of a barrier or SIMD call.
#define JAXMPS_SITE const char *file = __builtin_FILE(), int line = __builtin_LINE()

#define JAXMPS_THREADGROUP(Holder, name)                                                   \
  static const char jaxmps_name_of_##name[] = "'" #name "'";                               \
  auto& name = *(decltype(Holder::name)*)compat::services->variable(jaxmps_name_of_##name, \
                                                                    sizeof(Holder::name))

namespace compat {

static thread_local const jaxmps::ThreadgroupServices* services;
// All fibers of a thread share this variable, so each restores its own lane after it has waited.
static thread_local uint running_lane;

inline uint own_lane() { return running_lane; }

inline void barrier(const char* file, int line) {
  const uint lane = running_lane;
  services->barrier(file, line);
  running_lane = lane;
}

inline void join(uint position) {
  const uint lane = running_lane;
  services->join(position);
  running_lane = lane;
}

inline void order_memory(uint) {}

inline void fail(const char* what, const char* file, int line) { services->fail(what, file, line); }

// The value that each lane of the SIMD group passed to a call.
template <typename T>
struct Lanes {
  static_assert(sizeof(T) <= 32, "SIMD functions take scalars and vectors");

  Lanes(T value, const char* file, int line)
      : values(services->exchange(&value, sizeof(T), file, line)),
        active(values->active),
        lane(running_lane = values->lane) {}

  T at(uint source) const { return *reinterpret_cast<const T*>(values->lanes[source]); }

  uint ballot() const {
    uint bits = 0;
    for (uint i = 0; i < 32; ++i) bits |= uint(values->lanes[i][0] != 0) << i;
    return bits & active;
  }

  const jaxmps::SimdValues* values;
  uint active;
  uint lane;
};

inline int count_ones(ulong bits) { return __builtin_popcountl(bits); }
inline int leading_zeros(ulong bits) { return bits == 0 ? 64 : __builtin_clzl(bits); }
inline ulong high_product(ulong a, ulong b) { return (unsigned __int128)a * b >> 64; }

// Returns the word's previous value.
template <typename Word>
Word compare_and_swap(Word* word, Word expected, Word desired) {
  __atomic_compare_exchange_n(word, &expected, desired, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
  return expected;
}

}  // namespace compat

// Primitives over a CPU's wide packs that compilers do not find by themselves.
#pragma once

namespace compat {

#if defined(__AVX512F__)
constexpr uint kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr uint kVectorBytes = 32;
#else
constexpr uint kVectorBytes = 16;
#endif

// Folds `count` lanes in an order that depends on nothing but the count and the instruction set.
template <typename T, typename Combine>
JAXMPS_INLINE T fold_lanes(const T* lanes, uint count, T identity, Combine combine) {
  typedef T Vector __attribute__((vector_size(kVectorBytes), aligned(sizeof(T))));
  constexpr uint kLanes = kVectorBytes / sizeof(T);
  const Vector* vectors = reinterpret_cast<const Vector*>(lanes);
  const uint whole = count / kLanes;
  T total = identity;
  if (whole != 0) {
    Vector a = Vector{} + identity, b = a, c = a, d = a;
    uint v = 0;
    for (; v + 4 <= whole; v += 4) {
      a = combine(a, vectors[v]);
      b = combine(b, vectors[v + 1]);
      c = combine(c, vectors[v + 2]);
      d = combine(d, vectors[v + 3]);
    }
    for (; v < whole; ++v) a = combine(a, vectors[v]);
    a = combine(combine(a, b), combine(c, d));
    typedef T Narrow __attribute__((vector_size(16)));
    Narrow parts[kVectorBytes / 16];
    __builtin_memcpy(parts, &a, kVectorBytes);
    for (uint i = 1; i < kVectorBytes / 16; ++i) parts[0] = combine(parts[0], parts[i]);
    total = combine(parts[0][0], parts[0][1]);
    if constexpr (sizeof(T) == 4) total = combine(total, combine(parts[0][2], parts[0][3]));
  }
  for (uint i = whole * kLanes; i < count; ++i) total = combine(total, lanes[i]);
  return total;
}

template <typename T>
JAXMPS_INLINE T sum_lanes(const T* lanes, uint count) {
  return fold_lanes(lanes, count, T(0), [](auto a, auto b) { return a + b; });
}

template <typename T>
JAXMPS_INLINE T max_lanes(const T* lanes, uint count, T at_least) {
  return fold_lanes(lanes, count, at_least, [](auto a, auto b) { return b > a ? b : a; });
}

// Harmless at any address.
JAXMPS_INLINE void prefetch(const uchar* data, uint bytes) {
  for (uint i = 0; i < bytes; i += 64) __builtin_prefetch(data + i, 0, 2);
}

}  // namespace compat

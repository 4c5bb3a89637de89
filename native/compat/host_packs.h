// Vector primitives for a CPU's wide packs, which compilers do not generate well from plain loops.
#pragma once

namespace compat {

#if defined(__AVX512F__)
constexpr uint kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr uint kVectorBytes = 32;
#else
constexpr uint kVectorBytes = 16;
#endif

template <typename T, typename Vector, typename Combine>
JAXMPS_INLINE T fold_vector(Vector vector, Combine combine) {
  typedef T Narrow __attribute__((vector_size(16)));
  Narrow parts[kVectorBytes / 16];
  __builtin_memcpy(parts, &vector, kVectorBytes);
  for (uint i = 1; i < kVectorBytes / 16; ++i) parts[0] = combine(parts[0], parts[i]);
  if constexpr (sizeof(T) == 4) {
    parts[0] = combine(parts[0], Narrow{parts[0][2], parts[0][3], parts[0][2], parts[0][3]});
  }
  return combine(parts[0][0], parts[0][1]);
}

// Reduces `count` elements, in an order that depends only on the count and the instruction set.
template <typename T, typename Combine>
JAXMPS_INLINE T fold_elements(const T* elements, uint count, T identity, Combine combine) {
  typedef T Vector __attribute__((vector_size(kVectorBytes), aligned(sizeof(T))));
  constexpr uint kVectorSize = kVectorBytes / sizeof(T);
  const Vector* vectors = reinterpret_cast<const Vector*>(elements);
  const uint whole = count / kVectorSize;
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
    total = fold_vector<T>(combine(combine(a, b), combine(c, d)), combine);
  }
  for (uint i = whole * kVectorSize; i < count; ++i) total = combine(total, elements[i]);
  return total;
}

template <typename T>
JAXMPS_INLINE T sum_elements(const T* elements, uint count) {
  return fold_elements(elements, count, T(0), [](auto a, auto b) { return a + b; });
}

template <typename T>
JAXMPS_INLINE T sum_products(const T* left, const T* right, uint count) {
  typedef T Vector __attribute__((vector_size(kVectorBytes), aligned(sizeof(T))));
  constexpr uint kVectorSize = kVectorBytes / sizeof(T);
  const auto product = [&](ulong v) {
    return ((const Vector*)left)[v] * ((const Vector*)right)[v];
  };
  const uint whole = count / kVectorSize;
  Vector a = {}, b = a, c = a, d = a;
  uint v = 0;
  for (; v + 4 <= whole; v += 4) {
    a += product(v);
    b += product(v + 1);
    c += product(v + 2);
    d += product(v + 3);
  }
  for (; v < whole; ++v) a += product(v);
  T total = fold_vector<T>((a + b) + (c + d), [](auto x, auto y) { return x + y; });
  for (uint i = whole * kVectorSize; i < count; ++i) total += left[i] * right[i];
  return total;
}

template <typename T>
JAXMPS_INLINE T max_elements(const T* elements, uint count, T at_least) {
  return fold_elements(elements, count, at_least, [](auto a, auto b) { return b > a ? b : a; });
}

// The next functions take rows that lie end to end. They access up to one vector past the last row.
template <typename T, typename Combine>
JAXMPS_INLINE void fold_rows(T* totals, const T* elements, uint rows, uint length, T identity,
                             Combine combine) {
  typedef T Vector __attribute__((vector_size(kVectorBytes), aligned(sizeof(T))));
  constexpr uint kVectorSize = kVectorBytes / sizeof(T);
  const uint whole = (length - 1) / kVectorSize;
  const Vector none = Vector{} + identity;
  Vector column;
  for (uint i = 0; i < kVectorSize; ++i) column[i] = T(whole * kVectorSize + i);
  for (uint row = 0; row < rows; ++row, elements += length) {
    const Vector* vectors = reinterpret_cast<const Vector*>(elements);
    Vector total = combine(none, column < T(length) ? vectors[whole] : none);
    for (uint v = 0; v < whole; ++v) total = combine(total, vectors[v]);
    totals[row] = fold_vector<T>(total, combine);
  }
}

template <typename T>
JAXMPS_INLINE void sum_rows(T* sums, const T* elements, uint rows, uint length) {
  fold_rows(sums, elements, rows, length, T(0), [](auto a, auto b) { return a + b; });
}

template <typename T>
JAXMPS_INLINE void max_rows(T* maxima, const T* elements, uint rows, uint length, T at_least) {
  fold_rows(maxima, elements, rows, length, at_least, [](auto a, auto b) { return b > a ? b : a; });
}

template <typename T>
JAXMPS_INLINE void fill_rows(T* elements, const T* values, uint rows, uint length) {
  typedef T Vector __attribute__((vector_size(kVectorBytes), aligned(sizeof(T))));
  for (uint row = 0; row < rows; ++row, elements += length) {
    const Vector value = values[row] - Vector{};
    for (uint i = 0; i < length; i += kVectorBytes / sizeof(T)) *(Vector*)(elements + i) = value;
  }
}

// exp(x), for x that is NaN or at most 0. It takes a third fewer instructions than exp(), because
// it needs no test for underflow: x is clamped to where the power of two comes out as 0.
JAXMPS_INLINE float exp_nonpositive(float x) {
  using metal::fma;
  x = x < -88.0f ? -88.0f : x;
  const float rounder = 0x1.8p23f + 127;
  const float shifted = fma(x, 1.44269504f, rounder);
  const float r = fma(shifted - rounder, -0.693147181f, x);
  // Estrin's scheme: a loop over this function is limited by the latency of the dependency chain,
  // not by the number of operations.
  const float square = r * r, power = metal::as_type<float>(metal::as_type<uint>(shifted) << 23);
  const float tail =
      fma(fma(r, 8.33383482e-3f, 4.18990403e-2f), square, fma(r, 1.66668877e-1f, 4.99991387e-1f));
  return fma(fma(tail, square, r), power, power);
}

// The same method in double, with a Taylor series whose next term is below 2e-16.
JAXMPS_INLINE double exp_nonpositive(double x) {
  using metal::fma;
  x = x < -709.0 ? -709.0 : x;
  const double rounder = 0x1.8p52 + 1023;
  const double shifted = fma(x, 1.4426950408889634, rounder), n = shifted - rounder;
  const double r = fma(n, -metal::kLongLn2Low, fma(n, -metal::kLongLn2High, x));
  double factorial = 479001600, series = 1 / factorial;
#pragma GCC unroll 12
  for (int k = 12; k > 0; --k) series = fma(series, r, 1 / (factorial /= k));
  return series * metal::as_type<double>(metal::as_type<ulong>(shifted) << 52);
}

// These convert as many elements as the processor's instructions can, and return that number. The
// caller converts the rest.
template <typename T>
JAXMPS_INLINE uint widen_halves(T*, const uchar*, uint) {
  return 0;
}

template <typename T>
JAXMPS_INLINE uint narrow_to_halves(uchar*, const T*, uint) {
  return 0;
}

#if defined(__F16C__)
typedef float EightFloats __attribute__((vector_size(32), aligned(4)));

JAXMPS_INLINE uint widen_halves(float* to, const uchar* from, uint count) {
  for (ulong i = 0; i < count / 8; ++i) {
    asm("vcvtph2ps %1, %0" : "=x"(((EightFloats*)to)[i]) : "m"(((const uchar(*)[16])from)[i]));
  }
  return count / 8 * 8;
}

// The 0 asks for rounding to nearest even.
JAXMPS_INLINE uint narrow_to_halves(uchar* to, const float* from, uint count) {
  for (ulong i = 0; i < count / 8; ++i) {
    asm("vcvtps2ph $0, %1, %0" : "=m"(((uchar(*)[16])to)[i]) : "x"(((const EightFloats*)from)[i]));
  }
  return count / 8 * 8;
}
#endif

constexpr uint kLineBytes = 64;
typedef uint Word __attribute__((aligned(1)));
typedef float Bytes __attribute__((vector_size(kVectorBytes), aligned(1)));

// Prefetching past the end of a buffer is harmless. The address is computed as an integer because
// such a pointer would be undefined.
JAXMPS_INLINE void prefetch(const void* data, ulong ahead, uint bytes) {
  for (uint i = 0; i < bytes; i += kLineBytes) __builtin_prefetch((void*)(ulong(data) + ahead + i));
}

JAXMPS_INLINE void copy_line(uchar* to, const uchar* from) {
  for (uint i = 0; i < kLineBytes; i += kVectorBytes) *(Bytes*)(to + i) = *(const Bytes*)(from + i);
}

// Copies less than a cache line. `bytes` is even.
JAXMPS_INLINE void copy_rest(uchar* to, const uchar* from, uint bytes) {
  if (bytes == 0) return;
#pragma GCC unroll 5
  for (uint piece = kLineBytes / 2; piece >= 2; piece /= 2) {
    if ((bytes & piece) == 0) continue;
    __builtin_memcpy(to, from, piece);
    to += piece;
    from += piece;
  }
}

// Issues one prefetch for each line that it copies, because a burst of prefetches would stall.
template <typename T>
JAXMPS_INLINE void copy_and_prefetch(T* elements, const T* data, uint count, ulong ahead) {
  uchar* to = (uchar*)elements;
  const uchar* from = (const uchar*)data;
  ulong bytes = count * sizeof(T);
  for (; bytes >= kLineBytes; bytes -= kLineBytes, to += kLineBytes, from += kLineBytes) {
    prefetch(from, ahead * sizeof(T), 1);
    copy_line(to, from);
  }
  if (bytes != 0) prefetch(from, ahead * sizeof(T), 1);
  copy_rest(to, from, uint(bytes));
}

// Writes a line with non-temporal stores, so that it need not be read first. The runtime issues the
// fence afterwards.
JAXMPS_INLINE void stream_line(uchar* to, const uchar* from) {
#if defined(__x86_64__)
  typedef float Aligned __attribute__((vector_size(kVectorBytes)));
  for (uint i = 0; i < kLineBytes; i += kVectorBytes) {
    const Aligned value = *(const Bytes*)(from + i);
#if defined(__AVX__)
    asm("vmovntps %1, %0" : "=m"(*(Aligned*)(to + i)) : "v"(value));
#else
    asm("movntps %1, %0" : "=m"(*(Aligned*)(to + i)) : "x"(value));
#endif
  }
#else
  copy_line(to, from);
#endif
}

// Writes part of a line with non-temporal stores. The processor combines it with the part that the
// next pack writes, which an ordinary store would prevent.
JAXMPS_INLINE void stream_rest(uchar* to, const uchar* from, uint bytes) {
#if defined(__x86_64__)
  for (; bytes >= 4; bytes -= 4, to += 4, from += 4) {
    asm("movnti %1, %0" : "=m"(*(uchar(*)[4])to) : "r"(*(const Word*)from));
  }
#endif
  copy_rest(to, from, bytes);
}

JAXMPS_INLINE void write(uchar* to, const uchar* from, uint bytes, bool streams) {
  ulong done = 0;
  if (!streams) {
    for (; done + kLineBytes <= bytes; done += kLineBytes) copy_line(to + done, from + done);
    return copy_rest(to + done, from + done, uint(bytes - done));
  }
  const uint to_boundary = uint(-ulong(to) % kLineBytes);
  done = to_boundary < bytes ? to_boundary : bytes;
  stream_rest(to, from, uint(done));
  for (; done + kLineBytes <= bytes; done += kLineBytes) stream_line(to + done, from + done);
  stream_rest(to + done, from + done, uint(bytes - done));
}

}  // namespace compat

// Metal's types and functions on CPUs. The float functions have no branches and no library calls,
// so that a loop over a pack vectorises.
#pragma once

#include "host_abi.h"

#define JAXMPS_INLINE inline __attribute__((always_inline))

namespace metal {

struct uint3 {
  uint x, y, z;
};

template <typename To, typename From>
JAXMPS_INLINE To as_type(From from) {
  static_assert(sizeof(To) == sizeof(From), "as_type needs types of one size");
  To to;
  __builtin_memcpy(&to, &from, sizeof(To));
  return to;
}

#include "half_bits.h"

struct half {
  half() = default;
  JAXMPS_INLINE explicit half(float value) : bits(half_bits(value)) {}
  JAXMPS_INLINE operator float() const { return half_value(bits); }
  ushort bits;
};

enum class mem_flags { mem_none, mem_device, mem_threadgroup };

inline thread_local void (*wait_for_threadgroup)(int line);

inline void threadgroup_barrier(mem_flags, int line = __builtin_LINE()) {
  wait_for_threadgroup(line);
}

// Without an FMA instruction, a true fma would be a slow library call, so it is left unfused. The
// kernels only need every use in one build to round the same way.
#if defined(__FMA__) || defined(__aarch64__)
JAXMPS_INLINE float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
JAXMPS_INLINE double fma(double a, double b, double c) { return __builtin_fma(a, b, c); }
#else
JAXMPS_INLINE float fma(float a, float b, float c) { return a * b + c; }
JAXMPS_INLINE double fma(double a, double b, double c) { return a * b + c; }
#endif

JAXMPS_INLINE float fabs(float x) { return __builtin_fabsf(x); }
JAXMPS_INLINE double fabs(double x) { return __builtin_fabs(x); }
JAXMPS_INLINE float rsqrt(float x) { return 1.0f / __builtin_sqrtf(x); }
JAXMPS_INLINE double rsqrt(double x) { return 1.0 / __builtin_sqrt(x); }
JAXMPS_INLINE bool isfinite(float x) { return fabs(x) < __builtin_inff(); }
JAXMPS_INLINE bool isfinite(double x) { return fabs(x) < __builtin_inf(); }
JAXMPS_INLINE double exp(double x) { return __builtin_exp(x); }

// Unlike Metal's fmax, these return `a` if either argument is NaN, which takes one instruction.
// Kernels pass the running maximum first, and it is never NaN.
JAXMPS_INLINE float fmax(float a, float b) { return b > a ? b : a; }
JAXMPS_INLINE double fmax(double a, double b) { return b > a ? b : a; }

// ln 2 in two parts; the first is short enough that its product with an exponent is exact.
constexpr float kLn2High = 0.693359375f;
constexpr float kLn2Low = -2.12194440e-4f;
constexpr double kLongLn2High = 0x1.62e42feep-1;
constexpr double kLongLn2Low = 0x1.a39ef35793c76p-33;

// exp(x) = 2^n exp(r) with |r| <= ln(2) / 2. The polynomial is a weighted least-squares fit.
JAXMPS_INLINE float exp(float x) {
  const float rounder = 0x1.8p23f;
  const float shifted = fma(x, 1.44269504f, rounder);
  const float n = shifted - rounder;
  const float r = fma(n, -kLn2Low, fma(n, -kLn2High, x));
  float p = fma(r, 1.37511501e-3f, 8.36898759e-3f);
  p = fma(p, r, 4.16695438e-2f);
  p = fma(p, r, 1.66665182e-1f);
  p = fma(p, r, 4.99999881e-1f);
  p = fma(fma(p, r, 1.0f), r, 1.0f);
  const float value = as_type<float>(as_type<uint>(p) + (as_type<uint>(shifted) << 23));
  const float in_range = x < -87.3365f ? 0.0f : value;
  return x <= 88.7228f ? in_range : x + __builtin_inff();
}

// log(x) = n ln(2) + 2 atanh((m - 1) / (m + 1)) with m within a factor sqrt(2) of 1.
JAXMPS_INLINE float log(float x) {
  const int exponent = int(as_type<uint>(x) - 0x3f3504f3u) >> 23;
  const float m = as_type<float>(as_type<uint>(x) - (uint(exponent) << 23));
  const float s = (m - 1.0f) / (m + 1.0f);
  const float q = s * s;
  const float series = fma(fma(fma(q, 2.0f / 9, 2.0f / 7), q, 2.0f / 5), q, 2.0f / 3);
  const float n = float(exponent);
  const float value = fma(n, kLn2High, fma(n, kLn2Low, fma(s * q, series, s + s)));
  const float not_positive = x == 0.0f ? -__builtin_inff() : __builtin_nanf("");
  const float positive = x < __builtin_inff() ? value : x;
  return x > 0.0f ? positive : not_positive;
}

// The same method in double. AVX2 cannot convert a 64-bit integer to a double, so the exponent is
// written into a double's bits instead.
JAXMPS_INLINE double log(double x) {
  const ulong one = as_type<ulong>(1.0), bits = as_type<ulong>(x);
  const ulong biased = (bits + one - as_type<ulong>(0.70710678118654752)) >> 52;
  const double m = as_type<double>(bits + one - (biased << 52));
  const double s = (m - 1) / (m + 1), q = s * s;
  double series = 0;
#pragma GCC unroll 10
  for (int k = 21; k > 1; k -= 2) series = fma(series, q, 2.0 / k);
  const double n = as_type<double>(as_type<ulong>(0x1p52) | biased) - (0x1p52 + 1023);
  const double value = fma(n, kLongLn2High, fma(n, kLongLn2Low, fma(s * q, series, s + s)));
  const double not_positive = x == 0 ? -__builtin_inf() : __builtin_nan("");
  const double positive = x < __builtin_inf() ? value : x;
  return x > 0 ? positive : not_positive;
}

namespace fast {
using metal::exp, metal::log;
JAXMPS_INLINE float divide(float a, float b) { return a / b; }
JAXMPS_INLINE double divide(double a, double b) { return a / b; }
}  // namespace fast

}  // namespace metal

using metal::uint3;

namespace compat {

// An atomic maximum in threadgroup memory. A threadgroup's threads take turns on one core, so a
// plain update is enough.
#define JAXMPS_THREADGROUP_ATOMIC_MAX
JAXMPS_INLINE void threadgroup_atomic_max(uint* word, uint value) {
  *word = *word < value ? value : *word;
}

}  // namespace compat

#include "host_packs.h"
#include "host_vectors.h"

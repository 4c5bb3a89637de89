// half, bfloat, and the limits of every scalar type.
#pragma once

namespace compat {

#define JAXMPS_INLINE constexpr
#include "../half_bits.h"

struct HalfFormat {
#ifdef __CUDACC_RTC__
  static ushort encode_on_gpu(float value) {
    ushort bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
  }
  static float decode_on_gpu(ushort bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }
  static constexpr ushort encode(float value) {
    return __builtin_is_constant_evaluated() ? half_bits(value) : encode_on_gpu(value);
  }
  static constexpr float decode(ushort bits) {
    return __builtin_is_constant_evaluated() ? half_value(bits) : decode_on_gpu(bits);
  }
#else
  static constexpr ushort encode(float value) { return half_bits(value); }
  static constexpr float decode(ushort bits) { return half_value(bits); }
#endif
};

struct BfloatFormat {
  static constexpr ushort encode(float value) {
    const uint bits = as_type<uint>(value);
    if ((bits & 0x7fffffff) > 0x7f800000) return 0x7fc0;
    return ushort((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
  }
  static constexpr float decode(ushort bits) { return as_type<float>(uint(bits) << 16); }
};

// Every operation rounds to the narrow type, as on a GPU that has it.
template <typename Format>
struct NarrowFloat {
  NarrowFloat() = default;
  template <typename T, If<is_arithmetic_v<T> || __is_enum(T)> = 0>
  constexpr NarrowFloat(T value) : bits_(Format::encode(float(value))) {}

  template <typename T, If<jaxmps_is_one_of<T, float, double>> = 0>
  constexpr operator T() const {
    return Format::decode(bits_);
  }
  // If this were implicit, `x > 0 ? x : 0` could convert either way and would not compile.
  template <typename T, If<is_integral_v<T>> = 0>
  explicit constexpr operator T() const {
    return T(Format::decode(bits_));
  }

  constexpr NarrowFloat operator+() const { return *this; }
  constexpr NarrowFloat operator-() const { return as_type<NarrowFloat>(ushort(bits_ ^ 0x8000)); }

  ushort bits_;
};

// Converts half and bfloat to float, and leaves other types unchanged.
template <typename T>
using Widened = conditional_t<kIsNarrow<T>, float, T>;
template <typename T>
constexpr Widened<T> widened(T value) {
  return value;
}

template <typename A, typename B>
constexpr auto promoted() {
  if constexpr (is_same_v<A, B> || (kIsNarrow<A> && is_integral_v<B>)) {
    return A();
  } else if constexpr (kIsNarrow<B> && is_integral_v<A>) {
    return B();
  } else {
    return Widened<A>() + Widened<B>();
  }
}

// The type that two scalars are promoted to.
template <typename A, typename B>
using Promoted = decltype(promoted<A, B>());

template <typename A, typename B>
using IfNarrow = If<(kIsNarrow<A> && is_arithmetic_v<B>) || (kIsNarrow<B> && is_arithmetic_v<A>)>;

#define JAXMPS_NARROW_OPERATOR(op, Result)               \
  template <typename A, typename B, IfNarrow<A, B> = 0>  \
  constexpr auto operator op(A a, B b) {                 \
    using Both = Promoted<A, B>;                         \
    return Result(widened(Both(a)) op widened(Both(b))); \
  }
#define JAXMPS_NARROW_ARITHMETIC(op)                    \
  JAXMPS_NARROW_OPERATOR(op, Both)                      \
  template <typename A, typename B, IfNarrow<A, B> = 0> \
  constexpr A& operator op## = (A & a, B b) {           \
    return a = A(a op b);                               \
  }
JAXMPS_NARROW_ARITHMETIC(+)
JAXMPS_NARROW_ARITHMETIC(-)
JAXMPS_NARROW_ARITHMETIC(*)
JAXMPS_NARROW_ARITHMETIC(/)
JAXMPS_NARROW_OPERATOR(==, bool)
JAXMPS_NARROW_OPERATOR(!=, bool)
JAXMPS_NARROW_OPERATOR(<, bool)
JAXMPS_NARROW_OPERATOR(<=, bool)
JAXMPS_NARROW_OPERATOR(>, bool)
JAXMPS_NARROW_OPERATOR(>=, bool)

// Derives the limits from the layout of an IEEE number with `Digits` significant bits.
template <typename T, typename Bits, int Digits>
struct FloatLimits {
  static constexpr int digits = Digits;
  static constexpr bool has_infinity = true, is_signed = true, is_integer = false;
  static constexpr Bits kUnit = Bits(1) << (Digits - 1);
  static constexpr Bits kInfinity = (Bits(~Bits(0)) >> 1) / kUnit * kUnit;

  static constexpr T min() { return as_type<T>(kUnit); }
  static constexpr T max() { return as_type<T>(Bits(kInfinity - 1)); }
  static constexpr T lowest() { return -max(); }
  static constexpr T epsilon() { return T(1.0 / kUnit); }
  static constexpr T infinity() { return as_type<T>(kInfinity); }
  static constexpr T quiet_NaN() { return as_type<T>(Bits(kInfinity + kUnit / 2)); }
};

}  // namespace compat

namespace metal {

using msl::uint;
using half = compat::NarrowFloat<compat::HalfFormat>;
using bfloat = compat::NarrowFloat<compat::BfloatFormat>;

template <typename T>
struct numeric_limits {
  static_assert(is_integral_v<T>, "numeric_limits needs a scalar type");
  static constexpr bool has_infinity = false, is_signed = is_signed_v<T>, is_integer = true;
  static constexpr int digits = is_same_v<T, bool> ? 1 : 8 * sizeof(T) - is_signed;

  static constexpr T max() { return T(~0ul >> (64 - digits)); }
  static constexpr T min() { return is_signed ? T(-1 - max()) : T(0); }
  static constexpr T lowest() { return min(); }
  static constexpr T infinity() { return T(0); }
};
template <>
struct numeric_limits<half> : compat::FloatLimits<half, ushort, 11> {};
template <>
struct numeric_limits<bfloat> : compat::FloatLimits<bfloat, ushort, 8> {};
template <>
struct numeric_limits<float> : compat::FloatLimits<float, uint, 24> {};
template <>
struct numeric_limits<double> : compat::FloatLimits<double, ulong, 53> {};

}  // namespace metal

#undef INFINITY
#undef NAN
#define INFINITY (metal::numeric_limits<float>::infinity())
#define NAN (metal::numeric_limits<float>::quiet_NaN())
#define HUGE_VALF INFINITY
#define HUGE_VALH (metal::numeric_limits<half>::infinity())
#define FLT_MAX 0x1.fffffep127f
#define FLT_MIN 0x1p-126f
#define FLT_EPSILON 0x1p-23f
#define MAXFLOAT FLT_MAX
#define HALF_MAX half(65504)
#define HALF_MIN half(0x1p-14f)
#define HALF_EPSILON half(0x1p-10f)
#define MAXHALF HALF_MAX
#define SHRT_MAX 32767
#define SHRT_MIN (-SHRT_MAX - 1)
#define USHRT_MAX 65535
#define INT_MAX 2147483647
#define INT_MIN (-INT_MAX - 1)
#define UINT_MAX 4294967295u
#define LONG_MAX 9223372036854775807l
#define LONG_MIN (-LONG_MAX - 1)
#define ULONG_MAX 18446744073709551615ul
#define M_E_F 2.718281828f
#define M_LOG2E_F 1.442695041f
#define M_LOG10E_F 0.434294482f
#define M_LN2_F 0.693147181f
#define M_LN10_F 2.302585093f
#define M_PI_F 3.141592654f
#define M_PI_2_F 1.570796327f
#define M_PI_4_F 0.785398163f
#define M_1_PI_F 0.318309886f
#define M_2_PI_F 0.636619772f
#define M_2_SQRTPI_F 1.128379167f
#define M_SQRT2_F 1.414213562f
#define M_SQRT1_2_F 0.707106781f

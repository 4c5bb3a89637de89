// Scalar type names and type traits. NVRTC has no C++ standard library.
#pragma once

typedef unsigned char uchar, uint8_t;
typedef unsigned short ushort, uint16_t;
typedef unsigned int uint, uint32_t;
typedef unsigned long ulong, uint64_t, size_t, uintptr_t;
typedef signed char int8_t;
typedef short int16_t;
typedef int int32_t;
typedef long int64_t, ptrdiff_t, intptr_t;

#define __METAL_VERSION__ 310
#define METAL_FUNC inline __attribute__((always_inline))

namespace compat {

template <typename Format>
struct NarrowFloat;

template <typename T>
constexpr bool kIsNarrow = false;
template <typename Format>
constexpr bool kIsNarrow<NarrowFloat<Format>> = true;

template <typename T>
struct Identity {
  using type = T;
};

}  // namespace compat

namespace metal {

template <typename T, T Value>
struct integral_constant {
  static constexpr T value = Value;
  constexpr operator T() const { return Value; }
};
template <bool Value>
using bool_constant = integral_constant<bool, Value>;
using true_type = bool_constant<true>;
using false_type = bool_constant<false>;

template <bool Condition, typename T = void>
struct enable_if {};
template <typename T>
struct enable_if<true, T> : compat::Identity<T> {};
template <bool Condition, typename T = void>
using enable_if_t = typename enable_if<Condition, T>::type;

template <bool Condition, typename T, typename F>
struct conditional : compat::Identity<F> {};
template <typename T, typename F>
struct conditional<true, T, F> : compat::Identity<T> {};
template <bool Condition, typename T, typename F>
using conditional_t = typename conditional<Condition, T, F>::type;

template <typename T>
struct remove_cv : compat::Identity<T> {};
template <typename T>
struct remove_cv<const T> : compat::Identity<T> {};
template <typename T>
struct remove_cv<volatile T> : compat::Identity<T> {};
template <typename T>
struct remove_cv<const volatile T> : compat::Identity<T> {};
template <typename T>
using remove_cv_t = typename remove_cv<T>::type;

template <typename T>
struct remove_reference : compat::Identity<T> {};
template <typename T>
struct remove_reference<T&> : compat::Identity<T> {};
template <typename T>
using remove_reference_t = typename remove_reference<T>::type;

template <typename A, typename B>
constexpr bool is_same_v = false;
template <typename A>
constexpr bool is_same_v<A, A> = true;
template <typename A, typename B>
struct is_same : bool_constant<is_same_v<A, B>> {};

template <typename T, typename... Choices>
constexpr bool jaxmps_is_one_of = (is_same_v<remove_cv_t<T>, Choices> || ...);

#define JAXMPS_TRAIT(name, ...)          \
  template <typename T>                  \
  constexpr bool name##_v = __VA_ARGS__; \
  template <typename T>                  \
  struct name : bool_constant<name##_v<T>> {};
JAXMPS_TRAIT(is_floating_point,
             jaxmps_is_one_of<T, float, double> || compat::kIsNarrow<remove_cv_t<T>>)
JAXMPS_TRAIT(is_unsigned, jaxmps_is_one_of<T, bool, uchar, ushort, uint, ulong>)
JAXMPS_TRAIT(is_integral, is_unsigned_v<T> || jaxmps_is_one_of<T, char, int8_t, short, int, long>)
JAXMPS_TRAIT(is_arithmetic, is_integral_v<T> || is_floating_point_v<T>)
JAXMPS_TRAIT(is_signed, is_arithmetic_v<T> && !is_unsigned_v<T>)

template <typename To, typename From>
constexpr To as_type(From from) {
  static_assert(sizeof(To) == sizeof(From), "as_type needs types of one size");
  return __builtin_bit_cast(To, from);
}

template <typename T, size_t N>
struct array {
  constexpr T& operator[](size_t i) { return elements[i]; }
  constexpr const T& operator[](size_t i) const { return elements[i]; }
  constexpr size_t size() const { return N; }
  T elements[N];
};

}  // namespace metal

namespace compat {

using namespace metal;

// Metal's char is signed. C++'s is not on arm64 Linux, and NVRTC has no option to change that.
using Char = conditional_t<(char(-1) < 0), char, int8_t>;

template <bool Condition>
using If = enable_if_t<Condition, int>;

}  // namespace compat

// Metal's maths, common, relational and geometric functions, on scalars and vectors.
#pragma once

namespace compat {

// The common type of a function's arguments: the vector type if there is one, and otherwise the
// promoted scalar type.
template <typename First, typename... Rest>
struct CommonType : Identity<OfWidth<Element<First>, kWidth<First>>> {};
template <typename A, typename B, typename... Rest>
struct CommonType<A, B, Rest...>
    : CommonType<conditional_t<(kWidth<A> > 1), A,
                               conditional_t<(kWidth<B> > 1), B, Promoted<Element<A>, Element<B>>>>,
                 Rest...> {};
template <typename... A>
using Common = typename CommonType<A...>::type;

template <typename... A>
using IfNumbers = If<(is_arithmetic_v<Element<A>> && ...)>;

template <typename T>
using AsFloat = conditional_t<is_integral_v<T>, float, T>;

// Applies `f` to each lane, with the arguments converted to `In`.
template <typename Out, typename In, typename F, typename... A>
constexpr auto lanewise(F f, A... a) {
  constexpr int kLanes = kWidth<Common<A...>>;
  static_assert(((kWidth<A> == 1 || kWidth<A> == kLanes) && ...), "the vectors differ in size");
  return generate<Out, kLanes>([&](int i) { return f(widened(In(lane_of(a, i)))...); });
}

// Defines a function from its formula on single values of type T. half and bfloat are computed in
// float.
#define JAXMPS_LANEWISE(name, parameters, Out, In, ...)                                        \
  namespace compat::formula {                                                                  \
  template <typename T>                                                                        \
  constexpr auto name##_ parameters {                                                          \
    return __VA_ARGS__;                                                                        \
  }                                                                                            \
  }                                                                                            \
  namespace metal {                                                                            \
  template <typename... A, compat::IfNumbers<A...> = 0>                                        \
  constexpr auto name(A... a) {                                                                \
    using E = compat::Element<compat::Common<A...>>;                                           \
    return compat::lanewise<Out, In>([](auto... v) { return compat::formula::name##_(v...); }, \
                                     a...);                                                    \
  }                                                                                            \
  }

// In Metal, the fast and precise namespaces have only float overloads. Here both give the same
// results.
#define JAXMPS_IN_FLOAT(space, name)                                                    \
  namespace metal::space {                                                              \
  template <typename... A, compat::IfNumbers<A...> = 0>                                 \
  auto name(A... a) {                                                                   \
    return metal::name(                                                                 \
        compat::OfWidth<compat::Widened<compat::Element<A>>, compat::kWidth<A>>(a)...); \
  }                                                                                     \
  }

#define JAXMPS_FAST_AND_PRECISE(name) JAXMPS_IN_FLOAT(fast, name) JAXMPS_IN_FLOAT(precise, name)
#define JAXMPS_NUMERIC(name, parameters, ...)          \
  JAXMPS_LANEWISE(name, parameters, E, E, __VA_ARGS__) \
  JAXMPS_FAST_AND_PRECISE(name)
#define JAXMPS_MATH(name, parameters, ...)                                               \
  JAXMPS_LANEWISE(name, parameters, compat::AsFloat<E>, compat::AsFloat<E>, __VA_ARGS__) \
  JAXMPS_FAST_AND_PRECISE(name)
#define JAXMPS_TEST(name, ...) JAXMPS_LANEWISE(name, (T x), bool, compat::AsFloat<E>, __VA_ARGS__)

#define JAXMPS_FROM_LIBM(name, parameters, ...) \
  JAXMPS_MATH(                                  \
      name, parameters,                         \
      sizeof(T) == 4 ? T(JAXMPS_LIBM(name##f)(__VA_ARGS__)) : T(JAXMPS_LIBM(name)(__VA_ARGS__)))
#define JAXMPS_UNARY(name) JAXMPS_FROM_LIBM(name, (T x), x)
#define JAXMPS_BINARY(name) JAXMPS_FROM_LIBM(name, (T x, T y), x, y)

}  // namespace compat

// clang-format off
JAXMPS_UNARY(acos) JAXMPS_UNARY(acosh) JAXMPS_UNARY(asin) JAXMPS_UNARY(asinh) JAXMPS_UNARY(atan)
JAXMPS_UNARY(atanh) JAXMPS_UNARY(ceil) JAXMPS_UNARY(cos) JAXMPS_UNARY(cosh) JAXMPS_UNARY(exp)
JAXMPS_UNARY(exp2) JAXMPS_UNARY(fabs) JAXMPS_UNARY(floor) JAXMPS_UNARY(log) JAXMPS_UNARY(log2)
JAXMPS_UNARY(log10) JAXMPS_UNARY(rint) JAXMPS_UNARY(round) JAXMPS_UNARY(sin) JAXMPS_UNARY(sinh)
JAXMPS_UNARY(sqrt) JAXMPS_UNARY(tan) JAXMPS_UNARY(tanh) JAXMPS_UNARY(trunc)
JAXMPS_BINARY(atan2) JAXMPS_BINARY(copysign) JAXMPS_BINARY(fdim) JAXMPS_BINARY(fmod)
JAXMPS_BINARY(pow)
JAXMPS_FROM_LIBM(fma, (T x, T y, T z), x, y, z)

JAXMPS_TEST(isnan, x != x)
JAXMPS_TEST(isinf, fabs_(x) == numeric_limits<T>::infinity())
JAXMPS_TEST(isfinite, fabs_(x) < numeric_limits<T>::infinity())
JAXMPS_TEST(signbit, copysign_(T(1), x) < 0)

// If only one argument is NaN, these return the other.
JAXMPS_NUMERIC(max, (T x, T y), x != x || y > x ? y : x)
JAXMPS_NUMERIC(min, (T x, T y), x != x || y < x ? y : x)
JAXMPS_NUMERIC(max3, (T x, T y, T z), max_(max_(x, y), z))
JAXMPS_NUMERIC(min3, (T x, T y, T z), min_(min_(x, y), z))
JAXMPS_NUMERIC(median3, (T x, T y, T z), max_(min_(x, y), min_(max_(x, y), z)))
JAXMPS_NUMERIC(clamp, (T x, T low, T high), min_(max_(x, low), high))
JAXMPS_NUMERIC(abs, (T x), x <= T(0) ? T(T(0) - x) : x)
JAXMPS_MATH(fmax, (T x, T y), max_(x, y))
JAXMPS_MATH(fmin, (T x, T y), min_(x, y))
JAXMPS_MATH(fmax3, (T x, T y, T z), max3_(x, y, z))
JAXMPS_MATH(fmin3, (T x, T y, T z), min3_(x, y, z))
JAXMPS_MATH(saturate, (T x), clamp_(x, T(0), T(1)))
JAXMPS_MATH(divide, (T x, T y), x / y)
JAXMPS_MATH(rsqrt, (T x), 1 / sqrt_(x))
JAXMPS_MATH(exp10, (T x), pow_(T(10), x))
JAXMPS_MATH(powr, (T x, T y), x < 0 ? T(NAN) : pow_(x, y))
JAXMPS_MATH(mix, (T x, T y, T a), x + (y - x) * a)
JAXMPS_MATH(sign, (T x), x > 0 ? T(1) : x < 0 ? T(-1) : x == 0 ? x : T(0))
JAXMPS_MATH(step, (T edge, T x), x < edge ? T(0) : T(1))

// The argument is reduced exactly before it is multiplied by pi, which rounds.
JAXMPS_MATH(sinpi, (T x),
            sin_(T(3.14159265358979324) * (x - rint_(x))) * (fmod_(rint_(x), T(2)) == 0 ? 1 : -1))
JAXMPS_MATH(cospi, (T x), sinpi_(T(0.5) - fabs_(fmod_(x, T(2)))))
JAXMPS_MATH(tanpi, (T x), sinpi_(x) / cospi_(x))
    // clang-format on

    namespace metal {
  template <typename V, compat::IfNumbers<V> = 0>
  auto fract(V x) {
    using T = compat::Element<V>;
    const auto part = x - floor(x);
    const T below_one = T(1) - numeric_limits<T>::epsilon() / 2;
    return compat::lanewise<T, T>([&](auto p) { return p >= 1 ? compat::widened(below_one) : p; },
                                  part);
  }

  template <typename A, typename B, typename X, compat::IfNumbers<A, B, X> = 0>
  auto smoothstep(A low, B high, X x) {
    const auto t = saturate((x - low) / (high - low));
    return t * t * (3 - 2 * t);
  }

  template <typename V, typename K, compat::IfNumbers<V, K> = 0>
  auto ldexp(V x, K exponent) {
    return compat::generate<compat::Element<V>, compat::kWidth<V>>([&](int i) {
      return JAXMPS_LIBM(ldexp)(double(compat::lane_of(x, i)), int(compat::lane_of(exponent, i)));
    });
  }

  template <typename T, compat::If<is_floating_point_v<T>> = 0>
  T frexp(T x, int& exponent) {
    return T(JAXMPS_LIBM(frexp)(double(x), &exponent));
  }

  template <typename V, compat::IfNumbers<V> = 0>
  V sincos(V x, V & cosine) {
    cosine = cos(x);
    return sin(x);
  }

  namespace fast {
  using metal::fract, metal::ldexp, metal::sincos;
  }
  namespace precise {
  using metal::fract, metal::ldexp, metal::sincos;
  }

  template <typename A, typename B, typename C, compat::IfNumbers<A, B, C> = 0>
  constexpr auto select(A if_false, B if_true, C condition) {
    using T = compat::Element<compat::Common<A, B>>;
    return compat::generate<T, compat::kWidth<compat::Common<A, B, C>>>([&](int i) {
      return compat::lane_of(condition, i) ? T(compat::lane_of(if_true, i))
                                           : T(compat::lane_of(if_false, i));
    });
  }

  template <typename V, compat::IfNumbers<V> = 0>
  constexpr bool any(V flags) {
    bool found = false;
    for (int i = 0; i < compat::kWidth<V>; ++i) found |= bool(compat::lane_of(flags, i));
    return found;
  }

  template <typename V, compat::IfNumbers<V> = 0>
  constexpr bool all(V flags) {
    return !any(!flags);
  }

#define JAXMPS_GEOMETRIC template <typename V, compat::If<(compat::kWidth<V> > 1)> = 0>

  template <typename V, typename W, compat::If<(compat::kWidth<V> > 1)> = 0>
  auto dot(V a, W b) {
    static_assert(is_same_v<compat::Common<V>, compat::Common<W>>, "dot needs vectors of one type");
    auto sum = compat::widened(a.x) * compat::widened(b.x);
    for (int i = 1; i < compat::kWidth<V>; ++i)
      sum += compat::widened(a[i]) * compat::widened(b[i]);
    return compat::Element<V>(sum);
  }

  template <typename T>
  vec<T, 3> cross(vec<T, 3> a, vec<T, 3> b) {
    return {a.y * b.z - a.z * b.y, a.z * b.x - a.x * b.z, a.x * b.y - a.y * b.x};
  }

  JAXMPS_GEOMETRIC auto length_squared(V a) { return dot(a, a); }
  JAXMPS_GEOMETRIC auto length(V a) { return sqrt(dot(a, a)); }
  JAXMPS_GEOMETRIC auto distance_squared(V a, V b) { return length_squared(a - b); }
  JAXMPS_GEOMETRIC auto distance(V a, V b) { return length(a - b); }
  JAXMPS_GEOMETRIC auto normalize(V a) { return a / length(a); }

}  // namespace metal

JAXMPS_FAST_AND_PRECISE(length)
JAXMPS_FAST_AND_PRECISE(distance)
JAXMPS_FAST_AND_PRECISE(normalize)

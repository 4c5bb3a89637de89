// vec<T, N> and packed_vec<T, N>. The translator turns `v.zx` into a call of `swizzle`.
#pragma once

namespace metal {

template <typename T, int N>
struct vec;
// The last parameter brings vec's operators into argument-dependent lookup.
template <typename T, int N, typename Unpacked = vec<T, N>>
struct packed_vec;

}  // namespace metal

namespace compat {

template <typename T>
struct Shape {
  using Element = T;
  static constexpr int kWidth = is_arithmetic_v<T> || __is_enum(T) ? 1 : 0;
};
template <typename T, int N>
struct Shape<vec<T, N>> {
  using Element = T;
  static constexpr int kWidth = N;
};
template <typename T, int N>
struct Shape<packed_vec<T, N>> : Shape<vec<T, N>> {};

template <typename T>
using Element = typename Shape<T>::Element;
// The number of lanes: 1 for a scalar, and 0 for a type that is not numeric.
template <typename T>
constexpr int kWidth = Shape<T>::kWidth;
template <typename T, int N>
using OfWidth = conditional_t<N == 1, T, vec<T, N>>;

// A scalar is broadcast to every lane.
template <typename T>
constexpr Element<T> lane_of(const T& value, int i) {
  if constexpr (kWidth<T> == 1) {
    return value;
  } else if constexpr (kWidth<T> == 2) {
    return i == 0 ? value.x : value.y;
  } else if constexpr (kWidth<T> == 3) {
    return i == 0 ? value.x : i == 1 ? value.y : value.z;
  } else {
    return i == 0 ? value.x : i == 1 ? value.y : i == 2 ? value.z : value.w;
  }
}

// Returns lane `i` of the concatenation of the parts.
template <typename T, typename First, typename... Rest>
constexpr T lane_of_parts(int i, const First& first, const Rest&... rest) {
  if constexpr (sizeof...(Rest) != 0) {
    if (i >= kWidth<First>) return lane_of_parts<T>(i - kWidth<First>, rest...);
  }
  return T(lane_of(first, i));
}

// Returns the scalar or vector whose lane `i` is `f(i)`.
template <typename T, int N, typename F>
constexpr OfWidth<T, N> generate(F f) {
  if constexpr (N == 1) {
    return T(f(0));
  } else if constexpr (N == 2) {
    return {T(f(0)), T(f(1))};
  } else if constexpr (N == 3) {
    return {T(f(0)), T(f(1)), T(f(2))};
  } else {
    return {T(f(0)), T(f(1)), T(f(2)), T(f(3))};
  }
}

#define JAXMPS_LANE(position, colour) \
  union {                             \
    T position, colour;               \
  };

template <typename T, int N>
struct Storage;
template <typename T>
struct Storage<T, 2> {
  Storage() = default;
  template <typename F>
  constexpr explicit Storage(F f) : x(f(0)), y(f(1)) {}
  JAXMPS_LANE(x, r) JAXMPS_LANE(y, g)
};
template <typename T>
struct Storage<T, 3> {
  Storage() = default;
  template <typename F>
  constexpr explicit Storage(F f) : x(f(0)), y(f(1)), z(f(2)) {}
  JAXMPS_LANE(x, r) JAXMPS_LANE(y, g) JAXMPS_LANE(z, b)
};
template <typename T>
struct Storage<T, 4> {
  Storage() = default;
  template <typename F>
  constexpr explicit Storage(F f) : x(f(0)), y(f(1)), z(f(2)), w(f(3)) {}
  JAXMPS_LANE(x, r) JAXMPS_LANE(y, g) JAXMPS_LANE(z, b) JAXMPS_LANE(w, a)
};

#define JAXMPS_EACH_ARITHMETIC_OPERATOR(F) F(+) F(-) F(*) F(/) F(%) F(&) F(|) F(^) F(<<) F(>>)

// A swizzle on the left of an assignment.
template <typename T, int... I>
struct SwizzleTarget {
  using Value = vec<T, sizeof...(I)>;

  Value operator=(Value value) {
    int i = 0;
    ((lanes[I] = value[i++]), ...);
    return value;
  }
#define JAXMPS_SWIZZLE_UPDATE(op) \
  Value operator op## = (Value value) { return *this = Value(lanes[I]...) op value; }
  JAXMPS_EACH_ARITHMETIC_OPERATOR(JAXMPS_SWIZZLE_UPDATE)

  T* lanes;
};

// The base class of plain and packed vectors.
template <typename T, int N>
struct Vector : Storage<T, N> {
  Vector() = default;

  // Metal does not implicitly broadcast a float scalar to an integer vector.
  template <typename S>
  static constexpr bool kBroadcasts =
      kWidth<S> == 1 && (is_floating_point_v<T> || !is_floating_point_v<S>);
  template <typename S>
  static constexpr bool kIsImplicit =
      kBroadcasts<S> || (kWidth<S> == N && is_same_v<Element<S>, T>);

  template <typename S, If<kIsImplicit<S>> = 0>
  constexpr Vector(S value) : Storage<T, N>([&](int i) { return T(lane_of(value, i)); }) {}
  template <typename S, If<!kIsImplicit<S> && (kWidth<S> == 1 || kWidth<S> == N)> = 0>
  constexpr explicit Vector(S value) : Storage<T, N>([&](int i) { return T(lane_of(value, i)); }) {}
  template <typename... Parts, If<(sizeof...(Parts) > 1 && (kWidth<Parts> + ... + 0) == N &&
                                   (kWidth<Parts> * ... * 1) != 0)> = 0>
  constexpr Vector(Parts... parts)
      : Storage<T, N>([&](int i) { return lane_of_parts<T>(i, parts...); }) {}

  T& operator[](int i) { return reinterpret_cast<T*>(this)[i]; }
  const T& operator[](int i) const { return reinterpret_cast<const T*>(this)[i]; }

  template <int... I>
  vec<T, sizeof...(I)> swizzle() const {
    static_assert(((I < N) && ...), "the swizzle names a component that the vector lacks");
    return {(*this)[I]...};
  }
  template <int... I>
  SwizzleTarget<T, I...> swizzle_target() {
    static_assert(((I < N) && ...), "the swizzle names a component that the vector lacks");
    return {&(*this)[0]};
  }
};

}  // namespace compat

namespace metal {

#define JAXMPS_VECTOR_OPERATOR(op, Result)                                      \
  friend constexpr vec<Result, N> operator op(vec a, vec b) {                   \
    return compat::generate<Result, N>(                                         \
        [&](int i) { return compat::lane_of(a, i) op compat::lane_of(b, i); }); \
  }
#define JAXMPS_VECTOR_ARITHMETIC(op) JAXMPS_VECTOR_OPERATOR(op, T)
#define JAXMPS_VECTOR_UPDATE(op) \
  constexpr auto& operator op## = (vec<T, N> other) { return *this = vec<T, N>(*this) op other; }
#define JAXMPS_VECTOR_PREFIX(op, Result)                                                 \
  friend constexpr vec<Result, N> operator op(vec a) {                                   \
    return compat::generate<Result, N>([&](int i) { return op compat::lane_of(a, i); }); \
  }

template <typename T, int N>
struct alignas(sizeof(T) * (N == 3 ? 4 : N) < 16 ? sizeof(T) * (N == 3 ? 4 : N) : 16) vec
    : compat::Vector<T, N> {
  vec() = default;
  using compat::Vector<T, N>::Vector;

  JAXMPS_EACH_ARITHMETIC_OPERATOR(JAXMPS_VECTOR_ARITHMETIC)
  JAXMPS_EACH_ARITHMETIC_OPERATOR(JAXMPS_VECTOR_UPDATE)
  JAXMPS_VECTOR_OPERATOR(==, bool)
  JAXMPS_VECTOR_OPERATOR(!=, bool)
  JAXMPS_VECTOR_OPERATOR(<, bool)
  JAXMPS_VECTOR_OPERATOR(<=, bool)
  JAXMPS_VECTOR_OPERATOR(>, bool)
  JAXMPS_VECTOR_OPERATOR(>=, bool)
  JAXMPS_VECTOR_OPERATOR(&&, bool)
  JAXMPS_VECTOR_OPERATOR(||, bool)
  JAXMPS_VECTOR_PREFIX(+, T)
  JAXMPS_VECTOR_PREFIX(-, T)
  JAXMPS_VECTOR_PREFIX(~, T)
  JAXMPS_VECTOR_PREFIX(!, bool)
};

template <typename T, int N, typename Unpacked>
struct packed_vec : compat::Vector<T, N> {
  static_assert(sizeof(Unpacked) != 0, "lookup sees only the friends of a complete type");
  packed_vec() = default;
  using compat::Vector<T, N>::Vector;

  JAXMPS_EACH_ARITHMETIC_OPERATOR(JAXMPS_VECTOR_UPDATE)
};

#define JAXMPS_VECTOR_NAME(name, T, N) \
  using name##N = vec<T, N>;           \
  using packed_##name##N = packed_vec<T, N>;
#define JAXMPS_VECTOR_NAMES_OF(name, T) \
  JAXMPS_VECTOR_NAME(name, T, 2) JAXMPS_VECTOR_NAME(name, T, 3) JAXMPS_VECTOR_NAME(name, T, 4)
#define JAXMPS_VECTOR_NAMES(T) JAXMPS_VECTOR_NAMES_OF(T, T)
JAXMPS_VECTOR_NAMES_OF(char, compat::Char)
JAXMPS_VECTOR_NAMES(bool)
JAXMPS_VECTOR_NAMES(uchar)
JAXMPS_VECTOR_NAMES(short)
JAXMPS_VECTOR_NAMES(ushort)
JAXMPS_VECTOR_NAMES(int)
JAXMPS_VECTOR_NAMES(uint)
JAXMPS_VECTOR_NAMES(long)
JAXMPS_VECTOR_NAMES(ulong)
JAXMPS_VECTOR_NAMES(half)
JAXMPS_VECTOR_NAMES(bfloat)
JAXMPS_VECTOR_NAMES(float)

}  // namespace metal

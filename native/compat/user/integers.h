// Metal's integer functions, on scalars and vectors.
#pragma once

namespace compat {

template <typename T>
constexpr int kBits = 8 * sizeof(T);

template <typename T>
constexpr ulong bits_of(T value) {
  static_assert(is_integral_v<T>, "this function takes integers");
  return ulong(value) & ~0ul >> (64 - kBits<T>);
}

constexpr ulong low_bits(uint count) { return count >= 64 ? ~0ul : (1ul << count) - 1; }

template <typename T>
T reversed(T value) {
  ulong result = 0;
  for (int i = 0; i < kBits<T>; ++i) result = result << 1 | (bits_of(value) >> i & 1);
  return T(result);
}

template <typename T>
T rotated(T value, T by) {
  const uint left = bits_of(by) % kBits<T>;
  return T(bits_of(value) << left | bits_of(value) >> (kBits<T> - left) % kBits<T>);
}

template <typename T>
T high_half(T a, T b) {
  using Wide = conditional_t<is_signed_v<T>, long, ulong>;
  if constexpr (sizeof(T) < 8) return T(Wide(a) * Wide(b) >> kBits<T> % 64);
  return T(high_product(a, b) - (a < 0 ? bits_of(b) : 0) - (b < 0 ? bits_of(a) : 0));
}

}  // namespace compat

#define JAXMPS_INTEGER(name, parameters, ...) JAXMPS_LANEWISE(name, parameters, E, E, __VA_ARGS__)

// clang-format off
JAXMPS_INTEGER(popcount, (T x), count_ones(bits_of(x)))
JAXMPS_INTEGER(clz, (T x), leading_zeros(bits_of(x)) - (64 - kBits<T>))
JAXMPS_INTEGER(ctz, (T x), count_ones(bits_of(T(~bits_of(x) & (bits_of(x) - 1)))))
JAXMPS_INTEGER(reverse_bits, (T x), reversed(x))
JAXMPS_INTEGER(rotate, (T x, T by), rotated(x, by))
JAXMPS_INTEGER(mulhi, (T x, T y), high_half(x, y))
JAXMPS_INTEGER(hadd, (T x, T y), (x >> 1) + (y >> 1) + (x & y & 1))
JAXMPS_INTEGER(rhadd, (T x, T y), (x >> 1) + (y >> 1) + ((x | y) & 1))
// clang-format on

namespace metal {

// For a signed type, the field is sign-extended.
template <typename T, compat::If<is_integral_v<T>> = 0>
T extract_bits(T x, uint offset, uint bits) {
  if (bits == 0) return 0;
  const ulong field = compat::bits_of(x) >> offset & compat::low_bits(bits);
  return T(is_signed_v<T> && field >> (bits - 1) ? field | ~compat::low_bits(bits) : field);
}

template <typename T, compat::If<is_integral_v<T>> = 0>
T insert_bits(T base, typename compat::Identity<T>::type field, uint offset, uint bits) {
  const ulong mask = compat::low_bits(bits) << offset;
  return T((compat::bits_of(base) & ~mask) | (compat::bits_of(field) << offset & mask));
}

}  // namespace metal

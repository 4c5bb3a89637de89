// For Metal only, which cannot shuffle bool, 64-bit integers or structs. MLX adds overloads, so
// kernels written for it assume them. These move the value as 32-bit words.

#define JAXMPS_SHUFFLE_AS_WORDS(name, T)              \
  template <typename Words = uint2>                   \
  inline T name(T x, ushort lane) {                   \
    return as_type<T>(name(as_type<Words>(x), lane)); \
  }

#define JAXMPS_WIDER_SHUFFLES(name)                               \
  JAXMPS_SHUFFLE_AS_WORDS(name, long)                             \
  JAXMPS_SHUFFLE_AS_WORDS(name, ulong)                            \
  template <typename Word = uint>                                 \
  inline bool name(bool x, ushort lane) {                         \
    return name(Word(x), lane) != 0;                              \
  }                                                               \
  template <typename Complex, typename = decltype(Complex::imag)> \
  inline Complex name(Complex x, ushort lane) {                   \
    return Complex(name(x.real, lane), name(x.imag, lane));       \
  }

namespace metal {
JAXMPS_WIDER_SHUFFLES(simd_shuffle)
JAXMPS_WIDER_SHUFFLES(simd_shuffle_up)
JAXMPS_WIDER_SHUFFLES(simd_shuffle_down)
}  // namespace metal

// For Metal only, whose maths and SIMD functions do not take bfloat. MLX adds overloads, so kernels
// written for it assume them. These compute in float and round once.
//
// They are templates so that only those in use are compiled, and so that Apple's own overloads win
// if it adds any.

#define JAXMPS_BFLOAT(name, parameters, ...) \
  template <typename Wide = float>           \
  inline bfloat name parameters {            \
    return bfloat(name(__VA_ARGS__));        \
  }

// Defines a function in metal, metal::fast and metal::precise.
#define JAXMPS_MATH(...)     \
  JAXMPS_BFLOAT(__VA_ARGS__) \
  namespace fast {           \
  JAXMPS_BFLOAT(__VA_ARGS__) \
  }                          \
  namespace precise {        \
  JAXMPS_BFLOAT(__VA_ARGS__) \
  }
#define JAXMPS_UNARY(name) JAXMPS_MATH(name, (bfloat x), Wide(x))
#define JAXMPS_BINARY(name) JAXMPS_MATH(name, (bfloat x, bfloat y), Wide(x), Wide(y))
#define JAXMPS_TERNARY(name) \
  JAXMPS_MATH(name, (bfloat x, bfloat y, bfloat z), Wide(x), Wide(y), Wide(z))

#define JAXMPS_REDUCTION(name) JAXMPS_BFLOAT(name, (bfloat x), Wide(x))
#define JAXMPS_SHUFFLE(name) JAXMPS_BFLOAT(name, (bfloat x, ushort lane), Wide(x), lane)
#define JAXMPS_SHUFFLE_FILLING(name)                                                            \
  JAXMPS_BFLOAT(name, (bfloat x, bfloat fill, ushort lane), Wide(x), Wide(fill), lane)          \
  JAXMPS_BFLOAT(name, (bfloat x, bfloat fill, ushort lane, ushort modulo), Wide(x), Wide(fill), \
                lane, modulo)

// clang-format off
namespace metal {

JAXMPS_UNARY(abs) JAXMPS_UNARY(acos) JAXMPS_UNARY(acosh) JAXMPS_UNARY(asin) JAXMPS_UNARY(asinh)
JAXMPS_UNARY(atan) JAXMPS_UNARY(atanh) JAXMPS_UNARY(ceil) JAXMPS_UNARY(cos) JAXMPS_UNARY(cosh)
JAXMPS_UNARY(cospi) JAXMPS_UNARY(exp) JAXMPS_UNARY(exp2) JAXMPS_UNARY(exp10) JAXMPS_UNARY(fabs)
JAXMPS_UNARY(floor) JAXMPS_UNARY(fract) JAXMPS_UNARY(log) JAXMPS_UNARY(log2) JAXMPS_UNARY(log10)
JAXMPS_UNARY(rint) JAXMPS_UNARY(round) JAXMPS_UNARY(rsqrt) JAXMPS_UNARY(sin) JAXMPS_UNARY(sinh)
JAXMPS_UNARY(sinpi) JAXMPS_UNARY(sqrt) JAXMPS_UNARY(tan) JAXMPS_UNARY(tanh) JAXMPS_UNARY(tanpi)
JAXMPS_UNARY(trunc)
JAXMPS_BINARY(atan2) JAXMPS_BINARY(divide) JAXMPS_BINARY(fdim) JAXMPS_BINARY(fmax)
JAXMPS_BINARY(fmin) JAXMPS_BINARY(fmod) JAXMPS_BINARY(max) JAXMPS_BINARY(min)
JAXMPS_BINARY(nextafter) JAXMPS_BINARY(pow) JAXMPS_BINARY(powr)
JAXMPS_TERNARY(fma) JAXMPS_TERNARY(fmax3) JAXMPS_TERNARY(fmedian3) JAXMPS_TERNARY(fmin3)
JAXMPS_TERNARY(max3) JAXMPS_TERNARY(median3) JAXMPS_TERNARY(min3)
JAXMPS_MATH(frexp, (bfloat x, thread int& exponent), Wide(x), exponent)
JAXMPS_MATH(ldexp, (bfloat x, int exponent), Wide(x), exponent)

JAXMPS_REDUCTION(simd_sum) JAXMPS_REDUCTION(simd_product) JAXMPS_REDUCTION(simd_min)
JAXMPS_REDUCTION(simd_max) JAXMPS_REDUCTION(simd_broadcast_first)
JAXMPS_REDUCTION(simd_prefix_inclusive_sum) JAXMPS_REDUCTION(simd_prefix_exclusive_sum)
JAXMPS_REDUCTION(simd_prefix_inclusive_product) JAXMPS_REDUCTION(simd_prefix_exclusive_product)
JAXMPS_SHUFFLE(simd_broadcast) JAXMPS_SHUFFLE(simd_shuffle) JAXMPS_SHUFFLE(simd_shuffle_xor)
JAXMPS_SHUFFLE(simd_shuffle_up) JAXMPS_SHUFFLE(simd_shuffle_down)
JAXMPS_SHUFFLE(simd_shuffle_rotate_up) JAXMPS_SHUFFLE(simd_shuffle_rotate_down)
JAXMPS_SHUFFLE_FILLING(simd_shuffle_and_fill_up) JAXMPS_SHUFFLE_FILLING(simd_shuffle_and_fill_down)

template <typename Bits = ushort>
inline bfloat simd_xor(bfloat x) { return as_type<bfloat>(simd_xor(as_type<Bits>(x))); }

}  // namespace metal
// clang-format on

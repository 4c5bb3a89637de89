// MSL's built-in keywords and types, defined in C++ for OpenCL, which has the same address spaces.
#pragma clang system_header
#pragma OPENCL EXTENSION cl_khr_fp16 : enable

typedef int __shim_begin;

#define __METAL__ 1
#define device __global
#define threadgroup __local
#define thread __private

// Words that only OpenCL reserves, and words that only MSL does.
#define local local_
#define global global_
#define generic generic_
#define pipe pipe_
#define read_only read_only_
#define write_only write_only_
#define read_write read_write_
#define atomic_int atomic_int_
#define atomic_uint atomic_uint_
#define atomic_float atomic_float_
#pragma GCC poison vertex fragment threadgroup_imageblock ray_data object_data

typedef unsigned char uchar, uint8_t;
typedef unsigned short ushort, uint16_t;
typedef unsigned int uint, uint32_t;
typedef unsigned long ulong, uint64_t, size_t;
typedef signed char int8_t;
typedef short int16_t;
typedef int int32_t;
typedef long int64_t, ptrdiff_t;
// A 16-bit float that is not half. msl_check.py refuses the conversions that Apple's lacks.
typedef _Float16 bfloat;

#define __VECTORS(T)                                  \
  typedef T T##2 __attribute__((ext_vector_type(2))); \
  typedef T T##3 __attribute__((ext_vector_type(3))); \
  typedef T T##4 __attribute__((ext_vector_type(4)))
__VECTORS(char);
__VECTORS(uchar);
__VECTORS(short);
__VECTORS(ushort);
__VECTORS(int);
__VECTORS(uint);
__VECTORS(long);
__VECTORS(ulong);
__VECTORS(half);
__VECTORS(float);
__VECTORS(bfloat);

// msl_check.py turns `float4(a, b, c, d)` into a call of this.
template <typename Vector, typename... Parts>
Vector __make_vector(Parts...);

template <typename To, typename From>
To as_type(From) {
  static_assert(sizeof(To) == sizeof(From), "as_type needs types of one size");
  return To();
}

typedef int __shim_end;

// The macros of the portable language, as the front end reads it. common.cuh has CUDA's.

#define KERNEL __global__
#define DEVICE __device__
#define GLOBAL // where a pointer points is inferred
#define LOCAL
#define SHARED __shared__ __align__(16)
#define CONSTANT __constant__ const
#define RESTRICT __restrict__
#define OPTIONAL __optional__
#define MAX_THREADS(n) __launch_bounds__(n)
#define WARP 1

#define __cplusplus 201703L
#define __CUDACC__ 1
#define __CUDACC_RTC__ 1
#define NULL nullptr

#define INFINITY (1.0f / 0.0f)
#define NAN __int_as_float(0x7fc00000)
#define HUGE_VALF INFINITY
#define HUGE_VAL (1.0 / 0.0)
#define FLT_MAX 3.402823466e+38f
#define FLT_MIN 0x1p-126f
#define FLT_EPSILON 0x1p-23f
#define DBL_MAX 1.7976931348623157e+308
#define DBL_MIN 0x1p-1022
#define DBL_EPSILON 0x1p-52

#define CHAR_BIT 8
#define SCHAR_MIN (-128)
#define SCHAR_MAX 127
#define UCHAR_MAX 255
#define SHRT_MIN (-32768)
#define SHRT_MAX 32767
#define USHRT_MAX 65535
#define INT_MIN (-2147483647 - 1)
#define INT_MAX 2147483647
#define UINT_MAX 4294967295u
#define LLONG_MIN (-9223372036854775807LL - 1)
#define LLONG_MAX 9223372036854775807LL
#define ULLONG_MAX 18446744073709551615ULL
#define LONG_MIN LLONG_MIN
#define LONG_MAX LLONG_MAX
#define ULONG_MAX ULLONG_MAX
#define SIZE_MAX ULLONG_MAX
#define INT8_MIN (-128)
#define INT8_MAX 127
#define UINT8_MAX 255
#define INT16_MIN (-32768)
#define INT16_MAX 32767
#define UINT16_MAX 65535
#define INT32_MIN (-2147483647 - 1)
#define INT32_MAX 2147483647
#define UINT32_MAX 4294967295u
#define INT64_MIN LLONG_MIN
#define INT64_MAX LLONG_MAX
#define UINT64_MAX ULLONG_MAX
#define UINT32_C(n) n##u
#define INT64_C(n) n##LL
#define UINT64_C(n) n##ULL

#define M_E 2.718281828459045
#define M_LOG2E 1.4426950408889634
#define M_LOG10E 0.4342944819032518
#define M_LN2 0.6931471805599453
#define M_LN10 2.302585092994046
#define M_PI 3.141592653589793
#define M_PI_2 1.5707963267948966
#define M_PI_4 0.7853981633974483
#define M_1_PI 0.3183098861837907
#define M_2_PI 0.6366197723675814
#define M_2_SQRTPI 1.1283791670955126
#define M_SQRT2 1.4142135623730951
#define M_SQRT1_2 0.7071067811865476
#define CUDART_PI 3.141592653589793
#define CUDART_PI_F 3.141592654f
#define CUDART_INF HUGE_VAL
#define CUDART_INF_F INFINITY
#define CUDART_NAN_F NAN

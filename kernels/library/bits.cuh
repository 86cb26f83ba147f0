// Integers, and the bits of floats.

#define EXTREMES(T, least, most)                                                                                       \
    DEVICE T least(T x, T y) { return __builtin_min(x, y); }                                                           \
    DEVICE T most(T x, T y) { return __builtin_max(x, y); }

EXTREMES(int, min, max)
EXTREMES(uint, min, max)
EXTREMES(long, min, max)
EXTREMES(ulong, min, max)
EXTREMES(uint, umin, umax)
EXTREMES(long, llmin, llmax)
EXTREMES(ulong, ullmin, ullmax)
DEVICE float min(float x, float y) { return __builtin_fmin(x, y); }
DEVICE float max(float x, float y) { return __builtin_fmax(x, y); }
DEVICE double min(double x, double y) { return __builtin_fmin(x, y); }
DEVICE double max(double x, double y) { return __builtin_fmax(x, y); }

DEVICE int abs(int x) { return x < 0 ? -x : x; }
DEVICE long abs(long x) { return x < 0 ? -x : x; }
DEVICE float abs(float x) { return __builtin_fabs(x); }
DEVICE double abs(double x) { return __builtin_fabs(x); }
DEVICE long labs(long x) { return abs(x); }
DEVICE long llabs(long x) { return abs(x); }

DEVICE int __float_as_int(float x) { return __builtin_float_bits(x); }
DEVICE uint __float_as_uint(float x) { return __builtin_float_bits(x); }
DEVICE float __int_as_float(int x) { return __builtin_bits_float((uint)x); }
DEVICE float __uint_as_float(uint x) { return __builtin_bits_float(x); }
DEVICE long __double_as_longlong(double x) { return __builtin_float_bits(x); }
DEVICE double __longlong_as_double(long x) { return __builtin_bits_float((ulong)x); }
DEVICE int __double2hiint(double x) { return __builtin_float_bits(x) >> 32; }
DEVICE int __double2loint(double x) { return __builtin_float_bits(x); }
DEVICE double __hiloint2double(int high, int low) { return __builtin_bits_float((ulong)high << 32 | (uint)low); }
DEVICE float half_to_float(ushort bits) { return __builtin_half_to_float((uint)bits); }
DEVICE ushort float_to_half(float value) { return __builtin_float_to_half(value); }

DEVICE int __popc(uint x) { return __builtin_popcount(x); }
DEVICE int __popcll(ulong x) { return __builtin_popcount(x); }
DEVICE int __clz(int x) { return __builtin_clz((uint)x); }
DEVICE int __clzll(long x) { return __builtin_clz((ulong)x); }
DEVICE int __ffs(int x) { return 32 - __clz(x & -(uint)x); }
DEVICE int __ffsll(long x) { return 64 - __clzll(x & -(ulong)x); }
DEVICE int __mulhi(int x, int y) { return __builtin_mul_hi(x, y); }
DEVICE uint __umulhi(uint x, uint y) { return __builtin_mul_hi(x, y); }
DEVICE long __mul64hi(long x, long y) { return __builtin_mul_hi(x, y); }
DEVICE ulong __umul64hi(ulong x, ulong y) { return __builtin_mul_hi(x, y); }

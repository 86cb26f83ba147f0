// The makers of vectors. The front end defines their types.

#define MAKERS(T, V, one, two, three, four)                                                                            \
    DEVICE V##1 one(T x) { return {x}; }                                                                               \
    DEVICE V##2 two(T x, T y) { return {x, y}; }                                                                       \
    DEVICE V##3 three(T x, T y, T z) { return {x, y, z}; }                                                             \
    DEVICE V##4 four(T x, T y, T z, T w) { return {x, y, z, w}; }

MAKERS(signed char, char, make_char1, make_char2, make_char3, make_char4)
MAKERS(uchar, uchar, make_uchar1, make_uchar2, make_uchar3, make_uchar4)
MAKERS(short, short, make_short1, make_short2, make_short3, make_short4)
MAKERS(ushort, ushort, make_ushort1, make_ushort2, make_ushort3, make_ushort4)
MAKERS(int, int, make_int1, make_int2, make_int3, make_int4)
MAKERS(uint, uint, make_uint1, make_uint2, make_uint3, make_uint4)
MAKERS(long, long, make_long1, make_long2, make_long3, make_long4)
MAKERS(ulong, ulong, make_ulong1, make_ulong2, make_ulong3, make_ulong4)
MAKERS(long, longlong, make_longlong1, make_longlong2, make_longlong3, make_longlong4)
MAKERS(ulong, ulonglong, make_ulonglong1, make_ulonglong2, make_ulonglong3, make_ulonglong4)
MAKERS(float, float, make_float1, make_float2, make_float3, make_float4)
MAKERS(double, double, make_double1, make_double2, make_double3, make_double4)

// CUDA's fast and explicitly rounded intrinsics. The fast ones are at least as accurate here as there.

#define LIKE(name, accurate)                                                                                           \
    DEVICE float name(float x) { return accurate(x); }

LIKE(__expf, expf)
LIKE(__exp10f, exp10f)
LIKE(__logf, logf)
LIKE(__log2f, log2f)
LIKE(__log10f, log10f)
LIKE(__sinf, sinf)
LIKE(__cosf, cosf)
LIKE(__tanf, tanf)
LIKE(__tanhf, tanhf)
LIKE(__fsqrt_rn, sqrtf)
LIKE(__frsqrt_rn, rsqrtf)
DEVICE float __powf(float x, float y) { return powf(x, y); }
DEVICE float __fdividef(float x, float y) { return x / y; }
DEVICE float __saturatef(float x) { return fminf(fmaxf(x, 0), 1); }
DEVICE void __sincosf(float x, float* sine, float* cosine) { *sine = sinf(x), *cosine = cosf(x); }
DEVICE double __dsqrt_rn(double x) { return sqrt(x); }

// A product that is rounded by itself: an fma, which no compiler joins to a sum.
#define TO_NEAREST(T, add, subtract, multiply, divide, invert, fused)                                                  \
    DEVICE T add(T x, T y) { return fma(x, T(1), y); }                                                                 \
    DEVICE T subtract(T x, T y) { return fma(y, T(-1), x); }                                                           \
    DEVICE T multiply(T x, T y) { return fma(x, y, -T(0)); }                                                           \
    DEVICE T divide(T x, T y) { return x / y; }                                                                        \
    DEVICE T invert(T x) { return 1 / x; }                                                                             \
    DEVICE T fused(T x, T y, T z) { return fma(x, y, z); }

TO_NEAREST(float, __fadd_rn, __fsub_rn, __fmul_rn, __fdiv_rn, __frcp_rn, __fmaf_rn)
TO_NEAREST(double, __dadd_rn, __dsub_rn, __dmul_rn, __ddiv_rn, __drcp_rn, __fma_rn)

// These saturate, and give 0 for NaN.
template <typename I, typename T> DEVICE I saturated(T x) {
    const I least = I(-1) < 0 ? I(1) << (8 * sizeof(I) - 1) : 0, most = ~least;
    return x != x ? 0 : x <= T(least) ? least : x >= T(most) ? most : I(x);
}
#define TO_INTEGER(T, I, nearest, towards_zero, up, down)                                                              \
    DEVICE I nearest(T x) { return saturated<I>(rint(x)); }                                                            \
    DEVICE I towards_zero(T x) { return saturated<I>(x); }                                                             \
    DEVICE I up(T x) { return saturated<I>(ceil(x)); }                                                                 \
    DEVICE I down(T x) { return saturated<I>(floor(x)); }

TO_INTEGER(float, int, __float2int_rn, __float2int_rz, __float2int_ru, __float2int_rd)
TO_INTEGER(float, uint, __float2uint_rn, __float2uint_rz, __float2uint_ru, __float2uint_rd)
TO_INTEGER(float, long, __float2ll_rn, __float2ll_rz, __float2ll_ru, __float2ll_rd)
TO_INTEGER(float, ulong, __float2ull_rn, __float2ull_rz, __float2ull_ru, __float2ull_rd)
TO_INTEGER(double, int, __double2int_rn, __double2int_rz, __double2int_ru, __double2int_rd)
TO_INTEGER(double, uint, __double2uint_rn, __double2uint_rz, __double2uint_ru, __double2uint_rd)
TO_INTEGER(double, long, __double2ll_rn, __double2ll_rz, __double2ll_ru, __double2ll_rd)

DEVICE float __int2float_rn(int x) { return x; }
DEVICE float __uint2float_rn(uint x) { return x; }
DEVICE float __ll2float_rn(long x) { return x; }
DEVICE float __ull2float_rn(ulong x) { return x; }
DEVICE float __double2float_rn(double x) { return x; }
DEVICE double __int2double_rn(int x) { return x; }
DEVICE double __uint2double_rn(uint x) { return x; }
DEVICE double __ll2double_rn(long x) { return x; }
DEVICE double __ull2double_rn(ulong x) { return x; }

// The functions of <cuda_fp16.h> and <cuda_bf16.h>.

#define SCALARS(One, widen, narrow, narrow_rn, from_int, to_bits, from_bits)                                           \
    DEVICE float widen(One a) { return a; }                                                                            \
    DEVICE One narrow(float a) { return a; }                                                                           \
    DEVICE One narrow_rn(float a) { return a; }                                                                        \
    DEVICE One from_int(int a) { return (float)a; }                                                                    \
    DEVICE ushort to_bits(One a) { return a.bits; }                                                                    \
    DEVICE One from_bits(ushort bits) {                                                                                \
        One made;                                                                                                      \
        made.bits = bits;                                                                                              \
        return made;                                                                                                   \
    }
#define PAIRS(One, Two, make, join, twice, widen, narrow, from_floats, from_float)                                     \
    DEVICE Two make(One x, One y) { return {x, y}; }                                                                   \
    DEVICE Two join(One x, One y) { return {x, y}; }                                                                   \
    DEVICE Two twice(One x) { return {x, x}; }                                                                         \
    DEVICE float2 widen(Two a) { return {a.x, a.y}; }                                                                  \
    DEVICE Two narrow(float2 a) { return {a.x, a.y}; }                                                                 \
    DEVICE Two from_floats(float x, float y) { return {x, y}; }                                                        \
    DEVICE Two from_float(float x) { return {x, x}; }
#define OF_ONE(name, paired, value)                                                                                    \
    template <typename T> DEVICE T name(T given) {                                                                     \
        float a = given;                                                                                               \
        return value;                                                                                                  \
    }                                                                                                                  \
    template <typename T> DEVICE T paired(T a) { return {name(a.x), name(a.y)}; }
#define OF_TWO(name, paired, value)                                                                                    \
    DEVICE half name(half a, half b) { return value; }                                                                 \
    DEVICE bf16 name(bf16 a, bf16 b) { return value; }                                                                 \
    template <typename T> DEVICE T paired(T a, T b) { return {name(a.x, b.x), name(a.y, b.y)}; }
#define COMPARISON(name, symbol)                                                                                       \
    template <typename T> DEVICE bool name(T a, T b) { return a symbol b; }

SCALARS(half, __half2float, __float2half, __float2half_rn, __int2half_rn, __half_as_ushort, __ushort_as_half)
SCALARS(bf16, __bfloat162float, __float2bfloat16, __float2bfloat16_rn, __int2bfloat16_rn, __bfloat16_as_ushort,
        __ushort_as_bfloat16)
PAIRS(half, half2, make_half2, __halves2half2, __half2half2, __half22float2, __float22half2_rn, __floats2half2_rn,
      __float2half2_rn)
PAIRS(bf16, nv_bfloat162, make_bfloat162, __halves2bfloat162, __bfloat162bfloat162, __bfloat1622float2,
      __float22bfloat162_rn, __floats2bfloat162_rn, __float2bfloat162_rn)
OF_ONE(__hneg, __hneg2, -a)
OF_ONE(__habs, __habs2, fabsf(a))
OF_ONE(hsqrt, h2sqrt, sqrtf(a))
OF_ONE(hrsqrt, h2rsqrt, rsqrtf(a))
OF_ONE(hrcp, h2rcp, 1 / a)
OF_ONE(hexp, h2exp, expf(a))
OF_ONE(hlog, h2log, logf(a))
OF_ONE(hsin, h2sin, sinf(a))
OF_ONE(hcos, h2cos, cosf(a))
OF_TWO(__hadd, __hadd2, a + b)
OF_TWO(__hsub, __hsub2, a - b)
OF_TWO(__hmul, __hmul2, a* b)
OF_TWO(__hdiv, __h2div, a / b)
OF_TWO(__hmax, __hmax2, fmaxf(a, b))
OF_TWO(__hmin, __hmin2, fminf(a, b))
COMPARISON(__heq, ==)
COMPARISON(__hne, !=)
COMPARISON(__hlt, <)
COMPARISON(__hle, <=)
COMPARISON(__hgt, >)
COMPARISON(__hge, >=)

template <typename T> DEVICE bool __hisnan(T a) { return a != a; }
template <typename T> DEVICE T __hfma(T a, T b, T c) { return fmaf(a, b, c); }
template <typename T> DEVICE T __hfma2(T a, T b, T c) { return {__hfma(a.x, b.x, c.x), __hfma(a.y, b.y, c.y)}; }
template <typename T> DEVICE float __low2float(T a) { return a.x; }
template <typename T> DEVICE float __high2float(T a) { return a.y; }
DEVICE half __low2half(half2 a) { return a.x; }
DEVICE half __high2half(half2 a) { return a.y; }

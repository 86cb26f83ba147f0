// The functions of <math.h> that are intrinsics.

#define OF_ONE(name, single)                                                                                           \
    DEVICE float single(float x) { return __builtin_##name(x); }                                                       \
    DEVICE float name(float x) { return __builtin_##name(x); }                                                         \
    DEVICE double name(double x) { return __builtin_##name(x); }
#define OF_TWO(name, single)                                                                                           \
    DEVICE float single(float x, float y) { return __builtin_##name(x, y); }                                           \
    DEVICE float name(float x, float y) { return __builtin_##name(x, y); }                                             \
    DEVICE double name(double x, double y) { return __builtin_##name(x, y); }

OF_ONE(fabs, fabsf)
OF_ONE(floor, floorf)
OF_ONE(ceil, ceilf)
OF_ONE(trunc, truncf)
OF_ONE(rint, rintf)
OF_ONE(round, roundf)
OF_ONE(sqrt, sqrtf)
OF_ONE(rsqrt, rsqrtf)
OF_ONE(cbrt, cbrtf)
OF_ONE(exp, expf)
OF_ONE(exp2, exp2f)
OF_ONE(expm1, expm1f)
OF_ONE(log, logf)
OF_ONE(log2, log2f)
OF_ONE(log10, log10f)
OF_ONE(log1p, log1pf)
OF_ONE(sin, sinf)
OF_ONE(cos, cosf)
OF_ONE(tan, tanf)
OF_ONE(asin, asinf)
OF_ONE(acos, acosf)
OF_ONE(atan, atanf)
OF_ONE(sinh, sinhf)
OF_ONE(cosh, coshf)
OF_ONE(tanh, tanhf)
OF_ONE(asinh, asinhf)
OF_ONE(acosh, acoshf)
OF_ONE(atanh, atanhf)
OF_ONE(erf, erff)
OF_ONE(erfc, erfcf)
OF_ONE(tgamma, tgammaf)
OF_ONE(lgamma, lgammaf)
OF_TWO(fmin, fminf)
OF_TWO(fmax, fmaxf)
OF_TWO(copysign, copysignf)
OF_TWO(pow, powf)
OF_TWO(atan2, atan2f)
OF_TWO(hypot, hypotf)
OF_TWO(fmod, fmodf)
OF_TWO(remainder, remainderf)
OF_TWO(nextafter, nextafterf)

DEVICE float fmaf(float x, float y, float z) { return __builtin_fma(x, y, z); }
DEVICE float fma(float x, float y, float z) { return __builtin_fma(x, y, z); }
DEVICE double fma(double x, double y, double z) { return __builtin_fma(x, y, z); }
DEVICE float ldexpf(float x, int power) { return __builtin_ldexp(x, power); }
DEVICE float ldexp(float x, int power) { return __builtin_ldexp(x, power); }
DEVICE double ldexp(double x, int power) { return __builtin_ldexp(x, power); }

// The rest of CUDA's maths, in terms of the intrinsics.

#define OF_ONE(name, single, value)                                                                                    \
    template <typename T> DEVICE T name##_of(T x) { return value; }                                                    \
    DEVICE float single(float x) { return name##_of(x); }                                                              \
    DEVICE float name(float x) { return name##_of(x); }                                                                \
    DEVICE double name(double x) { return name##_of(x); }
#define OF_TWO(name, single, value)                                                                                    \
    template <typename T> DEVICE T name##_of(T x, T y) { return value; }                                               \
    DEVICE float single(float x, float y) { return name##_of(x, y); }                                                  \
    DEVICE float name(float x, float y) { return name##_of(x, y); }                                                    \
    DEVICE double name(double x, double y) { return name##_of(x, y); }
#define ROUNDED(name, single, how)                                                                                     \
    DEVICE long single(float x) { return how(x); }                                                                     \
    DEVICE long name(float x) { return how(x); }                                                                       \
    DEVICE long name(double x) { return how(x); }
#define TEST(name, holds)                                                                                              \
    DEVICE bool name(float x) { return holds; }                                                                        \
    DEVICE bool name(double x) { return holds; }

TEST(isnan, x != x)
TEST(__isnanf, x != x)
TEST(__isinff, isinf(x))
TEST(isinf, fabs(x) == INFINITY)
TEST(isfinite, fabs(x) < INFINITY)
TEST(signbit, copysign(decltype(x)(1), x) < 0)
ROUNDED(lrint, lrintf, rint)
ROUNDED(llrint, llrintf, rint)
ROUNDED(lround, lroundf, round)
ROUNDED(llround, llroundf, round)

// sin(pi * (x + quarters / 2)). The angle is reduced exactly, before pi comes in.
template <typename T> DEVICE T sine_of_turns(T x, int quarters) {
    T within = x - 2 * rint(x / 2), halves = rint(2 * within), angle = (within - halves / 2) * T(M_PI);
    int quadrant = (halves == halves ? (int)halves : 0) + quarters;
    T value = quadrant & 1 ? cos(angle) : sin(angle);
    return quadrant & 2 ? 0 - value : value;
}

// exp(x * x) * erfc(x). Where erfc would underflow, by its continued fraction.
template <typename T> DEVICE T scaled_erfc(T x) {
    T square = x * x, tail = x;
    if (x < 5) return square > 1000 ? T(INFINITY) : exp(square) * erfc(x) * (1 + fma(x, x, -square));
    for (int k = 24; k > 0; k--) tail = x + T(k) / 2 / tail;
    return T(M_2_SQRTPI / 2) / tail;
}

// The x >= 0 at which erf is `inside` and erfc is `tail`: Winitzki's estimate, then Newton's steps on whichever of
// the two is known more exactly.
template <typename T> DEVICE T inverse_error(T inside, T tail) {
    if (!(tail > 0)) return tail == 0 ? INFINITY : NAN;
    T w = inside < T(0.5) ? log1p(-inside * inside) : log(tail * (2 - tail)), b = T(4.33) + w / 2;
    T x = inside < T(0.1) ? inside : sqrt(sqrt(b * b - w / T(0.147)) - b);
    for (int step = 0; step < (sizeof(T) == 4 ? 3 : 5); step++) {
        if (inside < T(0.5)) {
            x -= (erf(x) - inside) * exp(x * x) / T(M_2_SQRTPI);
        } else {
            T scaled = scaled_erfc(x);
            x += (log(scaled) - x * x - log(tail)) * scaled / T(M_2_SQRTPI);
        }
    }
    return x;
}

OF_ONE(nearbyint, nearbyintf, rint(x))
OF_ONE(exp10, exp10f, pow(T(10), x))
OF_ONE(rcbrt, rcbrtf, 1 / cbrt(x))
OF_ONE(sinpi, sinpif, sine_of_turns(x, 0))
OF_ONE(cospi, cospif, sine_of_turns(x, 1))
OF_ONE(erfcx, erfcxf, scaled_erfc(x))
OF_ONE(erfinv, erfinvf, copysign(inverse_error(fabs(x), 1 - fabs(x)), x))
OF_ONE(erfcinv, erfcinvf, x > 1 ? -inverse_error(x - 1, 2 - x) : inverse_error(1 - x, x))
OF_ONE(normcdf, normcdff, erfc(-x* T(M_SQRT1_2)) / 2)
OF_ONE(normcdfinv, normcdfinvf, -T(M_SQRT2) * erfcinv(2 * x))
OF_ONE(logb, logbf, x == 0 ? -T(INFINITY) : isfinite(x) ? T(ilogb(x)) : fabs(x))
OF_TWO(fdim, fdimf, x <= y ? 0 : x - y)
OF_TWO(rhypot, rhypotf, 1 / hypot(x, y))

DEVICE float fdividef(float x, float y) { return x / y; }
DEVICE float norm3df(float x, float y, float z) { return hypot(hypot(x, y), z); }
DEVICE double norm3d(double x, double y, double z) { return hypot(hypot(x, y), z); }
DEVICE float rnorm3df(float x, float y, float z) { return 1 / norm3df(x, y, z); }
DEVICE double rnorm3d(double x, double y, double z) { return 1 / norm3d(x, y, z); }
DEVICE float norm4df(float x, float y, float z, float w) { return hypot(hypot(x, y), hypot(z, w)); }
DEVICE double norm4d(double x, double y, double z, double w) { return hypot(hypot(x, y), hypot(z, w)); }
DEVICE float scalbnf(float x, int power) { return ldexp(x, power); }
DEVICE float scalbn(float x, int power) { return ldexp(x, power); }
DEVICE double scalbn(double x, int power) { return ldexp(x, power); }

DEVICE int ilogb(float x) {
    int bits = __float_as_int(fabs(x));
    return x == 0 || x != x ? INT_MIN : isinf(x) ? INT_MAX : bits >> 23 ? (bits >> 23) - 127 : -118 - __clz(bits);
}
DEVICE int ilogb(double x) {
    long bits = __double_as_longlong(fabs(x));
    return x == 0 || x != x ? INT_MIN : isinf(x) ? INT_MAX : bits >> 52 ? (bits >> 52) - 1023 : -1011 - __clzll(bits);
}
DEVICE int ilogbf(float x) { return ilogb(x); }

#define WITH_TWO_RESULTS(T, sincos_, sincospi_, modf_, frexp_)                                                         \
    DEVICE void sincos_(T x, T* sine, T* cosine) { *sine = sin(x), *cosine = cos(x); }                                 \
    DEVICE void sincospi_(T x, T* sine, T* cosine) { *sine = sinpi(x), *cosine = cospi(x); }                           \
    DEVICE T modf_(T x, T* whole) {                                                                                    \
        *whole = trunc(x);                                                                                             \
        return copysign(isinf(x) ? 0 : x - trunc(x), x);                                                               \
    }                                                                                                                  \
    DEVICE T frexp_(T x, int* power) { return ldexp(x, -(*power = x != 0 && isfinite(x) ? ilogb(x) + 1 : 0)); }

WITH_TWO_RESULTS(float, sincosf, sincospif, modff, frexpf)
WITH_TWO_RESULTS(float, sincos, sincospi, modf, frexp)
WITH_TWO_RESULTS(double, sincos, sincospi, modf, frexp)

// Complex numbers, as <cupy/complex.cuh> and <cuComplex.h> have them.

template <typename T> struct __align__(2 * sizeof(T)) complex {
    typedef T value_type;
    T re, im;
    DEVICE complex(T re = 0, T im = 0) : re(re), im(im) {}
    template <typename U> DEVICE complex(complex<U> z) : re(z.re), im(z.im) {}
    DEVICE T real() const { return re; }
    DEVICE T imag() const { return im; }
    DEVICE void real(T value) { re = value; }
    DEVICE void imag(T value) { im = value; }
};

#define Z complex<T>
#define REAL typename complex<T>::value_type // any number converts to it, since T is not deduced from it

template <typename T> DEVICE Z operator+(Z a) { return a; }
template <typename T> DEVICE Z operator-(Z a) { return Z(-a.re, -a.im); }
template <typename T> DEVICE Z operator+(Z a, Z b) { return Z(a.re + b.re, a.im + b.im); }
template <typename T> DEVICE Z operator+(Z a, REAL b) { return Z(a.re + b, a.im); }
template <typename T> DEVICE Z operator+(REAL a, Z b) { return b + a; }
template <typename T> DEVICE Z operator-(Z a, Z b) { return Z(a.re - b.re, a.im - b.im); }
template <typename T> DEVICE Z operator-(Z a, REAL b) { return Z(a.re - b, a.im); }
template <typename T> DEVICE Z operator-(REAL a, Z b) { return Z(a - b.re, -b.im); }
template <typename T> DEVICE Z operator*(Z a, Z b) { return Z(a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re); }
template <typename T> DEVICE Z operator*(Z a, REAL b) { return Z(a.re * b, a.im * b); }
template <typename T> DEVICE Z operator*(REAL a, Z b) { return b * a; }
template <typename T> DEVICE Z operator/(Z a, REAL b) { return Z(a.re / b, a.im / b); }
template <typename T> DEVICE Z operator/(REAL a, Z b) { return Z(a) / b; }
template <typename T> DEVICE Z operator/(Z a, Z b) { // scaled, so that the squares cannot overflow
    T scale = fmax(fabs(b.re), fabs(b.im));
    return a / scale * conj(b / scale) / norm(b / scale);
}
template <typename T> DEVICE bool operator==(Z a, Z b) { return a.re == b.re && a.im == b.im; }
template <typename T> DEVICE bool operator==(Z a, REAL b) { return a == Z(b); }
template <typename T> DEVICE bool operator!=(Z a, Z b) { return !(a == b); }
template <typename T> DEVICE bool operator!=(Z a, REAL b) { return !(a == b); }

template <typename T> DEVICE T real(Z z) { return z.re; }
template <typename T> DEVICE T imag(Z z) { return z.im; }
template <typename T> DEVICE T abs(Z z) { return hypot(z.re, z.im); }
template <typename T> DEVICE T arg(Z z) { return atan2(z.im, z.re); }
template <typename T> DEVICE T norm(Z z) { return z.re * z.re + z.im * z.im; }
template <typename T> DEVICE Z conj(Z z) { return Z(z.re, -z.im); }
template <typename T> DEVICE Z polar(T length, T angle = 0) { return Z(length * cos(angle), length * sin(angle)); }
template <typename T> DEVICE Z exp(Z z) { return z.im == 0 ? Z(exp(z.re), z.im) : polar(exp(z.re), z.im); }
template <typename T> DEVICE Z log(Z z) { return Z(log(abs(z)), arg(z)); }
template <typename T> DEVICE Z log10(Z z) { return log(z) / M_LN10; }
template <typename T> DEVICE Z pow(Z z, Z power) { return z == 0 ? Z(power == 0) : exp(log(z) * power); }
template <typename T> DEVICE Z pow(Z z, REAL power) { return pow(z, Z(power)); }
template <typename T> DEVICE Z pow(REAL z, Z power) { return pow(Z(z), power); }
template <typename T> DEVICE Z sinh(Z z) { return Z(sinh(z.re) * cos(z.im), cosh(z.re) * sin(z.im)); }
template <typename T> DEVICE Z cosh(Z z) { return Z(cosh(z.re) * cos(z.im), sinh(z.re) * sin(z.im)); }
template <typename T> DEVICE Z tanh(Z z) { return fabs(z.re) > 20 ? Z(copysign(T(1), z.re)) : sinh(z) / cosh(z); }
template <typename T> DEVICE Z sin(Z z) { return Z(sin(z.re) * cosh(z.im), cos(z.re) * sinh(z.im)); }
template <typename T> DEVICE Z cos(Z z) { return cosh(Z(-z.im, z.re)); }
template <typename T> DEVICE Z tan(Z z) {
    Z turned = tanh(Z(-z.im, z.re));
    return Z(turned.im, -turned.re);
}
template <typename T> DEVICE Z sqrt(Z z) {
    if (z == 0) return Z(0, z.im);
    T larger = sqrt(abs(z) / 2 + fabs(z.re) / 2), smaller = fabs(z.im) / (2 * larger);
    return z.re >= 0 ? Z(larger, copysign(smaller, z.im)) : Z(smaller, copysign(larger, z.im));
}

typedef float2 cuFloatComplex, cuComplex;
typedef double2 cuDoubleComplex;

#define AS_VECTORS(T, make, re_of, im_of, add, subtract, multiply, divide, length, conjugate)                          \
    DEVICE complex<T> as_complex(T##2 z) { return complex<T>(z.x, z.y); }                                              \
    DEVICE T##2 as_vector(complex<T> z) { return {z.re, z.im}; }                                                       \
    DEVICE T##2 make(T x, T y) { return {x, y}; }                                                                      \
    DEVICE T re_of(T##2 z) { return z.x; }                                                                             \
    DEVICE T im_of(T##2 z) { return z.y; }                                                                             \
    DEVICE T##2 add(T##2 a, T##2 b) { return as_vector(as_complex(a) + as_complex(b)); }                               \
    DEVICE T##2 subtract(T##2 a, T##2 b) { return as_vector(as_complex(a) - as_complex(b)); }                          \
    DEVICE T##2 multiply(T##2 a, T##2 b) { return as_vector(as_complex(a) * as_complex(b)); }                          \
    DEVICE T##2 divide(T##2 a, T##2 b) { return as_vector(as_complex(a) / as_complex(b)); }                            \
    DEVICE T length(T##2 z) { return hypot(z.x, z.y); }                                                                \
    DEVICE T##2 conjugate(T##2 z) { return {z.x, -z.y}; }

AS_VECTORS(float, make_cuFloatComplex, cuCrealf, cuCimagf, cuCaddf, cuCsubf, cuCmulf, cuCdivf, cuCabsf, cuConjf)
AS_VECTORS(double, make_cuDoubleComplex, cuCreal, cuCimag, cuCadd, cuCsub, cuCmul, cuCdiv, cuCabs, cuConj)
DEVICE cuComplex make_cuComplex(float x, float y) { return {x, y}; }

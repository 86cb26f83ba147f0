// <cuda_fp16.h> and <cuda_bf16.h>. Arithmetic is done in float, and rounded after each operation.

struct half {
    ushort bits;
    DEVICE half(float value) : bits(float_to_half(value)) {}
    DEVICE operator float() const { return half_to_float(bits); }
};
struct bf16 {
    ushort bits;
    DEVICE bf16(float value) : bits(float_to_bf16(value)) {}
    DEVICE operator float() const { return bf16_to_float(bits); }
};
struct __align__(4) half2 {
    half x, y;
};
struct __align__(4) __nv_bfloat162 {
    bf16 x, y;
};
typedef half __half;
typedef half2 __half2;
typedef bf16 __nv_bfloat16, nv_bfloat16;
typedef __nv_bfloat162 nv_bfloat162;

#define OPERATOR(symbol, One, Two)                                                                                     \
    DEVICE One operator symbol(One a, One b) { return (float)a symbol(float) b; }                                      \
    DEVICE Two operator symbol(Two a, Two b) { return {a.x symbol b.x, a.y symbol b.y}; }
#define OPERATORS(One, Two)                                                                                            \
    OPERATOR(+, One, Two)                                                                                              \
    OPERATOR(-, One, Two) OPERATOR(*, One, Two) OPERATOR(/, One, Two) DEVICE One operator-(One a) {                    \
        return -(float)a;                                                                                              \
    }                                                                                                                  \
    DEVICE Two operator-(Two a) { return {-a.x, -a.y}; }

OPERATORS(half, half2)
OPERATORS(bf16, __nv_bfloat162)

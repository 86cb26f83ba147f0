// out[i] = a[i] OPERATOR b, over n elements of type T, computed as WIDE. out may be a or b.
// variants: OPERATOR=+,* T=float,half,bf16 WIDE=float
// variants: OPERATOR=+,* T=int32_t WIDE=int32_t
#include "elements.cuh"

KERNEL void pairs(GLOBAL const T* a, GLOBAL const T* b, GLOBAL T* out, int64_t n) {
    WIDE results[4];
    FOR_FOUR(k, i, n) results[k] = get(a, i) OPERATOR get(b, i);
    FOR_FOUR(k, i, n) put(out, i, results[k]);
}

KERNEL void repeated(GLOBAL const T* a, GLOBAL const T* b, GLOBAL T* out, int64_t n, int64_t period) {
    WIDE results[4];
    FOR_FOUR(k, i, n) results[k] = get(a, i) OPERATOR get(b, i % period);
    FOR_FOUR(k, i, n) put(out, i, results[k]);
}

KERNEL void scalar(GLOBAL const T* a, WIDE b, GLOBAL T* out, int64_t n) {
    WIDE results[4];
    FOR_FOUR(k, i, n) results[k] = get(a, i) OPERATOR b;
    FOR_FOUR(k, i, n) put(out, i, results[k]);
}

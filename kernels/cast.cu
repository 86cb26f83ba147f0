// out[i] = x[i] for n elements. With TRUTH the result is a bool, stored as a byte.
// variants: FROM=float TO=half,bf16,int32_t TRUTH=0
// variants: FROM=half,bf16,int32_t TO=float TRUTH=0
#include "elements.cuh"

KERNEL void cast(GLOBAL const FROM* RESTRICT x, GLOBAL TO* RESTRICT out, int64_t n) {
#if TRUTH
    FOR_FOUR(k, i, n) put(out, i, get(x, i) != 0);
#else
    FOR_FOUR(k, i, n) put(out, i, get(x, i));
#endif
}

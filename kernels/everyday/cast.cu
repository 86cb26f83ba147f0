// out[i] = x[i] for n elements, by a RULE. TRUTH gives a bool, stored as a byte. SATURATE takes floats to integers.
// variants: FROM=float TO=half,bf16 RULE=CONVERT
// variants: FROM=half,bf16,int32_t TO=float RULE=CONVERT
// variants: FROM=float TO=int32_t RULE=SATURATE
#include "elements.cuh"

#define CONVERT 0
#define TRUTH 1
#define SATURATE 2

KERNEL void cast(GLOBAL const FROM* RESTRICT x, GLOBAL TO* RESTRICT out, int64_t n) {
#if RULE == TRUTH
    FOR_FOUR(k, i, n) put(out, i, get(x, i) != 0);
#elif RULE == SATURATE
    int is_signed = (TO)-1 < 1;
    TO high = ~(uint64_t)0 >> (64 - 8 * sizeof(TO) + is_signed), low = is_signed ? -high - 1 : 0;
    FOR_FOUR(k, i, n) out[i] = get(x, i) >= high ? high : get(x, i) > low ? (TO)get(x, i) : get(x, i) <= low ? low : 0;
#else
    FOR_FOUR(k, i, n) put(out, i, get(x, i));
#endif
}

// Rounds queries [count, width] to int8 about a sketch's centre [2, width], by GROUP threads a query.
// Its terms multiply the product of the codes, a row's bias and a row's radius; the fourth is added.
// variants: METRIC=DOT,L2 GROUP=4,32,256
#include "quantize.cuh"

KERNEL void encode_queries(GLOBAL const float* queries, GLOBAL const float* centre, int64_t count, int width, int ratio,
                           GLOBAL int8_t* codes, GLOBAL float4* terms) {
    SHARED float scratch[256];
    int64_t query = thread_index() / GROUP;
    int mine = query < count ? width : 0;
    GLOBAL const float* q = queries + query * mine;
    GLOBAL const float* origin = METRIC == DOT ? centre + width : centre;
    float share = METRIC == DOT ? group_dot(q, origin, mine, scratch) : 1;
    Rounded p = quantize(q, origin, share, mine, codes + query * code_stride(mine), scratch);

    float slack = rounding_slack(width), spread = safe_length(p.squares);
    float reach = (spread + ratio * p.residual) * (1 + slack);
#if METRIC == DOT
    float doubt = slack * safe_length(group_dot(q, q, mine, scratch));
    float common = group_dot(q, centre, mine, scratch) + doubt * safe_length(group_dot(centre, centre, mine, scratch));
    float4 result = make_float4(p.step, share, reach + doubt * (ratio + 1), common);
#else
    float4 result = make_float4(2 * p.step, 1, 2 * reach, p.squares * (slack - 1));
#endif
    result.w += 0x1p-100f;
    if (mine && threadIdx.x % GROUP == 0) terms[query] = result;
}

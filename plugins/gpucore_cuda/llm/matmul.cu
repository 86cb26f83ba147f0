// The products of `linear` for several tokens, which `stage` in linear_passes.cu has made float16.
//
// A block takes TOKENS tokens and some strips, over its split of the inputs (split-K).
// The grid is [token tiles, shares, splits].
// Each warp streams a strip through its own ring and decodes it in registers; all share a ring of slabs of the tokens.
// Warps never wait for each other, so some decode while the tensor cores work for the rest. A few tokens are RESIDENT
// instead, and several warps can then divide a strip between them.
// targets: sm_75+
// variants: FORMAT0=Q4_K FORMAT1=Q4_K FORMAT2=Q4_K COPY=TMA TOKENS=32 WGMMA=1
// variants: FORMAT0=Q8_0 FORMAT1=Q8_0 FORMAT2=Q8_0 COPY=TMA TOKENS=8 WGMMA=0
#include "epilogue.cuh"
#include "matmul.cuh"
#include "matrices.cuh"

constexpr int MAX_WARPS = 16, STAGED_BYTES = TOKENS * SLAB * 2;
constexpr bool STREAMED = TOKENS <= 32; // larger tiles may be one of several, which share the weights

constexpr bool RESIDENT = TOKENS <= 16 || COPY == DIRECT;

template <class F> DEVICE void multiply_resident(float (&sums)[TOKENS / 2], Ring<STREAMED> weights, const uint8_t* x) {
    float more[TOKENS / 2] = {}; // two chains of products hide each other's latency
    weights.bytes = F::BYTES;
#pragma unroll 1
    for (; weights.item < weights.count; weights.pop()) {
        const uint8_t* tile = weights.front();
        UNROLL for (int slab = 0; slab < F::SLABS; slab++, x += STAGED_BYTES) {
            uint a[32];
            Fragment<F>(tile, slab, lane_index()).decode(a);
            COPY == DIRECT ? multiply_directly<TOKENS>(sums, a, x)
                           : multiply<TOKENS, SLAB>(slab ? more : sums, a, x, [] {});
        }
    }
    UNROLL for (int i = 0; i < TOKENS / 2; i++) sums[i] += more[i];
}

template <class F>
DEVICE void multiply_split(float (&sums)[TOKENS / 2], Ring<STREAMED> weights, Ring<false> x, Readers& readers) {
    multiply_streamed<F, TOKENS>(sums, weights, weights.count, x, readers, blockDim.x / 32);
}

// `out` is [splits, tokens, width]. A split is `split_slabs` long, and a warp takes `warp_slabs` of those, for one of
// its block's `strips`. `ring_bytes` are each warp's, after `depth` slabs of the tokens.
KERNEL void __launch_bounds__(MAX_WARPS * 32, 1)
    matmul(const uint8_t* staged, const float* token_scales, int tokens, int inputs, const uint8_t* tiles0,
           const uint8_t* tiles1, const uint8_t* tiles2, int rows0, int rows1, int rows2, OPTIONAL const float* bias,
           int activation, int gated, OPTIONAL const float* residual, float* out, int width, int strips,
           int split_slabs, int warp_slabs, int ring_bytes, int depth, int pace) {
    extern __shared__ __align__(1024) uint8_t memory[];
    SHARED uint64_t barriers[MAX_WARPS + 1][MAX_DEPTH];
    SHARED Readers readers;
    uint began = clock();
    int lane = lane_index(), warp = warp_index(), warps = blockDim.x / 32, team = strips << gated;
    int member = RESIDENT ? warp % team : warp, skipped = RESIDENT ? warp / team * warp_slabs : 0,
        side = member >= strips;
    int slabs = ceil_div(inputs, SLAB), first_slab = blockIdx.z * split_slabs;
    split_slabs = min(split_slabs, slabs - first_slab);

    Share share({tiles0, tiles1, tiles2}, {rows0, rows1, rows2}, inputs, blockIdx.y, strips);
    Matrix matrix = side ? share.up : share.matrix;
    int strip = min(share.first_strip + member - side * strips, matrix.strips() - 1); // spare warps repeat the last
    Ring<STREAMED> weights{matrix.tile(strip, (first_slab + skipped) / matrix.tile_slabs()),
                           min(warp_slabs, split_slabs - skipped) / matrix.tile_slabs(),
                           matrix.tile_bytes(),
                           memory + depth * STAGED_BYTES + warp * ring_bytes,
                           min(ring_bytes / matrix.tile_bytes(), MAX_DEPTH),
                           uniform(shared_address(barriers[warp]))};
    Ring<false> x{staged + (int64_t)(blockIdx.x * slabs + first_slab) * STAGED_BYTES,
                  RESIDENT ? 1 : split_slabs,
                  RESIDENT ? split_slabs * STAGED_BYTES : STAGED_BYTES,
                  memory,
                  RESIDENT ? 1 : depth,
                  uniform(shared_address(barriers[MAX_WARPS]))};
    weights.open();
    weights.fill([&](int item) {
        while (STREAMED && (uint)clock() - began < paced(weights, item, warps, pace)) __nanosleep(20);
    });
    if (!warp) x.open();
    readers.init(warps);
    WITH_FORMAT(share.matrix.which, load_codebook);
    const float* row_scales = matrix.row_scales() + strip * STRIP + lane / 4;
    float row_scale[2] = {row_scales[0], row_scales[8]};
    __syncthreads();
    await_previous_kernel();
    release_next_kernel();
    if (!warp) x.fill();
    int first_token = blockIdx.x * TOKENS, here = min(TOKENS, tokens - first_token);
    float token_scale = threadIdx.x < here ? token_scales[first_token + threadIdx.x] : 0;
    // For the epilogue.
    int columns = strips * STRIP, mine = threadIdx.x % columns, row = share.first_strip * STRIP + mine;
    int column = share.matrix.first_column + row;
    int64_t corner = ((int64_t)blockIdx.z * tokens + first_token) * width + column;
    if (int token = threadIdx.x / columns; RESIDENT && residual && row < matrix.rows && token < here)
        prefetch_l1(residual + corner + token * width);

    float sums[TOKENS / 2] = {};
    if constexpr (RESIDENT)
        WITH_FORMAT(share.matrix.which, multiply_resident, sums, weights, x.front() + skipped * STAGED_BYTES);
    else
        WITH_FORMAT(share.matrix.which, multiply_split, sums, weights, x, readers);

    // Through shared memory, to turn the products round and to bring gate and up together.
    __syncthreads();
    int stride = warps * STRIP + 4;
    float* products = (float*)memory;
    float* scales = products + TOKENS * stride;
    if (threadIdx.x < here) scales[threadIdx.x] = token_scale;
    UNROLL for (int i = 0; i < TOKENS / 2; i++)
        products[(i / 4 * 8 + lane % 4 * 2 + i % 2) * stride + warp * STRIP + i / 2 % 2 * 8 + lane / 4] =
            sums[i] * row_scale[i / 2 % 2];
    __syncthreads();

    constexpr int AT_ONCE = TOKENS < 32 ? 4 : 16;
    int step = blockDim.x / columns;
    if (row >= matrix.rows) return;
    Epilogue epilogue(bias, activation, gated, column, rows0, true);
#pragma unroll 1
    for (int first = threadIdx.x / columns; first < here; first += AT_ONCE * step) {
        float addends[AT_ONCE];
        UNROLL for (int i = 0; i < AT_ONCE; i++) {
            int token = first + i * step;
            addends[i] = residual && token < here ? residual[corner + token * width] : 0;
        }
        UNROLL for (int i = 0; i < AT_ONCE; i++) {
            int token = first + i * step;
            if (token >= here) break;
            const float* part = products + token * stride + mine;
            float product = *part, up = gated ? part[columns] : 0;
            for (int other = team; RESIDENT && other < warps; other += team)
                product += part[other * STRIP], up += gated ? part[other * STRIP + columns] : 0;
            out[corner + token * width] = epilogue(product * scales[token], up * scales[token], addends[i]);
        }
    }
}

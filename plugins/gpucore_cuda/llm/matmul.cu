// The products of `linear` for several tokens, which `stage` in around.cu has made float16.
//
// A block takes TOKENS tokens and a strip for each warp, over the inputs of its split: the grid is [token tiles,
// shares, splits]. Each warp streams its strip through its own ring and decodes it in registers; all share a ring of
// slabs of the tokens. Warps never wait for each other, so some decode while the tensor cores work for the rest.
// targets: sm_90
// variants: FORMAT0=Q4_K FORMAT1=Q4_K FORMAT2=Q4_K COPY=BULK TOKENS=128 WGMMA=1
#include "ending.cuh"
#include "matrices.cuh"
#include "products.cuh"
#include "ring.cuh"

constexpr int MAX_WARPS = 16, STAGED_BYTES = TOKENS * SLAB * 2;
constexpr bool STREAMED = TOKENS <= 32; // larger tiles may be one of several, which share the weights

// Without asynchronous copies, the tokens come through the L1 cache.
DEVICE void multiply_directly(float (&sums)[TOKENS / 2], uint (&a)[32], const uint8_t* x) {
    UNROLL for (int i = 0; i < 8; i++) {
        UNROLL for (int group = 0; group < TOKENS / 8; group++) {
            uint b[2];
            UNROLL for (int j = 0; j < 2; j++) { // volatile, or the compiler would load them all first, and spill
                const uint8_t* chunk = x + swizzled(lane_index() / 4, 2 * i + j, TOKENS) + 1024 * group;
                asm volatile("ld.global.u32 %0, [%1];" : "=r"(b[j]) : "l"(chunk + lane_index() % 4 * 4));
            }
            mma(sums + 4 * group, a + 4 * i, b[0], b[1]);
        }
    }
}

// `readers` counts the warps that have finished with each slot of `x`.
template <class F>
DEVICE void multiply_strip(float (&sums)[TOKENS / 2], Ring<STREAMED> weights, Ring<false> x, uint* readers) {
    int lane = lane_index();
    weights.bytes = F::BYTES;
#pragma unroll 1
    while (weights.item < weights.count) {
        const uint8_t* tile = weights.front();
        UNROLL for (int slab = 0; slab < F::SLABS; slab++) {
            uint a[32];
            Run<F>(tile, slab, lane).decode(a);
            COPY == DIRECT ? multiply_directly(sums, a, x.front()) : multiply<TOKENS, SLAB>(sums, a, x.front(), [] {});
            __syncwarp();
            bool last = COPY != DIRECT && !lane && atomicAdd(readers + x.slot, 1) == blockDim.x / 32 - 1;
            if (last) readers[x.slot] = 0;
            x.pop(__any_sync(ALL_LANES, last));
        }
        weights.pop();
    }
}

// `out` is [splits, tokens, width]. A split is `split_slabs` long. `ring_bytes` are each warp's; `depth` slabs are
// shared.
KERNEL void __launch_bounds__(MAX_WARPS * 32, 1)
    matmul(const uint8_t* staged, const float* token_scales, int tokens, int inputs, const uint8_t* tiles0,
           const uint8_t* tiles1, const uint8_t* tiles2, int rows0, int rows1, int rows2, OPTIONAL const float* bias,
           int activation, int gated, OPTIONAL const float* residual, float* out, int width, int split_slabs,
           int ring_bytes, int depth) {
    extern __shared__ __align__(1024) uint8_t memory[];
    SHARED uint64_t barriers[MAX_WARPS + 1][MAX_DEPTH];
    SHARED uint readers[MAX_DEPTH];
    int lane = lane_index(), warp = warp_index(), warps = blockDim.x / 32, team = warps >> gated, side = warp >= team;
    int slabs = ceil_div(inputs, SLAB), first_slab = blockIdx.z * split_slabs;
    split_slabs = min(split_slabs, slabs - first_slab);

    Share share({tiles0, tiles1, tiles2}, {rows0, rows1, rows2}, inputs, blockIdx.y, team);
    Matrix matrix = side ? share.up : share.matrix;
    int strip = min(share.first_strip + warp - side * team, matrix.strips() - 1); // spare warps repeat the last
    Ring<STREAMED> weights{matrix.tile(strip, first_slab / matrix.tile_slabs()),
                           split_slabs / matrix.tile_slabs(),
                           matrix.tile_bytes(),
                           memory + depth * STAGED_BYTES + warp * ring_bytes,
                           min(ring_bytes / matrix.tile_bytes(), MAX_DEPTH),
                           barriers[warp]};
    Ring<false> x{staged + (int64_t)(blockIdx.x * slabs + first_slab) * STAGED_BYTES,
                  split_slabs,
                  STAGED_BYTES,
                  memory,
                  depth,
                  barriers[MAX_WARPS]};
    weights.open(), weights.fill();
    if (!warp) x.open();
    if (threadIdx.x < MAX_DEPTH) readers[threadIdx.x] = 0;
    const float* row_scales = matrix.row_scales() + strip * STRIP + lane / 4;
    float row_scale[2] = {row_scales[0], row_scales[8]};
    __syncthreads();
    await_previous_kernel();
    release_next_kernel();
    if (!warp) x.fill();

    float sums[TOKENS / 2] = {};
    WITH_FORMAT(share.matrix.which, multiply_strip, sums, weights, x, readers);

    // Through shared memory, to turn the products round and to bring gate and up together.
    __syncthreads();
    int stride = warps * STRIP + 4;
    float* products = (float*)memory;
    float* scales = products + TOKENS * stride;
    int first_token = blockIdx.x * TOKENS, here = min(TOKENS, tokens - first_token);
    for (int i = threadIdx.x; i < here; i += blockDim.x) scales[i] = token_scales[first_token + i];
    UNROLL for (int i = 0; i < TOKENS / 2; i++)
        products[(i / 4 * 8 + lane % 4 * 2 + i % 2) * stride + warp * STRIP + i / 2 % 2 * 8 + lane / 4] =
            sums[i] * row_scale[i / 2 % 2];
    __syncthreads();

    constexpr int AT_ONCE = TOKENS < 32 ? 4 : 16;
    int columns = team * STRIP, mine = threadIdx.x % columns, step = 2 << gated, row = share.first_strip * STRIP + mine;
    if (row >= matrix.rows) return;
    int column = share.matrix.first_column + row;
    Ending ending(bias, activation, gated, column, rows0, true);
    int64_t corner = ((int64_t)blockIdx.z * tokens + first_token) * width + column;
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
            const float* product = products + token * stride + mine;
            out[corner + token * width] =
                ending(*product * scales[token], gated ? product[columns] * scales[token] : 0, addends[i]);
        }
    }
}

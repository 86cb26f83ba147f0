// The products of grouped experts (a grouped GEMM), as matmul.cu does them. The grid is [shares, groups].
//
// A block takes one group, and each warp `rounds` neighbouring strips of that expert, in one of up to two matrices.
// The group's slabs stream past again for each round. Products leave straight from the registers, so the tensor cores
// work for other warps meanwhile.
// targets: sm_75+
// variants: FORMAT=Q4_K COPY=TMA TOKENS=32 WGMMA=1
#include "groups.cuh"
#include "matmul.cuh"

using F = FORMAT;
using Weights = Ring<TOKENS <= 32>; // an expert with larger groups often has several, which share its weights
using Slabs = Ring<false, true>;

constexpr int MAX_WARPS = 16;

// Where a warp's products go. Its rows count from the expert's first, and it keeps those from `begin` to `end`.
struct Target {
    float* products;
    int stride, pairs, row, begin, end;
};

template <int N>
DEVICE void multiply_strips(Weights weights, int across, const float* row_scales, Slabs x, Readers& readers, int warps,
                            Target target) {
    int lane = lane_index();
#pragma unroll 1
    for (; weights.item < weights.count; row_scales += STRIP, target.row += STRIP) {
        float sums[N / 2] = {}, row_scale[2] = {row_scales[lane / 4], row_scales[lane / 4 + 8]};
        multiply_streamed<F, N>(sums, weights, weights.item + across, x, readers, warps);
        int row = target.row + lane / 4, pairs = target.pairs - lane % 4 * 2;
        float* corner = target.products + lane % 4 * 2 * target.stride + row;
        bool kept[2] = {row >= target.begin && row < target.end, row + 8 >= target.begin && row + 8 < target.end};
        UNROLL for (int i = 0; i < N / 2; i++) {
            int pair = i / 4 * 8 + i % 2, lower = i / 2 % 2;
            if (pair < pairs && kept[lower]) corner[pair * target.stride + 8 * lower] = sums[i] * row_scale[lower];
        }
    }
}

// Each expert has `rows` rows, in `strips` strips: one more than they fill if it may start within a strip.
// A row of `products` is `stride` long. `ring_bytes` are each warp's, after `slab_bytes` for the ring of slabs.
KERNEL void __maxnreg__(TOKENS <= 16 ? 64 : 128)
    experts_matmul(const uint8_t* staged, int inputs, EARLY const int4* groups, const uint8_t* first_tiles,
                   OPTIONAL const uint8_t* second_tiles, int count, int rows, float* products, int stride, int strips,
                   int rounds, int slab_bytes, int ring_bytes) {
    extern __shared__ __align__(1024) uint8_t memory[];
    SHARED uint64_t barriers[MAX_WARPS + 1][MAX_DEPTH];
    SHARED Readers readers;
    int4 entry = __ldcg(groups + blockIdx.y);
    Group group{(int)uniform(entry.x), (int)uniform(entry.y), (int)uniform(entry.z), (int)uniform(entry.w)};
    if (!group.pairs) return await_previous_kernel();

    int warp = warp_index(), warps = blockDim.x / 32, stretches = ceil_div(strips, rounds);
    int stretch = blockIdx.x * warps + warp, side = second_tiles && stretch >= stretches;
    // wgmma needs whole sets of four warps. The spare ones of the last set repeat other work, and keep nothing.
    warps = min(warps, ceil_div((second_tiles ? 2 : 1) * stretches - (int)blockIdx.x * warps, 4) * 4);
    int slabs = ceil_div(inputs, SLAB), across = ceil_div(slabs, F::SLABS), all_strips = ceil_div(count * rows, STRIP);
    int first_row = group.expert * rows, wanted = first_row / STRIP + (stretch - side * stretches) * rounds;
    int strip = min(wanted, all_strips - rounds), tile = tile_for(group.pairs);
    const uint8_t* tiles = side ? second_tiles : first_tiles;
    Weights weights{tiles + (int64_t)strip * across * F::BYTES,
                    rounds * across,
                    F::BYTES,
                    memory + slab_bytes + warp * ring_bytes,
                    min(ring_bytes / F::BYTES, MAX_DEPTH),
                    uniform(shared_address(barriers[warp]))};
    Slabs x{staged + (int64_t)group.first_staged * slabs * SLAB * 2,
            rounds * slabs,
            tile * SLAB * 2,
            memory,
            min(slab_bytes / (tile * SLAB * 2), MAX_DEPTH),
            uniform(shared_address(barriers[MAX_WARPS])),
            slabs};
    if (warp < warps) weights.open(), weights.fill();
    if (!warp) x.open();
    readers.init(warps);
    load_codebook<F>();
    __syncthreads();
    await_previous_kernel();
    release_next_kernel();
    if (warp >= warps) return;
    if (!warp) x.fill();

    const float* row_scales = (const float*)(tiles + (int64_t)all_strips * across * F::BYTES) + strip * STRIP;
    Target target{products + (int64_t)group.first_row * stride + side * rows,
                  stride,
                  group.pairs,
                  strip * STRIP - first_row,
                  max(wanted * STRIP - first_row, 0),
                  rows};
    if (tile == SMALLEST_TILE)
        return multiply_strips<SMALLEST_TILE>(weights, across, row_scales, x, readers, warps, target);
    if constexpr (TOKENS / 2 > SMALLEST_TILE) {
        if (tile < TOKENS) return multiply_strips<TOKENS / 2>(weights, across, row_scales, x, readers, warps, target);
    }
    if constexpr (TOKENS > SMALLEST_TILE)
        multiply_strips<TOKENS>(weights, across, row_scales, x, readers, warps, target);
}

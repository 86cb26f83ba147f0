// The gate and up products of a few tokens' experts, as matvec.cu does them. The grid is [blocks, tokens].
//
// A block takes some strips of one slot. The shared expert's blocks fill their rings while the router runs. In the
// others the last warp finds the expert while the rest stage x, and only then can the weights start to come.
// targets: sm_75+
// variants: FORMAT0=Q4_K FORMAT1=Q4_K COPY=TMA PER_LANE=4
#include "epilogue.cuh"
#include "slots.cuh"

// `routed_strips` and `shared_strips` are a block's. An expert has `down_bytes` of `down`, of which each warp fetches
// `down_ahead` into the L2 cache, so that memory stays busy until the next kernel takes over.
KERNEL void __maxnreg__(56)
    experts_up(const float4* x, int width, AWAITED const float* logits, int stride, int count, int top_k,
               const float4* routed_norm, float routed_epsilon, const uint8_t* routed_gate, const uint8_t* routed_up,
               int inner, int routed_activation, OPTIONAL const float* gate_bias, OPTIONAL const float* up_bias,
               OPTIONAL const float4* shared_norm, float shared_epsilon, OPTIONAL const uint8_t* shared_gate,
               OPTIONAL const uint8_t* shared_up, int shared_inner, int shared_activation, float* hidden,
               const uint8_t* down, int down_bytes, int routed_strips, int shared_strips, int workers, int ring_bytes,
               int pace, int down_ahead) {
    extern __shared__ __align__(128) uint8_t memory[];
    SHARED float squares[32];
    SHARED int chosen;
    int lane = lane_index(), warp = warp_index(), stagers = blockDim.x / 32 - 1;
    int slot_blocks = quotient(inner / STRIP + routed_strips - 1, routed_strips);
    int slot = min(quotient(blockIdx.x, slot_blocks), top_k);
    bool shared = slot == top_k;
    int rows = shared ? shared_inner : inner, strips = shared ? shared_strips : routed_strips;
    int first_row = (blockIdx.x - slot * slot_blocks) * strips * STRIP;
    strips = min(strips, (rows - first_row) / STRIP);
    Matrix gate{shared ? shared_gate : routed_gate, shared, shared ? rows : count * rows, 0, width}, up = gate;
    up.tiles = shared ? shared_up : routed_up;
    const float4* norm = shared ? shared_norm : routed_norm;

    Staged* staged = (Staged*)(memory + workers * ring_bytes);
    int team = workers / 2, side = warp >= team, member = warp - side * team;
    float2 *gate_partials = (float2*)(staged + ceil_div(width, SLAB) + 1),
           *up_partials = gate_partials + (strips + team) * STRIP;
    Stretches stretches(strips, gate.across(), team);
    Ring<true> ring = open_ring(stretches.count(member), gate.tile_bytes(), memory + warp * ring_bytes, ring_bytes);
    ring.source = (side ? up : gate).tile(first_row / STRIP, stretches.first(member));
    if (threadIdx.x * 32 < width) prefetch_l2(norm + threadIdx.x * 8, 128);
    uint began = clock();
    WITH_FORMAT(gate.which, load_codebook);
    if (shared)
        ring.fill([&](int item) {
            while ((uint)clock() - began < paced(ring, item, workers, pace)) __nanosleep(20);
        });
    Sums sums = stretches.sums(threadIdx.x).early();

    if (warp < stagers) {
        Staging how = WITH_FORMAT(gate.which, staging_for);
        float sum = warp_sum(stage<true>(x + blockIdx.y * (width / 4), norm, width, how, staged, warp, stagers).of[0]);
        if (!lane) squares[warp] = sum;
    }
    await_previous_kernel();
    release_next_kernel();
    if (warp == stagers) {
        int expert = shared ? 0 : Logits{logits + blockIdx.y * stride, count}.top(slot + 1);
        if (lane == slot) chosen = expert;
    }
    __syncthreads();
    int expert = uniform(chosen), skipped = expert * rows;
    ring.source += gate.offset(skipped / STRIP, 0);
    if (!shared) ring.fill();

    // A thread finishes one row, or several in a tall share. What the first needs comes with the tiles.
    struct Row {
        float gate_scale, up_scale, gate_bias, up_bias;
    };
    auto row_at = [&](int i) {
        int row = skipped + first_row + min(i, strips * STRIP - 1);
        return Row{gate.row_scales()[row], up.row_scales()[row], gate_bias && !shared ? gate_bias[row] : 0,
                   up_bias && !shared ? up_bias[row] : 0};
    };
    Row row = row_at(threadIdx.x);
    Hidden layout{top_k, inner, shared_inner};
    hidden += uniform(blockIdx.y * layout.size() + layout.start(slot));
    float mean_square = __fdividef(warp_sum(lane < stagers ? squares[lane] : 0), width);
    float rms = rsqrtf(mean_square + (shared ? shared_epsilon : routed_epsilon));
    // Once a warp has no more of its own tiles to ask for, it asks for as many pieces of the down projection.
    int last = min(ring.depth, ring.count), pieces = slot_blocks * workers;
    int piece_bytes = shared || last <= 0 ? 0 : quotient(down_ahead, last) & -16;
    const uint8_t* piece = down + (int64_t)expert * down_bytes +
                           (int64_t)((blockIdx.x - slot * slot_blocks) * workers + warp) * (down_bytes / pieces & -16);
    WITH_FORMAT(gate.which, multiply_tiles, ring, stretches.column(member), stretches.across, staged,
                stretches.place(side ? up_partials : gate_partials, member), [&](int left) {
                    if (left <= last && piece_bytes && !lane)
                        prefetch_bulk(piece + (last - left) * piece_bytes, piece_bytes);
                });
    __syncthreads();

#pragma unroll 1
    for (int i = threadIdx.x; i < strips * STRIP; i += blockDim.x) {
        if (i >= blockDim.x) row = row_at(i), sums = stretches.sums(i);
        float gating = sums.total(gate_partials) * rms * row.gate_scale + row.gate_bias;
        float gated = sums.total(up_partials) * rms * row.up_scale + row.up_bias;
        hidden[first_row + i] = apply_gate(gating, gated, shared ? shared_activation : routed_activation);
    }
    if (!first_row && rows + threadIdx.x < layout.slabs(shared) * SLAB) hidden[rows + threadIdx.x] = 0;
}

// The down products of a few tokens' experts, and their weighted sum. The grid is [blocks, tokens].
//
// A block takes the same strips of every slot, with a team of warps for each. The router has ended before this starts,
// so the rings fill while experts_up.cu still runs.
// targets: sm_75+
// variants: FORMAT0=Q6_K FORMAT1=Q6_K COPY=TMA PER_LANE=4
#include "slots.cuh"

constexpr int MAX_SLOTS = MAX_WORKERS, STAGERS = MAX_WORKERS - 1; // the last warp routes instead

// The logit of the shared expert's gate follows the others, if `stride` leaves room for it. With `shared_out`, that
// expert's product goes there, and not into the sum. `strips` are a block's, and each slot has a team of so many warps.
// A routed team's rings take `team_bytes`. They start to fill after `delay` cycles, or when experts_up.cu has ended.
KERNEL void __maxnreg__(56)
    experts_down(const float4* hidden, int width, EARLY const float* logits, int stride, int count, int top_k,
                 int scoring, OPTIONAL EARLY const float* scales, const uint8_t* routed_tiles, int inner,
                 OPTIONAL EARLY const float* bias, OPTIONAL const uint8_t* shared_tiles, int shared_inner,
                 OPTIONAL const float* residual, float* out, OPTIONAL float* shared_out, int strips, int routed_team,
                 int shared_team, int routed_ring_bytes, int shared_ring_bytes, int team_bytes, int pace, int delay) {
    extern __shared__ __align__(128) uint8_t memory[];
    SHARED int experts[MAX_SLOTS];
    SHARED float scores[MAX_SLOTS];
    SHARED uint64_t flag_barrier;
    PdlFlag flag{shared_address(&flag_barrier)};
    uint began = clock();
    if (!threadIdx.x) flag.init();
    release_next_kernel();
    int lane = lane_index(), warp = warp_index(), workers = top_k * routed_team + shared_team;
    Logits choice{logits + blockIdx.y * stride, count};
    int expert = 0;
    if (warp == STAGERS) {
        expert = choice.top(top_k);
        if (lane < MAX_SLOTS) experts[lane] = expert;
    }
    load_codebook<FORMAT0>();
    if (!SAME<FORMAT1, FORMAT0>) load_codebook<FORMAT1>();

    Hidden layout{top_k, inner, shared_inner};
    int first_row = blockIdx.x * strips * STRIP;
    strips = min(strips, (width - first_row) / STRIP);
    // `stage` needs a spare slab after the routed experts' inputs, and another after the shared one's.
    Staged *routed_staged = (Staged*)(memory + top_k * team_bytes + shared_team * shared_ring_bytes),
           *shared_staged = routed_staged + layout.start(top_k) / SLAB + 1;
    float2* partials = (float2*)(shared_staged + layout.slabs(true) + 1);
    auto matrix_of = [&](int slot) {
        return slot < top_k ? Matrix{routed_tiles, 0, count * width, 0, inner}
                            : Matrix{shared_tiles, 1, width, 0, shared_inner};
    };
    auto stretches_of = [&](int slot) {
        return Stretches(strips, matrix_of(slot).across(), slot < top_k ? routed_team : shared_team);
    };
    auto partials_of = [&](int slot) { return partials + slot * (strips + routed_team) * STRIP; };

    int slot = warp < workers ? min(quotient(warp, routed_team), top_k) : 0, member = warp - slot * routed_team;
    Matrix matrix = matrix_of(slot);
    Stretches stretches = stretches_of(slot);
    int ring_bytes = slot < top_k ? routed_ring_bytes : shared_ring_bytes;
    Ring<true> ring = open_ring(stretches.count(member), matrix.tile_bytes(),
                                memory + slot * team_bytes + member * ring_bytes, ring_bytes);
    __syncthreads();
    ring.source = matrix.tile((uniform(experts[slot]) * width + first_row) / STRIP, stretches.first(member));

    // In the end a thread weighs one slot's product for a row, or for several in a tall share.
    int my_slot = threadIdx.x % MAX_SLOTS, my_row = threadIdx.x / MAX_SLOTS;
    bool counted = my_slot < top_k + (shared_team > 0);
    auto scale_and_bias = [&](int i) {
        if (!counted || i >= strips * STRIP) return float2{};
        int row = experts[my_slot] * width + first_row + i;
        return float2{matrix_of(my_slot).row_scales()[row], bias && my_slot < top_k ? bias[row] : 0};
    };
    float2 terms = scale_and_bias(my_row);
    int my_partials = ahead_of_time(partials_of(my_slot) - partials);
    Sums sums = stretches_of(counted ? my_slot : 0).sums(my_row).early();
    ring.fill([&](int item) {
        uint due = warp == STAGERS ? 0 : delay + paced(ring, item, workers, pace);
        while ((uint)clock() - began < due && !flag.signaled()) __nanosleep(20);
    });

    int routed_stagers = STAGERS - min(ceil_div(layout.slabs(true), 4), STAGERS / 2);
    bool stages_shared = warp >= routed_stagers;
    hidden += (blockIdx.y * layout.size() + stages_shared * layout.start(top_k)) / 4;
    if (warp < STAGERS) {
        stage<false>(hidden, nullptr, stages_shared ? shared_inner : layout.start(top_k),
                     WITH_FORMAT(stages_shared, staging_for), stages_shared ? shared_staged : routed_staged,
                     warp - stages_shared * routed_stagers, stages_shared ? STAGERS - routed_stagers : routed_stagers);
    } else {
        float gate = stride > count ? __ldcg(choice.values + count) : INFINITY;
        float score = choice.score(expert, top_k, scoring, scales);
        if (lane < MAX_SLOTS) scores[lane] = lane < top_k ? score : sigmoid(gate);
    }
    await_previous_kernel(); // for warps with nothing to stage
    if (threadIdx.x == 32 * STAGERS) flag.signal();
    int corner = blockIdx.y * width + first_row;
    auto residual_at = [&](int i) { return residual && !my_slot && i < strips * STRIP ? residual[corner + i] : 0; };
    float addend = residual_at(my_row);
    __syncthreads();
    WITH_FORMAT(matrix.which, multiply_tiles, ring, stretches.column(member), stretches.across,
                slot < top_k ? routed_staged + layout.start(slot) / SLAB : shared_staged,
                stretches.place(partials_of(slot), member), [](int) {});
    __syncthreads();

#pragma unroll 1
    for (int i = my_row; i < strips * STRIP; i += blockDim.x / MAX_SLOTS) {
        if (i > my_row)
            terms = scale_and_bias(i), addend = residual_at(i), sums = stretches_of(counted ? my_slot : 0).sums(i);
        float part = counted ? (sums.total(partials + my_partials) * terms.x + terms.y) * scores[my_slot] : 0;
        if (shared_out && my_slot == top_k) shared_out[corner + i] = part, part = 0;
        float sum = warp_sum<MAX_SLOTS>(part);
        if (!my_slot) out[corner + i] = sum + addend;
    }
}

// out [tokens, outputs] = activation(x [tokens, inputs] times weight [outputs, inputs] + bias + residual), on Hopper.
// A block stays on its multiprocessor and takes tiles of 128 x 192 in turn. One thread has TMA fill a ring
// of slabs, 64 inputs deep. Two groups of four warps take alternate tiles, so that one multiplies while the other
// starts its sums or finishes them. out may be residual.
// The two blocks of a cluster take tiles one above the other, and each fetches half of their weights for both.
// If GATED, those halves are 96 rows of `weight` and the same of `up`, so that a lane holds a gate and what it gates.
// variants: ACTIVATION=IDENTITY,GELU GATED=0
// variants: ACTIVATION=GELU GATED=1
// targets: sm_90
#include "../llm/wgmma.cuh"
#include "eights.cuh"

constexpr int ROWS = 128, COLUMNS = 192, DEPTH = 64, SLOTS = 5, CLUSTER = 2; // as in linear.py
constexpr int RESULTS = GATED ? COLUMNS / 2 : COLUMNS;                       // the columns of out in a tile
constexpr int X_BYTES = ROWS * DEPTH * 2, WEIGHT_BYTES = COLUMNS * DEPTH * 2, SLAB_BYTES = X_BYTES + WEIGHT_BYTES;

struct alignas(64) CUtensorMap {
    uint64_t opaque[16];
};

// A barrier in shared memory, which passes when its arrivals and any bytes that it expects are all in.
struct Barrier {
    uint64_t state;

    METHOD uint address() { return shared_address(this); }
    METHOD void open(int arrivals) {
        asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address()), "r"(arrivals));
    }
    METHOD void expect(int bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes) : "memory");
    }
    METHOD void arrive_in(int block) {
        asm volatile("{.reg .b32 theirs; mapa.shared::cluster.u32 theirs, %0, %1;"
                     "mbarrier.arrive.shared::cluster.b64 _, [theirs];}" ::"r"(address()),
                     "r"(block)
                     : "memory");
    }
    METHOD void wait(int lap) {
        asm volatile(
            "{.reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1; @!done bra again;}" ::"r"(
                address()),
            "r"(lap & 1)
            : "memory");
    }
};

DEVICE void sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

DEVICE void fetch_x(void* to, const CUtensorMap& map, int input, int row, Barrier& done) {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];" ::"r"(
            shared_address(to)),
        "l"(&map), "r"(input), "r"(row), "r"(done.address())
        : "memory");
}

// The map shuffles each 32 rows, so that a lane's sums come out as eight neighbouring columns.
DEVICE void fetch_weights(void* to, const CUtensorMap& map, int input, int row, Barrier& done) {
    asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                 " [%0], [%1, {%2, 0, 0, 0, %3}], [%4], %5;" ::"r"(shared_address(to)),
                 "l"(&map), "r"(input), "r"(row / 32), "r"(done.address()), "h"((ushort)((1 << CLUSTER) - 1))
                 : "memory");
}

// sums[64, 192] += a[64, 16] * b[16, 192], both from shared memory.
DEVICE void multiply(float* sums, const uint8_t* a, const uint8_t* b) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n192k16.f32.f16.f16 {" FIRST_64
                 ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79"
                 ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
                 "}, %96, %97, 1, 1, 1, 0, 0;"
                 : SUMS16(0), SUMS16(16), SUMS16(32), SUMS16(48), SUMS16(64), SUMS16(80)
                 : "l"(describe(a)), "l"(describe(b)));
}

// A lane's share of a tile is 24 Eights: for each 32 columns j, one in each of four rows r.
struct Share {
    int top, left;
    float sums[2][COLUMNS / 2];

    METHOD int row(int r) { return top + threadIdx.x / 32 % 4 * 16 + lane_index() / 4 + r / 2 * 64 + r % 2 * 8; }
    METHOD int column(int j) { return left + 32 * j % RESULTS + lane_index() % 4 * 8; }
    METHOD float& sum(int r, int j, int i) { return sums[r / 2][16 * j + i / 2 * 4 + r % 2 * 2 + i % 2]; }

    // The residual's loads share one branch, so that they are on their way together. The bias is added even if there is
    // none: were any sum a constant, the compiler would make each product wait for the one before.
    METHOD void start(const float* bias, const half* residual, int tokens, int outputs) {
        UNROLL for (int i = 0; i < COLUMNS; i++) sums[i % 2][i / 2] = 0;
        if (!GATED && residual) {
            UNROLL for (int r = 0; r < 4; r++) UNROLL for (int j = 0; j < COLUMNS / 32; j++) {
                int64_t at = (int64_t)min(row(r), tokens - 1) * outputs + min(column(j), outputs - 8);
                Eight carried = Eight().add(*(const uint4*)(residual + at));
                UNROLL for (int i = 0; i < 8; i++) sum(r, j, i) = carried[i];
            }
        }
        UNROLL for (int j = 0; j < COLUMNS / 32; j++) {
            if (j % 2 == 0) __syncwarp(); // or these loads all move to the top, and the sums spill
            Eight biases = Eight().add(bias, min(column(j), outputs - 8) + (32 * j < RESULTS ? 0 : outputs));
            UNROLL for (int r = 0; r < 4; r++) UNROLL for (int i = 0; i < 8; i++) sum(r, j, i) += biases[i];
        }
    }

    METHOD void finish(half* out, int tokens, int outputs) {
        UNROLL for (int r = 0; r < 4; r++) UNROLL for (int j = 0; j < RESULTS / 32; j++) {
            Eight result;
            UNROLL for (int i = 0; i < 8; i++) result[i] = activated<ACTIVATION>(sum(r, j, i));
            UNROLL for (int i = 0; i < 8 * GATED; i++) result[i] *= sum(r, j + RESULTS / 32, i);
            if (row(r) < tokens && column(j) < outputs) result.store(out, (int64_t)row(r) * outputs + column(j));
        }
    }
};

// x and the weights are read through their maps. They are passed too so that a recorded launch keeps them alive.
KERNEL void __launch_bounds__(384, 1) __cluster_dims__(CLUSTER)
    many_rows(const __grid_constant__ CUtensorMap x_map, const __grid_constant__ CUtensorMap weight_map,
              const __grid_constant__ CUtensorMap up_map, const half* x, const half* weight, const half* up,
              OPTIONAL const float* bias, OPTIONAL const half* residual, half* out, int tokens, int inputs,
              int outputs) {
    extern __shared__ __align__(1024) uint8_t slabs[][SLAB_BYTES];
    __shared__ Barrier filled[SLOTS], emptied[SLOTS];
    int group = warp_index() / 4, rank = blockIdx.x % CLUSTER, steps = ceil_div(inputs, DEPTH);
    int across = ceil_div(outputs, RESULTS), tiles = across * ceil_div(tokens, ROWS * CLUSTER);
    int first = blockIdx.x / CLUSTER, stride = gridDim.x / CLUSTER, turns = ceil_div(tiles - first, stride);
    auto top_of = [&](int turn) { return ((first + turn * stride) / across * CLUSTER + rank) * ROWS; };
    auto left_of = [&](int turn) { return (first + turn * stride) % across * RESULTS; };

    if (threadIdx.x < SLOTS) filled[threadIdx.x].open(1), emptied[threadIdx.x].open(4 * CLUSTER);
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    sync_cluster();
    release_next_kernel();
    await_previous_kernel();

    if (group == 2) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
        for (int turn = 0, slab = 0; threadIdx.x == 256 && turn < turns; turn++) {
            int top = top_of(turn), left = left_of(turn) + (GATED ? 0 : rank * COLUMNS / CLUSTER);
            for (int input = 0; input < inputs; input += DEPTH, slab++) {
                int slot = slab % SLOTS;
                emptied[slot].wait(slab / SLOTS + 1);
                filled[slot].expect(SLAB_BYTES);
                fetch_x(slabs[slot], x_map, input, top, filled[slot]);
                fetch_weights(slabs[slot] + X_BYTES + rank * WEIGHT_BYTES / CLUSTER,
                              GATED && rank ? up_map : weight_map, input, left, filled[slot]);
            }
        }
        __syncwarp();
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 240;");
        auto release = [&](uint slab) {
            if (lane_index() < CLUSTER) emptied[slab % SLOTS].arrive_in(lane_index());
        };
        for (int turn = group; turn < turns; turn += 2) {
            Share share;
            share.top = top_of(turn), share.left = left_of(turn);
            share.start(bias, residual, tokens, outputs);
            auto& sums = share.sums;
            pin(sums[0]), pin(sums[1]);
            if (turn) asm volatile("bar.sync %0, 256;" ::"r"(1 + group) : "memory"); // until the other group is through
            uint slab = turn * steps;
            for (int step = 0; step < steps; step++, slab++) {
                const uint8_t* ready = slabs[slab % SLOTS];
                filled[slab % SLOTS].wait(slab / SLOTS);
                asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
                UNROLL for (int at = 0; at < 2 * DEPTH; at += 32) UNROLL for (int h = 0; h < 2; h++)
                    multiply(sums[h], ready + h * X_BYTES / 2 + at, ready + X_BYTES + at);
                asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 1;" ::: "memory");
                if (step) release(slab - 1);
            }
            if (turn + 1 < turns) asm volatile("bar.arrive %0, 256;" ::"r"(2 - group) : "memory");
            asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
            pin(sums[0]), pin(sums[1]);
            release(slab - 1);
            share.finish(out, tokens, outputs);
        }
    }
    sync_cluster(); // a block's barriers must outlive the other's arrivals
}

// `linear` for one token or a few, in one launch with a block for each multiprocessor.
//
// A block's tiles are dealt to its working warps in equal stretches. Each streams its own through a ring, which fills
// while the kernel ahead still runs (PDL). A spare warp goes on into the L2 cache, so that memory stays busy through
// the short kernels of a layer. Both keep to a pace, or what the kernel ahead reads would queue behind them.
//
// targets: sm_75+
// variants: FORMAT0=Q4_K FORMAT1=Q4_K FORMAT2=Q6_K COPY=TMA TOKENS=1 CLUSTER=1 NORM_ADD=0,1
// variants: FORMAT0=Q4_K FORMAT1=Q4_K FORMAT2=Q4_K COPY=TMA TOKENS=4 CLUSTER=2 NORM_ADD=0
#include "epilogue.cuh"
#include "matrices.cuh"
#include "matvec.cuh"

constexpr int MAX_WARPS = 20;
// The most tiles of a worker that go early into the L2 cache, as tuned on an H100. Several tokens take longer to stage.
constexpr int AHEAD = TOKENS == 1 ? 1 : 6;

// With NORM_ADD, x is one token's branch that has yet to be normed and added to the residual.
struct NormAdd {
    const float4* norm;
    float epsilon;
    const float4* residual;
    const float* scale; // of the sum, or null
    float4* out;
    float4* squares; // in shared memory: a sum for each warp, and zeros
};

// As `stage`, for that sum, which the first block also stores. One round must cover the inputs. Every warp calls it.
DEVICE float stage_norm_add(const float4* x, NormAdd fused, const float4* norm, int inputs, Staging how, Staged* staged,
                            int warp, PdlFlag flag) {
    int lane = lane_index(), at = 64 * warp + 2 * lane;
    bool idle = 2 * warp * SLAB >= inputs;
    float4 branch[2], gains[2], sums[2], weights[2], all = {};
    float scale = 1;
    auto read = [&](const float4* from, int j) { return 4 * (at + j) < inputs ? (from + at)[j] : float4{}; };
    if (!idle) {
        await_previous_kernel();
        UNROLL for (int j = 0; j < 2; j++) branch[j] = read(x, j);
        UNROLL for (int j = 0; j < 2; j++) gains[j] = read(fused.norm, j), sums[j] = read(fused.residual, j);
        UNROLL for (int j = 0; j < 2; j++) weights[j] = norm ? read(norm, j) : float4{1, 1, 1, 1};
        if (fused.scale) scale = *fused.scale;
        if (!threadIdx.x) flag.signal(); // which calls the spare warp to the barrier
        float mine = warp_sum(sum_of_squares(branch[0]) + sum_of_squares(branch[1]));
        if (!lane) ((float*)fused.squares)[warp] = mine;
        UNROLL for (int j = 0; j < 2; j++) branch[j] = branch[j] * gains[j];
    }
    __syncthreads();
    if (idle) return 0;
    UNROLL for (int i = 0; i < MAX_WORKERS / 4; i++) all = all + fused.squares[i];
    float rms = rsqrtf(__fdividef(sum_of(all), inputs) + fused.epsilon);
    UNROLL for (int j = 0; j < 2; j++) {
        sums[j] = (branch[j] * rms + sums[j]) * scale;
        if (!blockIdx.x && 4 * (at + j) < inputs) (fused.out + at)[j] = sums[j];
    }
    int slab = min(2 * warp + lane / 16, ceil_div(inputs, SLAB));
    stage_slabs(sums[0] * weights[0], sums[1] * weights[1], how, staged[slab], 0);
    return sum_of_squares(sums[0]) + sum_of_squares(sums[1]);
}

// `squares` has a float a thread. One token's go there as they are. Of several, a warp leaves one sum for each.
DEVICE void leave_squares(Squares mine, float* squares) {
    float kept = mine.of[0];
    UNROLL for (int token = 0; TOKENS > 1 && token < OWN_TOKENS; token++) {
        float sum = warp_sum(mine.of[token]);
        if (lane_index() == token) kept = sum;
    }
    if (TOKENS == 1 || lane_index() < OWN_TOKENS) Broadcast::store(squares[threadIdx.x + first_own_token()], kept);
}

// Lane t gets token t's.
DEVICE float total_squares(const float* squares, int stagers) {
    int lane = lane_index();
    if (TOKENS > 1) {
        float sum = 0;
        for (int warp = 0; warp < stagers; warp++) sum += squares[32 * warp + lane];
        return sum;
    }
    float4 sums = {};
    UNROLL for (int i = 0; i < MAX_WARPS / 4; i++) {
        if (32 * i + lane < 8 * stagers) sums = sums + ((const float4*)squares)[32 * i + lane];
    }
    return warp_sum(sum_of(sums));
}

// `strips` are each block's, and `ring_bytes` each working warp's. Early copies take `ring_pace` or `cache_pace` cycles
// a KiB. If it `leads`, a worker's first tile past its ring goes to the L2 cache at once. plans.py counts on the
// registers.
KERNEL void CLUSTER_OF(CLUSTER) __maxnreg__(56)
    matvec(const float4* x, int inputs, OPTIONAL const float4* branch_norm, float branch_epsilon,
           OPTIONAL const float4* stream, OPTIONAL const float* scale, OPTIONAL float4* joined,
           OPTIONAL const float4* norm, float epsilon, const uint8_t* tiles0, const uint8_t* tiles1,
           const uint8_t* tiles2, int rows0, int rows1, int rows2, OPTIONAL const float* bias, int activation,
           int gated, OPTIONAL const float* residual, float* out, int width, int shares, int strips, int workers,
           int ring_bytes, int ring_pace, int cache_pace, int leads) {
    extern __shared__ __align__(128) uint8_t memory[];
    SHARED uint64_t barriers[MAX_WORKERS][MAX_DEPTH];
    SHARED float4 branch_squares[MAX_WORKERS / 4];
    SHARED float rms[TOKENS];
    SHARED uint64_t flag_barrier;
    PdlFlag flag{shared_address(&flag_barrier)};
    uint began = clock();
    release_next_kernel();
    if (!threadIdx.x) flag.init();
    if (threadIdx.x < TOKENS) rms[threadIdx.x] = 1;
    if (NORM_ADD && threadIdx.x < MAX_WORKERS / 4) branch_squares[threadIdx.x] = {};
    __syncthreads();
    int lane = lane_index(), warp = warp_index(), warps = blockDim.x / 32, stagers = warps - (warps > MAX_WORKERS);
    Broadcast::open(OWN_TOKENS * (ceil_div(inputs, 2 * SLAB) * 2 * (2 * SLAB + 4) + (norm ? 4 * stagers : 0)));
    Staged* staged = (Staged*)(memory + workers * ring_bytes);
    // [strip + warp][PARTIALS]: no two pieces of work have the same such sum.
    Partial* partials = (Partial*)(staged + ceil_div(inputs, SLAB) + 1);

    bool spare = CLUSTER > 1 && blockIdx.x >= shares; // it completes a cluster, and keeps nothing of what it makes
    Share share({tiles0, tiles1, tiles2}, {rows0, rows1, rows2}, inputs, spare ? 0 : blockIdx.x, strips);
    const Matrix& matrix = share.matrix;
    float* squares = (float*)(partials + ((strips << gated) + workers) * PARTIALS);
    strips = min(strips, matrix.strips() - share.first_strip);
    int team = workers >> gated, side = gated && warp >= team, across = matrix.across(), bytes = matrix.tile_bytes();
    int each = quotient(strips * across + team - 1, team), first = (warp - side * team) * each;
    auto stretch_of = [&](int worker) {
        int up = gated && worker >= team;
        return (up ? share.up.tiles : matrix.tiles) + matrix.offset(share.first_strip, (worker - up * team) * each);
    };
    auto early = [&](int turn, int pace) { return (uint)clock() - began < turn * (bytes * pace / 1024); };
    Ring<true> ring{stretch_of(warp),
                    min(each, strips * across - first),
                    bytes,
                    memory + warp * ring_bytes,
                    min(quotient(ring_bytes, bytes), MAX_DEPTH),
                    uniform(shared_address(barriers[warp]))};
    WITH_FORMAT(matrix.which, load_codebook);
    if (ring.count > 0) {
        ring.open();
        ring.fill([&](int item) {
            while (early(item * workers + warp, ring_pace)) __nanosleep(20);
        });
        if (leads && ring.count > ring.depth && !lane) prefetch_bulk(ring.address(ring.depth), bytes);
    }

    // A thread finishes one row of one token, or several in a tall matrix. What the first needs is fetched before it is
    // wanted.
    struct Row {
        bool exists;
        int token, column, first_partial, warps;
        float scale, up_scale;
    };
    auto row_at = [&](int i) {
        int strip = i / PARTIALS, tile = strip * across, first_warp = quotient(tile, each);
        int row = share.first_strip * STRIP + (TOKENS == 1 ? i : strip * STRIP + i % STRIP);
        bool exists = !spare && i < strips * PARTIALS && row < matrix.rows;
        return Row{exists,
                   i / STRIP % TOKENS,
                   matrix.first_column + row,
                   i + first_warp * PARTIALS,
                   quotient(tile + across - 1, each) + 1 - first_warp,
                   exists ? matrix.row_scales()[row] : 0,
                   exists && gated ? share.up.row_scales()[row] : 0};
    };
    // Several tokens leave no registers to hold it, so it goes only as far as the L1 cache.
    Row row = TOKENS == 1 ? row_at(threadIdx.x) : Row{};
    int near = share.first_strip * STRIP + threadIdx.x / TOKENS * 8; // eight floats are a sector
    bool prefetches = TOKENS > 1 && threadIdx.x < 2 * strips * TOKENS && near < matrix.rows;
    auto near_scales = [&] { return (gated && threadIdx.x % 2 ? share.up.row_scales() : matrix.row_scales()) + near; };
    if (prefetches) prefetch_l2(near_scales(), 1);
    if (norm && threadIdx.x * 32 < inputs) prefetch_l2(norm + threadIdx.x * 8, 128);
    if (NORM_ADD && threadIdx.x * 32 < inputs) prefetch_l2(branch_norm + threadIdx.x * 8, 128);
    if (NORM_ADD && scale && !threadIdx.x) prefetch_l2(scale, 1);
    int strip = quotient(first, across), column = uniform(first - strip * across);
    int partial = ahead_of_time((side * strips + strip + warp) * PARTIAL_FLOATS + Totals::place());
    row.column = ahead_of_time(row.column), row.first_partial = ahead_of_time(row.first_partial);
    row.warps = ahead_of_time(row.warps);
    int up_partials = uniform((strips + team) * PARTIALS), block_rows = uniform(strips * PARTIALS);
    ring.count = uniform(ring.count);
    Staging how = WITH_FORMAT(matrix.which, staging_for);

    Broadcast::await_blocks();
    if (warp == stagers && each >= 2 * ring.depth) {
        int turns = min(each, ring.depth + AHEAD) * workers;
        for (int turn = ring.depth * workers; turn < turns && !flag.signaled(); turn += 4) {
            int item = quotient(turn + lane, workers), worker = turn + lane - item * workers;
            while (early(turn, cache_pace) && !flag.signaled()) __nanosleep(20);
            if (lane < 4 && item < each && (worker - (worker >= team) * team) * each + item < strips * across)
                prefetch_bulk(stretch_of(worker) + item * bytes, bytes);
        }
    }
    __syncwarp();

    NormAdd fused{branch_norm, branch_epsilon, stream, scale, joined, branch_squares};
    if (NORM_ADD)
        squares[threadIdx.x] = stage_norm_add(x, fused, norm, inputs, how, staged, warp, flag);
    else if (warp < stagers && norm)
        leave_squares(stage<true>(x, norm, inputs, how, staged, warp, stagers), squares);
    else if (warp < stagers)
        stage<false>(x, norm, inputs, how, staged, warp, stagers);
    await_previous_kernel(); // for warps with nothing to stage
    if (!NORM_ADD && !threadIdx.x) flag.signal();
    float addend = residual && row.exists ? residual[row.token * width + row.column] : 0;
    Epilogue epilogue(bias, activation, gated, row.column, rows0, row.exists);
    Broadcast::await_stores();
    __syncthreads();
    if (prefetches) {
        prefetch_l1(near_scales());
        if (residual) prefetch_l1(residual + threadIdx.x % TOKENS * width + matrix.first_column + near);
        if (bias) prefetch_l1(bias + (gated && threadIdx.x % 2) * rows0 + matrix.first_column + near);
    }
    if (norm && warp == warps - 1) {
        float sum = total_squares(squares, stagers);
        if (lane < TOKENS) rms[lane] = rsqrtf(__fdividef(sum, inputs) + epsilon);
    }
    WITH_FORMAT(matrix.which, multiply_tiles, ring, column, across, staged, (float*)partials + partial, [](int) {});
    auto fetch = [&](int i) {
        row = row_at(i), addend = residual && row.exists ? residual[row.token * width + row.column] : 0;
        epilogue = Epilogue(bias, activation, gated, row.column, rows0, row.exists);
        return row.exists;
    };
    if (TOKENS > 1) fetch(threadIdx.x);
    __syncthreads();

    auto finish = [&] {
        const Partial* from = partials + row.first_partial;
        float product = add_up(from, row.warps) * rms[row.token] * row.scale;
        float up = gated ? add_up(from + up_partials, row.warps) * rms[row.token] * row.up_scale : 0;
        out[row.token * width + row.column] = epilogue(product, up, addend);
    };
    if (TOKENS == 1 && !row.exists) return;
    if (row.exists) finish();
#pragma unroll 1
    for (int i = threadIdx.x + blockDim.x; i < block_rows; i += blockDim.x) {
        if (fetch(i)) finish();
    }
}

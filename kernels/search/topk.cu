// The k highest of each part of each row of x [rows, width], in order, as values and labels [rows, parts, k].
// A block takes a part. The k-th highest of `slots` interleaved maxima is a floor that few elements reach, and those
// are sorted in shared memory. If ROOM or more reach it, the k-th highest of those that fitted is the next floor.
// variants: T=float,half,bf16 ROOM=1024,4096
#include "ranking.cuh"

#define BATCH 8
#define FEW 256 // keys that are sooner ranked by counting

// Keys order as results do, with the lowest label first among equals. 0 is no element.
DEVICE uint64_t key_at(GLOBAL const T* x, GLOBAL const int64_t* labels, int i) {
    int label = labels ? (int)labels[i] : i;
    return ((uint64_t)rank_bits(load(x, i), 0) << 32 | ~(uint)label) & ~(int64_t)(label >> 31);
}

// A thread's next BATCH keys, `step` apart. No load depends on a branch, so they all wait at once.
DEVICE void load_keys(uint64_t* batch, GLOBAL const T* x, GLOBAL const int64_t* labels, uint first, uint step,
                      uint end) {
#pragma unroll
    for (int j = 0; j < BATCH; j++) batch[j] = key_at(x, labels, min(first + j * step, end - 1));
#pragma unroll
    for (int j = 0; j < BATCH; j++) batch[j] = first + j * step < end ? batch[j] : 0;
}

DEVICE uint64_t higher(uint64_t a, uint64_t b) { return a > b ? a : b; }

// Highest first. It starts and ends with a barrier.
DEVICE void sort_keys(LOCAL uint64_t* keys, int count) {
    bool few = count <= min(FEW, (int)blockDim.x);
    int padded = few ? 0 : 1 << (32 - __clz(count - 1)), me = threadIdx.x, place = 0;
    for (int i = count + me; i < padded; i += blockDim.x) keys[i] = 0;
    __syncthreads();

    uint64_t mine = few && me < count ? keys[me] : 0;
    if (few && me < count)
        for (int i = 0; i < count; i++) place += keys[i] > mine || (keys[i] == mine && i < me);
    __syncthreads();
    if (few && me < count) keys[place] = mine;
    __syncthreads();

    for (int run = 2, gap = 1; run <= padded; gap = gap > 1 ? gap / 2 : (run *= 2) / 2) { // a bitonic network
        for (int pair = me; pair < padded / 2; pair += blockDim.x) {
            int i = 2 * pair - (pair & (gap - 1));
            uint64_t a = keys[i], b = keys[i + gap];
            if ((a < b) == !(i & run)) keys[i] = b, keys[i + gap] = a;
        }
        __syncthreads();
    }
}

// `labels` stand in for positions. `counts` gives each row's length; one beyond `width` means an empty row.
// `slots` and the block's size are powers of two, and 2 k is at most ROOM unless parts are shorter than ROOM.
KERNEL void topk(GLOBAL const T* RESTRICT x, OPTIONAL GLOBAL const int64_t* RESTRICT labels,
                 OPTIONAL GLOBAL const int* counts, int width, int parts, int k, int slots, GLOBAL T* values,
                 GLOBAL int64_t* indices) {
    SHARED uint64_t keys[ROOM];
    LOCAL int* found = (LOCAL int*)(keys + ROOM - 1); // borrowed, which keeps the size a power of two
    int64_t row = blockIdx.x / parts;
    x += row * width;
    if (labels) labels += row * width;
    uint64_t batch[BATCH];
    uint length = !counts ? width : counts[row] > width ? 0 : counts[row];
    uint span = (length + parts - 1) / parts, first = blockIdx.x % parts * span, end = min(first + span, length);

    int lanes = span <= slots ? 0 : max(slots, (int)blockDim.x);
    for (int lane = threadIdx.x; lane < lanes; lane += blockDim.x) {
        uint64_t top = 0;
        for (uint i = first + lane; i < end; i += BATCH * lanes) {
            load_keys(batch, x, labels, i, lanes, end);
            for (int j = 0; j < BATCH; j++) top = higher(top, batch[j]);
        }
        keys[lane] = top;
    }
    __syncthreads();
    for (int lane = threadIdx.x + slots; threadIdx.x < slots && lane < lanes; lane += slots)
        keys[threadIdx.x] = higher(keys[threadIdx.x], keys[lane]);

    // Each turn sorts what the last one left: first the maxima, then the elements that reached the floor.
    int count = lanes ? slots : 0;
    for (bool done = false;;) {
        sort_keys(keys, count);
        if (done) break;
        uint64_t lowest = count ? higher(keys[k - 1], 1) : 1;
        __syncthreads();
        if (threadIdx.x == 0) found[0] = 0;
        __syncthreads();
        for (uint i = first + threadIdx.x; i < end; i += BATCH * blockDim.x) {
            load_keys(batch, x, labels, i, blockDim.x, end);
#pragma unroll
            for (int j = 0; j < BATCH; j++) {
                int slot = batch[j] >= lowest ? atomicAdd(found, 1) : ROOM;
                if (slot < ROOM - 1) keys[slot] = batch[j];
            }
        }
        __syncthreads();
        done = found[0] < ROOM, count = min(found[0], ROOM - 1);
        __syncthreads();
    }
    for (int i = threadIdx.x; i < k; i += blockDim.x) {
        uint64_t key = i < count ? keys[i] : 0;
        store(values, (int64_t)blockIdx.x * k + i, ranked_value(key >> 32));
        indices[(int64_t)blockIdx.x * k + i] = key ? (int64_t)~(uint)key : -1;
    }
}

// Uses each part of the portable subset.

CONSTANT int PRIMES[4] = {2, 3, 5, 7};

DEVICE void stash(LOCAL int* slots, int value) { slots[threadIdx.x] = value; }

KERNEL void MAX_THREADS(64) reverse(GLOBAL int* x) {
    SHARED int slots[64];
    stash(slots, x[thread_index()]);
    __syncthreads();
    x[thread_index()] = slots[blockDim.x - 1 - threadIdx.x] * PRIMES[blockIdx.x];
}

KERNEL void atomics(GLOBAL int* ints, GLOBAL uint* bits, GLOBAL float* total) {
    SHARED float mine[1];
    int i = thread_index();
    if (threadIdx.x == 0) mine[0] = 0;
    __syncthreads();
    atomicAdd(mine, 0.5f);
    atomicAdd(ints, i), atomicMin(ints + 1, -i), atomicMax(ints + 2, i), atomicCAS(ints + 3, 0, 9);
    atomicExch(ints + 4, 4);
    atomicOr(bits, 1u << i % 32), atomicAnd(bits + 1, 0u);
    __syncthreads();
    if (threadIdx.x == 0) atomicAdd(total, mine[0]);
}

KERNEL void reductions(GLOBAL const int* x, int width, GLOBAL float4* floats, GLOBAL int4* ints) {
    SHARED float scratch[256];
    SHARED int counts[256];
    int value = x[thread_index()];
    float real = value, sum = group_sum(real, width, scratch), top = group_max(real, width, scratch);
    float least = group_min(real, width, scratch), all = block_sum(real, scratch);
    floats[thread_index()] = make_float4(sum, top, least, all);
    int total = group_sum(value, width, counts), most = block_max(value, counts), fewest = block_min(value, counts);
    ints[thread_index()] = make_int4(total, most, fewest, 0);
}

KERNEL void storage(GLOBAL const half* a, GLOBAL const bf16* b, GLOBAL float* c, GLOBAL half* d, GLOBAL bf16* e) {
    int64_t i = thread_index() * 5;
    float4 x = load4(a, i), y = load4(b, i), z = load4(c, i);
    float4 sum = make_float4(x.x + y.x + z.x, x.y + y.y + z.y, x.z + y.z + z.z, x.w + y.w + z.w);
    float last = load(a, i + 4) + load(b, i + 4) + load(c, i + 4);
    store4(c, i, sum), store4(d, i, sum), store4(e, i, sum);
    store(c, i + 4, last), store(d, i + 4, last), store(e, i + 4, last);
}

KERNEL void maths(float x, GLOBAL float* out, GLOBAL int* ints) {
    float values[] = {fabsf(-x), sqrtf(x),   rsqrtf(x), expf(x),     exp2f(x),    logf(x),
                      log2f(x),  powf(x, 3), sinf(x),   cosf(x),     tanhf(x),    erff(x),
                      floorf(x), ceilf(x),   rintf(x),  fminf(x, 1), fmaxf(x, 1), fmaf(x, x, 1)};
    for (int i = 0; i < 18; i++) out[i] = values[i];
    ints[0] = __popc(0xf0), ints[1] = __clz(1), ints[2] = dot4(0x01ff0280, 0x03040501, 1);
    ints[3] = __float_as_int(__int_as_float(77)), ints[4] = FLT_MAX < INFINITY && INT_MAX == 0x7fffffff;
}

KERNEL void scalars(int8_t a, int64_t b, uint16_t c, float d, uint64_t e, OPTIONAL GLOBAL const int* f,
                    GLOBAL int64_t* out) {
    out[0] = a, out[1] = b, out[2] = c, out[3] = d * 4, out[4] = e >> 32, out[5] = f ? *f : -1;
}

KERNEL void poke(GLOBAL uint8_t* x, int64_t at) { x[at + thread_index()] = 42; }

"""What running threads in the lanes of vectors could get wrong."""

import numpy as np
import pytest

import gpucore
from support.guard_pages import guarded_page

N = 300
THREAD = "int i = blockIdx.x * blockDim.x + threadIdx.x;"


def test_lanes_that_part_ways_keep_their_own_values(run, form):
    source = """
    __device__ int search(int x, int* tries) {
        for (int k = 2; k < 9; k++) {
            ++*tries;
            if (x % k == 0) return k;
        }
        return -1;
    }
    __global__ void wander(int* out, int n) {
        int i = blockIdx.x * blockDim.x + threadIdx.x, tries = 0, sum = 0, k;
        if (i >= n) return;
        for (k = 0; k < 20; k++) {
            if ((i + k) % 3 == 0) continue;
            switch ((i ^ k) % 5) {
            case 0: sum += 1;
            case 1: sum += search(i + k, &tries); break;
            default: sum *= 2;
            case 4: if (sum > 50) continue; sum -= k;
            }
            if (sum > 200 + i) break;
            if (sum < -300) return;
        }
        do sum += 7; while (sum % 4);
        out[i] = sum * 10000 + tries * 100 + k;
    }"""

    def wander(i):
        tries = total = 0
        for k in range(21):
            if k == 20 or (i + k) % 3 == 0:
                continue
            case = (i ^ k) % 5
            if case < 2:
                factor = next((factor for factor in range(2, 9) if (i + k) % factor == 0), -1)
                total, tries = total + (case == 0) + factor, tries + (factor - 1 if factor > 0 else 7)
            else:
                total *= 1 if case == 4 else 2
                if total > 50:
                    continue
                total -= k
            if total > 200 + i:
                break
            if total < -300:
                return 0
        total += 7
        while total % 4:
            total += 7
        return total * 10000 + tries * 100 + k

    assert run(source, np.zeros(N, np.int32), N, threads=N).tolist() == list(map(wander, range(N)))


@pytest.mark.parametrize("block", [(1, 1, 1), (5, 1, 1), (100, 1, 1), (16, 16, 1), (10, 3, 2), (2, 9, 3), (64, 2, 2)])
def test_every_thread_of_any_block_runs_once_and_meets_at_barriers(run, block):
    source = """__global__ void mirror(int* out) {
        extern __shared__ int names[];
        int count = blockDim.x * blockDim.y * blockDim.z;
        int me = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
        int first = ((blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x) * count;
        names[me] = first + me;
        __syncthreads();
        out[first + me] += names[count - 1 - me];
    }"""
    count = int(np.prod(block))
    out = run(source, np.zeros((24, count), np.int32), grid=(4, 3, 2), block=block, shared=4 * count)
    assert (out == np.arange(out.size).reshape(out.shape)[:, ::-1]).all()


def test_arrays_and_masks_outlast_barriers_in_loops(run, form):
    source = """__global__ void rotate(int* out, int n) {
        __shared__ int ring[96];
        int me = threadIdx.x, history[5];
        if (me >= n) return;
        ring[me] = me;
        for (int turn = 0; turn < 5; turn++) {
            __syncthreads();
            history[(turn + me) % 5] = ring[(me + 7) % n];
            __syncthreads();
            ring[me] = history[(turn + me) % 5];
        }
        for (int turn = 0; turn < 5; turn++) out[me * 5 + turn] = history[(turn + me) % 5];
    }"""
    out = run(source, np.zeros((50, 5), np.int32), 50, grid=1, block=96)
    assert (out == (np.arange(50)[:, None] + 7 * np.arange(1, 6)) % 50).all()


def test_private_memory_is_bytes_whatever_points_into_it(run, form):
    source = """__global__ void pun(unsigned long long* out) {
        int i = threadIdx.x;
        unsigned long long a = 0, b = ~0ull;
        union { double wide[2]; unsigned short narrow[8]; } both = {{0, 0}};
        unsigned char* bytes = (unsigned char*)(i % 2 ? &a : &b);
        bytes[i % 8] = i;
        both.narrow[i % 4 + 4] = i;
        out[i] = (a ^ ~b) + __double_as_longlong(both.wide[1]);
    }"""
    wanted = [((i if i % 2 else 255 - i) << i % 8 * 8) + (i << i % 4 * 16) for i in range(64)]
    assert run(source, np.zeros(64, np.uint64), grid=1, block=64).tolist() == wanted


@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int64, np.uint64])
def test_division_is_exact_and_never_traps(run, form, dtype):
    source = f"""__global__ void divide(const T* x, const T* y, T start, T by, T* out, int n) {{
        {THREAD}
        T rising = start + i;
        out[i] = x[i] / y[i], out[n + i] = x[i] % by, out[2 * n + i] = rising / by, out[3 * n + i] = rising % 64;
        out[4 * n + i] = x[0] / y[0];
    }}"""
    info, rng, cpu = np.iinfo(dtype), np.random.default_rng(0), gpucore.pick("cpu")
    x, y = rng.integers(info.min, info.max, (2, 256), dtype) >> rng.integers(0, info.bits, (2, 256)).astype(dtype)
    x[:64], y[:64] = x[:64] % 1000, y[:64] % 9
    x[0], y[0], x[65], y[65] = info.min, 0, info.min, np.array(-1).astype(dtype)
    kernel, out = gpucore.Kernel(source, constants={"T": dtype}), cpu.zeros((5, 256), dtype)

    def quotient(a, b):
        return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)

    for start, by in (0, 49), (info.max - 100, 7), (max(info.min, -100), 100), (5, info.max):
        kernel(cpu.asarray(x), cpu.asarray(y), start, by, out, 256, threads=256)
        rising = (np.arange(256, dtype=dtype) + dtype(start)).tolist()
        for i, (a, b, c, got) in enumerate(zip(x.tolist(), y.tolist(), rising, out.numpy().T.tolist(), strict=True)):
            assert not b or i == 65 or got[0] == quotient(a, b)
            assert got[1:4] == [a - quotient(a, by) * by, quotient(c, by), c - quotient(c, 64) * 64]


def test_indices_that_wrap_around_widen_lane_by_lane(run):
    source = """__global__ void widen(const int* x, long long* out, unsigned start) {
        unsigned i = threadIdx.x;
        const int* before = x + (i - 1);
        out[i] = start + i, out[64 + i] = (int)(start + i), out[128 + i] = (signed char)(i + 100);
        if (i) out[192 + i] = *before;
    }"""
    for start in 2**32 - 9, 2**31 - 9:
        _, out = run(source, np.arange(64, dtype=np.int32), np.zeros((4, 64), np.int64), start, grid=1, block=64)
        i = np.arange(64)
        wanted = [
            (start + i).astype(np.uint32),
            (start + i).astype(np.int32),
            (i + 100).astype(np.int8),
            (i - 1).clip(0),
        ]
        assert (out == wanted).all()


def test_a_bool_known_to_be_true_converts_to_one(run):
    source = "__global__ void one(float* out) { bool yes = true; out[0] = yes; }"
    assert run(source, np.zeros(1, np.float32), threads=1) == 1


def test_shifts_and_casts_out_of_range_give_what_cuda_gives(run, form):
    source = """__global__ void beyond(const float* x, int* out) {
        int i = threadIdx.x;
        out[i] = 1u << (i + 28), out[8 + i] = -256 >> (i + 28), out[16 + i] = x[i], out[24 + i] = (unsigned)x[i];
    }"""
    x = np.array([np.nan, np.inf, -np.inf, 3e9, -3e9, -2.9, 2.9, 5e9], np.float32)
    _, out = run(source, x, np.zeros((4, 8), np.int32), grid=1, block=8)
    top = 2**31 - 1
    assert out[:3].tolist() == [
        [2**28, 2**29, 2**30, ~top, 0, 0, 0, 0],
        [-1] * 8,
        [0, top, ~top, top, ~top, -2, 2, top],
    ]
    assert out[3].view(np.uint32).tolist() == [0, 2**32 - 1, 0, 3_000_000_000, 0, 0, 2, 2**32 - 1]


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_no_lane_touches_memory_beyond_its_own_elements(form, dtype):
    source = f"""__global__ void edges(T* x, int n, OPTIONAL const T* absent, int pattern) {{
        {THREAD}
        if (pattern == 0 && i >= 5 && i - 5 < n) x[i - 5] += 1;
        if (pattern == 1 && i < n) x[n - 1 - i] += 1;
        if (pattern == 2 && i < 64) x[n - 1 - 3 * 63 + 3 * i] += 1;
        if (i > 1 << 20) x[0] = absent[0] + absent[i] + absent[i * i];
    }}"""
    page = guarded_page(dtype)
    x, kernel = gpucore.pick("cpu").from_dlpack(page), gpucore.Kernel(source, constants={"T": dtype})
    for pattern in range(3):
        kernel(x, x.size, None, pattern, threads=x.size + 64)
    assert page.sum() == 2 * x.size + 64


def test_strided_and_clamped_accesses(run, form):
    source = f"""__global__ void pick(const float* x, float3* triples, float* pairs, float* sums, int width, int n) {{
        {THREAD}
        if (i >= n) return;
        triples[i] = make_float3(x[2 * i], x[3 * i + 1], x[n - 1 - i]);
        pairs[2 * i + 1] = x[4 * i];
        int row = i / width, column = i % width;
        sums[i] = x[row * width + max(column - 1, 0)] + x[row * width + (column + 1) % width] + x[row];
    }}"""
    x, i = np.random.default_rng(0).integers(0, 99, 4 * N).astype(np.float32), np.arange(N)
    blanks = (np.zeros(shape, np.float32) for shape in ((N, 3), (N, 2), N))
    _, triples, pairs, sums = run(source, x, *blanks, 75, N, threads=N)
    assert ([x[2 * i], x[3 * i + 1], x[N - 1 - i]] == triples.T).all()
    assert ([0 * i, x[4 * i]] == pairs.T).all()
    assert (sums == x[i - (i % 75 > 0)] + x[i // 75 * 75 + (i + 1) % 75] + x[i // 75]).all()


@pytest.mark.parametrize("block", [(64, 1), (8, 8)])
def test_warps_are_32_wide(run, form, block):
    source = """__global__ void exchange(const int* x, int* out) {
        int me = threadIdx.y * blockDim.x + threadIdx.x, sum = x[me];
        for (int gap = 16; gap; gap /= 2) sum += __shfl_xor_sync(~0u, sum, gap);
        out[me] = sum, out[64 + me] = __shfl_sync(~0u, me, x[me]), out[128 + me] = __ballot_sync(~0u, x[me] & 1);
    }"""
    x = np.random.default_rng(0).integers(0, 32, (2, 32), np.int32)
    _, out = run(source, x, np.zeros((3, 2, 32), np.int32), grid=1, block=block)
    assert (out[0] == x.sum(1, keepdims=True)).all()
    assert (out[1] == x + np.array([[0], [32]])).all()
    assert (out[2] == np.packbits(x & 1, 1, "little").view(np.int32)).all()


@pytest.mark.parametrize("index", ["(z * 70 + y) * 90 + x", "(z * 90 + x) * 70 + y"])
@pytest.mark.parametrize("block", [(16, 16, 1), (12, 5, 2)])
def test_threads_run_once_in_whatever_order_suits_their_data(run, index, block):
    source = f"""__global__ void name(int* out) {{
        int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
        int z = blockIdx.z * blockDim.z + threadIdx.z;
        if (x < 90 && y < 70 && z < 3) out[{index}] += {index};
    }}"""
    out = run(source, np.zeros(3 * 70 * 90, np.int32), threads=(90, 70, 3), block=block)
    assert (out == np.arange(out.size)).all()

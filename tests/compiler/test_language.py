"""What the portable language means, on every device."""

import ctypes
import math
from pathlib import Path

import numpy as np
import pytest

import gpucore
from gpucore import Kernel

SOURCES = Path(__file__).with_name("sources")


@pytest.mark.parametrize("checked", [False, True], ids=["plain", "checked"])
@pytest.mark.parametrize("name", ["arithmetic", "control", "pointers", "structs", "intrinsics", "old_c"])
def test_it_means_what_it_does_in_cuda(kernel_device, name, checked):
    out = kernel_device.zeros((60, 3), np.float64)
    Kernel.from_file(SOURCES / "language.cu", name, checked=checked)(out, 1, grid=1, block=1)
    cases = [tuple(row) for row in out.numpy().tolist() if row[0]]
    assert len(cases) > 8
    assert [(line, actual, expected) for line, actual, expected in cases if actual != expected] == []


def phi(x):
    return math.erfc(-x / math.sqrt(2)) / 2


# Each function, a reference for it, and where to try it.
FUNCTIONS = {
    **{name: (getattr(math, name), (0.05, 0.95)) for name in ["asin", "acos", "atanh", "log10", "log1p", "log2"]},
    **{name: (getattr(math, name), (-3, 3)) for name in ["exp", "exp2", "expm1", "sinh", "cosh", "tanh", "atan"]},
    **{name: (getattr(math, name), (-1.5, 1.5)) for name in ["sin", "cos", "tan", "asinh", "erf", "erfc", "cbrt"]},
    "acosh": (math.acosh, (1.1, 9)),
    "tgamma": (math.gamma, (0.5, 9)),
    "lgamma": (math.lgamma, (3, 50)),
    "exp10": (lambda x: 10**x, (-3, 3)),
    "rcbrt": (lambda x: x ** (-1 / 3), (1, 9)),
    "sinpi": (lambda x: math.sin(math.pi * (x - 1000)), (1000.1, 1000.9)),
    "cospi": (lambda x: math.cos(math.pi * x), (-1.4, -0.6)),
    "erfcx": (lambda x: math.exp(x * x) * math.erfc(x), (-2, 12)),
    "normcdf": (phi, (-3, 3)),
}
INVERSES = {"erfinv": (math.erf, (-1.5, 1.4)), "erfcinv": (math.erfc, (-1, 8)), "normcdfinv": (phi, (-9, -0.1))}


@pytest.mark.parametrize(("dtype", "suffix", "tolerance"), [(np.float32, "f", 4e-6), (np.float64, "", 1e-13)])
def test_maths(kernel_device, dtype, suffix, tolerance):
    points = {name: np.linspace(*span, 16).astype(dtype) for name, (_, span) in (FUNCTIONS | INVERSES).items()}
    images = {name: [f(float(x)) for x in points[name]] for name, (f, _) in (FUNCTIONS | INVERSES).items()}
    given = [*(points[name] for name in FUNCTIONS), *(images[name] for name in INVERSES)]
    wanted = [*(images[name] for name in FUNCTIONS), *(points[name] for name in INVERSES)]
    calls = "".join(f"x[0] = {name}{suffix}(x[0]), x += 16;" for name in points)
    x = kernel_device.asarray(np.array(given, dtype))
    Kernel(f"__global__ void maths(T* x) {{ x += threadIdx.x; {calls} }}", constants={"T": dtype})(x, grid=1, block=16)
    for name, actual, expected in zip(points, x.numpy(), wanted, strict=True):
        np.testing.assert_allclose(actual, expected, tolerance, err_msg=name)


ATOMICS = """
template <typename T> __device__ void update(T* at, unsigned long long i) {
    atomicAdd(at, (T)i), atomicMin(at + 1, (T)(i + 7)), atomicMax(at + 2, (T)i);
    atomicOr(at + 3, (T)i), atomicXor(at + 4, (T)(i * i)), atomicAnd(at + 5, (T)~i);
}
__global__ void atomics(unsigned long long* wide, long long* below, double* real, unsigned* counts) {
    __shared__ unsigned long long mine[6];
    __shared__ double sum;
    unsigned long long i = (unsigned long long)threadIdx.x << 26;
    if (threadIdx.x < 6) mine[threadIdx.x] = wide[threadIdx.x];
    if (threadIdx.x == 0) sum = 0;
    __syncthreads();
    update(wide, i), update(mine, i);
    atomicMin(below, -(long long)i), atomicAdd(&sum, 0.25), atomicAdd(real, 1 + 0x1p-40);
    atomicInc(counts, 6), atomicDec(counts + 1, 6), atomicSub(counts + 2, 2);
    atomicCAS((unsigned short*)counts + 7, 0, 5);
    __syncthreads();
    if (threadIdx.x < 6) wide[6 + threadIdx.x] = mine[threadIdx.x], real[1] = sum;
}"""


def test_atomics_of_64_bits_and_the_rarer_ones(kernel_device):
    top, each = 2**64 - 1, [i << 26 for i in range(100)]
    wide = kernel_device.asarray(np.array([0, top, 0, 0, 0, top] * 2, np.uint64))
    below, real, counts = (
        kernel_device.zeros(1, np.int64),
        kernel_device.zeros(2, np.float64),
        kernel_device.zeros(4, np.uint32),
    )
    Kernel(ATOMICS)(wide, below, real, counts, grid=1, block=100)
    squares = int(np.bitwise_xor.reduce(np.array([i * i % 2**64 for i in each], np.uint64)))
    assert wide.numpy().tolist() == [sum(each), 7, each[-1], 127 << 26, squares, top ^ 127 << 26] * 2
    assert (below.numpy(), real.numpy().tolist()) == (-each[-1], [100 * (1 + 2**-40), 25])
    assert counts.numpy().tolist() == [100 % 7, -100 % 7, 2**32 - 200, 5 << 16]


def test_shared_memory_in_a_helper_and_from_the_launch(kernel_device):
    source = """
    extern __shared__ char pool[];
    __device__ int neighbour(int value) {
        __shared__ int slots[64];
        slots[threadIdx.x] = value;
        __syncthreads();
        return slots[(threadIdx.x + 1) % blockDim.x];
    }
    __global__ void turn(int* x) {
        extern __shared__ int words[];
        words[threadIdx.x] = neighbour(x[threadIdx.x]);
        __syncthreads();
        x[threadIdx.x] = ((int*)pool)[blockDim.x - 1 - threadIdx.x];
    }"""
    Kernel(source)(x := kernel_device.asarray(np.arange(50, dtype=np.int32)), grid=1, block=50, shared=200)
    np.testing.assert_array_equal(x.numpy(), np.roll(np.arange(50), -1)[::-1])


PARTICLES = """
struct Particle { char kind; float3 at; double mass; short history[3]; };
struct Step { float2 by; int times; };
__global__ void move(Particle* particles, Step step, float3 wind) {
    Particle& p = particles[threadIdx.x];
    p.at.x += step.by.x * step.times + wind.x, p.at.z += step.by.y + wind.z;
    p.mass *= p.kind, p.history[2] = p.history[0];
}"""
PARTICLE = np.dtype([("kind", "i1"), ("at", "f4", 3), ("mass", "f8"), ("history", "i2", 3)], align=True)
STEP = np.dtype({"names": ["by", "times"], "formats": [("f4", 2), "i4"], "itemsize": 16})


@pytest.mark.parametrize(
    "step",
    [((1, 2), 3), {"times": 3, "by": {"x": 1, "y": 2}}, np.array(((1, 2), 3), STEP), np.array([((1, 2), 3)], STEP)[0]],
)
def test_structs_as_tensors_and_parameters(kernel_device, step):
    values = np.array([(2, (0, 1, 2), 1.5, (7, 8, 9))] * 3, PARTICLE)
    particles = kernel_device.asarray(values)
    Kernel(PARTICLES)(particles[1:], step, np.float32([10, 20, 30]), grid=1, block=2)
    values[1:] = (2, (13, 1, 34), 3, (7, 8, 7))
    np.testing.assert_array_equal(particles.numpy(), values)
    assert particles.dtype == PARTICLE


def test_a_struct_of_another_layout_is_refused(kernel_device):
    move, good = Kernel(PARTICLES), kernel_device.zeros(2, PARTICLE)
    packed = np.dtype([(name, PARTICLE[name]) for name in PARTICLE.names])
    with pytest.raises(gpucore.DtypeMismatch, match="align=True"):
        move(kernel_device.zeros(2, packed), ((1, 2), 3), (0, 0, 0), grid=1, block=2)
    for step in [(1, 2, 3), ((1, 2), 3.5), ((1, 2), 2**31), {"by": (1, 2)}, b"", 4]:
        with pytest.raises(gpucore.InvalidArgument, match="Step step` cannot hold"):
            move(good, step, (0, 0, 0), grid=1, block=2)
    swap = Kernel("struct P { float x, y; }; __global__ void swap(P* p) { *p = {p->y, p->x}; }")
    with pytest.raises(gpucore.DtypeMismatch):
        swap(kernel_device.zeros(1, [("y", "f4"), ("x", "f4")]), grid=1, block=1)
    swap(plain := kernel_device.asarray(np.float32([1, 2])), grid=1, block=1)
    assert plain.numpy().tolist() == [2, 1]


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_complex_numbers(kernel_device, dtype):
    source = """
    #include <cupy/complex.cuh>
    extern "C" __global__ void f(const T* x, T a, T* out) {
        T z = x[threadIdx.x], sum = 1;
        sum += z * a, sum /= 2;
        sum.imag(sum.imag() + 1);
        T all[] = {sum, a / z - 1, exp(z), log(z), sqrt(z), pow(z, 3),
                   conj(z) * abs(z), sin(z), tanh(z), T(arg(z), z == a)};
        for (int i = 0; i < 10; i++) out[i * blockDim.x + threadIdx.x] = all[i];
    }"""
    z, a, out = np.array([1 + 2j, -3 + 0.5j, -1 - 1j]), 1 + 2j, kernel_device.empty((10, 3), dtype)
    Kernel(source, constants={"T": dtype})(kernel_device.asarray(z, dtype), a, out, grid=1, block=3)
    expected = [(1 + z * a) / 2 + 1j, a / z - 1, np.exp(z), np.log(z), np.sqrt(z), z**3, z.conj() * abs(z)]
    expected += [np.sin(z), np.tanh(z), np.angle(z) + 1j * (z == a)]
    np.testing.assert_allclose(out.numpy(), expected, *[30 * np.finfo(dtype).eps] * 2)


@pytest.mark.parametrize("dtype", [np.complex64, PARTICLE])
def test_ops_refuse_complex_and_structured_types(dtype):
    cpu = gpucore.pick("cpu")
    for x, target in [(cpu.zeros(1), dtype), (cpu.zeros(1, dtype), np.float32)]:
        with pytest.raises(gpucore.DtypeMismatch):
            gpucore.ops.cast(x, target)


def test_halves_of_cuda_fp16(kernel_device):
    source = """
    #include <cuda_fp16.h>
    extern "C" __global__ void f(__half2* x, __half by, half* out) {
        *x = __hfma2(*x, __half2half2(by), __floats2half2_rn(1, 2));
        half sum = __float2half(2048) + by;
        out[0] = sum, out[1] = __hgt(sum, by) ? __hneg(by) : by, out[2] = __half2float(x->y) / 2;
        atomicAdd(out + 3, by);
    }"""
    x, out = kernel_device.asarray(np.float16([2, 4])), kernel_device.asarray(np.float16([0, 0, 0, 1]))
    Kernel(source)(x, 0.5, out, grid=1, block=1)
    assert (x.numpy().tolist(), out.numpy().tolist()) == ([2, 4], [2048, -0.5, 2, 1.5])


def test_bfloat16_cucomplex_and_the_rest_of_the_library(kernel_device):
    source = """
    #include <cuda_bf16.h>
    #include <cuComplex.h>
    extern "C" __global__ void f(float* x) {
        __nv_bfloat162 pair = __hmul2(__floats2bfloat162_rn(x[0], 257), __float2bfloat162_rn(2));
        cuFloatComplex z = cuCdivf(cuCmulf(make_cuComplex(1, x[0]), make_cuComplex(0, 2)), make_cuComplex(2, 0));
        unsigned bits;
        memcpy(&bits, x, 4);
        x[1] = __low2float(pair), x[2] = __high2float(__hneg2(pair)), x[3] = cuCrealf(z), x[4] = bits >> 22;
        sincospif(__ldg(x) / 2, x + 5, x + 6);
    }"""
    Kernel(source)(x := kernel_device.asarray(np.float32([3, 0, 0, 0, 0, 0, 9])), grid=1, block=1)
    assert x.numpy().tolist() == [3, 6, -512, -3, 257, -1, 0]


def philox(counter, key):
    (a, b, c, d), (k, m) = counter, key
    for _ in range(10):
        first, second = 0xD2511F53 * a, 0xCD9E8D57 * c
        a, b, c, d = second >> 32 ^ b ^ k, second % 2**32, first >> 32 ^ d ^ m, first % 2**32
        k, m = (k + 0x9E3779B9) % 2**32, (m + 0xBB67AE85) % 2**32
    return [a, b, c, d]


def test_random_bits_are_the_same_everywhere(kernel_device):
    source = """KERNEL void draw(uint64_t seed, uint4* bits, float* uniform, float* normal) {
        int64_t i = thread_index();
        bits[i] = random_bits(seed, i, 3), uniform[i] = random_uniform(seed, i, 3), normal[i] = random_normal(seed, i);
    }"""
    count = 1 << 14
    bits, uniform, normal = (
        kernel_device.empty((count, 4), np.uint32),
        kernel_device.empty(count),
        kernel_device.empty(count),
    )
    Kernel(source)(5 << 32 | 7, bits, uniform, normal, threads=count)
    assert philox([0] * 4, [0] * 2) == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]  # the published answer
    assert bits.numpy()[::999].tolist() == [philox([i, 0, 3, 0], [7, 5]) for i in range(0, count, 999)]
    np.testing.assert_array_equal(uniform.numpy(), (bits.numpy()[:, 0] >> 8) / 2**24)
    np.testing.assert_allclose([normal.numpy().mean(), normal.numpy().std()], [0, 1], atol=0.03)


def test_printf(kernel_device, capfd):
    source = r"""__global__ void say(long long big, float x) {
        if (threadIdx.x == 1) printf("%s %d%% %5.2f|%-4u|%llx %lld %c\n", "at", threadIdx.x, x, 7, big, -big, 'z');
    }"""
    Kernel(source)(1 << 40, 2.5, grid=1, block=2, device=kernel_device)
    kernel_device.synchronize()
    ctypes.CDLL(None).fflush(None)
    assert capfd.readouterr().out == f"at 1%  2.50|7   |10000000000 -{1 << 40} z\n"


PASTED = """
#include <stdio.h>
#include <vector>
#include "cuda_runtime.h"
#define CHECK(call) do { if ((call) != cudaSuccess) exit(1); } while (0)
const int WARP = 3;
class Timer : public Base { std::vector<float> laps; public: ~Timer() {} };
template <class T, int BY> __global__ void scale(T* x) {
#if __CUDA_ARCH__ >= 600
    x[threadIdx.x] *= BY;
#endif
}
__device__ float clamp(float local, float global) { return local < global ? local : global; }
__global__ void step(float* kernel, float constant) { int half = WARP; kernel[threadIdx.x] = clamp(constant, half); }
int main(int argc, char** argv) {
    float* x;
    CHECK(cudaMalloc(&x, 4));
    step<<<1, 1>>>(x, 2);
    std::cout << "done" << std::endl;
}"""


def test_a_pasted_file_with_host_code_templates_and_words_of_opencl(kernel_device):
    x = kernel_device.zeros(2)
    Kernel(PASTED, "step")(x, 9, grid=1, block=2)
    Kernel(PASTED, "scale<float, 2 * WARP>")(x, grid=1, block=1)
    assert x.numpy().tolist() == [18, 3]


def test_a_kernel_that_a_macro_writes_or_that_has_a_built_in_name(kernel_device):
    source = "#define MAKE(name, value) __global__ void name(int* x) { *x += value; }\nMAKE(NAME, 3)"
    x = kernel_device.zeros(1, np.int32)
    for name in ["plain", "exp", "größe"]:
        Kernel(source, constants={"NAME": name})(x, grid=1, block=1)
    assert x.numpy() == 9


def test_a_pasted_kernel_takes_none_where_it_tests_for_null(kernel_device):
    source = "__global__ void f(int* x, int* bias, int* flag) { *x += bias != NULL ? *bias : 5; *x += *flag == 0; }"
    add, x = Kernel(source), kernel_device.zeros(1, np.int32)
    add(x, None, x, grid=1, block=1)
    assert x.numpy() == 5
    with pytest.raises(gpucore.InvalidArgument, match="flag` takes a Tensor"):
        add(x, x, None, grid=1, block=1)


def test_numeric_limits(kernel_device):
    kinds = {"float": np.finfo("f4"), "double": np.finfo("f8"), "short": np.iinfo("i2"), "unsigned": np.iinfo("u4")}
    body = "".join(f"*x++ = std::numeric_limits<{kind}>::{end}();" for kind in kinds for end in ["lowest", "max"])
    Kernel(f"#include <limits>\n__global__ void k(double* x) {{ {body} }}")(
        x := kernel_device.zeros(8, "f8"), grid=1, block=1
    )
    assert x.numpy().tolist() == [float(end) for limits in kinds.values() for end in (limits.min, limits.max)]


def test_each_thread_keeps_its_own_arrays_across_barriers(kernel_device):
    source = """struct Bytes { unsigned char first, rest[2]; };
    __global__ void k(int* out, const int* index, Bytes given) {
        int t = threadIdx.x, i = *index, grid[2][2] = {t, t, t, 7};
        Bytes own = {(unsigned char)t, {(unsigned char)t, 7}};
        int row[4] = {t, t, t, t}, *mine = row + (t & 3);
        __syncthreads();
        grid[1][i] += 1, own.rest[i] += 1, given.rest[i] += 1;
        __syncthreads();
        out[t] = grid[1][1] * 100 + own.rest[1] * 10 + given.rest[1] + *mine - t;
    }"""
    out, index = kernel_device.zeros(8, np.int32), kernel_device.asarray([1], np.int32)
    Kernel(source)(out, index, (0, (0, 7)), grid=1, block=8)
    assert out.numpy().tolist() == [888] * 8


def test_a_sum_of_thousands_of_terms(kernel_device):
    terms = " + ".join(f"x[{i % 2}]" for i in range(3000))
    Kernel(f"KERNEL void sum(int* x) {{ x[0] = {terms}; }}")(
        x := kernel_device.asarray([1, 2], np.int32), grid=1, block=1
    )
    assert x.numpy()[0] == 4500

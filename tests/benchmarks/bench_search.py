"""Exact top-k, from host queries to host results. Each result is checked against a search in float64."""

import numpy as np
from harness import Row, best, seconds

import gpucore
from gpucore import ops
from gpucore.search import Index

# Rows, width, then for each number of queries the target in ms on CUDA and on OpenCL.
GPU_JOBS = [
    (1_000_000, 768, {1: (0.39, 0.6), 16: (0.46, None), 256: (1.5, None)}),
    (10_000_000, 384, {1: (1.5, None), 256: (10, None)}),
    (10_000, 384, {1: (0.07, None)}),
    (1_000_000, 384, {1: (None, None), 256: (None, None)}),
]
# Data, width and k, for 1M rows on a GPU and 100k on a CPU.
OTHER_JOBS = [
    *[(kind, 384, 10) for kind in ("narrow band", "clusters", "sorted", "all alike")],
    *[("gaussian", width, 10) for width in (100, 1536, 3072)],
    *[("gaussian", 384, k) for k in (1, 100, 2048)],
]
# A row is its centre, plus noise, plus a share of the first centre that grows with its number.
KINDS = {
    "gaussian": (0, 1, 0),
    "narrow band": (1, 0.5, 0),
    "clusters": (1000, 0.1, 0),
    "sorted": (0, 0.3, 2),
    "all alike": (1, 1e-7, 0),
}

KERNELS = """
DEVICE float normal(uint64_t seed) {
    seed = (seed ^ seed >> 30) * 0xbf58476d1ce4e5b9ul, seed = (seed ^ seed >> 27) * 0x94d049bb133111ebul;
    return sqrtf(-2 * logf(((seed >> 40) + 1) * 0x1p-24f)) * cosf((seed >> 16 & 0xffffff) * 0x1p-24f * 6.2831853f);
}
KERNEL void generate(GLOBAL float* x, int64_t rows, int width, int centres, float noise, float drift, int64_t seed) {
    uint64_t i = thread_index(), row = i / width, column = i % width, odd = 0x9e3779b97f4a7c15ul;
    if (row >= rows) return;
    float centre = centres ? normal((row % centres * width + column + 1) * odd) : 0;
    x[i] = centre + noise * normal((i + (seed << 40)) * odd) + drift * row / rows * normal((column + 1) * odd);
}
KERNEL void cosines(GLOBAL const float* x, GLOBAL const float* q, int64_t rows, int width, GLOBAL double* out) {
    int64_t row = thread_index();
    if (row >= rows) return;
    double product = 0, squares = 0, query_squares = 0;
    for (int i = 0; i < width; i++) {
        double a = x[row * width + i], b = q[i];
        product += a * b, squares += a * a, query_squares += b * b;
    }
    out[row] = product / sqrt(squares * query_squares);
}"""
generate, cosines = (gpucore.Kernel(KERNELS, name) for name in ("generate", "cosines"))


def make(device, kind, rows, width, seed):
    centres, noise, drift = KINDS[kind]
    if device.supports("kernels"):
        generate(x := device.empty((rows, width)), rows, width, centres, noise, drift, seed, threads=x.size)
        return x
    x = np.random.default_rng(seed).standard_normal((rows, width), np.float32) * noise
    middles = np.random.default_rng(0).standard_normal((max(centres, 1), width), np.float32)
    if centres or drift:
        x += middles[np.arange(rows) % centres] if centres else np.outer(np.arange(rows) * drift / rows, middles[0])
    return device.asarray(x)


def check(found, vectors, queries):
    for i in {0, len(queries) - 1}:
        if vectors.device.supports("kernels"):
            truth = vectors.device.empty(len(vectors), np.float64)
            cosines(vectors, vectors.device.asarray(queries[i]), *vectors.shape, truth, threads=len(vectors))
            truth = truth.numpy()
        else:
            x, q = np.asarray(vectors), queries[i].astype(np.float64)
            truth = np.einsum("ij,j", x, q) / np.sqrt(np.einsum("ij,ij->i", x, x, dtype=np.float64) * (q @ q))
        scores, ids = found[0][i], found[1][i]
        assert len(set(ids)) == len(ids)
        np.testing.assert_allclose(scores, truth[ids], atol=3e-6, rtol=0)
        assert np.count_nonzero(truth > scores[-1] + 3e-6) == np.count_nonzero(truth[ids] > scores[-1] + 3e-6)


def torch_peer(unit, queries, k):
    import torch

    rows = torch.from_dlpack(unit)
    return "torch", lambda: [each.cpu() for each in (torch.from_numpy(queries).cuda() @ rows.T).topk(k)]


def numpy_peer(unit, queries, k):
    def search():
        scores = queries @ rows.T
        top = np.argpartition(scores, -k)[:, -k:]
        return np.take_along_axis(top, np.argsort(-np.take_along_axis(scores, top, 1)), 1)

    rows = np.asarray(unit)
    return "NumPy", search


def faiss_peer(unit, queries, k):
    import faiss

    index = faiss.IndexFlatIP(unit.shape[1])
    index.add(np.asarray(unit))
    return "FAISS", lambda: index.search(queries, k)


def measure(device, peers, kind, rows, width, k, targets):
    vectors, on_cpu = make(device, kind, rows, width, 1), device.info.kind == "cpu"
    index = Index(vectors, device=device)
    for count, target in targets.items():
        queries = make(device, kind, 256, width, 2).numpy()[-count:]
        calls, name = [lambda queries=queries: index.search(queries, k)], ""
        if peers and device.backend != "opencl":
            peer = torch_peer if not on_cpu else numpy_peer if count == 1 else faiss_peer
            name, call = peer(ops.admit_rows(vectors, True)[0], queries, k)
            calls.append(call)
        repeat = 10 if count < 256 else 1 if on_cpu else 2
        times = 1e3 * np.atleast_1d((best if on_cpu else seconds)(*calls, repeat=repeat, rounds=5))
        check(index.search(queries, k), vectors, queries)
        job = f"Top-{k} of {rows:,} × {width}, {count} {'query' if count == 1 else 'queries'}"
        yield Row(
            job if kind == "gaussian" else f"{job}, {kind}",
            "ms",
            times[0],
            peer=name,
            theirs=times[1] if name else None,
            **target,
        )


def rows(device, peers):
    if on_cpu := device.info.kind == "cpu":
        ratios = {1: {"ratio_target": 4}, 256: {"ratio_target": 1.5}}
        yield from measure(device, peers, "gaussian", 500_000, 384, 10, ratios)
    for size, width, targets in [] if on_cpu else GPU_JOBS:
        targets = {count: {"target": pair[device.backend != "cuda"]} for count, pair in targets.items()}
        yield from measure(device, peers, "gaussian", size, width, 10, targets)
    for kind, width, k in OTHER_JOBS:
        target = {"ratio_target": 0.67} if kind == "all alike" else {}  # at most 1.5 times a plain float32 scan
        yield from measure(device, peers, kind, 100_000 if on_cpu else 1_000_000, width, k, {1: target, 256: target})

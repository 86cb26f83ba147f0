"""Each feature through each interface, on tiny, usual and ten times usual inputs of shapes that nothing was tuned for.

BENCH_SWEEP lists the parts to run, such as "ops,search".
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
from bench_capi import CProgram
from harness import Row

from gpucore import Kernel, ops
from gpucore.embedding import Embedder
from gpucore.llm import LLM
from gpucore.search import Index
from gpucore.serve import Server
from support.encoder_models import MINILM, cosines, paragraphs, write_model
from support.gguf_models import write_random
from support.serving import ask

WIDTH = 300


def rows(device, peers):
    parts = {
        "ops": everyday_ops,
        "kernel": kernel,
        "search": search,
        "embed": embed,
        "generate": generate,
        "ray": sharded,
    }
    for part in os.environ.get("BENCH_SWEEP", ",".join(parts)).split(","):
        with tempfile.TemporaryDirectory() as folder:
            yield from parts[part](device, Path(folder))


def sizes(device, tiny, on_cpu, on_gpu):
    usual = on_cpu if device.info.kind == "cpu" else on_gpu
    return tiny, usual, 10 * usual


def timed(call, within=0.3):
    """The best time in milliseconds of as many calls as start `within` some seconds, and the last result."""
    times, end = [], time.perf_counter() + within
    while not times or time.perf_counter() < end:
        start = time.perf_counter()
        result = call()
        times.append(time.perf_counter() - start)
    return 1e3 * min(times), result


def timed_in_c(program, words, within=0.3):
    """As `timed`, by the program's own clock. `words` gives its command."""
    runs = [program(*words())]  # a new process loads its kernels in this one
    timed(lambda: runs.append(program(*words())), within)
    return 1e3 * min(seconds for seconds, _ in runs), runs[-1][1]


def command(device, *arguments, text=None, cache=None):
    """Times a whole process, and gives the JSON that it prints."""
    words = [sys.executable, "-P", "-m", "gpucore", *map(str, arguments), "--device", device.id, "--json"]
    caches = dict.fromkeys(["GPUCORE_CACHE_DIR", "XDG_CACHE_HOME", "CUDA_CACHE_PATH"] if cache else [], str(cache))
    run = partial(
        subprocess.run, words, input=text, text=True, env=os.environ | caches, capture_output=True, check=True
    )
    taken, done = timed(run, 0)
    return taken, json.loads(done.stdout)


def everyday_ops(device, folder):
    def waited(op, *arguments):
        result = op(*arguments)
        device.synchronize()
        return result

    def softmax(x):
        weights = np.exp(x - x.max(-1, keepdims=True))
        return weights / weights.sum(-1, keepdims=True)

    rng = np.random.default_rng(0)
    for count in sizes(device, 3, 3_001, 30_011):
        x, row, square = (rng.random(shape, np.float32) for shape in [(count, 777), 777, (777, 777)])
        for name, op, arguments, by_numpy in [
            ("add", ops.add, (x, x), np.add),
            ("multiply by a row", ops.multiply, (x, row), np.multiply),
            ("cast to float16", ops.cast, (x, "float16"), np.ndarray.astype),
            ("sum", ops.sum, (x,), np.sum),
            ("sum of each row", ops.sum, (x, 1), np.sum),
            ("sum of each column", ops.sum, (x, 0), np.sum),
            ("softmax", ops.softmax, (x,), softmax),
            ("matmul", ops.matmul, (x, square), np.matmul),
            ("matmul by a vector", ops.matmul, (x, row[:, None]), np.matmul),
            ("topk", ops.topk, (x, 5), lambda x, k: -np.sort(np.partition(-x, k)[:, :k])),
        ]:
            operands = [device.asarray(each) if isinstance(each, np.ndarray) else each for each in arguments]
            waited(op, *operands)
            (ours, found), (theirs, wanted) = (
                timed(partial(waited, op, *operands)),
                timed(partial(by_numpy, *arguments)),
            )
            assert np.allclose((found[0] if op is ops.topk else found).numpy(), wanted, 1e-3), name
            yield Row(f"{name}, {count:,} × 777", "ms", ours, None, "NumPy", theirs)


def kernel(device, folder):
    def launches(x):
        for _ in range(100):
            add(x, 1.0, x.size, threads=x.size)
        device.synchronize()

    def round_trip(x, values):
        x.buffer.write(values)
        return x.buffer.read(out=values)

    source = "__global__ void add(float* x, float y, int n) { int i = blockIdx.x * blockDim.x + threadIdx.x; "
    add = Kernel(source := source + "if (i < n) x[i] += y; }")
    with CProgram(device) as c:
        c("kernel", source)
        for count in sizes(device, 3, 100_003, 3_000_017):
            x = device.zeros(count)
            launches(x)
            assert x.numpy()[-1] == 100
            library, _ = timed(partial(launches, x))
            ours, [last] = timed_in_c(c, lambda count=count: ("launch", count))
            assert last == 100
            yield Row(f"100 launches on {count:,} floats, through C", "ms", ours, None, "the library", library)
            library, _ = timed(partial(round_trip, x, np.ones(count, np.float32)))
            ours, [last] = timed_in_c(c, lambda count=count: ("copy", count))
            assert last == count
            yield Row(f"Write and read {count:,} floats, through C", "ms", ours, None, "the library", library)


def search(device, folder):
    def by_numpy(queries, among):
        return np.argpartition(-queries @ among.T, min(7, len(among) - 1))[:, :7]

    rng = np.random.default_rng(0)
    for count in sizes(device, 23, 50_003, 300_007):
        vectors, label = rng.standard_normal((count, WIDTH), np.float32), f"{count:,} × {WIDTH}"
        Index(vectors[:9], device=device).search(vectors[0])
        theirs, units = timed(lambda vectors=vectors: vectors / np.sqrt(np.vecdot(vectors, vectors))[:, None])
        ours, index = timed(partial(Index, vectors, "cosine", device))
        yield Row(f"Index, {label}", "ms", ours, None, "NumPy, to normalise", theirs)

        for name, picks, where in [
            ("1 query", [0], None),
            ("3 queries", [0, 10, 20], None),
            ("90 queries", np.arange(90) * 10 % 30 % count // 10 * 10, None),
            ("1 query, in a tenth of the rows", [0], np.arange(count) % 10 == 0),
            ("1 query, in 3 rows", [0], np.array([0, 5, 9])),
        ]:
            call = partial(index.search, vectors[picks], 7, where=where)
            call()
            ours, (_, ids) = timed(call)
            assert np.array_equal(ids[:, 0], picks)
            theirs, _ = timed(lambda p=picks, w=where, u=units: by_numpy(u[p], u if w is None else u[w]))
            yield Row(f"Search {label}, {name}", "ms", ours, None, "NumPy", theirs)

        np.save(folder / "queries.npy", vectors[:3])
        theirs, _ = timed(partial(np.save, folder / "vectors.npy", vectors))
        yield Row(
            f"Save {label}", "ms", timed(partial(index.save, folder / "index"))[0], None, "NumPy, unsynced", theirs
        )
        ours, loaded = timed(partial(Index.load, folder / "index", device))
        assert len(loaded) == count
        yield Row(f"Load {label}", "ms", ours, None, "NumPy", timed(partial(np.load, folder / "vectors.npy"))[0])

        with CProgram(device) as c:
            c("index", folder / "index")
            for queries in (vectors[:1], vectors[:23]):
                queries.tofile(folder / "queries")
                library, (_, ids) = timed(partial(loaded.search, queries, 7))
                ours, found = timed_in_c(c, lambda: ("search", folder / "queries"))
                assert found == ids[:, 0].tolist()
                yield Row(f"Search {label} for {len(queries)}, through C", "ms", ours, None, "the library", library)

        ours, kept = timed(lambda index=index, row=vectors[1]: [index.remove(index.add(row)), index.search(row, 1)][1])
        assert kept[1].tolist() == [1]
        yield Row(f"Add, remove and search {label}", "ms", ours)
        for cache in [None, folder / "empty"] if count == 23 else [None]:
            ours, found = command(device, "search", folder / "vectors.npy", folder / "queries.npy", cache=cache)
            assert [each["ids"][0] for each in found] == [0, 1, 2]
            yield Row(f"gpucore search, {label}" + ", empty caches" * bool(cache), "ms", ours)


def embed(device, folder):
    model = write_model(folder / "model", **MINILM)
    with (
        Embedder.load(model, device) as embedder,
        Server(port=0, truncate=True).running(embedder=embedder) as server,
        CProgram(device) as c,
    ):
        c("embedder", model)
        for count in sizes(device, 1, 31, 203):
            texts = [" ".join(text.split()) for text in paragraphs()[7 : 7 + count]]
            library, vectors = timed(partial(embedder.encode, texts))
            yield Row(f"Embed {count:,} texts", "ms", library)
            ours, (_, reply) = timed(partial(ask, server.port, "/v1/embeddings", {"input": texts}))
            assert cosines([row["embedding"] for row in reply["data"]], vectors).min() > 0.9999
            yield Row(f"Embed {count:,} texts through HTTP, as floats", "ms", ours, None, "the library", library)
            (folder / "texts.txt").write_text("\n".join(texts), "utf-8")
            ours, last = timed_in_c(c, lambda: ("embed", folder / "texts.txt"))
            assert cosines(last, vectors[-1]) > 0.9999
            yield Row(f"Embed {count:,} texts through C", "ms", ours, None, "the library", library)
            for cache in [None, folder / "empty"] if count == 1 else [None]:
                ours, _ = command(device, "embed", model, folder / "texts.txt", "-o", folder / "out.npy", cache=cache)
                assert cosines(np.load(folder / "out.npy"), vectors).min() > 0.9999
                job = f"gpucore embed, {count:,} texts" + ", empty caches" * bool(cache)
                yield Row(job, "ms", ours, None, "the library, loaded", library)


def generate(device, folder):
    def through_http(length):
        return ask(server.port, "/v1/completions", {"prompt": fresh(length), "max_tokens": 17, "temperature": 0})[1]

    def fresh(length):
        """A prompt that the cache has not seen."""
        return "".join(rng.choice(list("abcdefghij "), length))

    rng = np.random.default_rng(0)
    model = write_random(folder / "model.gguf", "smollm-135m" if device.info.kind == "cpu" else "llama-1b", "Q5_K_M")
    with LLM.load(model, device) as llm, Server(port=0).running(llm) as server, CProgram(device) as c:
        c("llm", model)
        for length in sizes(device, 3, 211, 701):
            library, reply = timed(lambda length=length: llm.generate(fresh(length), max_tokens=17).wait())
            assert reply.completion_tokens == 17
            label = f"17 tokens after {reply.prompt_tokens:,}"
            yield Row(f"Generate {label}", "ms", library)
            ours, reply = timed(partial(through_http, length))
            assert reply["usage"]["completion_tokens"] == 17
            yield Row(f"Generate {label}, through HTTP", "ms", ours, None, "the library", library)
            ours, (_, *ids) = timed_in_c(c, lambda length=length: ("generate", 17, fresh(length)))
            assert len(ids) == 17
            yield Row(f"Generate {label}, through C", "ms", ours, None, "the library", library)
            for cache in [None, folder / "empty"] if length == 3 else [None]:
                ours, reply = command(device, "generate", model, "-", "-n", 17, text=fresh(length), cache=cache)
                assert reply["completion_tokens"] == 17
                job = f"gpucore generate, {label}" + ", empty caches" * bool(cache)
                yield Row(job, "ms", ours, None, "the library, loaded", library)


def sharded(device, folder):
    import ray

    from gpucore import cluster

    cluster.connect("local", log_to_driver=False)
    try:
        for count in sizes(device, 23, 20_011, 300_007):
            vectors = np.random.default_rng(0).standard_normal((count, WIDTH), np.float32)
            theirs, single = timed(partial(Index, vectors, "cosine", device), 0)
            ours, index = timed(partial(cluster.ShardedIndex, vectors, "cosine", device.backend, shards=2), 0)
            yield Row(f"Start 2 shards of {count:,} × {WIDTH}", "ms", ours, None, "one Index", theirs)
            with index:
                for queries in (vectors[:1], vectors[:90]):
                    (ours, found), (theirs, wanted) = (
                        timed(partial(each.search, queries), 1) for each in (index, single)
                    )
                    assert np.array_equal(found[1][:, 0], wanted[1][:, 0])
                    job = f"Search 2 shards of {count:,} × {WIDTH} for {len(queries)}"
                    yield Row(job, "ms", ours, None, "one Index", theirs)
    finally:
        ray.shutdown()

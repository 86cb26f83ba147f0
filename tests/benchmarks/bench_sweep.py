"""Each feature through each interface, on tiny, usual and ten times usual inputs of shapes that nothing was tuned for.

Run by itself, it prints the table of docs/performance.md: python tests/benchmarks/bench_sweep.py [PART...]
"""

import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from functools import partial
from pathlib import Path

import click
import numpy as np

sys.path += [str(folder) for folder in Path(__file__).resolve().parents[:2]]  # for the groups, and for `support`

from bench_capi import CProgram
from bench_encoders import QUERY, write_reranker
from bench_search import make
from harness import Row

import gpucore
from gpucore import Kernel, ops
from gpucore.cli.common import device_option
from gpucore.embedding import Embedder, Reranker
from gpucore.llm import LLM
from gpucore.search import Collection, Index
from gpucore.serve import Server
from support.encoder_models import MINILM, cosines, paragraphs, write_model
from support.gguf_models import write_random
from support.serving import ask

WIDTH, TOKENS = 300, 17
ADD = """__global__ void add(float* x, float y, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) x[i] += y;
}"""


def row(job, size, milliseconds, library=None):
    """A job has a row for each size. `library` is the time of the same job in Python."""
    return Row(f"{job}: {size:,}", "ms", milliseconds, None, "Python" if library else "", library)


def sizes(device, tiny, on_cpu, on_gpu):
    usual = on_cpu if device.info.kind == "cpu" else on_gpu
    return tiny, usual, 10 * usual


def once(call):
    """Its milliseconds, and its result."""
    start = time.perf_counter()
    result = call()
    return 1e3 * (time.perf_counter() - start), result


def timed(call, clock=once):
    """The best time of a few calls, and the last result. The first two may compile, and record graphs."""
    best = min(clock(call)[0] for _ in range(2))
    end = time.perf_counter() + 0.05
    while True:
        taken, result = clock(call)
        best = min(best, taken)
        if time.perf_counter() > end:
            return best, result


def timed_in_c(program, *words, last=str):
    """As `timed`, by the program's own clock. `last` gives a last word for each call."""
    seconds, results = timed(lambda: program(*words, last()), clock=lambda call: call())
    return 1e3 * seconds, results


def command(device, *arguments, text=None, **variables):
    """Times a whole process, and gives the JSON that it prints."""
    words = [sys.executable, "-P", "-m", "gpucore", *map(str, arguments), "--device", device.id, "--json"]
    run = partial(subprocess.run, words, input=text, text=True, capture_output=True, check=True)
    taken, done = once(partial(run, env=os.environ | variables))
    return taken, json.loads(done.stdout)


def empty_caches(folder):
    return dict.fromkeys(["GPUCORE_CACHE_DIR", "XDG_CACHE_HOME", "CUDA_CACHE_PATH"], str(folder / "empty"))


def everyday_ops(device, folder):
    def waited(op, *arguments):
        result = op(*arguments)
        device.synchronize()
        return result

    square = make(device, "gaussian", 777, 777, 1)
    for count in sizes(device, 3, 3_001, 30_011):
        x = make(device, "gaussian", count, 777, 0)
        for job, op, more in [
            ("`add`, rows of 777", ops.add, [1]),
            ("`sum` of each row", ops.sum, [1]),
            ("`softmax`", ops.softmax, []),
            ("`matmul` by 777 × 777", ops.matmul, [square]),
            ("`cumsum` of each row", ops.cumsum, [1]),
            ("`sort` of each row", ops.sort, [1]),
        ]:
            taken, found = timed(partial(waited, op, x, *more))
            on_host = [each.numpy() if each is square else each for each in more]
            assert np.allclose(found[-2:].numpy(), op.definition(x[-2:].numpy(), *on_host), 1e-3, 1e-3), job
            yield row(job, count, taken)
        taken, found = timed(partial(waited, ops.argsort, x, 0))
        assert found[0].numpy()[0] == ops.argmin(x, 0).numpy()[0]
        yield row("`argsort` of each column", count, taken)


def kernel(device, folder):
    def launches(kernel, x):
        for _ in range(100):
            kernel(x, 1.0, x.size, threads=x.size)
        device.synchronize()

    def profiled(x):
        with gpucore.profile() as profile:
            launches(plain, x)
        return len(profile.records)

    plain, checked = Kernel(ADD), Kernel(ADD, checked=True)
    with CProgram(device) as c:
        c("kernel", " ".join(ADD.split()))
        for count in sizes(device, 3, 100_003, 3_000_017):
            x = device.zeros(count)
            launches(plain, x)
            launches(checked, x)
            assert x.numpy()[-1] == 200
            library, _ = timed(partial(launches, plain, x))
            yield row("100 launches of a kernel, floats", count, library)
            taken, [last] = timed_in_c(c, "launch", count)
            assert last == 100
            yield row("launches through C", count, taken, library)
            yield row("checked", count, timed(partial(launches, checked, x))[0], library)
            taken, records = timed(partial(profiled, x))
            assert records == 100
            yield row("profiled", count, taken, library)
            taken, tuned = once(partial(plain.tune, x, 1.0, count, threads=count, again=True))
            assert not tuned.remembered
            yield row("`tune` its block", count, taken)


def search(device, folder):
    for count in sizes(device, 23, 50_003, 300_007):
        vectors = make(device, "gaussian", count, WIDTH, 0)
        index, query = Index(vectors, device=device), vectors[:1].numpy()
        times = []
        for job, where in [
            (f"Search, rows of {WIDTH}", None),
            ("among a tenth of them", np.arange(count) % 10 == 0),
            ("among 3 ids", [0, 5, 9]),
        ]:
            taken, (_, ids) = timed(partial(index.search, query, 7, where=where))
            assert ids[0, 0] == 0
            times.append(taken)
            yield row(job, count, taken)

        index.save(folder / "index")
        query.tofile(folder / "query")
        np.save(folder / "query.npy", query)
        with CProgram(device) as c:
            c("index", folder / "index")
            taken, ids = timed_in_c(c, "search", last=lambda: folder / "query")
        assert ids == [0]
        yield row("search through C", count, taken, times[0])
        arguments = "search", folder / "index", folder / "query.npy"
        taken, [found] = command(device, *arguments)
        assert found["ids"][0] == 0
        yield row("`gpucore search` of a saved index", count, taken)
        if count == 23:
            yield row("search with empty caches", count, command(device, *arguments, **empty_caches(folder))[0])


def collection(device, folder):
    Collection(WIDTH, device=device).upsert(0, np.ones(WIDTH))  # loads the kernels
    for count in sizes(device, 23, 5_003, 10_007):
        vectors, notes = make(device, "gaussian", count, WIDTH, 0).numpy(), Collection(WIDTH, device=device)
        keys = [f"note {number}" for number in range(count)]
        metadata = [{"shelf": number % 7, "text": text} for number, text in enumerate(texts(count))]
        taken, _ = once(partial(notes.upsert, keys, vectors, metadata))
        yield row("Fill a `Collection`, rows with a text", count, taken)
        taken, hits = timed(partial(notes.search, vectors[3], where={"shelf": 3}))
        assert hits[0].key == keys[3]
        yield row("search with a filter", count, taken)
        yield row("replace a row", count, timed(partial(notes.upsert, keys[3], vectors[3], metadata[3]))[0])
        notes.save(folder / "notes")
        taken, loaded = once(partial(Collection.load, folder / "notes", device))
        assert len(loaded) == count
        yield row("load it", count, taken)


def texts(count):
    return list(itertools.islice(itertools.cycle(paragraphs()), 7, 7 + count))


def embed(device, folder):
    model = write_model(folder / "model", **MINILM)
    with (
        Embedder.load(model, device) as embedder,
        Server(port=0, truncate=True).running(embedder=embedder) as server,
        CProgram(device) as c,
    ):
        c("embedder", model)
        for count in sizes(device, 1, 31, 203):
            some = texts(count)
            library, vectors = timed(partial(embedder.encode, some))
            yield row("Embed with MiniLM-L6, paragraphs", count, library)
            taken, (_, reply) = timed(partial(ask, server.port, "/v1/embeddings", {"input": some}))
            assert cosines([each["embedding"] for each in reply["data"]], vectors).min() > 0.9999
            yield row("embed through HTTP, with the client's parsing of the floats", count, taken, library)
            (folder / "texts.txt").write_text("\n".join(some), "utf-8")
            taken, last = timed_in_c(c, "embed", last=lambda: folder / "texts.txt")
            assert cosines(last, vectors[-1]) > 0.9999
            yield row("embed through C", count, taken, library)
            arguments = "embed", model, folder / "texts.txt", "-o", folder / "out.npy"
            taken, _ = command(device, *arguments)
            assert cosines(np.load(folder / "out.npy"), vectors).min() > 0.9999
            yield row("`gpucore embed`", count, taken)
            if count == 1:
                yield row("embed with empty caches", count, command(device, *arguments, **empty_caches(folder))[0])


def rerank(device, folder):
    with (
        Reranker.load(write_reranker(folder / "model", MINILM), device) as reranker,
        Server(port=0, truncate=True).running(reranker=reranker) as server,
    ):
        for count in sizes(device, 1, 31, 203):
            documents = texts(count)
            library, [best, *_] = timed(partial(reranker.rank, QUERY, documents))
            yield row("Rerank with MiniLM-L6, paragraphs", count, library)
            taken, (_, reply) = timed(partial(ask, server.port, "/v1/rerank", {"query": QUERY, "documents": documents}))
            assert abs(reply["results"][0]["relevance_score"] - best.score) < 0.01
            yield row("rerank through HTTP", count, taken, library)


def generate(device, folder):
    def prompt(length):
        """One that the cache has not seen."""
        return "".join(rng.choice(list("abcdefghij "), length))

    def schema(count):
        """One that has not been compiled, and whose shortest answer is longer than the reply."""
        properties = {f"{prompt(9)} {number}": {"type": "string", "minLength": 200} for number in range(count)}
        return {"type": "object", "properties": properties, "required": list(properties)}

    def through_python(prompt, **options):
        assert llm.generate(prompt, max_tokens=TOKENS, **options).wait().completion_tokens == TOKENS

    def through_http(path, **body):
        _, reply = ask(server.port, path, body | {"max_tokens": TOKENS, "temperature": 0})
        assert reply["usage"]["completion_tokens"] == TOKENS

    def after_a_prompt(length):
        size = len(llm.tokenizer.encode(prompt(length)))
        library, _ = timed(lambda: through_python(prompt(length)))
        yield row(f"Generate {TOKENS} tokens with {name}, after a prompt", size, library)
        taken, _ = timed(lambda: through_http("/v1/completions", prompt=prompt(length)))
        yield row("generate through HTTP", size, taken, library)
        taken, (_, *ids) = timed_in_c(c, "generate", TOKENS, last=partial(prompt, length))
        assert len(ids) == TOKENS
        yield row("generate through C", size, taken, library)
        run = partial(command, device, "generate", model, "-", "-n", TOKENS, text=prompt(length))
        taken, reply = run()
        assert reply["completion_tokens"] == TOKENS
        yield row("`gpucore generate`", size, taken)
        if length == 3:
            yield row("generate with empty caches", size, run(**empty_caches(folder))[0])

    def under_a_schema(count):
        def as_format():
            return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema(count)}}

        library, _ = timed(lambda: through_python("a", json_schema=schema(count)))
        yield row("The same under a new schema, properties", count, library)
        messages = [{"role": "user", "content": "a"}]
        taken, _ = timed(lambda: through_http("/v1/chat/completions", messages=messages, response_format=as_format()))
        yield row("a schema through HTTP", count, taken, library)
        taken, (_, *ids) = timed_in_c(c, "constrain", TOKENS, last=lambda: json.dumps(schema(count)))
        assert len(ids) == TOKENS
        yield row("a schema through C", count, taken, library)

    rng, name = np.random.default_rng(0), "smollm-135m" if device.info.kind == "cpu" else "llama-1b"
    model = write_random(folder / "model.gguf", name, "Q5_K_M")
    with LLM.load(model, device) as llm, Server(port=0).running(llm) as server, CProgram(device) as c:
        c("llm", model)
        for length in sizes(device, 3, 211, 701):
            yield from after_a_prompt(length)
        for count in sizes(device, 1, 13, 13):
            yield from under_a_schema(count)


def sharded(device, folder):
    import ray

    from gpucore import cluster

    cluster.connect("local", log_to_driver=False)
    try:
        for count in sizes(device, 23, 20_011, 300_007):
            vectors = make(device, "gaussian", count, WIDTH, 0).numpy()
            taken, index = once(partial(cluster.ShardedIndex, vectors, "cosine", device.backend, shards=2))
            yield row(f"Start two shards on Ray, rows of {WIDTH}", count, taken)
            with index:
                taken, (_, ids) = timed(partial(index.search, vectors[9]))
                assert ids[0] == 9
                yield row("search them", count, taken)
    finally:
        ray.shutdown()


PARTS = {part.__name__: part for part in (everyday_ops, kernel, search, collection, embed, rerank, generate, sharded)}


def rows(device, peers, parts=PARTS):
    for part in parts:
        with tempfile.TemporaryDirectory() as folder:
            yield from PARTS[part](device, Path(folder))


def print_table(found):
    """In Markdown, with a line for each job. One whose sizes are those of the line above leaves them out."""
    jobs = defaultdict(dict)
    for each in found:
        job, _, size = each.job.rpartition(": ")
        jobs[job][size] = f"{float(f'{each.ours:.3g}'):,g}"
    above = []
    for job, times in jobs.items():
        label = "" if set(times) <= set(above) else " / ".join(above := list(times))
        print("|", " | ".join([job, label, *times.values(), *[""] * (3 - len(times))]), "|", flush=True)


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@device_option
def main(parts, device):
    print("| Job | Sizes | Tiny | Usual | Ten times that |\n|---|---|---|---|---|")
    for part in parts or PARTS:
        print_table(rows(gpucore.pick(device), False, [part]))


if __name__ == "__main__":
    main()

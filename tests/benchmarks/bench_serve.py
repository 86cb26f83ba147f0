"""The HTTP worker beside the library that it wraps. The clients are in other processes.

BENCH_SERVE lists the language models, such as "llama-1b Q4_K_M,llama-8b Q4_K_M".
"""

import base64
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from harness import Row, seconds

from gpucore.embedding import Embedder
from gpucore.llm import LLM
from gpucore.serve import Server
from support.encoder_models import MINILM, cosines, paragraphs, write_model
from support.gguf_models import write_random
from support.serving import ask, connect, events, send, stream

CLIENTS, PROCESSES = 32, 4
WAIT = 200  # ms: the rest of a piece, and then a short request's own work
PEER = "the library"


def rows(device, peers):
    on_cpu = device.info.kind == "cpu"
    models = os.environ.get("BENCH_SERVE", "smollm-135m Q8_0" if on_cpu else "llama-8b Q4_K_M,llama-1b Q4_K_M")
    with ProcessPoolExecutor(PROCESSES, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(int, range(PROCESSES)))
        for model in filter(None, models.split(",")):
            with tempfile.TemporaryDirectory() as folder:
                path = write_random(Path(folder, "model.gguf"), *model.split())
                with LLM.load(path, device) as llm, Server(port=0).running(llm) as server:
                    yield generation(model, llm, partial(from_clients, pool, server.port), 32 if on_cpu else 128)
                    yield from behind_a_long_prompt(model, llm, pool, server.port)
                    yield behind_a_batch(model, llm, pool, server.port)
        with tempfile.TemporaryDirectory() as folder:
            embedder = Embedder.load(write_model(Path(folder), **MINILM), device)
            with Server(port=0, truncate=True).running(embedder=embedder) as server:
                yield from embedding(embedder, pool, server.port, 256 if on_cpu else 16_384)
                yield behind_many_texts(pool, server.port)


def from_clients(pool, port, call, bodies):
    """`call(port, body)` for each body, with CLIENTS under way at a time."""
    size = -(-len(bodies) // PROCESSES)
    shares = [bodies[start : start + size] for start in range(0, len(bodies), size)]
    return [result for share in pool.map(partial(on_threads, partial(call, port)), shares) for result in share]


def on_threads(call, bodies):
    with ThreadPoolExecutor(CLIENTS // PROCESSES) as threads:
        return list(threads.map(call, bodies))


def generation(model, llm, clients, steps):
    def library():
        replies["library"] = [(each.text, each.completion_tokens) for each in llm.generate_batch(prompts, **options)]

    def served():
        replies["served"] = clients(stream, [{"prompt": prompt, **options} for prompt in prompts])

    prompts = np.random.default_rng(0).integers(5, llm.architecture.vocabulary, (CLIENTS, 8)).tolist()
    options, replies = {"max_tokens": steps, "temperature": 0, "ignore_eos": True}, {}
    ours, theirs = (CLIENTS * steps / taken for taken in seconds(served, library, rounds=2, pick=min))
    assert [count for _, count in replies["served"]] == [steps] * CLIENTS
    # Batches of other shapes round differently, and random weights then soon part ways.
    alike = [a[:2] == b[:2] for (a, _), (b, _) in zip(replies["served"], replies["library"], strict=True)]
    assert np.mean(alike) > 0.6, alike
    return Row(f"{model}: {CLIENTS} streaming clients", "tok/s", ours, None, PEER, theirs, 0.8)


def fresh_ids(llm, count):
    return np.random.default_rng().integers(5, llm.architecture.vocabulary, count).tolist()


def token_times(port, prompt, steps):
    """Seconds from sending a request to each chunk of its reply."""
    with connect(port) as connection:
        started = time.perf_counter()
        send(connection, "/v1/completions", {"prompt": prompt, "max_tokens": steps, "ignore_eos": True, "stream": True})
        return [time.perf_counter() - started for _ in events(connection.getresponse())]


def while_busy(long_work, probe):
    """What `probe` gives, each time that it is tried while the work is under way. It is tried a dozen times or more."""
    found = []
    with ThreadPoolExecutor(1) as thread:
        while len(found) < 12:
            busy = thread.submit(long_work)
            time.sleep(0.02)
            while not busy.done():
                found.append(probe())
                time.sleep(np.random.default_rng().uniform(0, 0.1))  # so that it meets every part of a piece
            busy.result()
    return found


def waits(job, seconds):
    return Row(f"{job}, 9 in 10", "ms", 1000 * statistics.quantiles(seconds, n=10)[-1], WAIT)


def behind_a_long_prompt(model, llm, pool, port):
    def long():
        assert pool.submit(token_times, port, fresh_ids(llm, 6000), 1).result()

    long()
    replies = while_busy(long, lambda: pool.submit(token_times, port, fresh_ids(llm, 12), 8).result())
    yield waits(f"{model}: first token behind a prompt of 6,000", [times[0] for times in replies])
    yield waits(
        f"{model}: a stream's longest stall meanwhile", [np.diff(times, prepend=times[0]).max() for times in replies]
    )


def behind_a_batch(model, llm, pool, port):
    def batch():
        assert len(llm.generate_batch(prompts, max_tokens=4)) == len(prompts)

    prompts = [fresh_ids(llm, 20) for _ in range(2000)]
    firsts = while_busy(batch, lambda: pool.submit(token_times, port, fresh_ids(llm, 12), 1).result()[0])
    return waits(f"{model}: first token behind 2,000 prompts", firsts)


def seconds_to_embed(port, texts):
    started = time.perf_counter()
    first_vector(port, texts)
    return time.perf_counter() - started


def behind_many_texts(pool, port):
    texts = [f"{index} {paragraphs()[index % len(paragraphs())]}" for index in range(2000)]
    times = while_busy(
        lambda: pool.submit(first_vector, port, texts).result(),
        lambda: pool.submit(seconds_to_embed, port, ["one short text"]).result(),
    )
    return waits("Embed one text behind 2,000, MiniLM-L6", times)


def first_vector(port, texts):
    status, reply = ask(port, "/v1/embeddings", {"input": texts, "encoding_format": "base64"})
    assert status == 200 and len(reply["data"]) == len(texts)
    return np.frombuffer(b"".join(base64.b64decode(row["embedding"]) for row in reply["data"][:1]), "<f4")


def one_by_one(port, texts, **fields):
    """A request for each text, over one connection, as OpenAI's clients send them. Gives the last vector."""
    with connect(port) as connection:
        for text in texts:
            send(connection, "/v1/embeddings", {"input": text, **fields})
            reply = json.load(connection.getresponse())
    return reply["data"][0]["embedding"]


def embedding(embedder, pool, port, count):
    def alone():
        found["alone"] = pool.submit(one_by_one, port, texts[:1] * 100).result()

    def together(size):
        requests = [texts[start : start + size] for start in range(0, min(count, 1024 * size), size)]
        found[size] = from_clients(pool, port, first_vector, requests)

    def kept_open():
        shares = [texts[start:1024:CLIENTS] for start in range(CLIENTS)]
        last = from_clients(pool, port, partial(one_by_one, encoding_format="base64"), shares)[-1]
        found["kept"] = np.frombuffer(base64.b64decode(last), "<f4")

    texts, found = [f"{index} {paragraphs()[index % len(paragraphs())]}" for index in range(count)], {}
    vectors = embedder.encode(texts)
    ours, theirs = seconds(alone, lambda: [embedder.encode(texts[0]) for _ in range(100)], rounds=2, pick=min)
    assert cosines(found["alone"], vectors[0]) > 0.9999
    yield Row("Embed one text through HTTP, MiniLM-L6", "ms", 10 * ours, None, PEER, 10 * theirs)
    some = texts[:1024]
    ours, theirs = seconds(kept_open, partial(embedder.encode, some), rounds=2, pick=min)
    assert cosines(found["kept"], vectors[len(some) - 1]) > 0.9999
    job = f"Embed through HTTP, {CLIENTS} open connections, 1 a request, MiniLM-L6"
    yield Row(job, "texts/s", len(some) / ours, None, PEER, len(some) / theirs)
    for size in (1, 128):
        some = texts[: 1024 * size]
        ours, theirs = seconds(partial(together, size), partial(embedder.encode, some), rounds=2, pick=min)
        assert cosines(found[size], vectors[: len(some) : size]).min() > 0.9999
        job = f"Embed through HTTP, {CLIENTS} clients, {size} a request, MiniLM-L6"
        yield Row(job, "texts/s", len(some) / ours, None, PEER, len(some) / theirs)

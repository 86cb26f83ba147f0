"""Decoding, prompts and batches on a GPU, on files with real shapes and random weights.

BENCH_LLM is a regular expression that picks rows by name, such as "llama-8b Q4_K_M: (decode|prompt 512)$".
Files go in /dev/shm if it has room, and each is deleted after its rows. With a CUDA build of `llama-bench` on PATH,
llama.cpp runs the single-sequence rows on the same files; otherwise its figures are those recorded on an H100.
"""

import os
import re
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import attrs
import numpy as np
from harness import Row, llama_bench, process

from gpucore.formats.gguf import GGUF
from gpucore.llm import LLM
from support.gguf_models import write_random

BANDWIDTH, FLOPS = 3030e9, 700e12  # an H100's; they only weigh one job's limit against another's
STEPS = 128
MAIN, SMALL = "llama-8b Q4_K_M", "llama-1b Q4_K_M"
TOP_P = {"temperature": 0.8, "top_p": 0.95}
SAMPLING = {"top-p": TOP_P, "every option": TOP_P | {"top_k": 40, "min_p": 0.05, "repetition_penalty": 1.1}}


@attrs.frozen
class Job:
    model: str
    kind: str  # "decode", "prompt", "memory" or "start"
    tokens: int = 0  # of a prompt, or in the cache before decoding
    sequences: int = 1
    sampled: str = ""  # a key of SAMPLING
    target: float | None = None
    llama_cpp: float | None = None  # as measured on an H100
    like: "Job | None" = None  # the target is then three quarters of that job's share of its limit

    @property
    def name(self):
        size = f" {self.tokens}" if self.kind == "prompt" else f" at depth {self.tokens}" * bool(self.tokens)
        batch = f" x{self.sequences}" * (self.sequences > 1)
        return f"{self.model}: {self.kind}{size}{batch}{self.sampled and ' with '}{self.sampled}"


DECODE = Job(MAIN, "decode", target=535, llama_cpp=266)
DEEP = Job(MAIN, "decode", 8192, target=420, llama_cpp=231)
PROMPT = Job(MAIN, "prompt", 512, target=22_000, llama_cpp=10_100)
DECODE_SMALL = Job(SMALL, "decode", target=2000, llama_cpp=898)
JOBS = [
    DECODE,
    Job(MAIN, "decode", sampled="top-p", like=DECODE),
    DEEP,
    Job(MAIN, "decode", 32_768, like=DEEP),
    PROMPT,
    Job(MAIN, "prompt", 4096, target=28_000, llama_cpp=10_300),
    Job(MAIN, "prompt", 7, like=PROMPT),
    Job(MAIN, "prompt", 1000, like=PROMPT),
    Job(MAIN, "decode", sequences=8, target=3000, llama_cpp=1894),
    Job(MAIN, "decode", sequences=32, target=6500, llama_cpp=3109),
    Job(MAIN, "memory"),
    Job(MAIN, "start", target=3),
    DECODE_SMALL,
    *(Job(SMALL, "decode", sampled=name, like=DECODE_SMALL) for name in SAMPLING),
    Job("smollm-135m Q8_0", "decode", target=2000, llama_cpp=973),
    Job("llama-8b Q8_0", "decode", target=335, llama_cpp=227),
    Job("llama-1b F16", "decode", target=1050, llama_cpp=723),
    *(Job(f"llama-8b {types}", "decode", like=DECODE) for types in ("Q5_K_M", "Q6_K", "IQ4_XS")),
    Job("qwen2.5-7b Q4_K_M", "decode", like=DECODE),
    Job("qwen3-4b Q4_K_M", "decode", like=DECODE),
    Job("gemma3-1b Q4_K_M", "decode", like=DECODE_SMALL),
]
OPENCL_JOBS = [Job(MAIN, "decode", target=200), Job(MAIN, "prompt", 512), Job(MAIN, "decode", sequences=8)]
LIMITS = {DECODE: 641, DEEP: 520, PROMPT: 50_000, DECODE_SMALL: 3788}  # as `limit` gives them, for runs without them

rng = np.random.default_rng(0)


def fresh_prompt(llm, tokens):
    return rng.integers(5, llm.architecture.vocabulary, tokens).tolist()


def check(llm, prompt, tokens):
    """What steps gave for the last token is what a pass over the whole text gives."""
    ids, last = prompt + [token.id for token in tokens[:-1]], tokens[-1]
    if len(ids) < 200:
        logits = llm.logits(ids)[-1]
        wanted = logits[last.id] - np.logaddexp.reduce(logits, dtype=float)
    else:
        wanted = dict(next(llm.generate(ids, max_tokens=1, logprobs=20)).alternatives)[last.id]
    assert abs(wanted - last.logprob) < 0.25, (wanted, last)
    assert len(tokens) < 8 or len({token.id for token in tokens}) > 2


def decode(llm, job):
    """Tokens a second, from when every sequence has its first."""
    options = SAMPLING.get(job.sampled, {})
    prompts, rates = [fresh_prompt(llm, job.tokens or 8) for _ in range(job.sequences)], []
    for steps in (8, STEPS, STEPS, STEPS):
        if job.tokens:  # another ending, so that the cache serves the rest
            prompts = [prompt[:-2] + fresh_prompt(llm, 2) for prompt in prompts]
        generations = [llm.generate(prompt, max_tokens=1 + steps, ignore_eos=True, **options) for prompt in prompts]
        for generation in generations:
            next(generation)
        before, start = sum(each.completion_tokens for each in generations), time.perf_counter()
        for tokens in zip(*generations, strict=True):
            assert all(token.text is not None for token in tokens)
        rates.append((job.sequences * (1 + steps) - before) / (time.perf_counter() - start))
    check(llm, prompts[-1], generations[-1].tokens)
    return statistics.median(rates[1:])


def prompt(llm, job):
    """Tokens a second, from the call to the first token."""
    rates = []
    for _ in range(5):
        ids, start = fresh_prompt(llm, job.tokens), time.perf_counter()
        next(llm.generate(ids, max_tokens=1))
        rates.append(job.tokens / (time.perf_counter() - start))
    check(llm, ids, list(llm.generate(ids, max_tokens=2, ignore_eos=True)))
    return statistics.median(rates[2:])


def start(path, device):
    """Seconds from the start of a process to its first token, with warm caches."""
    code = f"import os, gpucore.llm as m; next(m.LLM.load({str(path)!r}, {device.id!r}).generate('Hello')); os._exit(0)"
    times = []
    for _ in range(2):
        began = time.perf_counter()
        process(code)()
        times.append(time.perf_counter() - began)
    return min(times)


def limit(llm, path, job):
    """Tokens a second, were reading memory or multiplying all that took time."""
    tensors, model = dict(GGUF.open(path).tensors), llm.architecture
    if "output.weight" in tensors:
        del tensors["token_embd.weight"]
    seen = sum(min(job.tokens, model.window_of(layer) or job.tokens) for layer in range(model.layers))
    reading = (sum(t.nbytes for t in tensors.values()) + seen * model.kv_heads * model.head_size * 4) / BANDWIDTH
    if job.kind == "decode":
        return 1 / reading
    products = 2 * sum(np.prod(t.shape) for name, t in tensors.items() if name.startswith("blk."))
    return min(job.tokens / reading, FLOPS / products)


def side_by_side(path, jobs):
    """llama.cpp's rate for each job that has it as a peer and that llama-bench can run."""
    tests = {
        job: (job.tokens, 0, 0) if job.kind == "prompt" else (0, STEPS, job.tokens)
        for job in jobs
        if job.llama_cpp and job.sequences == 1
    }
    rates = {}
    for depth in {depth for _, _, depth in tests.values()}:
        prompts, steps = (",".join({str(test[i]) for test in tests.values() if test[2] == depth}) for i in (0, 1))
        rates |= llama_bench(path, "-p", prompts, "-n", steps, "-d", depth, "-r", 3)
    return {job: rates[test] for job, test in tests.items()}


def rows_of(path, jobs, device, measured, theirs):
    longest = max(job.tokens for job in jobs) + 2 * STEPS
    with LLM.load(path, device, context=longest if longest > 8192 else None) as llm:
        for job in jobs:
            if job.kind == "start":
                yield Row(f"{job.model}: process start to first token", "s", start(path, device), job.target)
                continue
            if job.kind == "memory":  # as the driver counts it, with its own context
                memory, allowed = device.memory(), 1.1 * path.stat().st_size + llm.plan.cache + 2**30
                yield Row(f"{job.model}: device memory", "GB", (memory.total - memory.free) / 1e9, allowed / 1e9)
                continue
            rate = measured[job] = (decode if job.kind == "decode" else prompt)(llm, job)
            target = job.target
            if job.like:
                near = measured.get(job.like, job.like.target)
                target = 0.95 * near if job.sampled else 0.75 * near / LIMITS[job.like] * limit(llm, path, job)
            peer = "llama.cpp" if job in theirs else "llama.cpp, recorded" * bool(job.llama_cpp)
            yield Row(job.name, "tok/s", rate, target, peer, theirs.get(job, job.llama_cpp))


def rows(device, peers):
    if device.info.kind == "cpu":
        return
    jobs = OPENCL_JOBS if device.backend == "opencl" else JOBS
    chosen, measured = [job for job in jobs if re.search(os.environ.get("BENCH_LLM", ""), job.name)], {}
    in_memory = Path("/dev/shm").is_dir() and shutil.disk_usage("/dev/shm").free > 10e9
    for model in dict.fromkeys(job.model for job in chosen):
        group = [job for job in chosen if job.model == model]
        with tempfile.TemporaryDirectory(dir="/dev/shm" if in_memory else None) as folder:
            path = write_random(Path(folder, "model.gguf"), *model.split())
            theirs = side_by_side(path, group) if peers and shutil.which("llama-bench") else {}
            yield from rows_of(path, group, device, measured, theirs)

"""Decoding, prompts and batches on a GPU, on files with real shapes and random weights.

BENCH_LLM is a regular expression that picks rows by name, such as "llama-8b Q4_K_M: (decode|prompt 512)$".
Files go in /dev/shm if it has room, and each is deleted after its rows. With a CUDA build of llama.cpp on PATH,
it runs on the same files; otherwise its figures are those recorded on an H100.
"""

import contextlib
import os
import re
import shutil
import statistics
import tempfile
import time
from pathlib import Path
from unittest import mock

import attrs
import numpy as np
from harness import Row, llama_batched_bench, llama_bench, process

from gpucore.formats.gguf import GGUF
from gpucore.llm import LLM
from gpucore.llm.speculation import Speculator
from gpucore.models.blocks import MixtureOfExperts
from gpucore.models.state import KVPages, SharedPages
from support.gguf_models import write_random
from support.shapes import SHAPES, write_shape

BANDWIDTH, FLOPS = 3030e9, 700e12  # an H100's; they only weigh one job's limit against another's
STEPS = 128
MAIN, SMALL = "llama-8b Q4_K_M", "llama-1b Q4_K_M"
TOP_P = {"temperature": 0.8, "top_p": 0.95}
SAMPLING = {"top-p": TOP_P, "every option": TOP_P | {"top_k": 40, "min_p": 0.05, "repetition_penalty": 1.1}}
# Any token may come in a string, so random weights stay within this until the steps run out.
SCHEMA = {"type": "object", "properties": {"a": {"type": "string", "minLength": 2000}}, "required": ["a"]}
OPTIONS = SAMPLING | {"a JSON schema": {"json_schema": SCHEMA, "ignore_eos": False}}


@attrs.frozen
class Job:
    model: str
    kind: str  # "decode", "prompt", "verify", "memory" or "start"
    tokens: int = 0  # of a prompt, or in the cache before decoding
    sequences: int = 1
    sampled: str = ""  # a key of OPTIONS
    target: float | None = None
    llama_cpp: float | None = None  # as measured on an H100
    like: "Job | None" = None  # the target is then three quarters of that job's share of its limit
    cache_dtype: str = "float16"

    @property
    def name(self):
        size = f" {self.tokens}" if self.kind == "prompt" else f" at depth {self.tokens}" * bool(self.tokens)
        batch = f" x{self.sequences}" * (self.sequences > 1)
        cache = f", {self.cache_dtype} cache" * (self.cache_dtype != "float16")
        return f"{self.model}: {self.kind}{size}{batch}{self.sampled and ' with '}{self.sampled}{cache}"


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
    Job(MAIN, "prompt", 32_000, target=26_000),
    Job(MAIN, "decode", sampled="a JSON schema", like=DECODE),
    Job(MAIN, "verify", 4096, target=1.25),
    Job(MAIN, "decode", sequences=2, target=2 / 1.9e-3),
    Job(MAIN, "decode", sequences=4, target=4 / 2.0e-3),
    Job(MAIN, "decode", sequences=17, target=17 / 2.6e-3),
    Job(MAIN, "decode", sequences=8, target=8 / 2.1e-3, llama_cpp=1894),
    Job(MAIN, "decode", sequences=32, target=6500, llama_cpp=3109),
    Job(MAIN, "decode", sequences=256, target=30_000),
    Job(MAIN, "memory"),
    Job(MAIN, "decode", 32_768, target=380, cache_dtype="int8"),
    Job(MAIN, "prompt", 32_000, cache_dtype="int8"),
    Job(MAIN, "start", target=3),
    DECODE_SMALL,
    *(Job(SMALL, "decode", sampled=name, like=DECODE_SMALL) for name in OPTIONS),
    Job("smollm-135m Q8_0", "decode", target=2000, llama_cpp=973),
    Job("llama-8b Q8_0", "decode", target=335, llama_cpp=227),
    Job("llama-1b F16", "decode", target=1050, llama_cpp=723),
    *(Job(f"llama-8b {types}", "decode", like=DECODE) for types in ("Q5_K_M", "Q6_K", "IQ4_XS", "IQ3_M", "IQ2_XXS")),
    Job("qwen2.5-7b Q4_K_M", "decode", like=DECODE),
    Job("qwen3-4b Q4_K_M", "decode", like=DECODE),
    Job("gemma3-1b Q4_K_M", "decode", like=DECODE_SMALL),
]
# For decoding, a prompt of 4,096 and 32 sequences: the target and llama.cpp's figure.
CURRENT = {
    "qwen3.5-35b-a3b Q4_K_M": [(800, 250), (45_000, 11_700), (3800, 1465)],
    "qwen3.5-27b Q4_K_M": [(165, 80.7), (8000, 2960), (2400, 875)],
    "qwen3.5-9b Q4_K_M": [(490, 229), (26_000, 9120), (7000, 2285)],
    "gemma4-26b-a4b Q4_K_M": [(720, 247), (36_000, 12_200), (4200, 1594)],
    "gpt-oss-20b MXFP4": [(800, 317), (45_000, 14_500), (5500, 1783)],
    "qwen3-30b-a3b Q4_K_M": [(850, 297), (45_000, 14_300), (4200, 1713)],
}
for model, figures in CURRENT.items():
    for work, (target, theirs) in zip([("decode", 0, 1), ("prompt", 4096, 1), ("decode", 0, 32)], figures, strict=True):
        JOBS.append(Job(model, *work, target=target, llama_cpp=theirs))
HYBRID = Job("qwen3.5-9b Q4_K_M", "decode", target=490, llama_cpp=229)
EXPERTS = Job("qwen3.5-35b-a3b Q4_K_M", "decode", target=800, llama_cpp=250)
JOBS += [
    Job("qwen3.5-27b-mtp Q4_K_M", "verify", target=1.5),
    Job("qwen3.5-35b-a3b-mtp Q4_K_M", "verify", target=2.0),
    Job(HYBRID.model, "decode", 32_768, like=HYBRID),
    Job(EXPERTS.model, "decode", 32_768, like=EXPERTS),
    *(Job(model, "decode", like=HYBRID) for model in ("qwen3.5-9b Q8_0", "gemma4-31b Q4_K_M", "gemma4-e4b Q4_K_M")),
    *(Job(model, "decode", like=EXPERTS) for model in ("qwen3.5-35b-a3b Q8_0", "gpt-oss-120b MXFP4")),
    Job("lfm2-1.2b Q4_K_M", "decode", like=DECODE_SMALL),
]
OPENCL_JOBS = [Job(MAIN, "decode", target=320), Job(MAIN, "prompt", 512, target=3300), Job(MAIN, "decode", sequences=8)]
LIMITS = {DECODE: 641, DEEP: 520, PROMPT: 50_000, DECODE_SMALL: 3788, HYBRID: 589, EXPERTS: 1330}  # by `limit`

rng = np.random.default_rng(0)


@contextlib.contextmanager
def random_model(name):
    """Gives the path of a file for a name such as "llama-8b Q4_K_M"."""
    in_memory = Path("/dev/shm").is_dir() and shutil.disk_usage("/dev/shm").free > 70e9
    with tempfile.TemporaryDirectory(dir="/dev/shm" if in_memory else None) as folder:
        shape, types = name.split()
        yield (write_shape if shape in SHAPES else write_random)(Path(folder, "model.gguf"), shape, types)


def fresh_prompt(llm, tokens):
    return rng.integers(5, llm.architecture.vocabulary, tokens).tolist()


def check(llm, prompt, tokens):
    """What steps gave for the last token is what a pass over the whole text gives."""
    ids, last = prompt + [token.id for token in tokens[:-1]], tokens[-1]
    if len(ids) < 200:
        logits = llm.logits(ids)[-1]
        wanted = logits[last.id] - np.logaddexp.reduce(logits, dtype=float)
    else:
        wanted = next(llm.generate(ids, max_tokens=1, logit_bias={last.id: 100})).logprob
    # Random routers are full of near ties, and in a deep model one flip leads to more. Any other token is 4 lower.
    routed = isinstance(llm._engine.scheduler.runner.workspace.model.layers[-1].feed_forward, MixtureOfExperts)
    assert abs(wanted - last.logprob) < (2 if routed else 0.25), (wanted, last)
    assert len(tokens) < 8 or len({token.id for token in tokens}) > 2


def decode(llm, job, length=STEPS):
    """Tokens a second, from when every sequence has its first."""
    options = {"speculate": False, "ignore_eos": True} | OPTIONS.get(job.sampled, {})
    prompts, rates = [fresh_prompt(llm, job.tokens or 8) for _ in range(job.sequences)], []
    for steps in (8, length, length, length):
        if job.tokens:  # another ending, so that the cache serves the rest
            prompts = [prompt[:-2] + fresh_prompt(llm, 2) for prompt in prompts]
        generations = [llm.generate(prompt, max_tokens=1 + steps, **options) for prompt in prompts]
        for generation in generations:
            next(generation)
        before, start = sum(each.completion_tokens for each in generations), time.perf_counter()
        for tokens in zip(*generations, strict=True):
            assert all(token.text is not None for token in tokens)
        rates.append((job.sequences * (1 + steps) - before) / (time.perf_counter() - start))
    check(llm, prompts[-1], generations[-1].tokens)
    return statistics.median(rates[1:])


def verify(llm, job):
    """The time to draft three tokens and verify four, in plain steps. Drafts are wrong, so each round gives one."""

    def draft(speculator, batch):
        for sequence in batch:
            if speculator._pages.grow(sequence, len(sequence.ids) + 3):
                by_mtp = "mtp" in job.model and speculator._runner.propose([sequence], 3, mtp=True)[0]
                sequence.draft = by_mtp or fresh_prompt(llm, 3)
        return True

    plain = decode(llm, job)
    with mock.patch.object(Speculator, "draft", draft), mock.patch.object(Speculator, "expects", lambda *_: True):
        return plain / decode(llm, job)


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
    file, model = GGUF.open(path), llm._engine.scheduler.runner.workspace.model
    tensors, keys = dict(file.tensors), f"{llm.architecture.name}.expert_"
    tensors.pop("per_layer_token_embd.weight", None)
    if "output.weight" in tensors:
        del tensors["token_embd.weight"]
    routed = file.metadata.get(keys + "used_count", 1) / file.metadata.get(keys + "count", 1)
    nbytes = sum(tensor.nbytes * (routed if "_exps" in name else 1) for name, tensor in tensors.items())
    for state in model.states:
        state = model.states[state.layer] if isinstance(state, SharedPages) else state
        if isinstance(state, KVPages):
            nbytes += min(job.tokens, state.window or job.tokens) * state.kv_heads * state.head_size * 4
        else:
            nbytes += 2 * sum(state.nbytes(1))
    reading = nbytes / BANDWIDTH
    if job.kind == "decode":
        return 1 / reading
    products = 2 * sum(np.prod(t.shape) for name, t in tensors.items() if name.startswith("blk."))
    return min(job.tokens / reading, FLOPS / products)


def side_by_side(path, jobs):
    """llama.cpp's rate for each job that has it as a peer. Prompts take the better of two sizes of pass."""
    rates, jobs = {}, [job for job in jobs if job.llama_cpp]
    for depth in {job.tokens for job in jobs if job.kind == "decode" and job.sequences == 1} | {0}:
        alone = {job: (job.tokens, 0, 0) if job.kind == "prompt" else (0, STEPS, job.tokens) for job in jobs}
        tests = {job: test for job, test in alone.items() if job.sequences == 1 and test[2] == depth}
        if tests:
            prompts, steps = (",".join({str(test[i]) for test in tests.values()}) for i in (0, 1))
            measured = llama_bench(path, "-p", prompts, "-n", steps, "-d", depth, "-ub", "512,2048", "-r", 2)
            rates |= {job: measured[test] for job, test in tests.items()}
    if batches := {job.sequences: job for job in jobs if job.sequences > 1}:
        rates |= {batches[size]: rate for size, rate in llama_batched_bench(path, batches, STEPS // 2).items()}
    return rates


def rows_of(path, jobs, device, measured, theirs):
    longest = max(job.tokens for job in jobs) + 2 * STEPS
    most = max(job.sequences for job in jobs)
    limits = {"max_sequences": most, "cache_tokens": 2**17} if most > 64 else {}
    limits["cache_dtype"] = jobs[0].cache_dtype
    with LLM.load(path, device, context=longest if longest > 8192 else None, **limits) as llm:
        for job in jobs:
            if job.kind == "start":
                yield Row(f"{job.model}: process start to first token", "s", start(path, device), job.target)
                continue
            if job.kind == "memory":  # as the driver counts it, with its own context
                memory, allowed = device.memory(), 1.1 * path.stat().st_size + llm.plan.cache + 2**30
                yield Row(f"{job.model}: device memory", "GB", (memory.total - memory.free) / 1e9, allowed / 1e9)
                continue
            if job.kind == "verify":
                yield Row(f"{job.model}: verify 4 tokens at depth {job.tokens}", "steps", verify(llm, job), job.target)
                continue
            rate = measured[job] = (decode if job.kind == "decode" else prompt)(llm, job)
            target = job.target
            if job.like:
                near = measured.get(job.like, job.like.target)
                kept = 0.95 if job.sampled in SAMPLING else 0.9
                target = kept * near if job.sampled else 0.75 * near / LIMITS[job.like] * limit(llm, path, job)
            peer = "llama.cpp" if job in theirs else "llama.cpp, recorded" * bool(job.llama_cpp)
            yield Row(job.name, "tok/s", rate, target, peer, theirs.get(job, job.llama_cpp))


def rows(device, peers):
    if device.info.kind == "cpu":
        return
    jobs = OPENCL_JOBS if device.backend == "opencl" else JOBS
    chosen, measured = [job for job in jobs if re.search(os.environ.get("BENCH_LLM", ""), job.name)], {}
    for model in dict.fromkeys(job.model for job in chosen):
        group = [job for job in chosen if job.model == model]
        with random_model(model) as path:
            theirs = side_by_side(path, group) if peers and shutil.which("llama-bench") else {}
            for dtype in dict.fromkeys(job.cache_dtype for job in group):
                yield from rows_of(path, [job for job in group if job.cache_dtype == dtype], device, measured, theirs)

"""Models larger than the card, for which a budget stands in. The rest of each lies in the host's memory.

BENCH_OFFLOAD is a regular expression that picks models by name. Files and peers are as in bench_llm.
"""

import contextlib
import functools
import os
import re
import shutil
import threading
from typing import NamedTuple

from bench_llm import STEPS, Job, decode, fresh_prompt, prompt, random_model
from harness import Row, llama_bench

from gpucore.llm import LLM

GIB = 1 << 30


class Case(NamedTuple):
    budget: int
    decode: Job
    prompt: Job
    steps: int  # in each timed reply
    flags: tuple  # with which llama.cpp fits in as much


EXPERTS, DENSE = "qwen3.5-35b-a3b Q4_K_M", "qwen3.5-27b Q4_K_M"
CASES = [
    Case(
        8 * GIB,
        Job(EXPERTS, "decode", target=140, llama_cpp=69),
        Job(EXPERTS, "prompt", 4096, target=9000, llama_cpp=5850),
        STEPS,
        ("-ncmoe", 30, "-ub", 4096, "-b", 4096, "-lm", "none"),
    ),
    Case(
        11 * GIB,
        Job(DENSE, "decode", target=14, llama_cpp=9.0),
        Job(DENSE, "prompt", 2048, target=3500, llama_cpp=1250),
        STEPS // 8,
        ("-ngl", 40, "-ub", 2048),
    ),
]


@contextlib.contextmanager
def least_free(device):
    """Gives a list that ends with the least free memory that the driver reported meanwhile."""
    seen, ended = [device.memory().free], threading.Event()

    def watch():
        while not ended.wait(0.002):
            seen.append(min(seen[-1], device.call(device.raw_free_memory)))

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield seen
    finally:
        ended.set()
        watcher.join()


def side_by_side(path, case):
    steps = min(case.steps, STEPS // 4)
    rates = llama_bench(path, "-p", case.prompt.tokens, "-n", steps, "-r", 2, *case.flags)
    return {case.decode: rates[0, steps, 0], case.prompt: rates[case.prompt.tokens, 0, 0]}


def rows_of(path, case, device, theirs):
    """Watching the driver takes a core, so the timed runs come after it."""
    within = f"in {case.budget // GIB} GiB"
    device.release_cached()
    device.set_budget(case.budget)
    with contextlib.ExitStack() as stack:
        stack.callback(device.set_budget, None)
        with least_free(device) as free:
            llm = stack.enter_context(LLM.load(path, [device, "cpu"]))
            for tokens in 8, llm.context - 8:
                llm.generate(fresh_prompt(llm, tokens), max_tokens=4, ignore_eos=True).wait()
        peak = (free[0] - free[-1]) / GIB
        yield Row(f"{case.decode.model} {within}: the driver's peak, less its context", "GiB", peak, case.budget / GIB)
        for job, measure in (case.decode, functools.partial(decode, length=case.steps)), (case.prompt, prompt):
            peer = "llama.cpp" if theirs else "llama.cpp, recorded"
            yield Row(
                f"{job.name} {within}", "tok/s", measure(llm, job), job.target, peer, theirs.get(job, job.llama_cpp)
            )


def rows(device, peers):
    if device.backend != "cuda":
        return
    for case in CASES:
        if re.search(os.environ.get("BENCH_OFFLOAD", ""), case.decode.model):
            with random_model(case.decode.model) as path:
                theirs = side_by_side(path, case) if peers and shutil.which("llama-bench") else {}
                yield from rows_of(path, case, device, theirs)

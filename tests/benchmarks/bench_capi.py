"""Decoding through the C API, by turns with Python, on files with real shapes and random weights."""

import functools
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from harness import Row

from gpucore.capi.library import build
from gpucore.llm import LLM
from support.c_programs import compile_c
from support.gguf_models import write_random

STEPS, TURNS = 128, 5


@functools.cache
def _built():
    folder = tempfile.TemporaryDirectory()
    build(sdk := Path(folder.name))
    return compile_c(Path(__file__).with_name("timed_calls.c"), sdk, sdk / "timed_calls", "-O2"), folder


class CProgram(subprocess.Popen):
    """`timed_calls.c`, running. Call it with a command's words, for its seconds and its results."""

    def __init__(self, device):
        super().__init__([_built()[0], device.id], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def __call__(self, *words):
        print(*words, file=self.stdin, flush=True)
        seconds, *results = map(float, self.stdout.readline().split())
        return seconds, results


def rows(device, peers):
    for name in ["smollm-135m Q8_0"] if device.info.kind == "cpu" else ["llama-8b Q4_K_M", "llama-1b Q4_K_M"]:
        with tempfile.TemporaryDirectory() as folder:
            yield decode(device, name, write_random(Path(folder, "model.gguf"), *name.split()))


def decode(device, name, path):
    """Tokens a second, from the first on. Both must give the same tokens."""
    ours, theirs = [], []
    with CProgram(device) as c, LLM.load(path, device) as llm:
        c("llm", path)
        for turn in range(1 + TURNS):
            _, (seconds, *ids) = c("generate", 1 + STEPS, prompt := f"Turn {turn}")
            ours.append(STEPS / seconds)
            generation = llm.generate(prompt, max_tokens=1 + STEPS, ignore_eos=True, speculate=False)
            first, start = next(generation), time.perf_counter()
            rest = [token.id for token in generation]
            theirs.append(STEPS / (time.perf_counter() - start))
            assert ids == [first.id, *rest]
    c_rate, python_rate = statistics.median(ours[1:]), statistics.median(theirs[1:])
    return Row(f"{name}: decode through C", "tok/s", c_rate, peer="Python", theirs=python_rate, ratio_target=0.95)

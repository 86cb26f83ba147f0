"""A model split over the GPU and a second device, against the sum of its parts' times.

A part's time is its share of what the whole model takes on that device alone: by bytes for a step, and by layers for a
prompt. The GPU's budget stands in for a small card.
"""

import tempfile
from pathlib import Path

from bench_llm import MAIN, Job, decode, prompt
from harness import Row

import gpucore
from gpucore.formats.gguf import GGUF
from gpucore.llm import LLM
from support.gguf_models import write_random

DECODE, PROMPT = Job(MAIN, "decode"), Job(MAIN, "prompt", 512)
ON_THE_GPU = 0.75  # its budget, as a share of the file


def measure(path, devices):
    """The plan's parts, and the seconds of a token in each job."""
    with LLM.load(path, devices, context=1024) as llm:
        return llm.plan.parts, {DECODE: 1 / decode(llm, DECODE), PROMPT: 1 / prompt(llm, PROMPT)}


def share(tensors, layers, job):
    """The last part has the head, which a step reads whole. Of the embedding it reads only a row."""
    count = 1 + max(int(name.split(".")[1]) for name in tensors if name.startswith("blk."))
    if job is PROMPT:
        return len(layers) / count
    own = tuple(f"blk.{layer}." for layer in layers) + ("output",) * (layers.stop == count)
    read = {name: tensor.nbytes for name, tensor in tensors.items() if name.startswith(("blk.", "output"))}
    return sum(nbytes for name, nbytes in read.items() if name.startswith(own)) / sum(read.values())


def rows_of(path, device, others):
    tensors, whole = GGUF.open(path).tensors, {device.id: measure(path, device)[1]}
    for other in others:
        whole[other.id] = measure(path, other)[1]
        device.set_budget(int(ON_THE_GPU * path.stat().st_size))
        try:
            parts, split = measure(path, [device, other])
        finally:
            device.set_budget(None)
        where = " and ".join(f"{len(part.layers)} layers on {part.device}" for part in reversed(parts))
        assert len(parts) == 2, where
        for job, seconds in split.items():
            in_turn = sum(whole[part.device][job] * share(tensors, part.layers, job) for part in parts)
            yield Row(f"{job.name}, {where}", "tok/s", 1 / seconds, 1 / (1.1 * in_turn), "its parts", 1 / in_turn)


def rows(device, peers):
    if device.backend != "cuda":
        return
    with tempfile.TemporaryDirectory() as folder:
        path = write_random(Path(folder, "model.gguf"), *MAIN.split())
        yield from rows_of(path, device, [gpucore.pick("opencl"), gpucore.pick("cpu")])

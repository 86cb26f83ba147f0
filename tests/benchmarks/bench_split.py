"""A model split over the GPU and a second device, against the sum of its parts' times.

A part's time is its share of what the whole model takes on that device alone: by bytes for a step, and by layers for a
prompt. The GPU's budget stands in for a small card. A CPU has no part in a prompt, for which its weights are streamed.
"""

from bench_llm import MAIN, STEPS, Job, decode, prompt, random_model
from harness import Row

import gpucore
from gpucore.formats.gguf import GGUF
from gpucore.llm import LLM

DECODE, PROMPT = Job(MAIN, "decode"), Job(MAIN, "prompt", 512)
ON_THE_GPU = 0.75  # its budget, as a share of the file
ALLOWED = 1.1  # times the sum


def measure(path, devices, jobs):
    """The plan's parts, and the seconds of a token in each job."""
    with LLM.load(path, devices, context=1024, max_sequences=1) as llm:
        steps = STEPS // 8 if any(device.info.kind == "cpu" for device in llm.devices) else STEPS
        rates = {job: decode(llm, job, steps) if job is DECODE else prompt(llm, job) for job in jobs}
        return llm.plan.parts, {job: 1 / rate for job, rate in rates.items()}


def share(tensors, part, job):
    """Of the model's work, for a part that has no head. A step reads only a row of the embedding."""
    if job is PROMPT:
        return len(part.layers) / len({name.split(".")[1] for name in tensors if name.startswith("blk.")})
    own = tuple(f"blk.{layer}." + "ffn" * (part.holds != "layers") for layer in part.layers)
    read = {name: tensor.nbytes for name, tensor in tensors.items() if name.startswith(("blk.", "output"))}
    return sum(nbytes for name, nbytes in read.items() if name.startswith(own)) / sum(read.values())


def rows_of(path, device, others):
    tensors, (_, on_first) = GGUF.open(path).tensors, measure(path, device, [DECODE, PROMPT])
    for other in others:
        jobs = [DECODE] if other.info.kind == "cpu" else [DECODE, PROMPT]
        _, on_second = measure(path, other, jobs)
        device.set_budget(int(ON_THE_GPU * path.stat().st_size))
        try:
            parts, split = measure(path, [device, other], jobs)
        finally:
            device.set_budget(None)
        (part,) = (each for each in parts if each.device == other.id)
        for job, seconds in split.items():
            moved = share(tensors, part, job)
            in_turn = (1 - moved) * on_first[job] + moved * on_second[job]
            name = f"{job.name}, with {part}"
            yield Row(name, "tok/s", 1 / seconds, 1 / (ALLOWED * in_turn), "its parts", 1 / in_turn)


def rows(device, peers):
    if device.backend != "cuda":
        return
    with random_model(MAIN) as path:
        yield from rows_of(path, device, [gpucore.pick("opencl"), gpucore.pick("cpu")])

"""What loads must run, at every size of device."""

import gc
import re
import subprocess
import sys

import pytest

import gpucore
from gpucore.core.host import HostDevice
from gpucore.llm import LLM
from support.decoders import random_ids
from support.gguf_models import write_random

KIB, MIB = 1 << 10, 1 << 20
NARROW = {"types": "F32", "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}  # quick in NumPy


class SmallDevice(HostDevice):
    """It gives whole pages of memory, as a GPU's driver does, and has no more."""

    def __init__(self, kind, memory):
        super().__init__(gpucore.DeviceInfo(backend="small", name="", kind=kind, memory=memory, features=["host_view"]))
        self.left = memory

    def paged(self, nbytes):
        return nbytes if nbytes <= MIB or self.info.kind == "cpu" else -(-nbytes // (2 * MIB)) * 2 * MIB

    def raw_allocate(self, nbytes):
        if self.paged(nbytes) > self.left:
            raise MemoryError
        self.left -= self.paged(nbytes)
        return super().raw_allocate(nbytes)

    def raw_release(self, handle):
        self.left += self.paged(handle.size)

    def raw_free_memory(self):
        return self.left


def run_a_full_batch(llm):
    """Each shape twice, since the second run is recorded and keeps its scratch."""
    plan = llm.plan
    longest = min(2 * plan.pass_tokens, plan.context - 3)
    shapes = [(plan.max_sequences, 2), (plan.max_sequences // 2, min(33, longest)), (1, longest), (1, longest // 5)]
    for seed, (count, length) in enumerate(2 * shapes):
        prompts = [random_ids(length, 100 * seed + index) for index in range(count)]
        replies = llm.generate_batch(prompts, max_tokens=3, ignore_eos=True, temperature=1, top_p=0.9)
        assert [reply.completion_tokens for reply in replies] == [3] * count


@pytest.mark.parametrize("kind", ["cpu", "discrete"])
def test_a_model_loads_and_runs_from_some_size_on(tiny, kind):
    path, loaded = tiny(max_position_embeddings=8192, **NARROW), []
    for size in range(64 * KIB, 8 * MIB, 331 * KIB):
        try:
            llm = LLM.load(path, SmallDevice(kind, size))
        except gpucore.OutOfMemory as error:
            assert "no context would fit" in str(error) and not loaded
            continue
        with llm:
            run_a_full_batch(llm)
        loaded.append(llm.context)
    assert loaded[0] < 1024 and loaded[-1] == 8192


def test_a_model_runs_within_any_budget_that_it_loads_in(tiny, device):
    path = tiny(max_position_embeddings=2048)
    for size in (3, 4, 6, 9, 14, 30):
        gc.collect()
        device.set_budget(device.memory().used + int(size * MIB))
        with LLM.load(path, device) as llm:
            run_a_full_batch(llm)


@pytest.mark.parametrize("size", [7, 11, 19, 37])
def test_the_context_that_a_refusal_advises_loads(tiny, size):
    path, device = tiny(max_position_embeddings=1 << 17, **NARROW), SmallDevice("discrete", size * MIB)
    with pytest.raises(gpucore.OutOfMemory) as refusal:
        LLM.load(path, device, context=1 << 17)
    advised = int(re.search(r"a context of ([\d,]+) would fit", str(refusal.value))[1].replace(",", ""))
    with LLM.load(path, device, context=advised) as llm:
        run_a_full_batch(llm)


def test_a_second_model_leaves_the_first_its_scratch(tiny):
    path, device = tiny(max_position_embeddings=2048, **NARROW), SmallDevice("cpu", 6 * MIB)
    with LLM.load(path, device) as first:
        with LLM.load(path, device) as second:
            assert first.plan.total + second.plan.total < 6 * MIB
            for llm in (first, second, first):
                run_a_full_batch(llm)
        assert device.memory().promised == first.plan.scratch


@pytest.mark.slow
@pytest.mark.parametrize("model", ["llama-8b Q4_K_M", "gemma3-1b Q4_K_M"])
def test_a_card_that_the_model_nearly_fills_runs_a_full_batch(cuda, tmp_path, model):
    path, loaded = write_random(tmp_path / "model.gguf", *model.split()), []
    spares = [*range(500, 900, 50), *range(900, 2400, 300), 3000]
    for size in [*(path.stat().st_size + spare * MIB for spare in spares), *(n << 30 for n in (6, 8, 12, 16, 24))]:
        cuda.release_cached()
        ballast = cuda.call(cuda.raw_allocate, cuda.memory().free - size)  # as another program would hold it
        try:
            with LLM.load(path, cuda) as llm:
                loaded.append(llm.plan)
                run_a_full_batch(llm)
                print(f"{size // MIB} MiB: {llm.plan}; {cuda.memory().free // MIB} MiB left")
        except gpucore.OutOfMemory as error:
            assert "no context would fit" in str(error) and not loaded
        finally:
            cuda.call(cuda.raw_release, ballast)
    assert len(loaded) > 10 and loaded[0].context < loaded[-1].context


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces ulimit -v")
def test_the_plan_heeds_ulimit(tiny):
    program = f"""
import resource, psutil, gpucore
from gpucore.llm import LLM
path = {str(tiny(max_position_embeddings=1 << 22))!r}
LLM.load(path, "cpu").generate("hello there", max_tokens=2).wait()
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (1 << 30),) * 2)
try:
    LLM.load(path, "cpu", context=1 << 20)
except gpucore.OutOfMemory as error:
    advised = int(str(error).split(" would fit")[0].split()[-1].replace(",", ""))
llm = LLM.load(path, "cpu", context=advised)
print(advised, llm.generate("hello", max_tokens=2, ignore_eos=True).wait().finish_reason)
"""
    advised, reason = subprocess.check_output([sys.executable, "-P", "-c", program], text=True).split()
    assert 1 << 17 < int(advised) < 1 << 20 and reason == "length"

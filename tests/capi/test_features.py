"""`features.c` checks most things itself, and prints what must agree with the Python API."""

import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import gpucore
from gpucore.capi.library import HEADER
from gpucore.embedding import Embedder
from gpucore.llm import LLM
from support.c_programs import compile_c, pkg_config
from support.gguf_models import write_random

HERE = Path(__file__).parent
EXAMPLE = HERE.parents[1] / "docs/examples/c/chat.c"


@pytest.fixture(params=["cpu:0", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def place(request):
    return request.param


@pytest.fixture
def scenario(run, program, place):
    return lambda name, **variables: run(program("features"), name, DEVICE=place, **variables)


def ids(generation):
    return " ".join(str(token.id) for token in generation)


def test_devices_are_counted_described_checked_and_given_budgets(scenario):
    described = [f"{info.id} {info.kind} {info.name} {info.memory}" for info in gpucore.devices()]
    assert scenario("devices").splitlines() == described


@pytest.mark.parametrize("name", ["kernels", "search", "threads"])
def test_it_passes_its_own_checks_of(scenario, name):
    assert scenario(name) == ""


def test_embeddings_are_those_of_python(scenario, models, place):
    with Embedder.load(models["EMBEDDER"], place, max_tokens=20) as embedder:
        wanted = embedder.encode(["the first text", "größer"], prompt="query: ")
    assert np.array_equal(np.float32(scenario("embeddings").split()), wanted.ravel())


def test_a_model_takes_the_bytes_and_gives_the_replies_that_it_does_in_python(scenario, models, place):
    greedy = {"max_tokens": 12, "ignore_eos": True}
    sampled = {"temperature": 0.7, "top_k": 40, "top_p": 0.9, "min_p": 0.01, "seed": 5, "logit_bias": {300: 4}}
    penalties = {"repetition_penalty": 1.1, "presence_penalty": 0.5, "frequency_penalty": 0.25}
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hé"}]
    with LLM.load(models["LLM"], place, context=128, cache_tokens=256, max_sequences=2, cache_dtype="int8") as llm:
        wanted = [
            f"{llm.plan.weights} {llm.plan.cache} {llm.plan.total}",
            ids(llm.generate("Once upon", **greedy)),
            ids(llm.chat(messages, **greedy, **sampled, **penalties)),
        ]
    assert [line.strip() for line in scenario("generating").splitlines()] == wanted


def test_a_model_is_split_over_devices(run, program, tmp_path):
    model = write_random(tmp_path / "deep.gguf", "llama", "F32", num_hidden_layers=8)
    with LLM.load(model, "cpu", context=64, max_sequences=1) as llm:
        wanted = ids(llm.generate("Once upon", max_tokens=4, ignore_eos=True))
        budget = llm.plan.total - llm.plan.weights // 2
    mock = '[{"kind": "discrete", "memory": "1GiB", "features": ["host_view"]}]'
    found = run(program("features"), "splitting", LLM=model, DEVICE="mock", BUDGET=budget, GPUCORE_MOCK_DEVICES=mock)
    assert [line.strip() for line in found.splitlines()] == ["mock:0+cpu:0", wanted]


def test_ten_thousand_rounds_leak_nothing(scenario, tmp_path):
    """The least leak, of a block in every tenth round, would be 1,000 blocks or 32,000 bytes."""
    model = write_random(tmp_path / "shallow.gguf", "llama", "Q8_0", num_hidden_layers=1)
    before, after = np.int64(scenario("rounds", LLM=model, GPUCORE_CPU_THREADS=1).split()).reshape(2, 2)
    blocks, nbytes = after - before
    assert blocks < 500 and nbytes < 16_000


def test_every_function_refuses_a_handle_that_is_null_freed_or_of_another_kind(run, sdk, tmp_path):
    checks = []
    for result, name, rest in re.findall(
        r"^(int|void) (\w+)\(gpucore_\w+\* \w+(.*?)\);", HEADER.read_text(), re.M | re.S
    ):
        others = "".join(", (void*)space" if "*" in each else ", 1" for each in rest.split(",")[1:])
        stranger = ("device", "not a gpucore_device") if "buffer" in name and "allocate" not in name else None
        for handle, words in [("NULL", "NULL"), ("freed", "freed"), stranger or ("buffer", "not a gpucore_buffer")]:
            call = f"{name}((void*){handle}{others})"
            checks.append(f'FAILS({call}, INVALID_ARGUMENT, "{words}");' if result == "int" else f"{call};")
    assert len(checks) > 100
    (source := tmp_path / "handles.c").write_text(f"""
        #include "{HERE}/checks.h"
        int main(void) {{
            static uint64_t space[64];
            gpucore_device* device = the_device();
            gpucore_buffer *buffer, *freed;
            OK(gpucore_buffer_allocate(device, 8, &freed));
            gpucore_buffer_free(freed);
            OK(gpucore_buffer_allocate(device, 8, &buffer));
            {" ".join(checks)}
            printf("%lu", used(device));
        }}
    """)
    assert run(compile_c(source, sdk, tmp_path / "handles")) == "8"


@pytest.mark.skipif(not shutil.which("pkg-config"), reason="needs pkg-config")
def test_the_manual_s_program_chats(sdk, models, tmp_path):
    subprocess.run(
        ["cc", "-std=c99", "-Wall", "-Werror", EXAMPLE, *pkg_config(sdk), "-o", tmp_path / "chat"], check=True
    )
    done = subprocess.run([tmp_path / "chat", models["LLM"], "Name a river."], capture_output=True, check=True)
    with LLM.load(models["LLM"]) as llm:
        reply = llm.chat([{"role": "user", "content": "Name a river."}], max_tokens=64)
        assert done.stdout.decode() == "".join(token.text.partition("\0")[0] for token in reply) + "\n"
    assert EXAMPLE.read_text() in (HERE.parents[1] / "docs/c-api.md").read_text()


@pytest.mark.skipif(not shutil.which("rustc"), reason="needs rustc")
def test_a_rust_program_generates(run, sdk, models, tmp_path):
    subprocess.run(
        ["rustc", "--edition=2021", HERE / "generate.rs", "-L", sdk / "lib", "--out-dir", tmp_path], check=True
    )
    with LLM.load(models["LLM"], "cpu") as llm:
        wanted = "".join(token.text.partition("\0")[0] for token in llm.generate("Once upon", max_tokens=8))
    assert run(tmp_path / "generate", LD_LIBRARY_PATH=sdk / "lib") == wanted

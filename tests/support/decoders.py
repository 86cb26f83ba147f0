"""References for the decoder, and the real model that it is checked on."""

import functools
from unittest import mock

import numpy as np
import pytest

import gpucore
from gpucore.core.host import HostDevice
from gpucore.formats.files import Folder
from gpucore.llm import LLM
from gpucore.llm.plan import Part
from gpucore.models.checkpoint import Checkpoint
from support.gguf_models import ROPE_SCALINGS, TINY, read_vocabulary, write_transformers

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
VARIANTS = {family: (family, {}) for family in TINY}
VARIANTS |= {f"{rope} rope": ("llama", {"rope": rope}) for rope in ROPE_SCALINGS}
VARIANTS |= {
    "qwen2 with yarn": ("qwen2", {"rope": "yarn"}),
    "gemma3 scaled and capped": ("gemma3", {"rope": "linear", "final_logit_softcapping": 3.0}),
    "llama with biases": ("llama", {"attention_bias": True}),
}


@functools.cache
def plain_device(kind="cpu"):
    """A device with only a host view, so the NumPy definitions run. As a "discrete" one it is scheduled like a GPU."""
    info = gpucore.DeviceInfo(backend="plain", name="NumPy", kind=kind, memory="4GiB", features=["host_view"])
    return HostDevice(info)


def load_offloaded(path, device, **limits):
    """However much room the device has, all its feed-forward weights go to the host."""

    def place(model, limits, devices, sizes):
        layers = range(len(model.layers))
        return [Part(device, layers, layers, devices[1]) if devices[1:] else Part(device, layers)]  # a draft stays

    with mock.patch("gpucore.llm.loading.place", place):
        return LLM.load(path, [device, "cpu"], **limits)


def defined_logits(path, ids):
    with LLM.load(path, plain_device(), context=len(ids), max_sequences=32) as llm:
        return llm.logits(ids)


def log_softmax(logits):
    logits = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


def mean_kl(reference, logits):
    p, q = log_softmax(reference), log_softmax(logits)
    return (np.exp(p) * (p - q)).sum(-1).mean()


def allowed_kl(device, types):
    """The CPU backend multiplies quantised weights by int8 activations."""
    return 5e-3 if device.backend == "cpu" and types.upper() not in ("F32", "F16", "BF16") else 1e-4


def random_ids(count, seed=0):
    return np.random.default_rng(seed).integers(5, 512, count).tolist()


def ids_of(tokens):
    return [token.id for token in tokens]


def assert_its_own(llm, prompt, tokens):
    """Each token has the probability that the sequence gives it alone."""
    ids = prompt + ids_of(tokens)
    wanted = log_softmax(llm.logits(ids[:-1]))[np.arange(len(prompt), len(ids)) - 1, ids[len(prompt) :]]
    assert np.mean((wanted - [token.logprob for token in tokens]) ** 2) / 2 < allowed_kl(llm.device, "F16")


def smollm_folder():
    """The real model, from the hub. Skips the test without it."""
    try:
        names = "config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"
        return [Folder(SMOLLM).file(name) for name in names][0].parent  # noqa: RUF015
    except gpucore.FileFormat as error:
        pytest.skip(f"needs {SMOLLM}: {error}")


def write_smollm(path, types):
    model = pytest.importorskip("transformers").AutoModelForCausalLM.from_pretrained(folder := smollm_folder())
    return write_transformers(path, model, types, vocabulary=read_vocabulary(folder, "smollm"))


def read_config(path):
    """For fuzzing: declare the model in a folder, with this file beside its others in place of config.json."""
    path.with_name("config.json").write_bytes(path.read_bytes())
    return Checkpoint.of(Folder(path.parent), causal=True)


def use_model(path):
    """Load a file and generate from it, as a target for fuzzing."""
    with LLM.load(path, plain_device(), max_sequences=1) as llm:
        llm.generate("hi", max_tokens=2).wait()

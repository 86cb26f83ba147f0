"""From a checked file to a model on a device."""

from collections.abc import Callable, Iterator
from typing import TypeAlias

import attrs
import numpy as np

from gpucore import ops
from gpucore.core.device import Device
from gpucore.core.dtypes import Array
from gpucore.core.tensor import Tensor
from gpucore.formats.gguf import GGUF, GGUFTensor
from gpucore.llm.architecture import Architecture
from gpucore.llm.model import Layer, Model
from gpucore.ops import Norm, Projection, Weight

Progress: TypeAlias = Callable[[int, int], object]  # gets the bytes done, and the bytes in all


def device_bytes(tensor: GGUFTensor) -> int:
    """Vectors become float32, and a rare type has already been given its expanded `dtype`."""
    return tensor.dtype.nbytes(tensor.shape) if len(tensor.shape) == 2 else 4 * tensor.shape[0]


def load_model(file: GGUF, architecture: Architecture, device: Device, progress: Progress | None = None) -> Model:
    ropes = [
        attrs.evolve(rope, frequencies=device.asarray(rope.frequencies, np.float32, "rope frequencies"))
        for rope in architecture.ropes(file)
    ]
    weights = dict(_prepared(file, device, progress))

    def vector(values: Array, name: str) -> Tensor:
        tensor = device.empty(values.shape, name=name)
        tensor.write(values, wait=False)
        return tensor

    def norm(name: str, divisor: float = 1) -> Norm | None:
        tensor = file.tensors.get(f"{name}.weight")
        return Norm(vector(tensor.values() / divisor, name), epsilon=architecture.epsilon) if tensor else None

    def projection(block: str, *names: str, before: str = "", after: str = "", gate: str | None = None) -> Projection:
        matrices = tuple(weights[f"{block}{name}.weight"] for name in names)
        biases, bias = [file.tensors.get(f"{block}{name}.bias") for name in names], None
        if any(biases):
            parts = [b.values() if b else np.zeros(w.shape[0]) for b, w in zip(biases, matrices, strict=True)]
            bias = vector(np.concatenate(parts, dtype=np.float32), f"{block}{names[0]}.bias")
        return Projection(matrices, norm(block + before), bias, gate, gate is not None, norm(block + after))

    def layer(block: str, window: int) -> Layer:
        return Layer(
            qkv=projection(block, "attn_q", "attn_k", "attn_v", before="attn_norm"),
            q_norm=norm(block + "attn_q_norm"),
            k_norm=norm(block + "attn_k_norm"),
            rope=ropes[window > 0],
            window=window,
            output=projection(block, "attn_output", after="post_attention_norm"),
            gate_up=projection(block, "ffn_gate", "ffn_up", before="ffn_norm", gate=architecture.family.activation),
            down=projection(block, "ffn_down", after="post_ffw_norm"),
        )

    embeddings, cap = weights["token_embd.weight"], architecture.logit_cap
    return Model(
        architecture=architecture,
        embeddings=embeddings,
        layers=tuple(layer(f"blk.{index}.", architecture.window_of(index)) for index in range(architecture.layers)),
        head=Projection(
            (weights.get("output.weight", embeddings),),
            norm("output_norm", cap or 1),
            activation="tanh" if cap else None,
        ),
    )


def _prepared(file: GGUF, device: Device, progress: Progress | None) -> Iterator[tuple[str, Weight]]:
    """Every matrix. A backend may copy each into its own layout, so only one group at a time is held twice."""
    matrices = [tensor for tensor in file.tensors.values() if len(tensor.shape) == 2]
    done, total = 0, sum(map(device_bytes, matrices))
    for group in _groups(matrices):
        yield from zip((tensor.name for tensor in group), map(ops.prepare, _uploaded(group, device)), strict=True)
        done += sum(map(device_bytes, group))
        if progress:
            progress(done, total)


def _uploaded(group: list[GGUFTensor], device: Device) -> list[Tensor]:
    tensors = [device.empty(source.shape, source.dtype, source.name) for source in group]
    device.upload([(t.buffer, 0, t.nbytes, source.read) for t, source in zip(tensors, group, strict=True)])
    return tensors


def _groups(matrices: list[GGUFTensor]) -> Iterator[list[GGUFTensor]]:
    """Runs of matrices, largest first. Each run's second copy fits in the room that later ones will take."""
    matrices = sorted(matrices, key=device_bytes, reverse=True)
    limit, later, held = device_bytes(matrices[0]), sum(map(device_bytes, matrices)), 0
    group: list[GGUFTensor] = []
    for tensor in matrices:
        later -= device_bytes(tensor)
        if group and held + device_bytes(tensor) > min(limit, later):
            yield group
            group, held = [], 0
        group.append(tensor)
        held += device_bytes(tensor)
    yield group

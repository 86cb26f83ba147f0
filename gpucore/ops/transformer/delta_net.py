"""`delta_net`: the gated delta net of Qwen3.5, which is all that lies between its input and output products."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import attrs
import numpy as np

from gpucore.core import dtypes
from gpucore.core.dtypes import Array
from gpucore.core.errors import InvalidArgument, ShapeMismatch
from gpucore.core.tensor import Tensor
from gpucore.ops.dispatch.checking import Example
from gpucore.ops.dispatch.launching import in_groups, is_gpu, portable_kernel, row_group, sample
from gpucore.ops.dispatch.op import Op
from gpucore.ops.dispatch.operands import Spec, expect
from gpucore.ops.transformer.attention import Batch
from gpucore.ops.transformer.convolution import (
    EXAMPLE_SLOTS,
    Sequences,
    convolve,
    example_passes,
    expect_convolution,
    runs,
)
from gpucore.ops.transformer.epilogue import ACTIVATION_FUNCTIONS
from gpucore.ops.transformer.norm import Norm, expect_norm, rms_arguments
from gpucore.ops.transformer.slots import Slots

_L2_EPSILON = 1e-6  # fixed in transformers, whatever the model's other norms have
_LARGEST_KEY = 256  # for the portable kernels

_weigh, _recur, _norm_and_gate = (
    portable_kernel("transformer/delta_net.cu", name) for name in ("weigh", "recur", "norm_and_gate")
)


@attrs.frozen
class DeltaNet:
    """A layer's small tensors, all float32. A head's memory decays by `exp(rate * softplus(alpha + alpha_bias))`."""

    taps: Any  # [length, channels] of the convolution, the oldest first
    rate: Any  # [heads], negative
    alpha_bias: Any  # [heads]
    norm: Norm  # an RMS norm, of each head's result
    tiled: bool = False  # head h has the key head `h % key heads`, as in GGUF; or else neighbours share one


class DeltaHeads(NamedTuple):
    """The sizes of a delta net. Each key head has a query and a key, and serves one or more heads."""

    key_heads: int
    key_size: int
    heads: int
    value_size: int

    @classmethod
    def of(cls, net: DeltaNet, memory: Any) -> Self:
        """The sizes that follow from a layer's weights and the shape of its recurrent state."""
        _, heads, key_size, value_size = memory.shape
        return cls((net.taps.shape[1] - heads * value_size) // (2 * key_size), key_size, heads, value_size)

    @property
    def keys(self) -> int:
        """The width of a token's keys, over all heads."""
        return self.key_heads * self.key_size

    @property
    def values(self) -> int:
        """The width of a token's values, over all heads."""
        return self.heads * self.value_size

    @property
    def channels(self) -> int:
        """The queries, keys and values, which the convolution mixes."""
        return 2 * self.keys + self.values

    @property
    def inputs(self) -> int:
        """The channels, the output gates, and each head's beta and alpha."""
        return self.channels + self.values + 2 * self.heads

    def constants(self, net: DeltaNet) -> dict[str, int]:
        """For kernels that include delta_net.cuh."""
        sizes = {name.upper(): size for name, size in self._asdict().items()}
        return sizes | {"TILED": net.tiled, "TAPS": len(net.taps)}


def _definition(x: Array, net: DeltaNet, history: Array, memory: Array, batch: Batch, slots: Slots) -> Array:
    """Each token's result, float32 [tokens, heads * value size]. That of padding is zero.

    A row of x holds queries and keys for each key head, values and output gates for each head, then the heads' betas
    and alphas. The first three go through a causal convolution, whose last inputs are kept in `history`
    [slots, length - 1, channels], and SiLU. Queries and keys are then brought to unit length.

    Each head has a matrix S in `memory` [slots, heads, key size, value size]. For each token S decays, and then what it
    recalls for the key moves towards the value, by `sigmoid(beta)`. The result is what it recalls for the query, over
    the root of the key size, normed, and multiplied by SiLU of the gate. Padding leaves S alone.
    """
    sizes, silu = DeltaHeads.of(net, memory), ACTIVATION_FUNCTIONS["silu"]
    heads = np.arange(sizes.heads)
    key_head = heads % sizes.key_heads if net.tiled else heads // (sizes.heads // sizes.key_heads)
    out = np.zeros((len(x), sizes.values), np.float32)
    for run in runs(batch, slots, len(memory)):
        rows = np.where(run.real, x[run.tokens], 0)
        qkv, gate, beta, alpha = np.split(rows, np.cumsum([sizes.channels, sizes.values, sizes.heads]), axis=1)
        q, k, v = np.split(silu(run.convolve(qkv, net.taps, history)), [sizes.keys, 2 * sizes.keys], axis=1)
        q, k = (_unit(part.reshape(-1, sizes.key_heads, 1, sizes.key_size))[:, key_head] for part in (q, k))
        v = v.reshape(-1, sizes.heads, 1, sizes.value_size)
        decay = np.exp(net.rate * np.logaddexp(alpha + net.alpha_bias, 0))[..., None, None]
        strength = 1 / (1 + np.exp(-beta))[..., None, None]

        state, recalled = run.state(memory), np.zeros_like(v)
        for token in np.flatnonzero(run.real).tolist():
            state *= decay[token]
            state += k[token].swapaxes(1, 2) * (strength[token] * (v[token] - k[token] @ state))
            recalled[token] = q[token] @ state * sizes.key_size**-0.5
            if token in run.targets:
                memory[run.targets[token]] = state
        out[run.tokens] = net.norm.apply(recalled).reshape(gate.shape) * silu(gate)
    return out


def _unit(x: Array) -> Array:
    unit: Array = x / np.sqrt(np.sum(x * x, -1, keepdims=True) + np.float32(_L2_EPSILON))
    return unit


def _result(x: Tensor, net: DeltaNet, history: Tensor, memory: Tensor, batch: Batch, slots: Slots) -> Spec:
    if not isinstance(net, DeltaNet):
        raise InvalidArgument(f"net must be a DeltaNet(taps, ...), not {type(net).__name__}")
    tokens = len(expect("x", x, (None, None), dtypes.float32))
    channels = expect_convolution(tokens, net.taps, history, batch, slots)
    head_shape = expect("memory", memory, (len(history), None, None, None), dtypes.float32).shape[1:]
    sizes = DeltaHeads.of(net, memory) if all(head_shape) else None
    if not sizes or sizes.key_heads < 1 or sizes.channels != channels or sizes.heads % sizes.key_heads:
        raise ShapeMismatch(f"{channels} channels are not the queries, keys and values for memory {list(memory.shape)}")
    expect("x", x, (tokens, sizes.inputs))
    expect("net.rate", net.rate, (sizes.heads,), dtypes.float32)
    expect("net.alpha_bias", net.alpha_bias, (sizes.heads,), dtypes.float32)
    expect_norm("net.norm", net.norm, sizes.value_size)
    if not net.norm.is_rms:
        raise InvalidArgument("net.norm must be an RMS norm, with no bias")
    return Spec((tokens, sizes.values), dtypes.float32)


def example(
    rng: "np.random.Generator", sizes: DeltaHeads, batch: Batch, slots: Slots, *, tiled: bool = False
) -> Example:
    """Its heads range from those that forget within a few tokens to those that hardly do."""
    rate = -np.geomspace(0.01, 2, sizes.heads, dtype=np.float32)
    taps, alpha_bias = sample(rng, (4, sizes.channels)), sample(rng, (sizes.heads,))
    net = DeltaNet(taps, rate, alpha_bias, Norm.sample(rng, sizes.value_size), tiled)
    history = sample(rng, (EXAMPLE_SLOTS, 3, sizes.channels))
    memory = sample(rng, (EXAMPLE_SLOTS, sizes.heads, sizes.key_size, sizes.value_size))
    return Example(sample(rng, (len(batch.positions), sizes.inputs)), net, history, memory, batch, slots)


def _examples(rng: "np.random.Generator") -> Iterator[Example]:
    for batch, slots in example_passes():
        yield example(rng, DeltaHeads(2, 128, 4, 128), batch, slots, tiled=True)
        yield example(rng, DeltaHeads(2, 12, 6, 21), batch, slots)


delta_net = Op("delta_net", _definition, _result, examples=_examples)


@delta_net.portable(when=lambda call: call.memory.shape[2] <= _LARGEST_KEY, beats_numpy=lambda call: True)
def by_column(
    x: Tensor, net: DeltaNet, history: Tensor, memory: Tensor, batch: Batch, slots: Slots, out: Tensor
) -> None:
    device, tokens, sizes = x.device, len(x), DeltaHeads.of(net, memory)
    sequences = Sequences.of(batch, slots, len(memory))
    constants = sizes.constants(net) | {"IN_REGISTERS": is_gpu(device)}
    mixed = device.empty((tokens, sizes.channels), name="queries, keys and values")
    convolve(x, net.taps, None, history, sequences, mixed, gated=False)

    factors = device.empty((tokens, sizes.heads, 4), name="delta net factors")
    group = row_group(device, sizes.key_size)
    weigh, norm_and_gate = (
        in_groups(kernel.specialize(**constants), device, tokens * sizes.heads, group)
        for kernel in (_weigh, _norm_and_gate)
    )
    weigh(x, mixed, net.rate, net.alpha_bias, tokens, factors, group)
    columns = sequences.sequences, sizes.heads, -(-sizes.value_size // 32)
    _recur.specialize(**constants)(mixed, factors, memory, *sequences, out, grid=columns, block=32)
    norm_and_gate(x, *rms_arguments(net.norm), *sequences, out, group)

"""`short_conv`: LFM2's gated short convolution."""

from collections.abc import Iterator

import numpy as np

from gpucore.core import dtypes
from gpucore.core.dtypes import Array
from gpucore.core.tensor import Tensor
from gpucore.ops.dispatch.checking import Example
from gpucore.ops.dispatch.launching import sample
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
from gpucore.ops.transformer.slots import Slots


def _definition(x: Array, taps: Array, history: Array, batch: Batch, slots: Slots, bias: Array | None = None) -> Array:
    """`c * (convolution(b * u) + bias)`, float32 [tokens, channels], where a row of x holds b, c and u.

    The convolution is causal, and each channel has its own taps [length, channels], the oldest first. `history`
    [slots, length - 1, channels] holds a sequence's last inputs to it. Padding counts as a row of zeros with no target.
    """
    out = np.zeros((len(x), taps.shape[1]), np.float32)
    for run in runs(batch, slots, len(history)):
        b, c, u = np.split(np.where(run.real, x[run.tokens], 0), 3, axis=1)
        mixed = run.convolve(b * u, taps, history)
        out[run.tokens] = np.where(run.real, c * (mixed if bias is None else mixed + bias), 0)
    return out


def _result(x: Tensor, taps: Tensor, history: Tensor, batch: Batch, slots: Slots, bias: Tensor | None) -> Spec:
    tokens = len(expect("x", x, (None, None), dtypes.float32))
    channels = expect_convolution(tokens, taps, history, batch, slots)
    expect("x", x, (tokens, 3 * channels))
    if bias is not None:
        expect("bias", bias, (channels,), dtypes.float32)
    return Spec((tokens, channels), dtypes.float32)


def _examples(rng: "np.random.Generator") -> Iterator[Example]:
    for batch, slots in example_passes():
        for channels, bias in (320, None), (37, sample(rng, (37,))):
            x, history = sample(rng, (len(batch.positions), 3 * channels)), sample(rng, (EXAMPLE_SLOTS, 2, channels))
            yield Example(x, sample(rng, (3, channels)), history, batch, slots, bias)


short_conv = Op("short_conv", _definition, _result, examples=_examples)


@short_conv.portable(beats_numpy=lambda call: True)
def by_channel(
    x: Tensor, taps: Tensor, history: Tensor, batch: Batch, slots: Slots, bias: Tensor | None, out: Tensor
) -> None:
    convolve(x, taps, bias, history, Sequences.of(batch, slots, len(history)), out, gated=True)

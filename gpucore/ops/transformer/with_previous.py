"""`with_previous`: each token's row beside a row of the token before it, as multi-token prediction takes them."""

from collections.abc import Iterator

import numpy as np

from gpucore.core import dtypes
from gpucore.core.dtypes import Array
from gpucore.core.tensor import Tensor
from gpucore.ops.dispatch.checking import Example
from gpucore.ops.dispatch.launching import across, portable_kernel, sample
from gpucore.ops.dispatch.op import Op
from gpucore.ops.dispatch.operands import Spec, expect
from gpucore.ops.transformer.attention import Batch
from gpucore.ops.transformer.convolution import EXAMPLE_SLOTS, Sequences, example_passes, expect_slots, runs
from gpucore.ops.transformer.slots import Slots

_kernel = portable_kernel("transformer/with_previous.cu")


def _definition(x: Array, carried: Array, state: Array, batch: Batch, slots: Slots) -> Array:
    """float32 [tokens, 2 * width]: a token's row of x, and then the row of `carried` that the token before it had.

    `state` [slots, width] holds a sequence's last such row. A token in no sequence gets zeros for it.
    """
    previous = np.zeros_like(carried)
    for run in runs(batch, slots, len(state)):
        previous[run.tokens] = np.vstack([run.state(state), carried[run.tokens]])[:-1]
        for token, slot in run.targets.items():
            state[slot] = carried[run.tokens][token]
    return np.hstack([x, previous])


def _result(x: Tensor, carried: Tensor, state: Tensor, batch: Batch, slots: Slots) -> Spec:
    tokens, width = expect("x", x, (None, None), dtypes.float32).shape
    expect("carried", carried, x.shape, dtypes.float32)
    expect("state", state, (None, width), dtypes.float32)
    expect_slots(tokens, batch, slots)
    return Spec((tokens, 2 * width), dtypes.float32)


def _examples(rng: "np.random.Generator") -> Iterator[Example]:
    for batch, slots in example_passes():
        x, carried = (sample(rng, (len(batch.positions), 70)) for _ in range(2))
        yield Example(x, carried, sample(rng, (EXAMPLE_SLOTS, 70)), batch, slots)


with_previous = Op("with_previous", _definition, _result, examples=_examples)


@with_previous.portable()
def by_columns(x: Tensor, carried: Tensor, state: Tensor, batch: Batch, slots: Slots, out: Tensor) -> None:
    tokens, width = x.shape
    sequences = Sequences.of(batch, slots, len(state))
    across(_kernel, x.device, tokens, width)(x, carried, width, state, *sequences, out)

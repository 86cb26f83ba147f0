"""`move_bits` and `unpacking`: how one device undoes another's layout of a weight, knowing nothing of it."""

from collections.abc import Iterator
from typing import Any, Self

import attrs
import numpy as np

from gpucore.core import dtypes
from gpucore.core.device import Device
from gpucore.core.dtypes import Array
from gpucore.core.errors import InvalidArgument
from gpucore.core.tensor import Tensor
from gpucore.ops.dispatch.checking import Example
from gpucore.ops.dispatch.launching import block_size, portable_kernel
from gpucore.ops.dispatch.op import Op
from gpucore.ops.dispatch.operands import Spec, expect
from gpucore.ops.transformer.prepare import Weight

_kernel = portable_kernel("transformer/move_bits.cu")
_ROWS = 8  # of a thread, as in the kernel


@attrs.frozen
class BitMap:
    """Makes each byte of a row as a constant XOR some terms. A term is a byte of the source, rotated and masked.

    The tables describe one step. Each further step reads and writes so many bytes further on.
    """

    targets: Any  # int32 [bytes, 2]: each one's place, and its constant
    terms: Any  # int32 [most, bytes, 2]: a place in the source, and `rotation << 8 | mask`; no mask ends them
    steps: int
    source_step: int
    target_step: int

    @classmethod
    def of(cls, target_bits: Array, source_bits: Array, constants: Array) -> Self:
        """One step, in which each of `source_bits` flips the like of `target_bits` in the bytes `constants`."""
        (target, bit), (source, source_bit) = np.divmod(target_bits, 8), np.divmod(source_bits, 8)
        # The bits that go from one byte to another by the same rotation share a term.
        keys, shared = np.unique(target << 32 | source << 3 | (source_bit - bit) % 8, return_inverse=True)
        masks = np.bincount(shared, 1 << bit).astype(np.int64)
        target, source, rotation = keys >> 32, keys >> 3 & (1 << 29) - 1, keys & 7
        rank = np.arange(len(keys)) - np.searchsorted(target, target)
        terms = np.zeros((rank.max() + 1, len(constants), 2), np.int32)
        terms[rank, target] = np.stack([source, rotation << 8 | masks], axis=1)
        return cls(np.stack([np.arange(len(constants)), constants], axis=1).astype(np.int32), terms, 1, 0, 0)

    def on(self, device: Device) -> Self:
        """With its arrays as tensors there."""
        targets, terms = (device.asarray(table, name="bit map") for table in (self.targets, self.terms))
        return attrs.evolve(self, targets=targets, terms=terms)


def _definition(x: Array, bits: BitMap) -> Array:
    """For each row of x, uint8 [rows, bytes], the row that the map makes of it. Stray places give any bytes."""
    steps, (places, constants) = np.arange(bits.steps)[:, None], bits.targets.T
    values = np.tile(constants, (len(x), bits.steps, 1))
    for sources, fields in bits.terms.swapaxes(1, 2):
        doubled = x.take(sources + steps * bits.source_step, axis=1, mode="clip") * np.int32(257)
        values ^= doubled >> (fields >> 8 & 7) & fields & 255
    out = np.empty((len(x), bits.steps * len(places)), np.uint8)
    out[:, np.clip(places + steps * bits.target_step, 0, out.shape[1] - 1)] = values
    return out


def _result(x: Tensor, bits: BitMap) -> Spec:
    if not isinstance(bits, BitMap):
        raise InvalidArgument(f"bits must be a BitMap, as from ops.unpacking, not {type(bits).__name__}")
    count = len(expect("bits.targets", bits.targets, (None, 2), dtypes.int32))
    expect("bits.terms", bits.terms, (None, count, 2), dtypes.int32)
    return Spec((len(expect("x", x, (None, None), dtypes.uint8)), bits.steps * count), dtypes.uint8)


def _examples(rng: "np.random.Generator") -> Iterator[Example]:
    for rows, nbytes, steps in (11, 150, 3), (1, 5, 1):
        bits = BitMap.of(np.arange(8 * nbytes), rng.permutation(8 * nbytes), rng.integers(0, 256, nbytes))
        bits = attrs.evolve(bits, steps=steps, source_step=nbytes, target_step=nbytes)
        yield Example(rng.integers(0, 256, (rows, steps * nbytes), np.uint8), bits)


move_bits = Op("move_bits", _definition, _result, examples=_examples)


@move_bits.portable(beats_numpy=lambda call: True)
def by_byte(x: Tensor, bits: BitMap, out: Tensor) -> None:
    (rows, nbytes), tables = out.shape, (bits.targets, len(bits.targets), bits.terms, len(bits.terms))
    block = block_size(x.device, _kernel)
    grid = -(-nbytes // block), -(-rows // _ROWS)
    _kernel(x, *x.shape, *tables, bits.source_step, bits.target_step, out, nbytes, grid=grid, block=block)


def _unpacking(weight: Weight) -> Any:
    """The BitMap, of arrays, with which `move_bits` turns a weight's first part back into what `prepare` was given.

    The result may have further rows of padding.
    """


unpacking = Op("unpacking", _unpacking, lambda weight: None)

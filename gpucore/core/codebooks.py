"""The IQ1, IQ2 and IQ3 types, in which one index into a codebook stands for four or eight weights.

They are all one formula, `weight = unit * scale * (2 * factor + 1) * levels[sign][entries[index]]`, with a scale for
each block of 256 weights and a factor for each group. The entries belong to the format, so the gguf package gives them.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import attrs
import numpy as np

from gpucore.core import dtypes
from gpucore.core.dtypes import Array, DType
from gpucore.core.locking import postponing_forks

_WITH_PARITY = np.array([seven | seven.bit_count() % 2 << 7 for seven in range(128)], np.uint8)
_NIBBLES = np.array([0, 4, 8, 12], np.uint16)


class Indexed(NamedTuple):
    """The parts of some blocks, a row for each."""

    scale: Array  # float16 [blocks, 1]
    factors: Array  # [blocks, groups]
    indices: Array  # uint16 [blocks, 256 / width]
    signs: Array  # uint8 [blocks, 32]: a bit for each weight, lowest first


@attrs.frozen(cache_hash=True)
class Codebook:
    """How one of these types codes its weights."""

    dtype: DType
    width: int  # weights in an entry
    index_bits: int
    sign_bits: int  # stored for 32 weights: one for all, one for each eight, seven for each eight, or one each
    group: int
    factor_bits: int
    unit: float
    levels: tuple[tuple[int, ...], tuple[int, ...]] = attrs.field(repr=False)  # with a clear sign, and a set one
    _split: Callable[[Array], Indexed] = attrs.field(repr=False)

    @property
    def entries(self) -> Array:
        """uint8 [2 ** index_bits, width]: the place of each weight among the `levels`."""
        return _entries(self.dtype)

    @property
    def table(self) -> tuple[int, ...]:
        """The level of each of `codes`."""
        return tuple(level for levels in self.levels for level in (levels * 8)[:8])

    def split(self, blocks: Array) -> Indexed:
        """The parts of contiguous uint8 [blocks, bytes]."""
        return self._split(blocks)

    def codes(self, parts: Indexed) -> Array:
        """uint8 [blocks, 256]: each weight's place among the `levels`, plus 8 if its sign is set."""
        places = self.entries.take(parts.indices, axis=0).reshape(-1, self.dtype.block)
        return np.asarray(places | np.unpackbits(parts.signs, axis=1, bitorder="little") << 3)

    def set_scale(self, blocks: Array, scale: Array) -> None:
        """Overwrite that part of `blocks`."""
        bits, halves = scale.astype(np.float16).view(np.uint16), blocks.view(np.uint16)
        if self.dtype is dtypes.iq1_m:
            halves[:, -4:] = halves[:, -4:] & 0xFFF | bits >> _NIBBLES << 12
        else:
            halves[:, :1] = bits


def codebook_constants(*types: DType) -> dict[str, str]:
    """What a kernel needs to read these types through codebooks.cuh: nothing, unless one of them has a codebook."""
    return {} if CODEBOOKS.keys().isdisjoint(types) else {"CODEBOOKS": _as_c()}


@cache
def _as_c() -> str:
    words = []
    for book in list(CODEBOOKS.values())[1:]:  # the first two share their entries
        entries = book.entries
        if book.width == 8:
            four_bytes = entries[:, :4] | entries[:, 4:] << 4
        else:
            four_bytes = np.array(book.levels[0], np.uint8)[entries]
        words += four_bytes.view(np.uint32).ravel().tolist()
    return ",".join(map(str, words))


@cache
def _entries(dtype: DType) -> Array:
    with postponing_forks():
        import gguf

    kind = getattr(gguf.quants, dtype.name.upper())
    kind.init_grid()
    levels: Array = np.searchsorted(kind.grid_map, kind.grid)
    return levels.astype(np.uint8).reshape(kind.grid_shape)


def _fields(packed: Array, width: int, count: int) -> Array:
    """[blocks, n] to [blocks, n * count]: the lowest `count` fields of each number."""
    fields = np.stack([packed >> width * i & (1 << width) - 1 for i in range(count)], axis=2)
    return fields.reshape(len(packed), packed.shape[1] * count)


def _indices(low: Array, high: Array | None = None) -> Array:
    return low.astype(np.uint16) if high is None else low | high.astype(np.uint16) << 8


def _signs(sevens: Array) -> Array:
    """An even number of every eight is set, so the file leaves out the last."""
    return _WITH_PARITY.take(sevens)


def _iq1_s(blocks: Array) -> Indexed:
    scale, low, runs = np.split(blocks, [2, 34], axis=1)
    runs = runs.view(np.uint16)
    signs = (runs >> 15).astype(np.uint8).repeat(4, axis=1) * 255
    return Indexed(scale.view(np.float16), runs >> 12 & 7, _indices(low, _fields(runs, 3, 4)), signs)


def _iq1_m(blocks: Array) -> Indexed:
    low, nibbles, factors = np.split(blocks, [32, 48], axis=1)
    nibbles, factors = _fields(nibbles, 4, 2), factors.view(np.uint16)
    scale = np.bitwise_or.reduce(factors >> 12 << _NIBBLES, axis=1, keepdims=True)
    return Indexed(scale.view(np.float16), _fields(factors, 3, 4), _indices(low, nibbles & 7), (nibbles >> 3) * 255)


def _iq2_xxs(blocks: Array) -> Indexed:
    scale, words = np.split(blocks, [2], axis=1)
    low, runs = (words.view(np.uint32)[:, first::2].copy() for first in (0, 1))
    return Indexed(scale.view(np.float16), runs >> 28, _indices(low.view(np.uint8)), _signs(_fields(runs, 7, 4)))


def _iq2_xs(blocks: Array) -> Indexed:
    scale, eights, factors = np.split(blocks, [2, 66], axis=1)
    eights = eights.view(np.uint16)
    return Indexed(scale.view(np.float16), _fields(factors, 4, 2), eights & 511, _signs(eights >> 9))


def _iq2_s(blocks: Array) -> Indexed:
    scale, low, signs, high, factors = np.split(blocks, [2, 34, 66, 74], axis=1)
    return Indexed(scale.view(np.float16), _fields(factors, 4, 2), _indices(low, _fields(high, 2, 4)), signs)


def _iq3_xxs(blocks: Array) -> Indexed:
    scale, low, runs = np.split(blocks, [2, 66], axis=1)
    runs = runs.view(np.uint32)
    return Indexed(scale.view(np.float16), runs >> 28, _indices(low), _signs(_fields(runs, 7, 4)))


def _iq3_s(blocks: Array) -> Indexed:
    scale, low, high, signs, factors = np.split(blocks, [2, 66, 74, 106], axis=1)
    high = np.unpackbits(high, axis=1, bitorder="little")
    return Indexed(scale.view(np.float16), _fields(factors, 4, 2), _indices(low, high), signs)


def _mirrored(*levels: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return levels, tuple(-level for level in levels)


_IQ1 = (-7, 1, 9), (-9, -1, 7)  # -1, 0 and 1 in eighths. Here a sign says whether one eighth is added or taken away.
_IQ2 = _mirrored(8, 25, 43)
# In the order of codebooks.cuh.
CODEBOOKS = {
    book.dtype: book
    for book in [
        Codebook(dtypes.iq1_s, 8, 11, 1, 32, 3, 1 / 8, _IQ1, _iq1_s),
        Codebook(dtypes.iq1_m, 8, 11, 4, 16, 3, 1 / 8, _IQ1, _iq1_m),
        Codebook(dtypes.iq2_xxs, 8, 8, 28, 32, 4, 1 / 8, _IQ2, _iq2_xxs),
        Codebook(dtypes.iq2_xs, 8, 9, 28, 16, 4, 1 / 8, _IQ2, _iq2_xs),
        Codebook(dtypes.iq2_s, 8, 10, 32, 16, 4, 1 / 8, _IQ2, _iq2_s),
        Codebook(dtypes.iq3_xxs, 4, 8, 28, 32, 4, 1 / 4, _mirrored(4, 12, 20, 28, 36, 44, 52, 62), _iq3_xxs),
        Codebook(dtypes.iq3_s, 4, 9, 32, 32, 4, 1, _mirrored(1, 3, 5, 7, 9, 11, 13, 15), _iq3_s),
    ]
}

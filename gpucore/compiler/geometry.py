"""Turns `threads=`, `grid=` and `block=` into a launch that the device can run."""

import math
import operator
from numbers import Integral
from typing import TypeAlias

from gpucore.core.errors import InvalidArgument
from gpucore.core.toolchain import Geometry, Launcher

Extent: TypeAlias = int | tuple[int, ...] | None

_DEFAULT_BLOCKS = {1: (256, 1, 1), 2: (16, 16, 1), 3: (8, 8, 4)}


def plan(launcher: Launcher, threads: Extent, grid: Extent, block: Extent, shared: int) -> Geometry | tuple[()]:
    """The geometry, or nothing if there is no work."""
    if (threads is None) == (grid is None):
        raise InvalidArgument("give either threads= or grid=")
    work = threads if grid is None else grid
    size = _triple("threads" if grid is None else "grid", work)
    if block is None:
        shape = _DEFAULT_BLOCKS[len(work) if isinstance(work, tuple) else 1]
        while math.prod(shape) > launcher.max_threads:
            shape = (max(1, shape[0] // 2), max(1, shape[1] // 2), max(1, shape[2] // 2))
    else:
        shape = _triple("block", block)
    if not 0 < math.prod(shape) <= launcher.max_threads or any(map(operator.gt, shape, launcher.max_block)):
        raise InvalidArgument(
            f"block={block} is impossible: this kernel takes 1 to {launcher.max_threads} threads a block here, "
            f"and at most {launcher.max_block} by axis"
        )
    x, y, z = size if grid is not None else (-(-count // each) for count, each in zip(size, shape, strict=True))
    if any(map(operator.gt, (x, y, z), launcher.max_grid)):
        raise InvalidArgument(f"a grid of {(x, y, z)} blocks is over the limit of {launcher.max_grid}")
    if not isinstance(shared, Integral) or not 0 <= shared <= launcher.max_shared:
        raise InvalidArgument(f"shared={shared!r} is impossible: this kernel can have {launcher.max_shared} bytes here")
    return (x, y, z, *shape, int(shared)) if x and y and z else ()


def _triple(name: str, extent: Extent) -> tuple[int, int, int]:
    sizes = extent if isinstance(extent, tuple) else (extent,)
    if not 1 <= len(sizes) <= 3 or not all(isinstance(size, Integral) and size >= 0 for size in sizes):
        raise InvalidArgument(f"{name}= takes a count, or a tuple of up to three, not {extent!r}")
    x, y, z, *_ = *map(operator.index, sizes), 1, 1  # type: ignore[arg-type]
    return x, y, z

"""What the implementations share."""

import weakref
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from gpucore import Device, Tensor, dtypes
from gpucore.plugin import Array, lasting_buffer
from gpucore_cpu.native import thread_count

_WORTH_SHARING = 4096  # elements of light work that take about as long as handing them to another thread
_workspaces: dict[Hashable, weakref.WeakValueDictionary[int, Array]] = {}  # every live one, by purpose and size


def optional(tensor: Tensor | None, dtype: type = np.float32) -> Tensor | Array:
    """An argument that a task tests with `simd.present`."""
    return np.empty(0, dtype) if tensor is None else tensor


def workspace(device: Device, purpose: Hashable, count: int) -> Array:
    """float32 scratch that lasts through one Program. Those take turns, so all graphs share it, warm in the cache."""
    rooms = _workspaces.setdefault((id(device), purpose), weakref.WeakValueDictionary())
    room = rooms.get(max(rooms.copy(), default=0))
    if room is None or len(room) < count:
        nbytes, name = 4 << count.bit_length(), "workspace"
        buffer = lasting_buffer(device, nbytes, name)
        room = rooms[nbytes] = Tensor(buffer, (nbytes // 4,), dtypes.float32).view()
    return room


def in_threads(function: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
    """`map`, for NumPy calls that let go of the interpreter. The threads end with it, so a fork inherits none."""
    with ThreadPoolExecutor(thread_count()) as threads:
        return list(threads.map(function, items))


def rows_at_once(width: int) -> int:
    """The grain of a light task whose items are rows."""
    return _WORTH_SHARING // max(width, 1)


def ceil_div(count: Any, size: Any) -> Any:
    return (count + (size - 1)) // size

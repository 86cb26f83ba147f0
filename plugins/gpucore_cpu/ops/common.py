"""What the implementations share."""

from typing import Any

import numpy as np

from gpucore import Tensor
from gpucore.plugin import Array

_WORTH_SHARING = 4096  # elements of light work that take about as long as handing them to another thread


def optional(tensor: Tensor | None, dtype: type = np.float32) -> Array:
    """An argument that a task tests with `simd.present`."""
    return np.empty(0, dtype) if tensor is None else tensor.view()


def rows_at_once(width: int) -> int:
    """The grain of a light task whose items are rows."""
    return _WORTH_SHARING // max(width, 1)


def ceil_div(count: Any, size: Any) -> Any:
    return (count + (size - 1)) // size

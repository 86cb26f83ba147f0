"""A recording that spans devices."""

import collections
import contextlib
from typing import Any, Self

from gpucore.core.device import Device
from gpucore.core.graph import Graph


class PiecewiseGraph:
    """Graphs that run in turn, each on its own device.

    Within `with PiecewiseGraph(device) as graph:`, that device's work is recorded, up to the first `cut`.
    """

    def __init__(self, device: Device) -> None:
        self._first = device
        self._graphs: list[Graph] = []
        self._open = contextlib.ExitStack()

    @property
    def nbytes(self) -> int:
        """The most scratch that it keeps on one device."""
        kept = collections.Counter[object]()
        for graph in self._graphs:
            kept[graph.device] += graph.nbytes
        return max(kept.values())

    def cut(self, device: Device) -> None:
        """End the graph that is being recorded, and start one on `device`."""
        self._open.close()
        self._graphs.append(self._open.enter_context(device.record()))

    def replay(self) -> None:
        for graph in self._graphs:
            graph.replay()

    def __enter__(self) -> Self:
        self.cut(self._first)
        return self

    def __exit__(self, *failure: Any) -> None:
        self._open.__exit__(*failure)

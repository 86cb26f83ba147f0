"""A recording that spans devices."""

import collections
import contextlib
from typing import Any, Self

from gpucore.core.device import Device
from gpucore.core.graph import Graph
from gpucore.core.work import Step


class PiecewiseGraph:
    """Graphs that run in turn, and between them the steps that no graph can hold, such as a copy to another device.

    Within `with PiecewiseGraph(device) as graph:`, that device's work is recorded, up to the first `cut`.
    """

    def __init__(self, device: Device) -> None:
        self._first = device
        self._graphs: list[Graph] = []
        self._steps: list[Step] = []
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
        self._steps.append(self._graphs[-1].replay)

    def add_before(self, step: Step) -> None:
        """Have each replay call `step` before the graph that is being recorded."""
        self._steps.insert(-1, step)

    def replay(self) -> None:
        for step in self._steps:
            step()

    def __enter__(self) -> Self:
        self.cut(self._first)
        return self

    def __exit__(self, *failure: Any) -> None:
        self._open.__exit__(*failure)

"""Where each expert's panels lie, and `prefetch_experts`, which puts them on the threads' reading list."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from gpucore import Tensor, ops
from gpucore_cpu.native import Pointer, Program, jit, task
from gpucore_cpu.native.reading_list import READING_LIST, note_region, post_regions
from gpucore_cpu.ops.common import ceil_div
from gpucore_cpu.ops.layouts import PANELS, layout_of


class Stack(NamedTuple):
    """The experts' matrices, one below the other. A panel may have rows of two."""

    panels: Any
    panel_bytes: int
    panel_rows: int
    rows: int  # of each expert
    depth: int
    span: int  # the most panels that an expert has rows in

    @classmethod
    def of(cls, weight: ops.Weight, experts: int) -> Self:
        panels, width, rows = weight.parts[0], layout_of(weight).width, weight.shape[0] // experts
        return cls(panels, panels.shape[1], width, rows, weight.shape[1], ceil_div(rows, width) + bool(rows % width))


@jit
def first_panel(stack: Stack, expert: int) -> int:
    return expert * stack.rows // stack.panel_rows


def in_panels(call: ops.Call) -> bool:
    return all(weight.layout == PANELS for weight in call.experts.weights)


@ops.prefetch_experts.implement(backend="cpu", when=in_panels)
def while_idle(experts: ops.Experts, ids: Tensor) -> None:
    ids.device.submit(prefetching([Stack.of(weight, experts.count) for weight in experts.weights], ids))


def prefetching(stacks: Sequence[Stack], ids: Tensor) -> Program:
    """Lists these matrices of the first expert, then those of the second, and so on."""
    count = len(stacks)
    return Program(
        [_list_regions.bind(1, READING_LIST, stack, index, count, ids, ids.size) for index, stack in enumerate(stacks)]
    )


@task
def _list_regions(
    start: int, stop: int, reading: Pointer, stack: Stack, index: int, stacks: int, ids: Pointer, top_k: int
) -> None:
    for rank in range(top_k):
        panel = stack.panels + first_panel(stack, ids[rank]) * stack.panel_bytes
        note_region(reading, rank * stacks + index, panel, stack.span, stack.panel_bytes)
    if index == stacks - 1:
        post_regions(reading, top_k * stacks)

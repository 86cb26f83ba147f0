"""What can be told of a kernel from its tree alone."""

import io
import pickle
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from gpucore.plugin import intrinsics, tree
from gpucore_cpu.kernels.variants import Traits


class SharedLayout(NamedTuple):
    offsets: dict[tree.Variable, int]
    size: int  # of the static part, where the extern part starts


def nodes(kernel: tree.Function) -> Iterator[tree.Node]:
    """All of them, with the helpers'."""
    return (node for function in tree.functions(kernel) for node in tree.walk(*function.body))


def pickled(module: tree.Module) -> bytes:
    """The kernels by name, without the parser's notes on pointers."""
    pickler = pickle.Pickler(stream := io.BytesIO())
    pickler.dispatch_table = {
        tree.Pointer: lambda kind: (tree.Pointer, (kind.target, kind.space, kind.const, kind.volatile))
    }
    pickler.dump({kernel.name: kernel for kernel in module.kernels})
    return stream.getvalue()


def shared_layout(kernel: tree.Function) -> SharedLayout:
    offsets, size = {}, 0
    for variable in sorted(tree.variables("shared", kernel), key=lambda variable: not variable.type.size):
        offsets[variable] = size  # each on a cache line of its own
        size += tree.round_up(variable.type.size, 64)
    return SharedLayout(offsets, size)


class Survey:
    def __init__(self, kernel: tree.Function) -> None:
        everything = list(nodes(kernel))
        self.shared = shared_layout(kernel).offsets
        self.addressed, self.assigned = (_variables(everything, kind) for kind in (tree.AddressOf, tree.Assign))
        loops = (node for node in everything if isinstance(node, tree.Loop))
        self.assigned_in = {loop: _variables(tree.walk(loop), tree.Assign) for loop in loops}


def _variables(among: Iterable[tree.Node], kind: type[tree.AddressOf | tree.Assign]) -> set[tree.Variable]:
    """Those that the places of such nodes lie in."""
    roots = (tree.root_of(node.place) for node in among if isinstance(node, kind))
    return {root for root in roots if isinstance(root, tree.Variable)}


def traits(kernel: tree.Function, *, checked: bool) -> Traits:
    everything = list(nodes(kernel))
    names = {node.name for node in everything if isinstance(node, tree.Effect | tree.Intrinsic)}
    cooperates = "barrier" in names or bool(tree.variables("shared", kernel))
    return Traits(
        warps="lane" in names or not names.isdisjoint(intrinsics.WARP_EFFECTS),
        retries=any(isinstance(node, tree.Loop) and _swaps(node) for node in everything),
        rows="thread_y" in names,
        streams=not cooperates and not any(isinstance(node, tree.Loop) for node in everything),
        monitored=checked and cooperates,
        shared_bytes=shared_layout(kernel).size,
        max_threads=kernel.max_threads or 1024,
    )


def _swaps(loop: tree.Loop) -> bool:
    """Whether the loop's own statements swap atomically, as those that take a lock or retry an update do."""
    return any(
        isinstance(node, tree.Effect) and node.name in ("atomic_cas", "atomic_exchange") for node in _reached(loop)
    )


def _reached(statement: tree.Statement) -> Iterator[tree.Node]:
    for node in tree.walk(statement):
        yield node
        if isinstance(node, tree.Call):
            yield from nodes(node.function)

"""Keeps a block within the stack of the PoCL thread that runs it.

The private variables of all its threads lie there, and PoCL neither reports their size nor checks it: the process
would crash. A binary keeps little but the names of its kernels, so a limit travels as the name of an empty one.
"""

import attrs

from gpucore.plugin import tree
from gpucore_opencl.toolchain import LIMIT


def note_limits(module: tree.Module, stack: int, max_threads: int) -> tree.Module:
    sizes: dict[tree.Function, int] = {}  # of a thread's arrays and structs, once every call is inlined
    for function in tree.functions(*module.kernels):
        nodes = [*tree.walk(*function.body)]
        kinds = [node.variable.type for node in nodes if isinstance(node, tree.Declare)]
        called = sum(sizes[node.function] for node in nodes if isinstance(node, tree.Call))
        sizes[function] = called + sum(kind.size for kind in kinds if isinstance(kind, tree.Array | tree.Struct))
    room = stack * 7 // 8  # the rest is for scalars and for PoCL itself
    notes = [
        tree.Function(f"{kernel.name}{LIMIT}{max(room // sizes[kernel], 1)}", kernel.line, (), kernel=True)
        for kernel in module.kernels
        if sizes[kernel] * max_threads > room
    ]
    return attrs.evolve(module, kernels=(*module.kernels, *notes))

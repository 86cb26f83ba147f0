"""Keeps PoCL from sharing one thread's private array among a block.

Its cbs method takes a fixed address inside a private array or struct to be the same for every thread, if that address
is used on both sides of a barrier. So such variables are reached through a pointer that seems to vary by thread.
"""

from typing import Any

import attrs

from gpucore.plugin import tree


def hide_private_addresses(module: tree.Module) -> tree.Module:
    made: dict[tree.Function, tree.Function] = {}  # for each function that has a barrier, or calls one that does
    for function in tree.functions(*module.kernels):
        if any(_waits(statement, made) for statement in function.body):
            made[function] = _rewrite(function, made)
    return attrs.evolve(module, kernels=tuple(made.get(kernel, kernel) for kernel in module.kernels))


def _waits(statement: tree.Statement, made: dict[tree.Function, tree.Function]) -> bool:
    return any(
        (isinstance(node, tree.Effect) and node.name == "barrier")
        or (isinstance(node, tree.Call) and node.function in made)
        for node in tree.walk(statement)
    )


def _in_memory(function: tree.Function) -> set[tree.Expression]:
    """The arrays and structs that cannot be split into registers."""
    places = (
        node.place if isinstance(node, tree.AddressOf) else node
        for node in tree.walk(*function.body)
        if isinstance(node, tree.AddressOf)
        or (isinstance(node, tree.Element) and not isinstance(node.index, tree.Constant))
    )
    return {root for root in map(tree.root_of, places) if isinstance(root.type, tree.Array | tree.Struct)}


def _rewrite(function: tree.Function, made: dict[tree.Function, tree.Function]) -> tree.Function:
    in_memory, line = _in_memory(function), function.line
    zero = tree.Variable("zero", tree.UINT32, volatile=True)
    nowhere = tree.Binary(tree.UINT32, "&", zero, tree.Intrinsic(tree.UINT32, "thread_x", ()))
    hidden: dict[Any, tree.Expression] = {}

    def hide(variable: tree.Variable) -> list[tree.Statement]:
        kind = tree.Pointer(variable.type, "private")
        hidden[variable] = tree.Deref(variable.type, pointer := tree.Variable(variable.name, kind))
        return [tree.Declare(line, pointer, tree.Offset(kind, tree.AddressOf(kind, variable), nowhere))]

    def block(body: tree.Body) -> tree.Body:
        last = max((at for at, statement in enumerate(body) if _waits(statement, made)), default=-1)
        statements: list[tree.Statement] = []
        for at, statement in enumerate(body):
            statements.append(change(statement))
            declared = getattr(statement, "variable", None) or getattr(statement, "result", None)
            if declared and declared in in_memory and at < last:
                statements += hide(declared)
        return tuple(statements)

    def change(node: Any) -> Any:
        match node:
            case tree.Variable():
                return hidden.get(node, node)
            case tree.If():
                return tree.If(node.line, change(node.condition), block(node.then), block(node.otherwise))
            case tree.Loop():
                return attrs.evolve(
                    node, condition=change(node.condition), body=block(node.body), step=block(node.step)
                )
            case tree.Case():
                return attrs.evolve(node, body=block(node.body))
            case tree.Call():
                node = attrs.evolve(node, function=made.get(node.function, node.function))
        return tree.rebuild(node, change)

    first = [each for parameter in function.parameters if parameter in in_memory for each in hide(parameter)]
    body = (*first, *block(function.body))
    start = [tree.Declare(line, zero, tree.Constant(tree.UINT32, 0))] if hidden else []
    return attrs.evolve(function, body=(*start, *body))

"""Keeps PoCL from sharing one thread's private array among a block.

Its cbs method gives each thread a copy of a variable only if it sees a store to it that varies by thread, and direct
uses on both sides of a barrier. It also takes a fixed address inside one to be the same for every thread. So a variable
that lives in memory across a barrier gets such a store and use, and is reached through a pointer that seems to vary.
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
    """What may not fit in registers."""
    places = (
        node.place if isinstance(node, tree.AddressOf) else node
        for node in tree.walk(*function.body)
        if isinstance(node, tree.AddressOf)
        or (isinstance(node, tree.Element) and not isinstance(node.index, tree.Constant))
    )
    return set(map(tree.root_of, places))


def _first_byte(variable: tree.Variable) -> tree.Expression:
    address = tree.AddressOf(tree.Pointer(variable.type, "private"), variable)
    return tree.Deref(tree.UINT8, tree.Convert(tree.Pointer(tree.UINT8, "private", volatile=True), address))


def _rewrite(function: tree.Function, made: dict[tree.Function, tree.Function]) -> tree.Function:
    in_memory, line = _in_memory(function), function.line
    zero = tree.Variable("zero", tree.UINT32, volatile=True)
    nowhere = tree.Binary(tree.UINT32, "&", zero, tree.Intrinsic(tree.UINT32, "thread_x", ()))
    hidden: dict[Any, tree.Expression] = {}

    def hide(variable: tree.Variable) -> list[tree.Statement]:
        kind, byte = tree.Pointer(variable.type, "private"), _first_byte(variable)
        same = tree.Convert(tree.UINT8, tree.Binary(tree.UINT32, "+", tree.Convert(tree.UINT32, byte), nowhere))
        hidden[variable] = tree.Deref(variable.type, pointer := tree.Variable(variable.name, kind))
        moved = tree.Offset(kind, tree.AddressOf(kind, variable), nowhere)
        return [tree.Assign(line, byte, same), tree.Declare(line, pointer, moved)]

    def block(body: tree.Body, parameters: tuple[tree.Variable, ...] = ()) -> tree.Body:
        last = max((at for at, statement in enumerate(body) if _waits(statement, made)), default=-1)
        living = [parameter for parameter in parameters if parameter in in_memory]
        statements = [each for parameter in living for each in hide(parameter)]
        for at, statement in enumerate(body):
            statements.append(change(statement))
            if at == last:
                statements += [tree.Declare(line, tree.Variable("", tree.UINT8), _first_byte(each)) for each in living]
            declared = getattr(statement, "variable", None) or getattr(statement, "result", None)
            if declared and declared in in_memory and at < last:
                living.append(declared)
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

    body = block(function.body, function.parameters)
    start = [tree.Declare(line, zero, tree.Constant(tree.UINT32, 0))] if hidden else []
    return attrs.evolve(function, body=(*start, *body))

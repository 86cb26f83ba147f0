"""Puts the bodies of the smallest library functions where they are called.

Then `fminf` is an expression, `min(4, 8)` is a constant, and a barrier or an atomic has the user's own line.
"""

import itertools
from collections import Counter
from typing import Any

import attrs

from gpucore.compiler import tree
from gpucore.compiler.language import folding
from gpucore.compiler.language.conversions import NOTHING, Conversions
from gpucore.compiler.tree import Expression

_MAX_NODES = 60


def is_small(function: tree.Function) -> bool:
    nodes = list(itertools.islice(tree.walk(*function.body), _MAX_NODES + 1))
    if len(nodes) > _MAX_NODES or any(isinstance(node, tree.Return) for node in function.body[:-1]):
        return False
    if not all(
        isinstance(node, tree.Declare | tree.Assign | tree.Effect | tree.Call | tree.Return) for node in function.body
    ):
        return False
    changed = (tree.root_of(node.place) for node in nodes if isinstance(node, tree.Assign | tree.AddressOf))
    return not any(root in function.parameters for root in changed)


def inline(function: tree.Function, arguments: list[Expression], line: tree.Line, caller: Conversions) -> Expression:
    uses = Counter(tree.walk(*function.body))
    later = set(tree.walk(*function.body[1:]))  # by then, a statement may have changed what an argument reads
    copies: dict[tree.Variable, Expression] = {}
    for parameter, value in zip(function.parameters, arguments, strict=True):
        cheap = uses[parameter] <= 1 or isinstance(value, tree.Variable)
        lasting = folding.is_constant(value) or value in caller.unit.temporaries
        if parameter.type != value.type or not (lasting or (cheap and parameter not in later)):
            value = caller.hold(value, line)
        copies[parameter] = value

    def copy(node: Any) -> Any:
        if isinstance(node, tree.Variable):
            if node.space == "private" and node not in copies:
                copies[node] = caller.temporary(node.type)
            return copies.get(node, node)
        if isinstance(node, tree.Member):
            assert isinstance(node.base.type, tree.Struct)
            return caller.field(copy(node.base), node.base.type.fields.index(node.field), line)
        return _refold(tree.rebuild(node, copy))

    for statement in function.body:
        made = attrs.evolve(copy(statement), line=line)
        if isinstance(made, tree.Return):
            return made.value or NOTHING
        caller.out.append(made)
    return NOTHING


def _refold(node: Any) -> Any:
    match node:
        case tree.Convert(type=kind, operand=operand):
            return folding.convert(operand, kind)
        case tree.Unary(operator=operator, operand=operand):
            return folding.unary(operator, operand)
        case tree.Binary(operator=operator, left=left, right=right):
            return folding.binary(operator, left, right)
        case tree.Select(condition=condition, then=then, otherwise=otherwise):
            return folding.select(condition, then, otherwise)
        case tree.Intrinsic(type=kind, name=name, arguments=arguments):
            return folding.intrinsic(kind, name, arguments)
    return node

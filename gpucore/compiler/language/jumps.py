"""Turns `goto` into conditions and loops, which every emitter has.

A thread that jumps keeps the label's number in a variable. Until it reaches that label it skips every statement and
leaves every loop. So a label must stand in the block of its `goto`, or in one round that.
"""

from typing import Any

import attrs

from gpucore.compiler import tree
from gpucore.compiler.language import folding
from gpucore.compiler.language.tokens import Refusal, outside
from gpucore.compiler.tree import INT32, Body, Constant, Line, Statement


@attrs.frozen(eq=False)
class Goto:
    line: Line
    label: object


@attrs.frozen(eq=False)
class Label:
    line: Line
    label: object


def without_gotos(body: list[Any]) -> list[Statement]:
    labels = _all(Label, body)
    if not labels and not _targets(body):
        return body
    lowering = _Lowering()
    for node in labels:
        if node.label in lowering.numbers:
            raise Refusal(node.line, f"the label `{node.label}` is defined twice")
        lowering.number(node.label)
    made, escaping = lowering.block(tuple(body))
    for jump in escaping:
        if jump.label not in {each.label for each in labels}:
            raise Refusal(jump.line, f"there is no label `{jump.label}`")
        raise outside(jump.line, "a `goto` into a loop, a branch or another case")
    return [tree.Declare(body[0].line, lowering.jumping, Constant(INT32, 0)), *made]


def _all(kind: type, nodes: Any) -> list[Any]:
    return [node for node in tree.walk(*nodes) if isinstance(node, kind)]


def _targets(nodes: Any) -> set[object]:
    return {node.label for node in _all(Goto, nodes)}


class _Lowering:
    def __init__(self) -> None:
        self.jumping = tree.Variable("jumping", INT32)
        self.numbers: dict[object, int] = {None: 0}

    def number(self, label: object) -> Constant:
        return Constant(INT32, self.numbers.setdefault(label, len(self.numbers)))

    def _when(self, label: object, line: Line, *then: Statement) -> Statement:
        """Arrive at `label`, if that is where the thread is going."""
        arrived = tree.Assign(line, self.jumping, self.number(None))
        return tree.If(line, folding.binary("==", self.jumping, self.number(label)), (arrived, *then))

    def block(self, body: tuple[Any, ...]) -> tuple[list[Statement], list[Goto]]:
        """The statements, and the jumps that leave them."""
        backward = [
            node.label for at, node in enumerate(body) if isinstance(node, Label) and node.label in _targets(body[at:])
        ]
        if not backward:
            declared, made, escaping = self._in_turn(body, skipping=False)
            return [*declared, *made], escaping
        # It goes round again, skipping all before the label. That loop must not catch `break` or `continue`.
        line, relayed = body[0].line, dict[type, Any]()
        declared, made, escaping = self._in_turn(tuple(_relay(node, relayed, True) for node in body), skipping=True)
        done: tree.Expression = folding.TRUE
        for label in backward:
            done = folding.binary("&", done, folding.binary("!=", self.jumping, self.number(label)))
        loop = tree.Loop(line, folding.TRUE, (*made, tree.If(line, done, (tree.Break(line),))))
        after = [self._when(jump, line, jump) for jump in relayed.values()]
        return [*declared, loop, *after], [jump for jump in escaping if jump.label not in relayed.values()]

    def _in_turn(self, body: tuple[Any, ...], skipping: bool) -> tuple[list[Statement], list[Statement], list[Goto]]:
        declared, made, escaping = list[Statement](), list[Statement](), list[Goto]()
        going_on = folding.binary("==", self.jumping, self.number(None))
        for node in body:
            if isinstance(node, Label):
                made.append(self._when(node.label, node.line))
                continue
            statement, jumps = self._statement(node)
            if skipping:
                declarations, rest = folding.hoisted(statement)
                declared += declarations
                made += [tree.If(node.line, going_on, tuple(rest))] if rest else []
            else:
                made.append(statement)
            escaping += jumps
            skipping |= bool(jumps)
        here = {node.label for node in body if isinstance(node, Label)}
        return declared, made, [jump for jump in escaping if jump.label not in here]

    def _statement(self, node: Any) -> tuple[Statement, list[Goto]]:
        escaping: list[Goto] = []

        def inner(body: Body, leaves: bool) -> Body:
            made, jumps = self.block(body)
            escaping.extend(jumps)
            leave = tree.If(node.line, folding.binary("!=", self.jumping, self.number(None)), (tree.Break(node.line),))
            return (*made, leave) if jumps and leaves else tuple(made)

        match node:
            case Goto():
                return tree.Assign(node.line, self.jumping, self.number(node.label)), [node]
            case tree.If():
                node = attrs.evolve(node, then=inner(node.then, False), otherwise=inner(node.otherwise, False))
            case tree.Loop():
                node = attrs.evolve(node, body=inner(node.body, True))
            case tree.Switch():
                node = attrs.evolve(
                    node, cases=tuple(attrs.evolve(each, body=inner(each.body, True)) for each in node.cases)
                )
        return node, escaping


def _relay(node: Any, relayed: dict[type, Any], breaks: bool) -> Any:
    """`node` with a jump for each `break` and `continue` that leaves it, whose label is the first of its kind."""
    if isinstance(node, tree.Continue) or (isinstance(node, tree.Break) and breaks):
        return Goto(node.line, relayed.setdefault(type(node), node))
    if isinstance(node, tree.If | tree.Switch | tree.Case):
        return tree.rebuild(node, lambda child: _relay(child, relayed, breaks and not isinstance(node, tree.Switch)))
    return node

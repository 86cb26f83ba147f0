"""Makes all threads of a block pass every barrier together, whichever way each one branches.

That gives warps to a device that has none, and lets threads return before a barrier, as CUDA does. Each thread keeps a
number, `waiting`. While it is 0 the thread is active. A thread that would skip some code instead waits, with the number
of the place where it will go on, and does nothing until then but pass the barriers.
"""

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import attrs

from gpucore.compiler import tree
from gpucore.compiler.language import folding
from gpucore.compiler.passes.divergence import Synchronizing
from gpucore.compiler.tree import BOOL, INT32, Body, Constant, Expression, Function, Line, Statement, Variable

_ACTIVE, _RETURNED = 0, 1


class _Targets(NamedTuple):
    """What a thread waits for after each kind of jump; None where the jump is within the same stretch, and stays."""

    leave: int | None = None
    again: int | None = None


class Lockstep:
    """`helpers` are those of kernels/library/preludes/lockstep.cuh."""

    def __init__(self, helpers: Mapping[str, Function]) -> None:
        self.helpers, self.synchronizing = helpers, Synchronizing()
        self._made: dict[Function, Function] = {}

    def function(self, function: Function) -> Function:
        """A helper gains a first parameter, which says whether the thread is active."""
        if function not in self._made:
            self._made[function] = _Rewriter(self, function).function()
        return self._made[function]


class _Rewriter:
    def __init__(self, lockstep: Lockstep, function: Function) -> None:
        self._lockstep, self._original = lockstep, function
        self._places = itertools.count(_RETURNED + 1)
        self._waiting = Variable("waiting", INT32)
        self._active = self._is(_ACTIVE)
        self._result = None if function.result is tree.VOID else Variable("result", function.result)

    def function(self) -> Function:
        original, line = self._original, self._original.line
        called = Variable("active", BOOL)
        start = Constant(INT32, _ACTIVE) if original.kernel else folding.convert(folding.unary("!", called), INT32)
        body = [tree.Declare(line, self._waiting, start)]
        if self._result:
            body.append(tree.Declare(line, self._result, folding.zero(self._result.type)))
        parameters = original.parameters if original.kernel else (called, *original.parameters)
        statements = (*body, *self._body(original.body, _Targets()), tree.Return(line, self._result))
        return attrs.evolve(original, parameters=parameters, body=statements)

    def _is(self, place: int) -> Expression:
        return folding.binary("==", self._waiting, Constant(INT32, place))

    def _wait(self, place: int, line: Line) -> Statement:
        return tree.Assign(line, self._waiting, Constant(INT32, place))

    def _move(self, before: int, after: int, line: Line) -> Statement:
        return tree.If(line, self._is(before), (self._wait(after, line),))

    def _wait_unless(self, condition: Expression, place: int, line: Line) -> Statement:
        return tree.If(line, self._active, (tree.If(line, folding.unary("!", condition), (self._wait(place, line),)),))

    def _body(self, body: Body, targets: _Targets) -> list[Statement]:
        made: list[Statement] = []
        for together, group in itertools.groupby(body, self._lockstep.synchronizing):
            if together:
                made += [each for statement in group for each in self._together(statement, targets)]
            else:
                made += self._stretch([*group], targets)
        return made

    # Code with no barrier, which only active threads enter.

    def _stretch(self, statements: list[Statement], targets: _Targets) -> list[Statement]:
        line, declared, inside = statements[0].line, list[Statement](), list[Statement]()
        for node in statements:
            declarations, rest = folding.hoisted(node)
            declared += declarations
            inside += [each for statement in rest for each in self._jumps(statement, targets)]
        once = tree.Loop(line, folding.TRUE, (*inside, tree.Break(line)))  # which a jump can break out of
        jumps = any(isinstance(node, tree.Break) for node in tree.walk(*inside))
        return [*declared, tree.If(line, self._active, (once,) if jumps else tuple(inside))]

    def _jumps(self, node: Any, targets: _Targets) -> Any:
        """`node`, with each jump out of its stretch made a wait and a break."""
        if isinstance(node, tree.Return):
            kept = [tree.Assign(node.line, self._result, node.value)] if self._result and node.value else []
            return [*kept, self._wait(_RETURNED, node.line), tree.Break(node.line)]
        if isinstance(node, tree.Break | tree.Continue):
            place = targets.leave if isinstance(node, tree.Break) else targets.again
            return [node] if place is None else [self._wait(place, node.line), tree.Break(node.line)]
        if isinstance(node, tree.Loop | tree.Switch):
            inner = _Targets(None, targets.again if isinstance(node, tree.Switch) else None)
            made = tree.rebuild(node, lambda child: self._jumps(child, inner))
            if self._waiting not in tree.walk(made):
                return [made]
            return [made, tree.If(node.line, folding.unary("!", self._active), (tree.Break(node.line),))]
        if isinstance(node, tree.If | tree.Case):
            return [tree.rebuild(node, lambda child: self._jumps(child, targets))]
        return [node] if isinstance(node, Statement) else node

    # Code that every thread goes through.

    def _together(self, node: Statement, targets: _Targets) -> list[Statement]:
        line = node.line
        match node:
            case tree.Call():
                return self._call(self._lockstep.function(node.function), node)
            case tree.Effect() if node.name in self._lockstep.helpers:
                return self._call(self._lockstep.helpers[node.name], node)
            case tree.If():
                otherwise, end = next(self._places), next(self._places)
                made = [self._wait_unless(node.condition, otherwise, line), *self._body(node.then, targets)]
                if not node.otherwise:
                    return [*made, self._move(otherwise, _ACTIVE, line)]
                made += [self._move(_ACTIVE, end, line), self._move(otherwise, _ACTIVE, line)]
                return [*made, *self._body(node.otherwise, targets), self._move(end, _ACTIVE, line)]
            case tree.Loop():
                return self._loop(node)
            case tree.Switch():
                return self._switch(node, targets)
        return [tree.Effect(line, None, "barrier", ())]

    def _call(self, function: Function, node: tree.Call | tree.Effect) -> list[Statement]:
        """A thread that waits must not evaluate the arguments, which may read anywhere."""
        line, held = node.line, [Variable("", argument.type) for argument in node.arguments]
        stores = tuple(tree.Assign(line, variable, value) for variable, value in zip(held, node.arguments, strict=True))
        return [
            *(tree.Declare(line, variable, folding.zero(variable.type)) for variable in held),
            tree.If(line, self._active, stores),
            tree.Call(line, node.result, function, (self._active, *held)),
        ]

    def _loop(self, loop: tree.Loop) -> list[Statement]:
        line, leave, again = loop.line, next(self._places), next(self._places)
        anyone, inner = Variable("anyone", BOOL), _Targets(leave, again)
        test = self._wait_unless(loop.condition, leave, line)
        # The block asks at the end of each round, so that the loop has a single exit.
        body = (
            *self._body(loop.body, inner),
            self._move(again, _ACTIVE, line),
            *self._body(loop.step, inner),
            test,
            tree.Call(line, anyone, self._lockstep.helpers["anyone"], (self._active,)),
            tree.If(line, folding.unary("!", anyone), (tree.Break(line),)),
        )
        return [test, tree.Loop(line, folding.TRUE, body), self._move(leave, _ACTIVE, line)]

    def _switch(self, switch: tree.Switch, targets: _Targets) -> list[Statement]:
        line, end = switch.line, next(self._places)
        places = [next(self._places) for _ in switch.cases]
        choices = tuple(
            attrs.evolve(case, body=(self._wait(place, line), tree.Break(line)))
            for case, place in zip(switch.cases, places, strict=True)
        )
        made: list[Statement] = [
            tree.If(line, self._active, (self._wait(end, line), attrs.evolve(switch, cases=choices)))
        ]
        for case, place in zip(switch.cases, places, strict=True):
            made += [self._move(place, _ACTIVE, line), *self._body(case.body, _Targets(end, targets.again))]
        return [*made, self._move(end, _ACTIVE, line)]

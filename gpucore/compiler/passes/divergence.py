"""Finds whether a block's threads may part ways around a barrier, which OpenCL forbids and CUDA code often does."""

from gpucore.compiler import intrinsics, tree
from gpucore.compiler.tree import Expression, Function, Variable

_OWN = ("thread_x", "thread_y", "thread_z", "lane")
_SAME_FOR_THE_BLOCK = ("block_sum", "block_max", "block_min")


class Synchronizing:
    """Says which code holds a barrier or an exchange within a warp, itself or through a call."""

    def __init__(self) -> None:
        self._known: dict[object, bool] = {}

    def __call__(self, node: tree.Node | Function) -> bool:
        if node not in self._known:
            if isinstance(node, Function):
                found = any(map(self, node.body))
            elif isinstance(node, tree.Effect):
                found = node.name == "barrier" or node.name in intrinsics.WARP_EFFECTS
            elif isinstance(node, tree.Call):
                found = self(node.function)
            else:
                found = isinstance(node, tree.If | tree.Loop | tree.Switch | tree.Case) and any(
                    map(self, tree.children(node))
                )
            self._known[node] = found
        return self._known[node]


class _Diverges(Exception):
    pass


def needs_lockstep(kernel: Function) -> bool:
    """Whether it uses warps, or has a barrier that some threads of a block might reach and others not."""
    synchronizing = Synchronizing()
    try:
        if synchronizing(kernel):
            _Flow(kernel, (False,) * len(kernel.parameters), synchronizing, {})
    except _Diverges:
        return True
    return False


class _Flow:
    """Which of a function's variables may differ between threads, given which of its arguments do."""

    def __init__(
        self, function: Function, arguments: tuple[bool, ...], synchronizing: Synchronizing, calls: dict[object, bool]
    ) -> None:
        self._synchronizing, self._calls = synchronizing, calls
        self._varying: set[object] = {
            each for each, varies in zip(function.parameters, arguments, strict=True) if varies
        }
        self._varying |= {
            root
            for node in tree.walk(*function.body)
            if isinstance(node, tree.AddressOf)
            and isinstance(root := tree.root_of(node.place), Variable)
            and root.space == "private"
        }
        self._depths: dict[Expression, int] = {}  # how many varying conditions were round each declaration
        self.result_varies, before = False, -1
        while before != (before := len(self._varying)):
            self._returned = False  # some threads may have
            self._body(function.body, 0, [])

    def _varies(self, *values: Expression) -> bool:
        for node in tree.walk(*values):
            if node in self._varying or (isinstance(node, tree.Intrinsic) and node.name in _OWN):
                return True
            if isinstance(node, tree.Deref) and tree.space_of(node) == "private":
                return True
        return False

    def _body(self, body: tree.Body, depth: int, enclosing: list[tuple[tree.Statement, int]]) -> None:
        """`depth` counts the varying conditions round it. A loop that some threads leave early is one of them."""
        for node in body:
            apart = depth > 0 or self._returned
            match node:
                case tree.Declare(variable=variable, value=value):
                    self._depths[variable] = depth
                    if value and self._varies(value):
                        self._varying.add(variable)
                case tree.Assign(place=place, value=value):
                    root = tree.root_of(place)
                    own = isinstance(root, Variable) and root.space == "private"
                    if own and (depth > self._depths.get(root, 0) or self._varies(place, value)):
                        self._varying.add(root)
                case tree.Effect():
                    if node.name in intrinsics.WARP_EFFECTS or (node.name == "barrier" and apart):
                        raise _Diverges
                    self._varying.add(node.result)
                case tree.Assembly():
                    self._varying.update(map(tree.root_of, node.outputs))
                case tree.Call():
                    if apart and self._synchronizing(node):
                        raise _Diverges
                    if self._call_varies(node):
                        self._varying.add(node.result)
                case tree.If():
                    self._body(node.then + node.otherwise, depth + self._varies(node.condition), enclosing)
                case tree.Loop() | tree.Switch():
                    loop = isinstance(node, tree.Loop)
                    test = node.condition if isinstance(node, tree.Loop) else node.value
                    inner = depth + (node in self._varying or self._varies(test))
                    parts = (
                        [node.body, node.step] if isinstance(node, tree.Loop) else [case.body for case in node.cases]
                    )
                    for part in parts:
                        self._body(part, inner, [*enclosing, (node, inner)])
                    if loop and self._returned and self._synchronizing(node):
                        raise _Diverges
                case tree.Break() | tree.Continue():
                    kinds = tree.Loop if isinstance(node, tree.Continue) else tree.Loop | tree.Switch
                    target, level = next(each for each in reversed(enclosing) if isinstance(each[0], kinds))
                    if depth > level:
                        self._varying.add(target)
                case tree.Return(value=value):
                    self._returned |= depth > 0
                    self.result_varies |= depth > 0 or bool(value and self._varies(value))

    def _call_varies(self, call: tree.Call) -> bool:
        function, arguments = call.function, tuple(self._varies(each) for each in call.arguments)
        if (function, arguments) not in self._calls:
            flow = _Flow(function, arguments, self._synchronizing, self._calls)
            uniform = function.library and function.name in _SAME_FOR_THE_BLOCK
            self._calls[function, arguments] = flow.result_varies and not uniform
        return self._calls[function, arguments]

"""An op: one meaning, several implementations, and the choice between them."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import numpy as np

from gpucore.core import tracing
from gpucore.core.device import Device
from gpucore.core.dtypes import DType
from gpucore.core.errors import Error, FeatureNotSupported, InvalidArgument, InvalidBuffer, suggest
from gpucore.core.features import Feature
from gpucore.core.info import Level
from gpucore.core.locking import postponing_forks
from gpucore.core.sealed import Sealed
from gpucore.core.tensor import Tensor, new_tensor
from gpucore.ops.dispatch.implementation import Call, Choice, Implementation, Run, from_definition
from gpucore.ops.dispatch.operands import Spec, expect, leaves, signature
from gpucore.ops.dispatch.table import plans, table

if TYPE_CHECKING:
    from gpucore.ops.dispatch.checking import Example, Report

F = TypeVar("F", bound=Callable[..., Any])
PORTABLE, TUNED = 10, 20  # default priorities; the NumPy definition has 0
_MAX_PLANS = 8192  # bounds the memory of a program whose shapes never repeat
_PLAIN = frozenset([int, bool, str, type, type(None), DType])  # values that are their own signature
_NUMBERS = (float, np.generic, np.dtype)  # nor do these hold a tensor

# run, device, result, in_order: whether `run` takes the values as they come. A named tuple would unpack more slowly.
_Plan: TypeAlias = tuple[Run, Device, Spec | tuple[Spec, ...] | None, bool]


class Op(Sealed):
    """An operation that runs on any device. Call it with tensors; `out=` takes a tensor to write the result to.

    - `definition` says in NumPy what it means. It gets arrays for tensors (bfloat16 as float32), and may change them.
      Its parameters and defaults are the op's; it may also take `out`.
    - `result` gets the same arguments as tensors, checks them, and gives the result's Spec, or a tuple of them.
      It may give None instead; the op then returns what its implementation does, and the definition never runs.
    - `examples` yields, for a random generator, the calls that `check` tries.
    - `in_place` names the parameters that `out` may be.
    - `any_float` promises that no `result`, `when` or plan reads a float's value, so a new one needs no new choice.
    - `compare(got, wanted, example)` replaces `check`'s closeness test, and returns what is wrong, if anything.
    - `extensions` names what the op gained after its release, each with a test of whether a call uses it. Only an
      implementation that `supports` one is offered such calls, or gets the keyword-only parameter of that name.
    """

    def __init__(
        self,
        name: str,
        definition: Callable[..., Any],
        result: Callable[..., Spec | tuple[Spec, ...] | None],
        *,
        examples: Callable[["np.random.Generator"], Iterable["Example"]] = lambda rng: (),
        in_place: Iterable[str] | str = (),
        any_float: bool = False,
        compare: Callable[[Any, Any, "Example"], str | None] | None = None,
        extensions: Mapping[str, Callable[[Call], object]] = MappingProxyType({}),
    ) -> None:
        self.name, self.definition, self.result = name, definition, result
        self.examples, self.any_float, self.compare = examples, any_float, compare
        self.in_place = frozenset([in_place] if isinstance(in_place, str) else in_place)
        self.extensions = MappingProxyType(dict(extensions))
        self.__doc__ = definition.__doc__
        parameters = _parameters(name, definition)
        self.__signature__ = inspect.Signature([parameter for parameter in parameters if parameter.name != "out"])
        self._names = tuple(self.__signature__.parameters)
        if unknown := self.in_place.difference(self._names):
            raise InvalidArgument(f"{name}: in_place: {suggest('parameter', min(unknown), self._names)}")
        self._in_place_at = frozenset(map(self._names.index, self.in_place))
        self._implementations: tuple[Implementation, ...] = (from_definition(definition),)
        table.add(self)

    def implement(
        self,
        *,
        backend: str | None = None,
        features: Iterable[str] = (),
        min_level: Level | None = None,
        when: Callable[[Call], object] | None = None,
        priority: int | None = None,
        tolerance: float | Callable[[Call], float] = 0,
        planned: bool = False,
        beats_numpy: Callable[[Call], object] | None = None,
        supports: Iterable[str] = (),
    ) -> Callable[[F], F]:
        """Decorates `run(*arguments, out)`, which queues work by launching kernels or with `device.submit`.

        `when(call)` sees the arguments by name, and may depend on anything but tensors' contents.
        The highest priority that fits runs: by default, one for a backend beats one for any, and later beats earlier.
        With `planned`, it decorates `plan(call)` instead, which gives the `run` for all calls like that one.
        That `run` gets its arguments in order and then `out`, even if None. It must not keep the first call's tensors.
        With `beats_numpy(call)`, a device that can run the definition chooses this only where that is true.
        `supports` names those of the op's `extensions` that it implements.
        """
        if min_level and not backend:
            raise InvalidArgument("each backend has its own levels, so min_level needs backend=")
        supported = frozenset([supports] if isinstance(supports, str) else supports)
        if unknown := supported.difference(self.extensions):
            raise InvalidArgument(f"{self.name}: supports: {suggest('extension', min(unknown), self.extensions)}")

        def register(run: F) -> F:
            implementation = Implementation(
                name=f"{run.__module__}.{getattr(run, '__qualname__', self.name)}",
                run=run,
                planned=planned,
                backend=backend,
                features=features,
                min_level=min_level,
                when=when,
                priority=(TUNED if backend else PORTABLE) if priority is None else priority,
                tolerance=tolerance,
                beats_numpy=beats_numpy,
                lacks={name: uses for name, uses in self.extensions.items() if name not in supported},
            )
            ranked = sorted([implementation, *self._implementations], key=lambda each: -each.priority)
            self._implementations = tuple(ranked)
            plans.clear()
            return run

        return register

    def portable(
        self,
        when: Callable[[Call], object] | None = None,
        *,
        tolerance: float | Callable[[Call], float] = 0,
        planned: bool = False,
        beats_numpy: Callable[[Call], object] = lambda call: False,
        supports: Iterable[str] = (),
    ) -> Callable[[F], F]:
        """`implement`, for any device that compiles kernels. By default it gives way to NumPy, and so to BLAS."""
        return self.implement(
            features=[Feature.KERNELS],
            when=when,
            tolerance=tolerance,
            planned=planned,
            beats_numpy=beats_numpy,
            supports=supports,
        )

    def implementations(self, device: Device) -> tuple[Implementation, ...]:
        """All of them, best first, with those that plugins provide for `device`."""
        table.gather(self.name, device.backend)
        return self._implementations

    def __call__(self, *args: Any, out: Any = None, **kwargs: Any) -> Any:
        # This runs for every call, so plain tensors take the shortest way through it.
        if type(out) is Tensor:
            key: list[Any] = [self, out.signature]
            memory = out.buffer
            suspect = memory.lease is None or memory.lease.block.exported  # of overlapping an input
        else:
            key, memory, suspect = [self, out if out is None else signature(out)], None, True
        values = (*args, *kwargs.values()) if kwargs else args
        for arg in values:
            kind = type(arg)
            if kind is Tensor:
                key.append(arg.signature)
                if arg.buffer is memory and (kwargs or arg is not out or len(key) - 3 not in self._in_place_at):
                    suspect = True
            elif kind is float and self.any_float:
                key.append(float)
            elif kind in _PLAIN:
                key.append((kind, arg))
            else:
                key.append(signature(arg, self.any_float))
                suspect = suspect or not isinstance(arg, _NUMBERS)
        if kwargs:
            key += kwargs
        try:
            run, device, result, in_order = plans[tuple(key)]
        except (KeyError, TypeError):
            run, device, result, in_order = self._plan(tuple(key), args, kwargs, out)

        if tracing.watchers:  # a recording or a profile
            run = partial(tracing.within_op, self.name, run)
        if result is None:
            return run(*args, **kwargs)
        if out is None:
            out = self.allocate(device, result)
        elif suspect:
            self._refuse_overlap(dict(zip(self._names, args, strict=False)) | kwargs, out)
        run(*values, out) if in_order else run(*args, **kwargs, out=out)
        return out

    def explain(self, *args: Any, out: Any = None, **kwargs: Any) -> Choice:
        """Which implementation this call would run, and why."""
        return self._choose(self.bind(args, kwargs, out)[0])

    def check(self, device: Device | str | None = None, examples: Iterable["Example"] | None = None) -> "Report":
        """Run each implementation that fits `device` on each example, and compare with the definition."""
        with postponing_forks():
            from gpucore.ops.dispatch.checking import check

        return check(self, device, examples)

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any], out: Any = None) -> tuple[Call, dict[str, Any], Any]:
        """A checked call, the defaults it leaves to fill in, and the Spec of its result."""
        try:
            bound = self.__signature__.bind(*args, **kwargs)
        except TypeError as error:
            raise InvalidArgument(f"{self.name}({', '.join(self._names)}): {error}") from None
        given = set(bound.arguments)
        bound.apply_defaults()
        try:
            device = _device_of(bound.arguments | {"out": out})
            result = self.result(*bound.args, **bound.kwargs)
            if not (result is None or all(isinstance(each, Spec) for each in _several(result))):
                raise InvalidArgument(f"`result` must give a Spec(shape, dtype), or a tuple of them, not {result!r}")
            if out is not None:
                _expect_out(out, result)
        except Error as error:
            raise type(error)(f"{self.name}: {error.message}") from None
        defaults = {name: value for name, value in bound.arguments.items() if name not in given}
        return Call(**bound.arguments, out=out, device=device), defaults, result

    def allocate(self, device: Device, result: Spec | tuple[Spec, ...]) -> Any:
        """New tensors for a result, named after this op."""
        if isinstance(result, tuple):
            return tuple(self.allocate(device, each) for each in result)
        return new_tensor(device.allocate(result.nbytes, self.name), result.shape, result.dtype)

    def _choose(self, call: Call) -> Choice:
        chosen, reasons = None, {}
        for implementation in self.implementations(call.device):
            reason = implementation.passed_over(call)
            if reason or chosen:
                reasons[implementation.name] = reason or "fits, at a lower priority"
            else:
                chosen = implementation
        return Choice(self.name, call.device.id, chosen, MappingProxyType(reasons))

    def _plan(self, key: tuple[Any, ...], args: tuple[Any, ...], kwargs: dict[str, Any], out: Any) -> _Plan:
        call, defaults, result = self.bind(args, kwargs, out)
        choice = self._choose(call)
        if choice.chosen is None:
            raise FeatureNotSupported(f"{choice}\nPick another device, or add one with {self.name}.implement")
        in_order = choice.chosen.planned and result is not None and tuple(kwargs) == self._names[len(args) :]
        in_order = in_order and not choice.chosen.lacks
        run = choice.chosen.run(call) if in_order else choice.chosen.run_for(call)
        plan = partial(run, **defaults) if defaults else run, call.device, result, in_order
        if len(plans) >= _MAX_PLANS:
            plans.clear()
        try:
            plans[key] = plan
        except TypeError as error:
            raise InvalidArgument(f"{self.name} takes tensors, plain values and tuples: {error}") from None
        return plan

    def _refuse_overlap(self, arguments: dict[str, Any], out: Any) -> None:
        targets = tuple(leaves(out))
        for index, target in enumerate(targets):
            lease = target.buffer.hold()
            if index:
                arguments["another out"] = targets[:index]
            for name, value in arguments.items():
                for tensor in leaves(value):
                    if not isinstance(tensor, Tensor):
                        continue
                    if lease.overlaps(
                        target.offset, target.nbytes, tensor.buffer.hold(), tensor.offset, tensor.nbytes
                    ) and not (
                        name in self.in_place
                        and (tensor.address, tensor.signature) == (target.address, target.signature)
                    ):
                        raise InvalidArgument(f"{self.name}: out overlaps {name}, which it would overwrite too early")

    def __repr__(self) -> str:
        return f"<Op {self.name}({', '.join(self._names)})>"


def _parameters(name: str, definition: Callable[..., Any]) -> Iterable[inspect.Parameter]:
    if not isinstance(definition, np.ufunc):
        parameters = inspect.signature(definition).parameters.values()
        if all(each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in parameters):
            return parameters
    raise InvalidArgument(f"{name}: a definition is a function that names each parameter; take many tensors as a tuple")


def _several(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


def _device_of(arguments: dict[str, Any]) -> Device:
    device = None
    for name, value in arguments.items():
        for leaf in leaves(value):
            if isinstance(leaf, np.ndarray):
                raise InvalidArgument(f"{name} is a NumPy array; put it on a device with device.asarray")
            if isinstance(leaf, Tensor):
                leaf.buffer.hold()
                if leaf.device is not (device := device or leaf.device):
                    raise InvalidBuffer(f"{name} is on {leaf.device.id}, but the rest on {device.id}; use Tensor.to")
    if device is None:
        raise InvalidArgument("no argument is a Tensor; make one with device.asarray")
    return device


def _expect_out(out: Any, result: Spec | tuple[Spec, ...] | None) -> None:
    if isinstance(result, Spec):
        expect("out", out, result.shape, result.dtype)
    elif result is None or not isinstance(out, tuple) or len(out) != len(result):
        raise InvalidArgument(f"out must be a tuple of {len(result)} tensors" if result else "it takes no out")
    else:
        for tensor, spec in zip(out, result, strict=True):
            _expect_out(tensor, spec)

"""One way to run an op, and what it needs."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from types import SimpleNamespace
from typing import Any, TypeAlias

import attrs
import numpy as np

from gpucore.core.device import Device
from gpucore.core.dtypes import Array, DType, bfloat16
from gpucore.core.errors import ShapeMismatch
from gpucore.core.features import Feature, feature_set
from gpucore.core.info import Level
from gpucore.core.tensor import Tensor
from gpucore.ops.dispatch.operands import transform

Call: TypeAlias = SimpleNamespace  # an op's arguments by name, with `out` (None if not given) and `device`
Run: TypeAlias = Callable[..., Any]  # takes an op's arguments and `out`, and queues the work
DEFINITION = "NumPy definition"  # its name among the implementations


@attrs.frozen(kw_only=True, eq=False)
class Implementation:
    """One way to run an op, with the devices and calls that it serves. `Op.implement` makes one."""

    name: str
    run: Callable[..., Any]  # a Run or, if `planned`, what makes one for a Call
    planned: bool = False
    backend: str | None = None
    features: frozenset[Feature] = attrs.field(default=frozenset(), converter=feature_set)
    min_level: Level | None = None
    when: Callable[[Call], object] | None = None
    priority: int = 0
    tolerance: float | Callable[[Call], float] = 0  # where its arithmetic is coarser than its result's type
    beats_numpy: Callable[[Call], object] | None = None  # for which calls, if not for all
    lacks: Mapping[str, Callable[[Call], object]] = attrs.field(factory=dict)  # of the op's extensions

    def unfit_device(self, device: Device) -> str:
        """Why it cannot run on `device`, or "" if it can."""
        if self.backend not in (None, device.backend):
            return f"is for the {self.backend} backend"
        if missing := self.features - device.features:
            return f"needs {', '.join(sorted(missing))}"
        if self.min_level and device.level < self.min_level:
            return "needs level {}.{}".format(*self.min_level)
        return ""

    def unfit(self, call: Call) -> str:
        """Why it cannot serve `call`, or "" if it can."""
        if reason := self.unfit_device(call.device):
            return reason
        if used := [name for name, uses in self.lacks.items() if uses(call)]:
            return f"does not support {' or '.join(used)}"
        return "" if self.when is None or self.when(call) else "does not serve these types or shapes"

    def passed_over(self, call: Call) -> str:
        """Why it should not be chosen for `call`, or "" if it may be."""
        if reason := self.unfit(call):
            return reason
        slower = self.beats_numpy and Feature.HOST_VIEW in call.device.features and not self.beats_numpy(call)
        return "fits, but NumPy is faster here" if slower else ""

    def run_for(self, call: Call) -> Run:
        """What runs calls like this one, however they give their arguments."""
        if not self.planned and not self.lacks:
            return self.run
        names = [name for name in vars(call) if name != "device" and name not in self.lacks]
        if not self.planned:
            return lambda *args, **kwargs: self.run(*args, **{name: kwargs[name] for name in kwargs if name in names})
        run = self.run(call)
        return lambda *args, **kwargs: run(*args, *map(kwargs.get, names[len(args) :]))

    def tolerance_for(self, call: Call) -> float:
        """The relative error that it declares for `call`."""
        return self.tolerance(call) if callable(self.tolerance) else self.tolerance


@attrs.frozen
class Choice:
    """Which implementation serves a call, and why each other does not."""

    op: str
    device: str
    chosen: Implementation | None
    reasons: Mapping[str, str]

    def __str__(self) -> str:
        head = f"{self.op} on {self.device} " + (f"runs {self.chosen.name}" if self.chosen else "has no implementation")
        return "\n".join([head, *(f"  {name} {reason}" for name, reason in self.reasons.items())])


class _Narrow:
    """A bfloat16 argument. It is widened at each run, since a graph may change it in between."""

    def __init__(self, bits: Array) -> None:
        self.bits = bits


def from_definition(definition: Callable[..., Any]) -> Implementation:
    """The definition itself, run on views of a device's memory."""
    writes_out = "out" in inspect.signature(definition).parameters

    def view(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        return _Narrow(value.view()) if value.dtype is bfloat16 else value.view()

    def run(*args: Any, out: Any, **kwargs: Any) -> None:
        outs = out if isinstance(out, tuple) else (out,)
        device, targets = outs[0].device, [(tensor.dtype, tensor.view()) for tensor in outs]
        views = transform((args, tuple(kwargs.values())), view)
        device.submit(partial(step, device, views, tuple(kwargs), targets))

    def step(device: Device, views: Any, names: tuple[str, ...], targets: list[tuple[DType, Array]]) -> None:
        device.raw_synchronize()
        widened: list[tuple[Array, Array]] = []

        def widen(value: Any) -> Any:
            if not isinstance(value, _Narrow):
                return value
            widened.append((value.bits, wide := bfloat16.decode(value.bits)))
            return wide

        args, values = transform(views, widen)
        kwargs = dict(zip(names, values, strict=True))
        with np.errstate(all="ignore"):  # kernels do not warn either
            direct = writes_out and len(targets) == 1 and targets[0][0] is not bfloat16
            results = definition(*args, **kwargs, out=targets[0][1]) if direct else definition(*args, **kwargs)
            for bits, wide in widened:  # a definition may change its arguments
                if not np.array_equal(wide.view(np.uint32), bfloat16.decode(bits).view(np.uint32)):
                    np.copyto(bits, bfloat16.encode(wide))
            if direct and (results is None or results is targets[0][1]):
                return
            for (dtype, target), result in zip(
                targets, results if isinstance(results, tuple) else [results], strict=True
            ):
                stored = dtype.encode(np.asarray(result))
                if stored.shape != target.shape:  # NumPy would broadcast it
                    raise ShapeMismatch(f"the definition gave shape {stored.shape}, but `result` says {target.shape}")
                np.copyto(target, stored)

    return Implementation(name=DEFINITION, run=run, features=[Feature.HOST_VIEW])

"""Checks implementations against an op's definition, with guard bytes round each tensor and poisoned outputs."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, Literal

import attrs
import numpy as np

from gpucore.core.device import Device
from gpucore.core.dtypes import Array, DType, TypeLike, dtype_of
from gpucore.core.errors import Error, FeatureNotSupported
from gpucore.core.tensor import Tensor
from gpucore.ops.implementation import Implementation
from gpucore.ops.op import Op
from gpucore.ops.operands import Spec, leaves, transform
from gpucore.registry import resolve

GUARD = 256
POISON = 0xFF  # NaN in every float type
_TOLERANCES = {"float64": 1e-12, "float32": 2e-5, "float16": 2e-3, "bfloat16": 1.6e-2}


class Typed:
    """Host values for a tensor of a type that NumPy lacks. A quantised type takes its blocks, as bytes."""

    def __init__(self, values: Array, dtype: TypeLike) -> None:
        self.dtype = dtype_of(dtype)
        self.stored = self.dtype.encode(values)
        self.shape = self.dtype.element_shape(self.stored.shape)


class Example:
    """One call, with an array or a `Typed` for each tensor. On the device, a record becomes its `placed()`, if any."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.args, self.kwargs = args, kwargs

    def __repr__(self) -> str:
        shown = [*map(_show, self.args), *(f"{name}={_show(value)}" for name, value in self.kwargs.items())]
        return f"({', '.join(shown)})"


@attrs.frozen
class Outcome:
    status: Literal["passed", "failed", "unsupported", "untried"]
    implementation: str
    example: str
    detail: str = ""


@attrs.frozen
class Report:
    """True if something passed and nothing failed."""

    op: str
    device: str
    outcomes: tuple[Outcome, ...]

    def having(self, status: str) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.status == status]

    def __bool__(self) -> bool:
        return bool(self.having("passed")) and not self.having("failed")

    def __str__(self) -> str:
        counts = ", ".join(f"{count} {status}" for status, count in Counter(o.status for o in self.outcomes).items())
        notes = [f"  {o.status}: {o.implementation}{o.example}: {o.detail}" for o in self.outcomes if o.detail]
        return "\n".join([f"{self.op} on {self.device}: {counts or 'no examples'}", *notes])

    __repr__ = __str__


def check(op: Op, device: Device | str | None, examples: Iterable[Example] | None) -> Report:
    device = resolve(device)
    fitting = [each for each in op.implementations(device) if not each.unfit_device(device)]
    outcomes = []
    for example in op.examples(np.random.default_rng(0)) if examples is None else examples:
        tried = [outcome for each in fitting if (outcome := _try(op, each, example, device))]
        served = [outcome for outcome in tried if outcome.status != "unsupported"]
        outcomes += served or tried or [Outcome("unsupported", op.name, repr(example), "no implementation serves it")]
    untried = {each.name for each in fitting} - {outcome.implementation for outcome in outcomes}
    outcomes += [Outcome("untried", name, "", "no example reaches it") for name in sorted(untried)] if outcomes else []
    return Report(op.name, device.id, tuple(outcomes))


def _try(op: Op, implementation: Implementation, example: Example, device: Device) -> Outcome | None:
    inputs: list[Tensor] = []

    def upload(value: Any) -> Any:
        if not isinstance(value := _typed(value), Typed):
            return value
        inputs.append(_guarded(device, Spec(value.shape, value.dtype)))
        inputs[-1].buffer.write(value.stored, GUARD)
        return inputs[-1]

    try:
        args, kwargs = _arguments(example, upload, lambda record: getattr(record, "placed", lambda: record)())
        call, defaults, result = op.bind(args, kwargs)
        if implementation.unfit(call):
            return None
        outs = [_guarded(device, spec) for spec in (result if isinstance(result, tuple) else [result])]
        run = implementation.run_for(call)
        run(*args, **kwargs, **defaults, out=tuple(outs) if isinstance(result, tuple) else outs[0])
        fault = next(_faults(op, example, inputs, outs, implementation.tolerance_for(call)), "")
    except FeatureNotSupported as error:
        return Outcome("unsupported", implementation.name, repr(example), error.message)
    except Error as error:
        fault = str(error)
    return Outcome("failed" if fault else "passed", implementation.name, repr(example), fault)


def _faults(op: Op, example: Example, inputs: list[Tensor], outs: list[Tensor], tolerance: float) -> Iterator[str]:
    for tensor in inputs + outs:
        if set(tensor.buffer.read(GUARD) + tensor.buffer.read(offset=GUARD + tensor.nbytes)) != {POISON}:
            yield f"it wrote outside {tensor}"

    args, kwargs = _arguments(example, lambda value: _host(value) if isinstance(value, np.ndarray | Typed) else value)
    with np.errstate(all="ignore"):
        wanted = op.definition(*args, **kwargs)
    got = [out.numpy() for out in outs]
    if op.compare:
        yield from filter(None, [op.compare(tuple(got) if len(got) > 1 else got[0], wanted, example)])
    else:
        for out, values, expected in zip(outs, got, wanted if len(got) > 1 else [wanted], strict=True):
            yield from _differences("the result", values, np.asarray(expected), out.dtype, tolerance)

    # Arguments end as the definition leaves them, which for most ops is unchanged.
    arrays = [leaf for leaf in leaves((args, tuple(kwargs.values()))) if isinstance(leaf, np.ndarray)]
    for tensor, expected in zip(inputs, arrays, strict=True):
        values = tensor.numpy()
        known = expected == expected  # an example may poison memory that is never to be read
        yield from _differences(f"argument {tensor}", values[known], expected[known], tensor.dtype, tolerance)


def _differences(what: str, got: Array, wanted: Array, dtype: DType, tolerance: float) -> Iterator[str]:
    if got.shape != wanted.shape:
        yield f"{what} has shape {got.shape}, but the definition's has {wanted.shape}"
        return
    with np.errstate(all="ignore"):
        close = got == dtype.decode(dtype.encode(wanted))
        if dtype.floating:
            exact = wanted.astype(np.float64)
            finite = np.isfinite(exact)
            typical = np.sqrt(np.mean(exact[finite] ** 2)) if finite.any() else 0
            close |= finite & (abs(got - exact) <= max(tolerance, _TOLERANCES[dtype.name]) * (abs(exact) + typical))
    if not close.all():
        at = tuple(map(int, np.argwhere(~close)[0]))
        yield f"{what} differs in {np.sum(~close)} of {close.size} places: at {at}, {got[at]} for {wanted[at]}"


def _arguments(example: Example, *changes: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    args, values = transform((example.args, tuple(example.kwargs.values())), *changes)
    return args, dict(zip(example.kwargs, values, strict=True))


def _guarded(device: Device, spec: Spec) -> Tensor:
    buffer = device.allocate(spec.nbytes + 2 * GUARD, "checked tensor")
    buffer.fill(POISON)
    return Tensor(buffer, spec.shape, spec.dtype, GUARD)


def _typed(value: Any) -> Any:
    return Typed(value, value.dtype) if isinstance(value, np.ndarray) else value


def _host(value: Any) -> Array:
    typed: Typed = _typed(value)
    return typed.dtype.decode(typed.stored).copy()


def _show(value: Any) -> str:
    parts = [_typed(leaf) for leaf in leaves(value) if leaf is not None]
    return " ".join(f"{part.dtype}{list(part.shape)}" if isinstance(part, Typed) else str(part) for part in parts)

"""Checks implementations against an op's definition, with guard bytes round each tensor and poisoned outputs."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, Literal

import attrs
import numpy as np

from gpucore.compiler.checking import checking
from gpucore.core.device import Device
from gpucore.core.dtypes import Array, DType, TypeLike, dtype_of
from gpucore.core.errors import Error, FeatureNotSupported
from gpucore.core.sealed import Sealed
from gpucore.core.tensor import Tensor
from gpucore.ops.dispatch.implementation import DEFINITION, Implementation
from gpucore.ops.dispatch.op import Op
from gpucore.ops.dispatch.operands import Spec, leaves, transform
from gpucore.ops.dispatch.table import table
from gpucore.registry import resolve

GUARD = 256  # bytes on each side of a tensor, which leave it as aligned as a new one
POISON = 0xFF  # NaN in every float type
_TOLERANCES = {"float64": 1e-12, "float32": 2e-5, "float16": 2e-3, "bfloat16": 1.6e-2}


class Typed(Sealed):
    """Host values for a tensor of a type that NumPy lacks. A quantised type takes its blocks, as bytes."""

    def __init__(self, values: Array, dtype: TypeLike) -> None:
        self.dtype = dtype_of(dtype)
        self.stored = self.dtype.encode(values)
        self.shape = self.dtype.element_shape(self.stored.shape)


class Example(Sealed):
    """One call, with an array or a `Typed` for each tensor. On the device, a record becomes its `placed()`, if any."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.args, self.kwargs = args, kwargs

    def __repr__(self) -> str:
        shown = [*map(_show, self.args), *(f"{name}={_show(value)}" for name, value in self.kwargs.items())]
        return f"({', '.join(shown)})"


@attrs.frozen
class Outcome:
    """How one implementation did on one example. `detail` says what was wrong, or why it did not run."""

    status: Literal["passed", "failed", "unsupported", "untried"]
    implementation: str
    example: str
    detail: str = ""


@attrs.frozen
class Report:
    """True if something passed, nothing failed, and nothing of the caller's is left unproven."""

    op: str
    device: str
    outcomes: tuple[Outcome, ...]
    unproven: tuple[str, ...] = ()  # implementations that are not built in, and never ran

    def having(self, status: str) -> list[Outcome]:
        """The outcomes whose status is "passed", "failed", "unsupported" or "untried"."""
        return [outcome for outcome in self.outcomes if outcome.status == status]

    def __bool__(self) -> bool:
        return bool(self.having("passed")) and not self.having("failed") and not self.unproven

    def __str__(self) -> str:
        counts = ", ".join(f"{count} {status}" for status, count in Counter(o.status for o in self.outcomes).items())
        notes = [f"  {o.status}: {o.implementation}{o.example}: {o.detail}" for o in self.outcomes if o.detail]
        notes += [f"  not proven, since it never ran: {name}" for name in self.unproven]
        return "\n".join([f"{self.op} on {self.device}: {counts or 'no examples'}", *notes])

    __repr__ = __str__


def check(op: Op, device: Device | str | None, examples: Iterable[Example] | None) -> Report:
    device = resolve(device)
    fitting = [each for each in op.implementations(device) if not each.unfit_device(device)]
    outcomes = []
    ran: set[Implementation] = set()
    for example in op.examples(np.random.default_rng(0)) if examples is None else examples:
        tried = {each: outcome for each in fitting if (outcome := _try_safely(op, each, example, device))}
        served = {each: outcome for each, outcome in tried.items() if outcome.status != "unsupported"}
        unserved = Outcome("unsupported", op.name, repr(example), "no implementation serves it")
        outcomes += list((served or tried).values()) or [unserved]
        ran.update(served)
    untried = {each.name for each in fitting} - {outcome.implementation for outcome in outcomes}
    outcomes += [Outcome("untried", name, "", "no example reaches it") for name in sorted(untried)] if outcomes else []
    return Report(op.name, device.id, tuple(outcomes), tuple(_unproven(op, device, ran)))


def _is_callers(implementation: Implementation) -> bool:
    return implementation.name != DEFINITION and not table.is_built_in(implementation.run.__module__)


def _unproven(op: Op, device: Device, ran: set[Implementation]) -> Iterator[str]:
    """Each of the caller's implementations must run if the device suits it, and at least one must run in any case."""
    own = list(filter(_is_callers, op.implementations(device)))
    for each in own:
        reason = each.unfit_device(device)
        if each not in ran and not (reason and ran.intersection(own)):
            yield f"{each.name} {reason or 'serves no example'}"


@attrs.frozen
class _Expected:
    """What the definition gives, and its array arguments as it leaves them."""

    result: Any
    arguments: list[Array]

    @classmethod
    def of(cls, op: Op, example: Example) -> "_Expected":
        args, kwargs = _arguments(example, lambda leaf: _host(leaf) if isinstance(leaf, np.ndarray | Typed) else leaf)
        with np.errstate(all="ignore"):
            result = op.definition(*args, **kwargs)
        return cls(result, [leaf for leaf in leaves((args, tuple(kwargs.values()))) if isinstance(leaf, np.ndarray)])

    def results(self, count: int) -> list[Array]:
        return [np.asarray(each) for each in (self.result if count > 1 else [self.result])]


def _unpoison(out: Tensor, wanted: Array) -> None:
    """Where the right answer is what poison reads as, NaN or -1, start from 0. A missing write then still shows."""
    if wanted.shape == out.shape and wanted.dtype.kind in "fi":
        alike = np.isnan(wanted) if wanted.dtype.kind == "f" else wanted == -1
        if alike.any():
            out.buffer.write(np.where(alike, 0, POISON).astype(np.uint8).repeat(out.dtype.itemsize), GUARD)


def _try_safely(op: Op, implementation: Implementation, example: Example, device: Device) -> Outcome | None:
    """The caller's kernels first run in checked mode, which stops a bad index before it does harm."""
    if _is_callers(implementation):
        with checking():
            outcome = _try(op, implementation, example, device)
        if outcome is None or outcome.status != "passed":
            return outcome
    return _try(op, implementation, example, device)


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
        expected = _Expected.of(op, example)
        for out, values in zip(outs, expected.results(len(outs)), strict=False):
            _unpoison(out, values)
        run = implementation.run_for(call)
        run(*args, **kwargs, **defaults, out=tuple(outs) if isinstance(result, tuple) else outs[0])
        fault = next(_faults(op, example, expected, inputs, outs, implementation.tolerance_for(call)), "")
    except FeatureNotSupported as error:
        return Outcome("unsupported", implementation.name, repr(example), error.message)
    except Error as error:
        fault = str(error)
    return Outcome("failed" if fault else "passed", implementation.name, repr(example), fault)


def _faults(
    op: Op, example: Example, expected: _Expected, inputs: list[Tensor], outs: list[Tensor], tolerance: float
) -> Iterator[str]:
    for tensor in inputs + outs:
        if set(tensor.buffer.read(GUARD) + tensor.buffer.read(offset=GUARD + tensor.nbytes)) != {POISON}:
            yield f"it wrote outside {tensor}"

    got = [out.numpy() for out in outs]
    if op.compare:
        yield from filter(None, [op.compare(tuple(got) if len(got) > 1 else got[0], expected.result, example)])
    else:
        for out, values, wanted in zip(outs, got, expected.results(len(outs)), strict=True):
            yield from _differences("the result", values, wanted, out.dtype, tolerance)

    # Arguments end as the definition leaves them, which for most ops is unchanged.
    for tensor, wanted in zip(inputs, expected.arguments, strict=True):
        values = tensor.numpy()
        known = wanted == wanted  # an example may poison memory that is never to be read
        yield from _differences(f"argument {tensor}", values[known], wanted[known], tensor.dtype, tolerance)


def _differences(what: str, got: Array, wanted: Array, dtype: DType, tolerance: float) -> Iterator[str]:
    if got.shape != wanted.shape:
        yield f"{what} has shape {got.shape}, but the definition's has {wanted.shape}"
        return
    with np.errstate(all="ignore"):
        close = got == dtype.decode(dtype.encode(wanted))
        if dtype.floating:
            exact = wanted.astype(np.float64)
            close |= np.isnan(exact) & np.isnan(got)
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

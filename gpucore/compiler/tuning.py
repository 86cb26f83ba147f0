"""Finds a kernel's fastest block and constants on given arguments, and remembers them in the kernel cache."""

import itertools
import json
import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Real
from types import MappingProxyType
from typing import Any, NamedTuple, TypeAlias, TypeVar

import attrs

from gpucore.compiler import cache
from gpucore.compiler.geometry import Extent
from gpucore.compiler.kernel import Kernel
from gpucore.compiler.workbench import Workbench
from gpucore.core.device import Device
from gpucore.core.dtypes import Array
from gpucore.core.errors import Error, InvalidArgument, InvalidBuffer, ValidationFailed
from gpucore.core.queues import refuse_recording
from gpucore.core.tensor import Tensor
from gpucore.core.units import format_time

T = TypeVar("T")
Varying: TypeAlias = T | Callable[["Variant"], T]
Blocks: TypeAlias = Iterable[Extent] | Callable[[Mapping[str, Any]], Iterable[Extent]] | None

# By the number of axes. A launch's own default comes first, since the others are compared with it.
_USUAL_BLOCKS: dict[int, list[Extent]] = {
    1: [256, 32, 64, 128, 512, 1024],
    2: [(16, 16), (8, 8), (32, 4), (32, 8), (64, 4), (32, 16), (32, 32)],
    3: [(8, 8, 4), (4, 4, 4), (16, 4, 4), (32, 4, 2), (8, 8, 8)],
}
_MAX_VARIANTS = 4096
_MIN_ROUNDS, _MAX_ROUNDS = 3, 30
_PATIENCE = 0.05  # seconds for each variant, after the first rounds


@attrs.frozen
class Variant:
    """One choice of block and constants."""

    block: Extent
    constants: Mapping[str, Any]

    def __str__(self) -> str:
        settings = {"block": self.block, **self.constants}
        return ", ".join(f"{name}={value}" for name, value in settings.items() if value is not None) or "the defaults"


@attrs.frozen
class Trial:
    """How a variant fared: its best time, or why it cannot be picked."""

    variant: Variant
    seconds: float | None
    problem: str = ""


class Launch(NamedTuple):
    threads: Varying[Extent]
    grid: Varying[Extent]
    shared: Varying[int]

    def settings(self, variant: Variant) -> dict[str, Any]:
        """The keywords that launch `variant`."""
        given = {name: value(variant) if callable(value) else value for name, value in self._asdict().items()}
        return given | {"block": variant.block}


@attrs.frozen
class Tuned:
    """A kernel with its fastest block and constants, from `Kernel.tune`."""

    kernel: Kernel  # specialised for the constants
    best: Variant
    trials: tuple[Trial, ...] = attrs.field(repr=False)
    remembered: bool  # it came from the cache, so nothing ran

    @property
    def block(self) -> Extent:
        return self.best.block

    @property
    def constants(self) -> Mapping[str, Any]:
        return self.best.constants

    def __call__(
        self, *args: Any, threads: Varying[Extent] = None, grid: Varying[Extent] = None, shared: Varying[int] = 0
    ) -> None:
        """Queue a run, as `Kernel` does."""
        best = self.best
        self.kernel(
            *args,
            threads=threads(best) if callable(threads) else threads,
            grid=grid(best) if callable(grid) else grid,
            shared=shared(best) if callable(shared) else shared,
            block=best.block,
        )

    def __str__(self) -> str:
        ranked = sorted(self.trials, key=_time_of)
        lines = (f"  {each.variant}: {each.problem or format_time(each.seconds or 0)}" for each in ranked)
        return "\n".join([f"{self.kernel.name} is fastest with {self.best}", *lines])


def tune(
    kernel: Kernel,
    args: Sequence[Any],
    launch: Launch,
    blocks: Blocks,
    constants: Mapping[str, Iterable[Any]],
    tolerance: float | None,
    again: bool,
) -> Tuned:
    """See `Kernel.tune`."""
    if tolerance is not None and not (isinstance(tolerance, Real) and 0 <= tolerance < 1):
        raise InvalidArgument(f"tolerance is a relative error from 0 up to 1, not {tolerance!r}")
    device = _device_of(kernel, args)
    refuse_recording(device, "tune a kernel")
    variants = _variants(launch, blocks, constants)
    key = _key(kernel, device, args, [(each.constants, launch.settings(each)) for each in variants], tolerance)
    if not again and (stored := cache.fetch(key)):
        trials = [Trial(variant, *outcome) for variant, outcome in zip(variants, json.loads(stored), strict=True)]
    else:
        stored, trials = None, _Contest(kernel, Workbench(device, args), launch, tolerance).hold(variants)
        cache.store(key, json.dumps([(trial.seconds, trial.problem) for trial in trials]).encode())
    best = min(trials, key=_time_of).variant
    return Tuned(kernel.specialize(**best.constants), best, tuple(trials), remembered=stored is not None)


def _time_of(trial: Trial) -> float:
    return math.inf if trial.seconds is None else trial.seconds


def _device_of(kernel: Kernel, args: Sequence[Any]) -> Device:
    devices = list({arg.device: None for arg in args if isinstance(arg, Tensor)})
    if not devices:
        raise InvalidArgument(f"{kernel.name}: tuning compares results, so it needs a Tensor among the arguments")
    if len(devices) > 1:
        raise InvalidBuffer(f"{kernel.name}: its tensors are on both {devices[0].id} and {devices[1].id}")
    return devices[0]


def _variants(launch: Launch, blocks: Blocks, constants: Mapping[str, Iterable[Any]]) -> list[Variant]:
    if not isinstance(constants, Mapping):
        raise InvalidArgument(f'constants maps each name to its values, as in {{"TILE": [16, 32]}}, not {constants!r}')
    if blocks is None and not constants:
        if launch.threads is None or callable(launch.threads):
            raise InvalidArgument("there is nothing to tune: give blocks= or constants=, or a plain threads=")
        blocks = _USUAL_BLOCKS.get(len(launch.threads) if isinstance(launch.threads, tuple) else 1)
    if not callable(blocks):
        blocks = [None] if blocks is None else _candidates("blocks", blocks)
    variants: list[Variant] = []
    for values in itertools.product(*(_candidates(f"constant {name}", each) for name, each in constants.items())):
        chosen = MappingProxyType(dict(zip(constants, values, strict=True)))
        its_blocks = _candidates("blocks", blocks(chosen)) if callable(blocks) else blocks
        variants += (Variant(block, chosen) for block in its_blocks)
        if len(variants) > _MAX_VARIANTS:
            raise InvalidArgument(f"blocks and constants make more than {_MAX_VARIANTS} variants; list fewer")
    return variants


def _candidates(what: str, values: Iterable[T]) -> list[T]:
    # A set has no first, and the first is what the others must agree with.
    ordered = isinstance(values, Iterable) and not isinstance(values, str | bytes | Mapping | set | frozenset)
    if not (ordered and (listed := list(itertools.islice(values, _MAX_VARIANTS + 1)))):
        raise InvalidArgument(f"{what} takes a list of the values to try, not {values!r}")
    return listed


def _key(kernel: Kernel, device: Device, args: Sequence[Any], *request: object) -> str:
    """A float argument seldom changes what is fastest, and often changes from call to call, so it is left out."""
    toolchain = device.toolchain
    hardware = device.backend, device.name, device.info.units, device.driver_version, toolchain.version
    arguments = [
        (arg.dtype, arg.shape, arg.aligned) if isinstance(arg, Tensor) else "float" if isinstance(arg, float) else arg
        for arg in args
    ]
    return cache.fingerprint("tuning", kernel.program.key(toolchain), kernel.name, repr((hardware, arguments, request)))


class _Contest:
    """Runs each variant once to see that it agrees with the first, then times those that do."""

    def __init__(self, kernel: Kernel, bench: Workbench, launch: Launch, tolerance: float | None) -> None:
        self.kernel, self.bench, self.launch, self.tolerance = kernel, bench, launch, tolerance
        self.wanted: dict[int, Array] | None = None

    def hold(self, variants: Sequence[Variant]) -> list[Trial]:
        errors: dict[int, Error] = {}
        differing: dict[int, str] = {}
        for place, variant in enumerate(variants):
            try:
                if difference := self._compare(variant):
                    differing[place] = difference
            except Error as error:
                self.bench.device.check()
                errors[place] = type(error)(error.message)  # its tracebacks would keep the copies in use
        problems = {place: _summary(error) for place, error in errors.items()} | differing
        agreeing = [place for place in range(len(variants)) if place not in problems]
        if not agreeing:
            raise type(errors[0])(f"no variant of {self.kernel.name} runs. With {variants[0]}: {errors[0].message}")
        if len(differing) >= len(agreeing):  # then the first is as likely to be the wrong one
            dissent = "".join(f"\n  {variants[place]}: {difference}" for place, difference in differing.items())
            raise ValidationFailed(
                f"too few variants of {self.kernel.name} agree with {variants[agreeing[0]]} to say which is right; "
                f"leave out the wrong ones or, if it is only rounding, raise tolerance={dissent}"
            )
        times = dict(zip(agreeing, self._best_times([variants[place] for place in agreeing]), strict=True))
        return [Trial(variant, times.get(place), problems.get(place, "")) for place, variant in enumerate(variants)]

    def _compare(self, variant: Variant) -> str:
        """How its results differ from those of the first variant that ran, if they do."""
        if self.wanted is None:
            self.wanted = self._reference(variant)
            return ""
        self._run_guarded(variant)
        index = self.bench.differing(self.wanted, self.tolerance)
        parameters = self._specialized(variant).parameters
        return "" if index is None else f"it gives another result in `{parameters[index].name}`"

    def _reference(self, variant: Variant) -> dict[int, Array]:
        bench = self.bench
        bench.reset()
        before = bench.contents()
        self._run_guarded(variant)
        if bench.differing(before, self.tolerance) is None:
            # The outputs held the result already, so a variant that skipped work would look right, and fast.
            parameters = self._specialized(variant).parameters
            writable = [
                each for index, each in bench.tensors.items() if "const" not in parameters[index].declared.split()
            ]
            # Among several, integers may be sizes or indices, which the kernel needs as they are.
            bench.zeroed = [each for each in writable if each.dtype.floating or len(writable) == 1]
            self._run_guarded(variant)
        return bench.contents()

    def _run_guarded(self, variant: Variant) -> None:
        self._run(variant)
        if self.bench.overrun():
            raise ValidationFailed("it writes outside its tensors")

    def _best_times(self, variants: Sequence[Variant]) -> list[float]:
        """In rounds, so that a clock that ramps or a neighbour that wakes falls on them all alike."""
        best = [math.inf] * len(variants)
        deadline = time.perf_counter() + _PATIENCE * len(variants)
        for finished in range(1, _MAX_ROUNDS + 1):
            best = [min(so_far, self._run(variant)) for so_far, variant in zip(best, variants, strict=True)]
            if finished >= _MIN_ROUNDS and time.perf_counter() > deadline:
                break
        return best

    def _run(self, variant: Variant) -> float:
        """Seconds for one launch. Each has a fresh start, as a kernel that appends or counts could not run twice."""
        kernel, settings = self._specialized(variant), self.launch.settings(variant)
        self.bench.reset()
        with self.bench.device.timer() as timer:
            kernel(*self.bench.args, **settings)
        return timer.seconds

    def _specialized(self, variant: Variant) -> Kernel:
        return self.kernel.specialize(**variant.constants)


def _summary(error: Error) -> str:
    """One line of it. A compiler's log starts with the source that it quotes."""
    lines = error.message.splitlines() or [""]
    return f"{error.name}: {next((line for line in lines if 'error' in line), lines[0]).strip()}"

"""A kernel, and its checked launch."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import attrs
import numpy as np

from gpucore.compiler import checking, faults
from gpucore.compiler.arguments import UNFIT, Accepted, packer
from gpucore.compiler.geometry import Extent, plan
from gpucore.compiler.native import kernel_names
from gpucore.compiler.program import Program
from gpucore.compiler.source import Folders, Source, c_constants
from gpucore.core import tracing
from gpucore.core.device import Device
from gpucore.core.driver import failure_of
from gpucore.core.errors import CompileFailed, DtypeMismatch, Error, InvalidArgument, InvalidBuffer, LaunchFailed
from gpucore.core.lease import Lease
from gpucore.core.locking import cached_property, postponing_forks
from gpucore.core.sealed import Sealed
from gpucore.core.tensor import Tensor
from gpucore.core.toolchain import Entry, Geometry, Launcher, Parameter
from gpucore.registry import resolve

if TYPE_CHECKING:
    from gpucore.compiler.tuning import Blocks, Tuned, Varying

_FLOATS = (float, np.floating)
_MAX_GEOMETRIES = 256
_MAX_VARIANTS = 64  # that `specialize` keeps alive


@attrs.frozen  # slots are read faster than a named tuple is unpacked
class _Loaded:
    launcher: Launcher
    geometries: dict[Any, Geometry | tuple[()]]


@attrs.frozen
class _Layout:
    """What each launch needs of the signature."""

    name: str
    length: int
    pointers: list[tuple[int, Accepted, int]]  # each one's position, its element types, and the bits that misalign it
    pack: Callable[..., bytes]
    reports: bool  # it has an assert, or is checked


class Kernel(Sealed):
    """A function that runs on a device, compiled for each one at its first launch there.

    `name` picks one of several in the source. `constants` become macros; `options` go to the compiler.
    With `overlap`, it may start before the kernel ahead ends, and must call `await_previous_kernel()`.
    With `checked`, a launch waits for the kernel, and raises LaunchFailed if it indexed out of bounds.
    """

    def __init__(
        self,
        source: "str | Source | partial[Source]",
        name: str | None = None,
        *,
        constants: Mapping[str, Any] | None = None,
        include_dirs: Folders = (),
        options: str | Sequence[str] = (),
        overlap: bool = False,
        checked: bool | None = None,
    ) -> None:
        if not isinstance(source, str | Source | partial):
            raise InvalidArgument(f"a kernel is made from source text, not {type(source).__name__}; try from_file")
        options = options.split() if isinstance(options, str) else options
        instance = name if isinstance(name, str) and "<" in name else ""
        self._source = Source.from_string(source, include_dirs) if isinstance(source, str) else source
        self._name, self._settings = name, (c_constants(constants or {}), tuple(options), instance)
        if isinstance(self._source, Source):  # its faults show now. gpucore's own are read only if they are used.
            self.name  # noqa: B018
        self.overlap, self._asked_checked = overlap, checked
        self._checks_if_it_can = checked is None and checking.wanted_everywhere()
        self._loaded: dict[Device, _Loaded] = {}
        self._guarded: dict[tuple[Device, bool], tuple[_Loaded, Callable[..., bytes], faults.Reporting]] = {}
        self._specialized: dict[tuple[Any, ...], Kernel] = {}
        self._layout: _Layout | None = None

    @classmethod
    def from_file(
        cls, path: str | os.PathLike[str], name: str | None = None, *, include_dirs: Folders = (), **settings: Any
    ) -> Self:
        """The kernel in a source file. Errors name that file and its lines. Other settings are as for `Kernel`."""
        return cls(Source.from_file(path, include_dirs), name, **settings)

    def specialize(self, **constants: Any) -> "Kernel":
        """This kernel with more constants, or other values for them. The latest variants are kept, and made once."""
        values = constants.values()
        # 1 equals 1.0 and True, and 0.0 equals -0.0.
        key = (*constants.items(), *[repr(each) if isinstance(each, _FLOATS) else type(each) for each in values])
        try:
            return self._specialized[key]
        except (KeyError, TypeError):
            source, inherited, options, _ = attrs.astuple(self.program, recurse=False)
        settings: dict[str, Any] = {"options": options, "overlap": self.overlap, "checked": self._asked_checked}
        kernel = self._specialized[key] = Kernel(source, self.name, constants=inherited | constants, **settings)
        for old in [*self._specialized][:-_MAX_VARIANTS]:
            self._specialized.pop(old, None)
        return kernel

    @cached_property
    def program(self) -> Program:
        """The whole source with its settings, which compiles and caches the binaries."""
        return Program(self._source if isinstance(self._source, Source) else self._source(), *self._settings)

    @cached_property
    def name(self) -> str:
        """The name of the function that a call launches. It may be left out where the source has only one."""
        return _only_kernel(self.program) if self._name is None else self._name

    @cached_property
    def parameters(self) -> tuple[Parameter, ...]:
        """The name and type of each parameter, against which a call's arguments are checked."""
        return self.program.parameters(self.name)

    @property
    def checked(self) -> bool:
        """Whether it runs in checked mode, where an index out of bounds raises `LaunchFailed`."""
        return bool(self._asked_checked) or (self._checks_if_it_can and self._portable)

    @cached_property
    def _portable(self) -> bool:
        return self.program.is_portable()

    def load(self, device: Device | str | None = None) -> Launcher:
        """Compile and load it now instead of at its first launch."""
        device = resolve(device)
        device.call((launcher := self._launcher(device)).warm)
        return launcher

    def max_threads(self, device: Device | str | None = None) -> int:
        """The most threads that a block of it can have, which may be fewer than the device allows. This compiles it."""
        return self._launcher(resolve(device)).max_threads

    def _launcher(self, device: Device) -> Launcher:
        if device not in self._loaded:
            if self.checked or self.program.asserts():
                self._loaded[device] = self._load_guarded(device, self.checked)[0]
            else:
                self._loaded[device] = self._load(device, False, False)
        return self._loaded[device].launcher

    def _load(self, device: Device, checked: bool, reports: bool) -> _Loaded:
        device.check()
        binary = self.program.binary(device.toolchain, checked)
        parameters = faults.with_report(self.parameters, checked) if reports else self.parameters
        entry = Entry(self.program.symbol(self.name, binary, device.toolchain), parameters, self.overlap)
        return _Loaded(device.call(device.raw_load, binary, entry), {})

    def _load_guarded(self, device: Device, checked: bool) -> tuple[_Loaded, Callable[..., bytes], faults.Reporting]:
        if (device, checked) not in self._guarded:
            loaded = self._load(device, checked, True)
            reporting = faults.Reporting.of(partial(self.program.explain, device.toolchain, checked, self.name))
            self._guarded[device, checked] = loaded, packer(faults.with_report(self.parameters, checked)), reporting
        return self._guarded[device, checked]

    def _prepare(self, device: Device | None, args: Sequence[Any] = ()) -> _Layout:
        """Loading comes first where it can, since a first compilation reads the signature while it waits."""
        if isinstance(device := next((each.device for each in args if type(each) is Tensor), device), Device):
            self._launcher(device)
        pointers = [(i, Accepted(p), p.alignment - 1) for i, p in enumerate(self.parameters) if p.pointer]
        reports = self.checked or self.program.asserts()
        self._layout = _Layout(self.name, len(self.parameters), pointers, packer(self.parameters), reports)
        return self._layout

    def __call__(
        self,
        *args: Any,
        threads: Extent = None,
        grid: Extent = None,
        block: Extent = None,
        shared: int = 0,
        device: Device | None = None,
    ) -> None:
        """Queue a run on the tensors' device: of at least `threads` threads, or of `grid` blocks of `block` each."""
        layout = self._layout or self._prepare(device, args)
        if len(args) != layout.length:
            declared = ", ".join(parameter.declared for parameter in self.parameters)
            raise InvalidArgument(f"{self.name}({declared}) takes {layout.length} arguments, not {len(args)}")

        values, leases = [*args], []
        for index, accepted, misaligned in layout.pointers:
            tensor = args[index]
            if (
                type(tensor) is Tensor
                and (lease := tensor.buffer.lease)
                and accepted[tensor.dtype]
                and tensor.device is (device := device or tensor.device)
                and not (misaligned and tensor.signature[2] & misaligned)
            ):
                values[index] = lease.block.address + tensor.offset
            elif tensor is None and self.parameters[index].optional:
                values[index], lease = 0, None
            else:
                raise self._bad_pointer(self.parameters[index], tensor, device)
            leases.append(lease)
        try:
            arguments = layout.pack(*values)
        except UNFIT:
            raise self._bad_scalar(values) from None
        if layout.reports or (checking.threads and self._must_check()):
            self._launch_guarded(resolve(device), args, values, leases, (threads, grid, block, shared))
            return

        try:
            loaded = self._loaded[device]  # type: ignore[index]
            launcher, geometry = loaded.launcher, loaded.geometries[threads, grid, block, shared]
        except (KeyError, TypeError):
            device = resolve(device)
            launcher = self._launcher(device)
            geometry = self._plan(self._loaded[device], threads, grid, block, shared)
        assert device
        _queue(device, layout.name, launcher, geometry, arguments, leases)

    def planned(
        self, device: Device, *last: Any, threads: Extent = None, grid: Extent = None, block: Extent = None
    ) -> Callable[..., None]:
        """A launch that lacks only its first arguments. It leaves their types and devices for an op to check."""
        launcher, request = self._launcher(device), (threads, grid, block, 0)
        layout = self._layout or self._prepare(device)
        name, pack, reports = layout.name, layout.pack, layout.reports
        geometry = self._plan(self._loaded[device], *request)

        def launch(*first: Any) -> None:
            values = []
            leases: list[Lease | None] = []
            for value in first:
                if type(value) is Tensor:
                    leases.append(lease := value.buffer.lease or value.buffer.hold())
                    value = lease.block.address + value.offset
                elif value is None:
                    leases.append(None)
                    value = 0
                values.append(value)
            values += last
            if reports or (checking.threads and self._must_check()):
                self._launch_guarded(device, first, values, leases, request)
            else:
                _queue(device, name, launcher, geometry, pack(*values), leases)

        return launch

    def tune(
        self,
        *args: Any,
        threads: "Varying[Extent]" = None,
        grid: "Varying[Extent]" = None,
        shared: "Varying[int]" = 0,
        blocks: "Blocks" = None,
        constants: Mapping[str, Iterable[Any]] | None = None,
        tolerance: float | None = None,
        again: bool = False,
    ) -> "Tuned":
        """The fastest of `blocks` and of the values of `constants` on these arguments, remembered for their device.

        Variants run on copies of the tensors, and must agree with the first to within `tolerance`.
        `threads`, `grid` and `shared` may be functions of the variant, and `blocks` one of its constants.
        """
        with postponing_forks():
            from gpucore.compiler.tuning import Launch, tune

        return tune(self, args, Launch(threads, grid, shared), blocks, constants or {}, tolerance, again)

    def _must_check(self) -> bool:
        return checking.wanted_here() and self._portable

    def _launch_guarded(
        self,
        device: Device,
        args: Sequence[Any],
        values: list[Any],
        leases: list[Lease | None],
        request: tuple[Any, ...],
    ) -> None:
        """A checked launch waits for its report. An assert's, or one in a graph, is read at the next wait."""
        checked = self.checked or self._must_check()
        loaded, pack, reporting = self._load_guarded(device, checked)
        geometry, waits = self._plan(loaded, *request), checked and not device.local.recording
        report = faults.Report(device) if waits else faults.Report.shared(device)
        values += [report.lease.block.address, reporting.number]
        if checked:
            tensors = (each for each, parameter in zip(args, self.parameters, strict=False) if parameter.pointer)
            values += [request[-1], *(0 if each is None else each.nbytes for each in tensors)]
        report.expect(reporting)
        try:
            _queue(device, self.name, loaded.launcher, geometry, pack(*values), [*leases, report.lease])
        except LaunchFailed:
            if waits:
                report()  # a bad index explains more than the race that came of it
            raise
        if waits:
            report()

    def _plan(self, loaded: _Loaded, *request: Any) -> Geometry | tuple[()]:
        launcher, geometries = loaded.launcher, loaded.geometries
        try:
            geometry = plan(launcher, *request)
        except InvalidArgument as error:
            raise InvalidArgument(f"{self.name}: {error.message}") from None
        if len(geometries) >= _MAX_GEOMETRIES:
            geometries.clear()
        geometries[request] = geometry
        return geometry

    def _bad_pointer(self, parameter: Parameter, given: Any, device: Device | None) -> Error:
        where = f"{self.name}: `{parameter.declared}`"
        if not isinstance(given, Tensor):
            return InvalidArgument(f"{where} takes a Tensor, as from device.asarray, not {type(given).__name__}")
        if not given.buffer.lease:
            return InvalidBuffer(f"{where} was given a freed tensor ({given.buffer.name})")
        if not Accepted(parameter)[given.dtype]:
            advice = "; np.dtype(..., align=True) lays fields out as C does" * bool(given.dtype.storage.names)
            return DtypeMismatch(f"{where} takes {parameter.dtype}, not {given.dtype}{advice}")
        if not isinstance(device, Device | None):
            return InvalidArgument(f"{self.name} runs on its tensors' device, so leave out device={device!r}")
        if device and given.device is not device:
            return InvalidBuffer(f"{where} is on {given.device.id}, but the launch is on {device.id}")
        return InvalidArgument(f"{where} must start on a multiple of {parameter.alignment} bytes, unlike this slice")

    def _bad_scalar(self, values: list[Any]) -> Error:
        for parameter, value in zip(self.parameters, values, strict=True):
            try:
                packer((attrs.evolve(parameter, offset=0),))(value)
            except UNFIT:
                return InvalidArgument(
                    f"{self.name}: `{parameter.declared}` cannot hold {value!r} as {parameter.dtype}"
                )
        raise AssertionError("the arguments packed one by one, but not together")

    def __repr__(self) -> str:
        return f"<Kernel {self.name} of {self.program.source.label}>"


def _queue(
    device: Device,
    name: str,
    launcher: Launcher,
    geometry: Geometry | tuple[()],
    arguments: bytes,
    leases: Sequence[Lease | None],
) -> None:
    if device.problem:
        device.check()
    if not geometry:
        return
    if tracing.watchers:  # a recording or a profile
        tracing.queue(device, launcher.step(geometry, arguments, leases), leases, "kernel", name)
        return
    try:
        launcher.launch(geometry, arguments, leases)
    except Exception as error:
        raise failure_of(device, error) from error


def _only_kernel(program: Program) -> str:
    label, names = program.source.label, kernel_names(program.source.text)
    if len(names) != 1:  # a macro may write one, or an #if hide one
        names = list(program.interface().kernels) or names
    if not names:
        raise CompileFailed(
            f"{label} has no kernel, such as `__global__ void name(...) {{...}}`; a path goes to Kernel.from_file"
        )
    if len(names) > 1:
        raise InvalidArgument(f"{label} has the kernels {', '.join(names)}; choose one with name=")
    return names[0]

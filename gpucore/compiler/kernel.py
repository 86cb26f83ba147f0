"""A kernel, and its checked launch."""

import os
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, TypeAlias

import attrs

from gpucore.compiler.geometry import Extent, plan
from gpucore.compiler.program import Program
from gpucore.compiler.signature import kernel_names, packer, parameters_of
from gpucore.compiler.source import Folders, Source, c_constants
from gpucore.core import dtypes, tracing
from gpucore.core.device import Device
from gpucore.core.errors import CompileFailed, DtypeMismatch, Error, InvalidArgument, InvalidBuffer
from gpucore.core.locking import cached_property, postponing_forks
from gpucore.core.pool import Lease
from gpucore.core.tensor import Tensor
from gpucore.core.toolchain import Entry, Geometry, Launcher, Parameter
from gpucore.registry import resolve

if TYPE_CHECKING:
    from gpucore.compiler.tuning import Blocks, Tuned, Varying

_Loaded: TypeAlias = tuple[Launcher, dict[Any, Geometry | tuple[()]]]
_MAX_GEOMETRIES = 256


class Kernel:
    """A function that runs on a device, compiled for each one at its first launch there.

    `name` picks one of several in the source. `constants` become macros; `options` go to the compiler.
    With `overlap`, it may start before the kernel ahead ends, and must call `await_previous_kernel()`.
    """

    def __init__(
        self,
        source: str | Source,
        name: str | None = None,
        *,
        constants: Mapping[str, Any] | None = None,
        include_dirs: Folders = (),
        options: str | Sequence[str] = (),
        overlap: bool = False,
    ) -> None:
        if not isinstance(source, str | Source):
            raise InvalidArgument(f"a kernel is made from source text, not {type(source).__name__}; try from_file")
        if isinstance(source, str):
            source = Source.from_string(source, include_dirs)
        if name is None:
            names = kernel_names(source.text)
            if not names:
                raise CompileFailed(
                    f"{source.label} has no kernel written out as `KERNEL void name(...) {{...}}`; "
                    "one that a macro makes is not seen, and a path goes to Kernel.from_file"
                )
            if len(names) > 1:
                raise InvalidArgument(f"{source.label} has the kernels {', '.join(names)}; choose one with name=")
            name = names[0]
        self.name, self.overlap = name, overlap
        options = options.split() if isinstance(options, str) else options
        self.program = Program(source, c_constants(constants or {}), tuple(options))
        self._loaded: dict[Device, _Loaded] = {}
        self._specialized: dict[tuple[Any, ...], Kernel] = {}

    @classmethod
    def from_file(
        cls, path: str | os.PathLike[str], name: str | None = None, *, include_dirs: Folders = (), **settings: Any
    ) -> Self:
        return cls(Source.from_file(path, include_dirs), name, **settings)

    def specialize(self, **constants: Any) -> "Kernel":
        """This kernel with more constants, or other values for them. Each variant is made once."""
        key = (*constants.items(), *map(type, constants.values()))
        if (kernel := self._specialized.get(key)) is None:
            source, inherited, options = attrs.astuple(self.program, recurse=False)
            kernel = Kernel(source, self.name, constants=inherited | constants, options=options, overlap=self.overlap)
            self._specialized[key] = kernel
        return kernel

    @cached_property
    def parameters(self) -> tuple[Parameter, ...]:
        return parameters_of(self.program.source.text, self.name, self.program.constants)

    def load(self, device: Device | str | None = None) -> Launcher:
        """Compile and load it now instead of at its first launch."""
        device = resolve(device)
        if device not in self._loaded:
            device.check()
            binary = self.program.binary(device.toolchain)
            entry = Entry(self.name, self.parameters, self.overlap)
            self._loaded[device] = device.call(device.raw_load, binary, entry), {}
        return self._loaded[device][0]

    @cached_property
    def _layout(self) -> tuple[int, list[tuple[int, frozenset[dtypes.DType], int]], Any]:
        """What each launch needs of the signature: its length, each pointer's demands, and the packing."""
        pointers = [(i, _accepted(p), p.alignment - 1) for i, p in enumerate(self.parameters) if p.pointer]
        return len(self.parameters), pointers, packer(self.parameters).pack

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
        count, pointers, pack = self._layout
        if len(args) != count:
            declared = ", ".join(parameter.declared for parameter in self.parameters)
            raise InvalidArgument(f"{self.name}({declared}) takes {count} arguments, not {len(args)}")

        values, leases = [*args], []
        for index, accepted, misaligned in pointers:
            tensor = args[index]
            if (
                type(tensor) is Tensor
                and (lease := tensor.buffer.lease)
                and tensor.dtype in accepted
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
            arguments = pack(*values)
        except (struct.error, OverflowError, TypeError):
            raise self._bad_scalar(values) from None

        try:
            launcher, geometries = self._loaded[device]  # type: ignore[index]
            geometry = geometries[threads, grid, block, shared]
        except (KeyError, TypeError):
            device = resolve(device)
            launcher, geometry = self._plan(device, threads, grid, block, shared)
        assert device
        _queue(device, self.name, launcher, geometry, arguments, leases)

    def planned(
        self, device: Device, *last: Any, threads: Extent = None, grid: Extent = None, block: Extent = None
    ) -> Callable[..., None]:
        """A launch that lacks only its first arguments. It leaves their types and devices for an op to check."""
        pack, (launcher, geometry) = self._layout[2], self._plan(device, threads, grid, block, 0)

        def launch(*first: Any) -> None:
            values, leases = [], []
            for value in first:
                if type(value) is Tensor:
                    leases.append(lease := value.buffer.lease or value.buffer.hold())
                    value = lease.block.address + value.offset
                elif value is None:
                    leases.append(None)
                    value = 0
                values.append(value)
            values += last
            _queue(device, self.name, launcher, geometry, pack(*values), leases)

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

    def _plan(self, device: Device, *request: Any) -> tuple[Launcher, Geometry | tuple[()]]:
        self.load(device)
        launcher, geometries = self._loaded[device]
        try:
            geometry = plan(launcher, *request)
        except InvalidArgument as error:
            raise InvalidArgument(f"{self.name}: {error.message}") from None
        if len(geometries) >= _MAX_GEOMETRIES:
            geometries.clear()
        geometries[request] = geometry
        return launcher, geometry

    def _bad_pointer(self, parameter: Parameter, given: Any, device: Device | None) -> Error:
        where = f"{self.name}: `{parameter.declared}`"
        if not isinstance(given, Tensor):
            return InvalidArgument(f"{where} takes a Tensor, as from device.asarray, not {type(given).__name__}")
        if not given.buffer.lease:
            return InvalidBuffer(f"{where} was given a freed tensor ({given.buffer.name})")
        if given.dtype not in _accepted(parameter):
            return DtypeMismatch(f"{where} takes {parameter.dtype}, not {given.dtype}")
        if not isinstance(device, Device | None):
            return InvalidArgument(f"{self.name} runs on its tensors' device, so leave out device={device!r}")
        if device and given.device is not device:
            return InvalidBuffer(f"{where} is on {given.device.id}, but the launch is on {device.id}")
        return InvalidArgument(f"{where} must start on a multiple of {parameter.alignment} bytes, unlike this slice")

    def _bad_scalar(self, values: list[Any]) -> Error:
        for parameter, value in zip(self.parameters, values, strict=True):
            try:
                packer((attrs.evolve(parameter, offset=0),)).pack(value)
            except (struct.error, OverflowError, TypeError):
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
        raise device.failure(error) from error


def _accepted(pointer: Parameter) -> frozenset[dtypes.DType]:
    if pointer.dtype is None:
        return frozenset(dtypes.ALL)
    if pointer.dtype is dtypes.uint8:
        return frozenset(dtype for dtype in dtypes.ALL if dtype.quantized) | {dtypes.uint8, dtypes.bool_}
    return frozenset([pointer.dtype])

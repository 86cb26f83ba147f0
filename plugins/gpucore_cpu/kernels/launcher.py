"""Runs a kernel's blocks on the pool's threads."""

import functools
import math
import pickle
import struct
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gpucore import CompileFailed, LaunchFailed
from gpucore.plugin import Array, Entry, Geometry, Launcher, Lease, Step, cache
from gpucore_cpu import native
from gpucore_cpu.kernels import monitor, printing
from gpucore_cpu.kernels.frame import MARGIN, TALLY_BYTES, Built, Header
from gpucore_cpu.kernels.toolchain import Binary
from gpucore_cpu.kernels.variants import Variant, variants_for
from gpucore_cpu.native import machine
from gpucore_cpu.native.guard import undisturbed
from gpucore_cpu.native.threads import run

_MAX_SHARED = 227 << 10  # as on an H100
_MAX_PLANS = 256
_CLAIM_INSTRUCTIONS = 16384  # some microseconds of work, which is worth handing to another thread
_TALLIED_GANGS = 16  # fewer would not repay the sweeps over a tally
_MAX_RUN = 1 << 16  # blocks
_PAGE = 4096


class _Loaded:
    """Machine code in memory. It is unloaded by the next load, since a finalizer may run where LLVM must not."""

    def __init__(self, built: Built, form: native.Form) -> None:
        while _dropped:
            _dropped.pop().close()
        engine = machine.load(built.code, form)
        self.built, self.address = built, engine.get_function_address("entry")
        weakref.finalize(self, _dropped.append, engine).atexit = False


class _Plan(NamedTuple):
    """How to launch one geometry."""

    start: bytes  # of a frame, up to the arguments
    blocks: int
    grain: int
    header: Header
    reports: bool  # Python has work to do after the launch
    tallied: tuple[int, ...]
    loaded: _Loaded
    workspace: Array


_dropped: list[Any] = []
_workspaces: "weakref.WeakValueDictionary[int, Array]" = weakref.WeakValueDictionary()


class CpuLauncher(Launcher):
    def __init__(self, binary: bytes, entry: Entry) -> None:
        self._name = entry.name
        self._binary: Binary = pickle.loads(binary)
        self._key = cache.fingerprint(entry.name, binary.hex())
        self._traits = self._binary.traits[entry.name]
        if (static := self._traits.shared_bytes) > _MAX_SHARED:
            raise CompileFailed(
                f"{entry.name} has {static:,} bytes of shared memory, over the limit of {_MAX_SHARED:,}"
            )
        self.max_threads = min(self._traits.max_threads, 1024)
        self.max_shared = _MAX_SHARED - static
        self._loaded: dict[tuple[Variant, ...], _Loaded] = {}
        self._plans: dict[Geometry, _Plan] = {}

    def warm(self) -> None:
        """For the default block."""
        self._load(variants_for(self._traits, (16, 16, 1) if self._traits.rows else (256, 1, 1)))

    def launch(self, geometry: Geometry, arguments: bytes, leases: Sequence[Lease | None]) -> None:
        plan = self._plans.get(geometry) or self._plan(geometry)
        if plan.tallied:
            plan = _for_arguments(plan, leases)
        if plan.reports:
            self._run_and_report(plan, geometry, arguments)
        else:
            run(plan.start + arguments)

    def step(self, geometry: Geometry, arguments: bytes, leases: Sequence[Lease | None]) -> Step:
        plan = _for_arguments(self._plans.get(geometry) or self._plan(geometry), leases)
        if plan.reports:
            return functools.partial(self.launch, geometry, arguments, leases)
        return native.Step(plan.blocks, plan.grain, plan.start + arguments, (plan, leases), (self._name,))

    def _run_and_report(self, plan: _Plan, geometry: Geometry, arguments: bytes) -> None:
        built, header = plan.loaded.built, plan.header
        printed = np.zeros(printing.RECORDS + printing.CAPACITY if built.formats else 0, np.int64)
        findings = np.zeros(native.thread_count() * monitor.FINDING_WORDS, np.int64)
        workspace = np.zeros(plan.workspace.shape, np.uint8) if self._traits.monitored else plan.workspace
        header = header._replace(
            printed=printed.ctypes.data, findings=findings.ctypes.data, workspace=_start(workspace)
        )
        run(_frame_start(plan.loaded, plan.blocks, plan.grain, header) + arguments)
        if built.formats:
            printing.flush(printed, built.formats)
        if problem := monitor.describe(findings, built.sites, geometry[:3], geometry[3:6]):
            raise LaunchFailed(f"{self._name}: {problem}")

    def _plan(self, geometry: Geometry) -> _Plan:
        grid, block, traits = geometry[:3], geometry[3:6], self._traits
        loaded = self._load(variants_for(traits, block))
        built, threads, blocks = loaded.built, math.prod(block), math.prod(grid)
        gangs = built.variant.gangs(block)
        shared = _round_up(traits.shared_bytes + geometry[6], 64) + MARGIN
        tallies = shared + (_round_up(monitor.state_bytes(shared, built.granule), 64) if traits.monitored else 0)
        contexts = tallies + TALLY_BYTES * len(built.tallied) + MARGIN
        seat_bytes = _round_up(contexts + built.context_bytes * (gangs if built.barriers else 1) + MARGIN, _PAGE)
        workspace = _workspace(seat_bytes * native.thread_count())
        header = Header(
            *grid,
            *block,
            threads=threads,
            gangs=gangs,
            run=1 if built.scatters else _MAX_RUN,  # a transpose comes back to its tile's cache lines
            workspace=_start(workspace),
            seat_bytes=seat_bytes,
            monitor_offset=shared,
            contexts_offset=contexts,
            context_bytes=built.context_bytes,
            tallies_offset=tallies,
            tally_bytes=TALLY_BYTES if blocks * gangs >= _TALLIED_GANGS else 0,
            monitor=monitor.address() if traits.monitored else 0,
            granule=built.granule,
            printed_words=printing.CAPACITY,
        )
        grain = -(-_CLAIM_INSTRUCTIONS // (built.instructions * gangs)) if built.instructions else 1
        start, reports = _frame_start(loaded, blocks, grain, header), traits.monitored or bool(built.formats)
        if len(self._plans) >= _MAX_PLANS:
            self._plans.clear()
        plan = self._plans[geometry] = _Plan(start, blocks, grain, header, reports, built.tallied, loaded, workspace)
        return plan

    def _load(self, variants: tuple[Variant, ...]) -> _Loaded:
        form = native.current_form()

        def build() -> bytes:
            cache.note_miss(self._name, "this CPU")
            from gpucore_cpu.kernels import building

            kernel = pickle.loads(self._binary.trees)[self._name]
            try:
                return pickle.dumps(building.build(kernel, self._traits, variants, form))
            except RecursionError:
                raise CompileFailed(f"{self._name} is nested too deeply") from None

        if variants not in self._loaded:
            with undisturbed():
                built = machine.cached(build, form, self._key, machine.digest(Path(__file__).parent), repr(variants))
                self._loaded[variants] = _Loaded(pickle.loads(built), form)
        return self._loaded[variants]


def _for_arguments(plan: _Plan, leases: Sequence[Lease | None]) -> _Plan:
    """No tally, if the kernel could see a tallied array through another parameter."""
    for index in plan.tallied:
        tallied, others = leases[index], filter(None, [*leases[:index], *leases[index + 1 :]])
        if tallied and any(tallied.overlaps(0, tallied.block.size, other, 0, other.block.size) for other in others):
            header = plan.header._replace(tally_bytes=0)
            return plan._replace(header=header, start=_frame_start(plan.loaded, plan.blocks, plan.grain, header))
    return plan


def _frame_start(loaded: _Loaded, blocks: int, grain: int, header: Header) -> bytes:
    return struct.pack(f"={3 + len(header)}q", loaded.address, blocks, grain, *header)


def _workspace(nbytes: int) -> Array:
    """Steps run one at a time, so all that need about as much share one."""
    size = 1 << (nbytes - 1).bit_length()
    workspace = _workspaces.get(size)
    if workspace is None:
        workspace = _workspaces[size] = np.zeros(size + MARGIN + _PAGE, np.uint8)
    return workspace


def _start(workspace: Array) -> int:
    return _round_up(workspace.ctypes.data, _PAGE) + MARGIN


def _round_up(count: int, multiple: int) -> int:
    return count + -count % multiple

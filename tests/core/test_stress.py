"""Accounting stays exact through any order of calls, faults, interrupts and threads."""

import contextlib
import gc
import itertools
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

import gpucore
from gpucore.core.pool import block_size
from gpucore_mock import simulate
from gpucore_mock.device import CALLS

MIB = 1 << 20
DEVICE = {"memory": "16MiB", "features": {"host_view", "streams", "dlpack"}}
FAULTS = (MemoryError, OSError, KeyboardInterrupt)
SURVIVABLE = (gpucore.OutOfMemory, gpucore.BudgetExceeded, gpucore.DriverError, KeyboardInterrupt)
SOURCE = str(Path(gpucore.__file__).parent)


def assert_nothing_is_left(device, *, every_release_ran=True):
    device.heal()
    gc.collect()
    device.synchronize()
    device.release_cached()
    gc.collect()
    memory = device.memory()
    assert (memory.used, memory.cached, device.allocations()) == (0, 0, [])
    assert device.allocated == 0
    assert device.unreleased == 0 or not every_release_ran
    assert device.health()


class Usage(RuleBasedStateMachine):
    """The model is the bytes that each live buffer should hold."""

    which = st.integers(0, 100)
    having_buffers = precondition(lambda self: self.buffers)

    def __init__(self):
        super().__init__()
        self.scope = contextlib.ExitStack()
        self.scope.enter_context(simulate(DEVICE))
        self.device = gpucore.pick("mock")
        self.buffers, self.exports, self.graphs, self.stream = [], [], [], None
        self.contents = {}  # by name, for as long as anything holds the memory
        self.names = map(str, itertools.count())

    def chosen(self, which):
        return self.buffers[which % len(self.buffers)]

    @rule(nbytes=st.sampled_from([0, 1, 255, 256, 5000, MIB, 5 * MIB]), byte=st.integers(0, 255))
    def allocate(self, nbytes, byte):
        with contextlib.suppress(*SURVIVABLE), contextlib.ExitStack() as undo:
            buffer = undo.enter_context(self.device.allocate(nbytes, next(self.names)))
            buffer.write(np.full(nbytes, byte, np.uint8))
            self.buffers.append(buffer)
            self.contents[buffer.name] = np.full(nbytes, byte, np.uint8)
            undo.pop_all()

    @having_buffers
    @rule(which=which, explicitly=st.booleans())
    def let_go(self, which, explicitly):
        buffer = self.buffers.pop(which % len(self.buffers))
        if explicitly:
            buffer.free()

    @having_buffers
    @rule(first=which, second=which)
    def copy(self, first, second):
        target, source = self.chosen(first), self.chosen(second)
        nbytes = min(target.nbytes, source.nbytes) // 2
        with contextlib.suppress(*SURVIVABLE):
            target.copy_from(source, nbytes // 2, 0, nbytes)
            self.contents[target.name][nbytes // 2 :][:nbytes] = self.contents[source.name][:nbytes].copy()

    @having_buffers
    @rule(which=which)
    def read(self, which):
        buffer = self.chosen(which)
        with contextlib.suppress(*SURVIVABLE):
            assert np.array_equal(buffer.read(out=np.empty(buffer.nbytes, np.uint8)), self.contents[buffer.name])

    @having_buffers
    @rule(which=which)
    def read_on_a_stream_and_drop(self, which):
        """The copy is still queued when its source goes back to the pool."""
        source = self.buffers.pop(which % len(self.buffers))
        with contextlib.suppress(*SURVIVABLE), contextlib.ExitStack() as undo:
            undo.callback(source.free)
            target = undo.enter_context(self.device.allocate(source.nbytes, next(self.names)))
            self.stream = self.device.stream()
            with self.stream:
                target.copy_from(source)
            source.free()
            with self.device.allocate(source.nbytes) as newcomer:
                newcomer.write(bytes(source.nbytes))
            assert target.read() == self.contents[source.name].tobytes()

    @having_buffers
    @rule(which=which)
    def export(self, which):
        buffer = self.chosen(which)
        with contextlib.suppress(*SURVIVABLE):
            self.exports.append((buffer.name, np.from_dlpack(gpucore.Tensor(buffer, buffer.nbytes, "uint8"))))

    @having_buffers
    @rule(which=which, byte=st.integers(0, 255))
    def record(self, which, byte):
        if (buffer := self.chosen(which)).nbytes:
            with self.device.record() as graph:
                buffer.fill(byte)
            self.graphs.append((buffer.name, graph, byte))

    @precondition(lambda self: self.graphs)
    @rule()
    def replay(self):
        name, graph, byte = self.graphs[-1]
        with contextlib.suppress(*SURVIVABLE):
            graph.replay()
            self.contents[name][:] = byte

    @rule()
    def drop_exports_graphs_and_streams(self):
        self.exports, self.graphs, self.stream = self.exports[1:], self.graphs[1:], None

    @rule(budget=st.sampled_from([None, 0, 6000, 6 * MIB]))
    def set_budget(self, budget):
        with contextlib.suppress(*SURVIVABLE):
            self.device.set_budget(budget)

    @rule()
    def release_cached(self):
        with contextlib.suppress(*SURVIVABLE):
            self.device.release_cached()

    @rule(call=st.sampled_from(CALLS), fault=st.sampled_from(FAULTS), after=st.integers(0, 2))
    def inject(self, call, fault, after):
        self.device.inject(call, fault, after=after)

    @invariant()
    def the_books_are_exact(self):
        held = {buffer.name for buffer in self.buffers} | {holder[0] for holder in self.exports + self.graphs}
        self.contents = {name: self.contents[name] for name in held}
        with contextlib.suppress(KeyboardInterrupt):
            memory, allocations = self.device.memory(), self.device.allocations()
            assert {each.name: each.nbytes for each in allocations} == {n: c.size for n, c in self.contents.items()}
            assert memory.used == sum(each.nbytes for each in allocations) <= memory.peak
            assert memory.budget is None or memory.used <= memory.budget
            assert memory.cached + sum(block_size(each.nbytes) for each in allocations) == self.device.allocated

    def teardown(self):
        with self.scope:
            self.buffers = self.exports = self.graphs = self.stream = None
            assert_nothing_is_left(self.device)


TestUsage = Usage.TestCase
TestUsage.settings = settings(max_examples=100, stateful_step_count=80)


@pytest.fixture(autouse=True)
def quick_collection():
    """These tests collect often, and need not visit what other tests have left."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(autouse=True)
def only_interrupts_in_destructors(monkeypatch):
    """Python reports and drops what a destructor raises. Pytest's report would keep the frames, and their buffers."""
    kinds = set()
    monkeypatch.setattr(sys, "unraisablehook", lambda report: kinds.add(report.exc_type))
    yield
    assert kinds <= {KeyboardInterrupt}


@contextlib.contextmanager
def interrupted(point):
    """Raise KeyboardInterrupt at the given one of the places where a signal is handled: as a call starts or ends."""
    places, fired = itertools.count(), []

    def watch(frame, event, _):
        if event in ("call", "c_return") and frame.f_code.co_filename.startswith(SOURCE) and next(places) == point:
            fired.append(frame.f_code.co_qualname)
            raise KeyboardInterrupt

    with contextlib.suppress(KeyboardInterrupt):
        sys.setprofile(watch)
        try:
            yield fired
        finally:
            sys.setprofile(None)


def a_bit_of_everything(device):
    device.allocate(3 * MIB).free()
    x = device.asarray(np.arange(4))
    with (stream := device.stream()):
        y = x.copy()
    del x
    with device.record() as graph:
        y.copy().fill_bytes(0)
    graph.replay()
    assert np.from_dlpack(y).tolist() == [0, 1, 2, 3]
    device.allocate(2 * MIB).free()
    stream.close()
    device.release_cached()


def test_an_interrupt_at_any_point_leaves_exact_books_and_a_working_device():
    for point in itertools.count():
        with simulate(DEVICE), ThreadPoolExecutor(1) as thread:
            device = gpucore.pick("mock")

            def attempt(device=device, point=point):
                with interrupted(point) as fired:
                    a_bit_of_everything(device)
                return fired

            # On its own thread, as Python may skip any `__exit__`, and the current stream belongs to the thread.
            if not (fired := thread.submit(attempt).result()):
                break
            thread.shutdown()
            try:
                a_bit_of_everything(device)
                assert_nothing_is_left(device, every_release_ran=False)
                assert not device._side_queues
            except AssertionError as error:
                error.add_note(f"interrupted at point {point}, in {fired[0]}")
                raise
    assert point > 300


def mixed_operations(device, seed, count, shared):
    """Returns how many of them met a fault. Each buffer holds one repeated byte, so any stray write shows."""
    rng, mine, faults = random.Random(seed), [], 0
    stream = device.stream() if seed % 4 == 0 else contextlib.nullcontext()
    for _ in range(count):
        action = rng.random()
        try:
            with stream:
                if action < 0.35 or not mine:
                    buffer, byte = device.allocate(rng.choice([0, 1, 100, 100, 5000, 5000, 70_000])), rng.randrange(256)
                    buffer.fill(byte)
                    mine.append((buffer, byte))
                    del mine[:-8]
                elif action < 0.55:
                    mine.pop(rng.randrange(len(mine)))[0].free()
                elif action < 0.7:
                    source, byte = rng.choice(mine)
                    buffer = device.allocate(source.nbytes)
                    buffer.copy_from(source)
                    mine[0] = buffer, byte
                elif action < 0.93:
                    buffer, byte = rng.choice(mine)
                    assert buffer.read() == bytes([byte]) * buffer.nbytes
                elif action < 0.97:
                    shared[rng.randrange(len(shared))] = device.allocate(rng.choice([300, MIB]))  # another frees it
                elif action < 0.999:
                    memory = device.memory()
                    assert 0 <= memory.used <= memory.budget and memory.cached >= 0
                else:
                    device.release_cached()
        except SURVIVABLE:
            faults += 1
    return faults


def test_sixteen_threads_with_faults_and_interrupts_leak_nothing(mock):
    kinds = itertools.cycle(FAULTS)
    for call in CALLS:
        mock.inject(call, lambda: next(kinds)(), after=100, every=37)
    mock.set_budget("4MiB")
    shared, interval = [None] * 6, sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    try:
        with ThreadPoolExecutor(16) as threads:
            faults = sum(threads.map(lambda seed: mixed_operations(mock, seed, 100_000 // 16, shared), range(16)))
    finally:
        sys.setswitchinterval(interval)
    assert faults > 1000
    assert mock.memory().peak <= 4 * MIB
    shared.clear()
    assert_nothing_is_left(mock)

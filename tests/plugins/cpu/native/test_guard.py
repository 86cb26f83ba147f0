import multiprocessing
import signal
import sys
import threading

import llvmlite.binding as llvm
import numpy as np
import pytest

from gpucore_cpu.native import machine, task


@task
def fill(start, stop, x, value):
    for i in range(start, stop):
        x[i] = value


def filled(dtype):
    x = np.zeros(5000, dtype)
    fill(len(x), x, 7)
    return bool((x == 7).all())


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    assert filled(np.int64)  # the threads are up
    monkeypatch.setenv("GPUCORE_CACHE_DIR", str(tmp_path))


def test_ctrl_c_within_a_callback_from_llvm_stops_the_caller_and_harms_nothing(monkeypatch):
    find, handler = llvm.ExecutionEngine._find_module_ptr, signal.getsignal(signal.SIGINT)

    def interrupted(*args):
        signal.raise_signal(signal.SIGINT)
        return find(*args)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(llvm.ExecutionEngine, "_find_module_ptr", interrupted)
        filled(np.int16)
    assert signal.getsignal(signal.SIGINT) is handler
    assert filled(np.int16)


def in_a_child(dtype):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply_async(filled, [dtype]).get(60)


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_fork_while_another_thread_compiles(monkeypatch):
    compiling, target_machine = threading.Event(), machine.target_machine

    def slowly(form):
        with llvm.ffi.lib._lock:  # as every call into LLVM holds it
            compiling.set()
            threading.Event().wait(0.2)
        return target_machine(form)

    monkeypatch.setattr(machine, "target_machine", slowly)
    other = threading.Thread(target=filled, args=[np.int8])
    other.start()
    compiling.wait()
    assert in_a_child(np.uint8)
    other.join()


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_fork_while_another_thread_runs_steps():
    stop, step = threading.Event(), fill.bind(1 << 22, np.zeros(1 << 22, np.int64), 1)

    def keep_running():
        while not stop.is_set():
            step()

    other = threading.Thread(target=keep_running)
    other.start()
    try:
        assert all(in_a_child(np.int64) for _ in range(3))
    finally:
        stop.set()
        other.join()

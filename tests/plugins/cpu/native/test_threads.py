import multiprocessing
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from gpucore import InvalidArgument
from gpucore_cpu.native import Program, by_seat, task, thread_count


@task
def shifted_sum(start, stop, source, target, count):
    for i in range(start, stop):
        target[i] += source[(i + count // 2) % count] + 1


def chain(count):
    """Steps that each read what other threads wrote in the step before."""
    arrays, expected = np.zeros((2, count), np.int64), np.zeros((2, count), np.int64)
    program = Program([shifted_sum.bind(count, arrays[i % 2], arrays[1 - i % 2], count) for i in range(20)])
    for _ in range(20):
        program()
    for i in range(400):
        expected[1 - i % 2] += np.roll(expected[i % 2], -(count // 2)) + 1
    return bool((arrays == expected).all())


@pytest.mark.parametrize("count", [0, 1, 2, 7, 5000])
def test_steps_do_each_item_once_and_in_order(count):
    assert chain(count)


@task
def appended(start, stop, numbers, digit):
    for i in range(start, stop):
        numbers[i] = 10 * numbers[i] + digit


def sliced(runs, items):
    numbers = np.zeros(runs * items, np.int64)
    program = by_seat([appended.bind(len(numbers), numbers, digit) for digit in (1, 2)], runs)
    for _ in range(3):
        program()
    return bool((numbers == 121212).all())


@pytest.mark.parametrize(("runs", "items"), [(1, 0), (1, 1), (8, 3), (5, 1000)])
def test_slices_by_seat_do_each_item_once_and_in_turn(runs, items):
    assert sliced(runs, items)


def test_python_threads_share_the_pool():
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(chain, range(1000, 1008)))


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_forked_child_has_threads_of_its_own():
    assert chain(1000)
    with multiprocessing.get_context("fork").Pool(2) as pool:
        assert all(pool.map(chain, [1000, 2000, 3000]))


def time_used_while_idle():
    chain(1000)
    time.sleep(0.2)
    before = time.process_time()
    time.sleep(0.2)
    return time.process_time() - before


@pytest.mark.skipif(sys.platform != "linux", reason="forks, to leave other tests' threads behind")
def test_idle_helpers_use_no_processor_time():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply(time_used_while_idle) < 0.05


SCRIPT = """
import sys
import numpy as np
from gpucore_cpu.native import simd, task

@task
def fill(start, stop, x):
    for i in range(start, stop):
        simd.store(x + 16 * i, simd.full(VALUE, np.int32, 16) + 4)

x = np.zeros((9, 16), np.int32)
fill(9, x)
print(x.min(), "numba" in sys.modules)
"""


def run(tmp_path, value=1, **environment):
    script = tmp_path / "script.py"
    script.write_text(SCRIPT.replace("VALUE", str(value)))
    environment = os.environ | {"GPUCORE_CACHE_DIR": str(tmp_path / "cache")} | environment
    return subprocess.check_output([sys.executable, script], env=environment, text=True).strip()


def test_the_cache_spares_numba_until_an_entry_is_damaged_or_the_source_changes(tmp_path):
    assert run(tmp_path) == "5 True"
    assert run(tmp_path) == "5 False"
    for entry in (tmp_path / "cache").glob("*/*"):
        entry.write_bytes(entry.read_bytes()[:100])
    assert run(tmp_path) == "5 True"
    assert run(tmp_path, value=2) == "6 True"


def test_more_threads_than_cores_that_keep_falling_asleep():
    code = "import runpy, sys, time; globals().update(runpy.run_path(sys.argv[1]))\n"
    code += "for count in range(2, 200, 3): assert chain(count) and sliced(4, count); time.sleep(count * 2e-5)"
    subprocess.run([sys.executable, "-c", code, __file__], env=os.environ | {"GPUCORE_CPU_THREADS": "9"}, check=True)


@pytest.mark.parametrize("setting", ["0", "-2", "many"])
def test_a_wrong_thread_count_is_named(monkeypatch, setting):
    monkeypatch.setenv("GPUCORE_CPU_THREADS", setting)
    with pytest.raises(InvalidArgument, match="GPUCORE_CPU_THREADS"):
        thread_count.__wrapped__()


def test_numba_settings_and_an_unwritable_cache_do_no_harm(tmp_path):
    settings = {"NUMBA_CPU_NAME": "generic", "NUMBA_DISABLE_JIT": "1", "NUMBA_BOUNDSCHECK": "1"}
    assert run(tmp_path, GPUCORE_CACHE_DIR=str(tmp_path / "script.py" / "cache"), **settings) == "5 True"

"""A fork at the worst moment leaves a child that works. Each case is a fresh process, as it needs first uses."""

import subprocess
import sys
import textwrap

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks")

PRELUDE = """
import os, signal, sys, threading, time
import gpucore
from gpucore.core import locking

signal.alarm(60)
reached = threading.Event()

def linger():
    reached.set()
    time.sleep(0.2)

def linger_in_import_of(module):
    def hook(event, arguments):
        if event == "exec" and not reached.is_set() and sys._getframe(1).f_globals["__name__"].startswith("importlib"):
            if getattr(sys.modules.get(module), "__file__", None) == arguments[0].co_filename:
                linger()
    sys.addaudithook(hook)

def fork_during(work, in_child=None):
    thread = threading.Thread(target=work)
    thread.start()
    assert reached.wait(30)
    if not os.fork():
        signal.alarm(20)
        (in_child or work)()
        os._exit(0)
    assert os.wait()[1] == 0
    thread.join()
"""


def run(program):
    done = subprocess.run([sys.executable, "-P", "-c", PRELUDE + textwrap.dedent(program)], capture_output=True)
    assert (done.returncode, done.stderr.decode()) == (0, "")


@pytest.mark.parametrize(
    "module", ["gpucore.registry.picking", "gpucore.registry.isolation", "gpucore_cpu.device", "gpucore.core.health"]
)
def test_during_another_threads_first_use_of_a_device(module):
    run(f"""
        linger_in_import_of({module!r})
        fork_during(lambda: gpucore.pick("cpu").health().check())
    """)


def test_while_the_awaited_thread_logs_and_nests_locks_in_either_order():
    run("""
        import logging
        first, second = locking.awaited_by_forks(), locking.awaited_by_forks()

        def nest(outer, inner):
            with outer:
                linger()
                with inner:
                    logging.getLogger("new")

        for order in (first, second), (second, first):
            reached.clear()
            fork_during(lambda: nest(*order))
    """)


def test_while_another_thread_fills_a_cached_property():
    run("""
        class Slow:
            value = locking.cached_property(lambda self: linger())

        fork_during(lambda: Slow().value)
    """)

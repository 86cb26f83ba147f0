"""Seeded mutation of a valid file, read in a child process under a cap on memory and time."""

import multiprocessing
import random
import sys
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from operator import attrgetter

import pytest

from gpucore.core.errors import Error

_MEMORY = 512 << 20
_SECONDS_A_CASE = 5
_EDGES = (0, 1, 2, 255, 2**16, 2**24, 2**31 - 1, 2**31, 2**32 - 1, 2**32, 2**40, 2**63 - 1, 2**63, 2**64 - 1)


def fuzz(reader, sample, cases, header_bytes=None):
    """Call `reader`, "module:function", on `cases` mutants of the file `sample`. Returns how many it accepted.

    Anything but a result or a gpucore error fails the test, and leaves the mutant beside the sample.
    """
    if sys.platform != "linux":
        pytest.skip("the caps need Linux")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        return child.submit(_run, reader, sample, cases, header_bytes).result()


def _run(reader, sample, cases, header_bytes):
    import resource
    import signal

    import psutil

    module, function = reader.split(":")
    read = attrgetter(function)(import_module(module))
    read(sample)
    cap = psutil.Process().memory_info().vms + _MEMORY
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    original, accepted = sample.read_bytes(), 0
    for seed in range(cases):
        mutant = sample.with_stem(f"mutant{seed}")
        mutant.write_bytes(_mutate(original, header_bytes or len(original), random.Random(seed)))
        signal.setitimer(signal.ITIMER_PROF, _SECONDS_A_CASE)  # processor time; the signal ends the process
        try:
            read(mutant)
            accepted += 1
        except Error:
            pass
        mutant.unlink()
    signal.setitimer(signal.ITIMER_PROF, 0)
    return accepted


def _mutate(original, span, rng):
    data = bytearray(original)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(span)
        match rng.randrange(8):
            case 0 | 1:
                data[at : at + 1] = rng.randbytes(1)
            case 2 | 3:
                data[at : at + 1] = bytes([rng.randrange(44)])  # a plausible type, rank or length
            case 4 | 5:
                width = rng.choice((4, 8))
                data[at : at + width] = rng.choice(_EDGES).to_bytes(8, "little")[:width]
            case 6:
                start = rng.randrange(span)
                data[at : at + rng.randrange(16)] = original[start : start + rng.randrange(16)]
            case 7:
                del data[at:]
    return data

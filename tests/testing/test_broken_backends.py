"""The suite has teeth: each backend that is broken on purpose fails the test that is meant to catch it."""

from pathlib import Path

import pytest

from support import broken_backend
from support.machines import Machine

ADD = "test_the_op_matches_its_definition and add"
CAUGHT_BY = {
    "IgnoresOffsets": ("touches_only_its_own_bytes", "bytes are wrong"),
    "CopiesOneByteTooMany": ("touches_only_its_own_bytes", "1 of 1001 bytes are wrong"),
    "WritesLate": ("host_may_change_its_data", "bytes are wrong"),
    "HandsOutOneBlockTwice": ("share_no_bytes", "bytes are wrong"),
    "Leaks": ("goes_back_to_the_system", "assert False"),
    "MisnamesOutOfMemory": ("running_out_of_memory", "DRIVER_ERROR"),
    "DoesNotSynchronize": ("synchronize_waits", "assert"),
    "SharesAStagingArea": ("threads_keep_their_own_data", "bytes are wrong"),
    "FallsBackToOtherMemory": ("own_memory", "NOT_RESIDENT"),
    "ClaimsKernels": ("a_kernel_can_use", "does not compile kernels"),
    "Hangs": ("synchronize_waits", "in raw_synchronize"),
    "GivesNan": (ADD, "nan for"),
    "SkipsTheLastElement": (ADD, "differs in 1 of"),
    "WritesPastItsOutput": (ADD, "wrote outside"),
}


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    machine = Machine(tmp_path_factory.mktemp("machine"))
    machine.install_plugin("broken", Path(broken_backend.__file__).read_text())
    return machine


def test_without_a_flaw_it_passes_those_tests(machine):
    done = machine.conformance("broken", "-k", " or ".join(f"({tests})" for tests, _ in CAUGHT_BY.values()))
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize("flaw", CAUGHT_BY)
def test_the_flaw_is_caught(machine, flaw):
    tests, symptom = CAUGHT_BY[flaw]
    patience = "10" if flaw == "Hangs" else "100"  # a loaded machine must get as far as the hang
    done = machine.conformance("broken", "-x", "--tb=line", "-k", tests, "--hang-timeout", patience, FLAW=flaw)
    assert done.returncode == 1, done.stdout + done.stderr
    assert symptom in done.stdout + done.stderr


def test_a_backend_that_is_not_there_is_an_error_and_no_pass(machine):
    done = machine.conformance("borken")
    assert done.returncode == pytest.ExitCode.USAGE_ERROR
    assert "did you mean 'broken'" in done.stderr

"""Our backends, and the mock, run the suite that plugin authors run. Its ops are checked in tests/ops."""

from gpucore.testing.test_features import *  # noqa: F403
from gpucore.testing.test_memory import *  # noqa: F403
from gpucore.testing.test_ops import test_search_finds_numpys_neighbours  # noqa: F401
from gpucore.testing.test_ordering import *  # noqa: F403
from gpucore.testing.workloads import WORKLOADS
from support.machines import Machine


def test_the_mock_passes_with_its_work_put_off(tmp_path):
    machine = Machine(tmp_path)
    machine.install_mock({"features": ["host_view", "streams", "dlpack"]})
    done = machine.conformance("mock")
    assert done.returncode == 0, done.stdout
    assert "op calls: " in done.stdout
    assert done.stdout.count(" runs\n") == len(WORKLOADS)


def test_a_device_with_no_ops_fails_and_is_told_what_each_workload_needs(tmp_path):
    machine = Machine(tmp_path)
    machine.install_mock({"features": []})
    done = machine.conformance("mock", "-k", "workload")
    assert done.returncode == 1 and "mock:0 can run no workload" in done.stdout
    assert "cannot run: it lacks embedding_sum, encoder_attention, linear, norm, pool" in done.stdout

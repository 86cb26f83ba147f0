import numpy as np
import pytest

import gpucore


def test_growth_since_a_snapshot_is_reported_by_name(mock):
    kept = [mock.allocate(1000, "weights"), mock.allocate(500, "cache"), mock.allocate(70, "scratch")]
    mock.set_budget("1MiB")
    before = mock.health()
    kept[2:] = [mock.allocate(2048, "cache"), mock.allocate(1, "log")]
    after = mock.health(since=before)
    assert after and before.grown == {}
    assert after.grown == {"cache": 2048, "log": 1}
    assert after.usage == {"cache": 2548, "weights": 1000, "log": 1}
    assert "in use of a budget of 1 MiB\n  cache grew by 2 KiB" in str(after)


def test_it_works_at_a_full_budget_and_moves_no_figure(device):
    device.set_budget(device.memory().used)
    before = device.memory()
    health = device.health()
    assert health
    assert (health.memory.used, health.memory.peak) == (before.used, before.peak)


def test_memory_that_the_driver_disowns_is_named(mock):
    with mock.allocate(10, "weights"):
        mock.resident = False
        health = mock.health()
    assert (bool(health), health.not_resident) == (False, ("weights",))
    with pytest.raises(gpucore.NotResident):
        health.check()


def test_memory_that_changes_a_pattern_is_found(mock, monkeypatch):
    monkeypatch.setattr(mock, "raw_write", lambda handle, offset, data: np.copyto(handle, data | 1))
    assert isinstance(mock.health().error, gpucore.ValidationFailed)


def test_a_pending_ordinary_error_is_reported_once_and_the_device_goes_on(mock):
    mock.inject("synchronize", lambda: OSError("a hiccup"))
    assert "a hiccup" in str(mock.health().error)
    assert mock.health()
    assert mock.asarray([1, 2]).numpy().tolist() == [1, 2]


def test_after_a_fatal_error_each_call_names_the_first_cause_and_clean_up_is_quiet(mock):
    x = mock.asarray([1.0])
    mock.inject("synchronize", lambda: gpucore.DeviceLost("the first cause"))
    mock.inject("read", lambda: gpucore.DeviceLost("a later one"))
    assert isinstance(mock.health().error, gpucore.DeviceLost)
    for call in (x.numpy, x.copy, lambda: gpucore.ops.add(x, x), mock.synchronize, mock.stream, mock.health().check):
        with pytest.raises(gpucore.DeviceLost, match="first cause: the first cause"):
            call()
    x.free()
    mock.release_cached()
    assert mock.memory().used == mock.memory().cached == 0


def test_a_report_of_failure_keeps_no_buffer_alive(mock):
    def work():
        weights = mock.allocate(1000)
        mock.inject("read", OSError)
        health = mock.health()
        assert weights.valid and "OSError" in str(health)
        return health

    health = work()
    assert isinstance(health.error, gpucore.DriverError)
    assert mock.memory().used == 0

import re
import threading
import warnings

import pytest

import gpucore
from gpucore import Feature, registry
from gpucore.plugin import Backend, Unavailable, hookimpl
from gpucore.registry import picking
from gpucore_mock import MockBackend, simulate

OLD = {"name": "old", "level": (7, 5), "memory": "24GiB", "features": {"fp16"}}
NEW = {"name": "new", "level": (9, 0), "memory": "8GiB", "features": {"fp16", "bf16", "mock.wgmma"}}


@pytest.fixture(autouse=True)
def without_real_gpus(monkeypatch):
    monkeypatch.setenv("GPUCORE_BACKEND", "-cuda,-opencl")


@pytest.fixture
def cards():
    with simulate(OLD, NEW):
        yield


def ids():
    return [info.id for info in gpucore.devices()]


def test_the_order_is_kind_then_priority_then_level_then_memory_then_index():
    small, large = {"memory": "1GiB", "level": (8, 0)}, {"memory": "2GiB", "level": (8, 0)}
    with (
        simulate({"kind": "integrated", "level": (9, 9)}, {"level": (1, 0)}, backend="eager", priority=200),
        simulate(small, large, large, {"level": (8, 6), "memory": "1MiB"}, {"kind": "cpu"}),
    ):
        assert ids() == ["eager:1", "mock:3", "mock:1", "mock:2", "mock:0", "eager:0", "cpu:0", "mock:4"]
        assert gpucore.pick().info == gpucore.devices()[0] == gpucore.explain().picked


@pytest.mark.parametrize(
    ("choice", "picked"),
    [
        ("mock", "mock:1"),
        ("mock:0", "mock:0"),
        (" Mock : 0 ", "mock:0"),
        ("cpu,mock", "cpu:0"),
        ("mock:7, CPU,", "cpu:0"),
        ("mock,-mock:1", "mock:0"),
        ("-mock,-cuda,- opencl", "cpu:0"),
    ],
)
def test_the_argument_and_the_variable_share_one_grammar(cards, monkeypatch, choice, picked):
    assert gpucore.pick(choice).id == picked
    monkeypatch.setenv("GPUCORE_BACKEND", choice)
    assert gpucore.pick().id == gpucore.pick(" AUTO ").id == gpucore.pick("").id == gpucore.current().id == picked
    assert gpucore.pick("mock:1").id == "mock:1"


@pytest.mark.parametrize(
    ("needs", "picked"),
    [
        ({"require": {Feature.BF16}}, "mock:1"),
        ({"require": "Mock.WGMMA"}, "mock:1"),
        ({"require": ["fp16"], "min_memory": "16GiB"}, "mock:0"),
        ({"min_level": {"mock": (9, 1)}}, "cpu:0"),
        ({"backend": "mock:0,mock:1", "min_level": (8, 0)}, "mock:1"),
    ],
)
def test_requirements(cards, needs, picked):
    assert gpucore.pick(**needs).id == picked


def test_an_unmet_requirement_gives_every_candidates_reason(cards):
    needs = {"require": {"bf16"}, "min_level": {"mock": (8, 0)}, "min_memory": "16GiB"}
    with pytest.raises(gpucore.DeviceNotFound) as caught:
        gpucore.pick(**needs)
    assert "mock:0 (old): lacks bf16; has level 7.5, below 8.0" in str(caught.value)
    assert "mock:1 (new): has 8 GiB of memory, below 16 GiB" in str(caught.value)
    assert caught.value.verdicts == gpucore.explain(**needs)
    assert not gpucore.is_available(**needs)


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ({"backend": "cdua"}, gpucore.DeviceNotFound, "(did you mean 'cuda'?); choose from cpu, cuda, mock, opencl"),
        ({"backend": "-mokc"}, gpucore.DeviceNotFound, "did you mean 'mock'"),
        ({"backend": "mock:2"}, gpucore.DeviceNotFound, "has no device mock:2, only mock:0, mock:1"),
        ({"backend": "mock:x"}, gpucore.InvalidArgument, "names no device"),
        ({"backend": 0}, gpucore.InvalidArgument, "named by text"),
        ({"require": {"bf61"}}, gpucore.InvalidArgument, "did you mean 'bf16'"),
        ({"min_level": (8, 0)}, gpucore.InvalidArgument, "its own scale"),
        ({"backend": "mock", "min_level": 8.0}, gpucore.InvalidArgument, "a pair of whole numbers"),
        ({"min_level": {"cdua": (8, 0)}}, gpucore.InvalidArgument, "did you mean 'cuda'"),
        ({"min_memory": "plenty"}, gpucore.InvalidArgument, "not a size"),
    ],
)
def test_bad_requests_never_fall_back(cards, arguments, error, text):
    with pytest.raises(error, match=re.escape(text)):
        gpucore.pick(**arguments)
    assert gpucore.is_available(**arguments) is False


def test_the_mock_has_no_devices_until_it_is_given_some():
    with simulate(OLD):
        assert gpucore.is_available("mock")
    assert not gpucore.is_available("mock")
    with warnings.catch_warnings(action="error", category=gpucore.FallbackWarning):
        assert gpucore.pick().id == "cpu:0"


def test_listing_opens_nothing_and_threads_share_one_device(cards, monkeypatch):
    opened, picked, real_open = [], [], MockBackend.open
    monkeypatch.setattr(MockBackend, "open", lambda self, info: opened.append(info.id) or real_open(self, info))
    assert gpucore.devices() and gpucore.explain() and gpucore.is_available("mock")
    assert opened == []
    threads = [threading.Thread(target=lambda: picked.append(gpucore.pick())) for _ in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (opened, len(picked), len(set(picked))) == (["mock:1"], 8, 1)


def test_a_backend_that_cannot_win_is_not_probed(monkeypatch):
    probed, real_probe = [], MockBackend.probe
    monkeypatch.setattr(MockBackend, "probe", lambda self: probed.append(self.name) or real_probe(self))
    with simulate(NEW, backend="eager", priority=200), simulate(OLD):
        assert gpucore.pick().backend == "eager"
        assert probed == ["eager"]
        assert gpucore.pick(min_memory="16GiB").backend == "mock"


def test_a_gpu_that_fails_to_open_warns_once_and_raises_when_named(monkeypatch):
    def refuse(self, info):
        raise Unavailable("it is busy", "wait")

    monkeypatch.setattr(MockBackend, "open", refuse)
    monkeypatch.setattr(picking, "_warned", set())
    with simulate(NEW, backend="busy"):
        with pytest.warns(gpucore.FallbackWarning, match="failed to open: it is busy. Fix: wait") as caught:
            assert gpucore.pick().id == gpucore.pick().id == "cpu:0"
        assert [warning.filename for warning in caught if warning.category is gpucore.FallbackWarning] == [__file__]
        assert not gpucore.is_available("busy")
        with pytest.raises(gpucore.DeviceNotFound, match="it is busy"):
            gpucore.pick("busy")


def test_strict_picking_refuses_the_mock(cards):
    with pytest.raises(gpucore.MockDevice):
        gpucore.pick("mock", strict=True)


def test_the_current_device_is_per_thread(cards):
    elsewhere = []
    with gpucore.pick("mock:0") as device:
        thread = threading.Thread(target=lambda: elsewhere.append(gpucore.current().id))
        thread.start()
        thread.join()
        assert gpucore.current() is device
    assert elsewhere == [gpucore.current().id] == ["mock:1"]


@pytest.mark.parametrize(
    ("probe", "reason"),
    [
        (lambda self: 1 / 0, "its probe failed: ZeroDivisionError"),
        (lambda self: ["card"], "not a DeviceInfo"),
        (lambda self: gpucore.devices("cpu"), "not a DeviceInfo with backend='local'"),
        (lambda self: [], "has no devices"),
    ],
)
def test_a_probe_that_misbehaves_gets_a_verdict(probe, reason):
    methods = {"name": "local", "api_version": 1, "probe": probe, "open": None}

    class Plugin:
        @hookimpl
        def gpucore_backend(self):
            return type("Local", (Backend,), methods)()

    gpucore.register(plugin := Plugin())
    try:
        assert ids() == ["cpu:0"]
        with pytest.raises(gpucore.DeviceNotFound, match=reason):
            gpucore.pick("local")
    finally:
        gpucore.unregister(plugin)


def test_registering_something_that_is_no_plugin_raises():
    with pytest.raises(gpucore.PluginError, match="implements no hook"):
        gpucore.register(object())


def test_a_backend_is_reached_by_name_without_a_device():
    assert registry.backend(" CUDA ").name == "cuda"
    with pytest.raises(gpucore.FeatureNotSupported):
        registry.backend("cpu").toolchain("x86")

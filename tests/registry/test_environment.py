import re
import warnings
from pathlib import Path

import pytest

import gpucore
from gpucore.registry.environment import PREFIX, SETTINGS
from gpucore_mock import simulate

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("GPUCORE_BACKENDS", "GPUCORE_BACKEND"),
        ("GPUCORE_APIKEY", "GPUCORE_API_KEY"),
        ("GPUCORE_CPU_THREAD", "GPUCORE_CPU_THREADS"),
        ("GPUCORE_CACHESIZE", "GPUCORE_CACHE_SIZE"),
    ],
)
def test_a_misspelt_variable_is_refused(monkeypatch, name, meant):
    monkeypatch.delenv(meant, raising=False)
    monkeypatch.setenv(name, "1")
    for call in (gpucore.pick, gpucore.devices):
        with pytest.raises(gpucore.InvalidArgument, match=f"{name} is set.*did you mean {meant}"):
            call("cpu")


def test_any_other_unknown_variable_warns(monkeypatch):
    monkeypatch.setenv("GPUCORE_DEVICE", "cuda")
    with pytest.warns(RuntimeWarning, match="GPUCORE_DEVICE is set, but gpucore reads only .*GPUCORE_BACKEND"):
        gpucore.pick("cpu")


def test_those_of_plugins_and_of_kubernetes_are_left_alone(monkeypatch):
    for name in ("ACME_FIRMWARE", "SERVICE_HOST", "PORT", "PORT_8000_TCP_ADDR", "WORKER_SERVICE_PORT_HTTP"):
        monkeypatch.setenv(PREFIX + name, "1")
    with simulate({}, backend="acme"), warnings.catch_warnings(action="error"):
        assert gpucore.pick("acme").id == "acme:0"


def test_the_known_variables_are_those_that_are_documented_and_those_that_are_read():
    known = {PREFIX + setting for setting in SETTINGS}
    assert set(re.findall(r"^\| `(GPUCORE_\w+)`", (ROOT / "docs/errors.md").read_text("utf-8"), re.M)) == known
    source = "".join(path.read_text("utf-8") for top in ("gpucore", "plugins") for path in (ROOT / top).rglob("*.py"))
    assert set(re.findall(r'(?:environ\.get\(|environ\[|getenv\(|envvar=|VARIABLE = )"(GPUCORE_\w+)"', source)) <= known


@pytest.mark.parametrize("text", ["{", '{"memory": 1}', '["8GiB"]'])
def test_a_bad_list_of_mock_devices_names_its_variable(monkeypatch, text):
    with simulate():  # registers it, if it is not installed
        pass
    monkeypatch.setenv("GPUCORE_MOCK_DEVICES", text)
    with pytest.raises(gpucore.DeviceNotFound, match="GPUCORE_MOCK_DEVICES is a JSON list"):
        gpucore.pick("mock")


@pytest.mark.parametrize("request_", [{"backend": ","}, {"backend": "cpu:" + "9" * 5000}, {"require": {"fp64": False}}])
def test_a_request_that_is_not_understood_is_refused(request_):
    with pytest.raises(gpucore.InvalidArgument):
        gpucore.pick(**request_)

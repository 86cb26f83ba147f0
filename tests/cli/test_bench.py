import json
import re

import attrs
import pytest
from click.testing import CliRunner

from gpucore import ops
from gpucore.cli import limits, main, stopwatch
from gpucore_mock import simulate


@pytest.fixture(autouse=True)
def few_rounds(monkeypatch):
    monkeypatch.setattr(stopwatch, "PATIENCE", 0)


def bench(*arguments):
    return CliRunner().invoke(main, ["bench", "--size", "1MiB", *arguments])


def figures_of(name):
    """By the first word of each job, and for prompts by their bits."""
    result = bench("--device", name, "--json")
    (report,) = json.loads(result.stdout)
    assert (result.exit_code, report["device"], report["failures"]) == (0, name, {})
    return {re.match(r"Prompt.* (\d+)-bit|(\w+)", each["job"]).expand(r"\1\2"): each for each in report["figures"]}


def test_each_job_has_a_figure_and_its_limit(device):
    figures = figures_of(device.id)
    assert figures["Decode"]["limit"] == figures["Read"]["value"]
    assert figures["16"]["limit"] == figures["Multiply"]["value"]
    assert figures["4"]["limit"] == (None if device.supports("host_view") else figures["Multiply"]["value"])
    assert figures["Launch"]["limit"] > 0 < figures["Search"]["limit"]


def test_a_job_that_beats_its_limit_gets_no_share(monkeypatch):
    monkeypatch.setattr(limits, "reading", lambda *_: 1e15)
    monkeypatch.setattr(limits, "arithmetic", lambda *_: (1, "by hand"))
    figures = figures_of("cpu:0")
    assert figures["Decode"]["share"] == figures["Decode"]["value"] / 1e6
    assert figures["16"]["share"] is None
    assert re.search("beaten +multiplying by hand", bench("--device", "cpu").stdout)


def test_a_gpu_without_kernels_has_copies_but_no_reading_to_limit_it():
    with simulate({"features": {"host_view", "tensor_cores"}}):
        figures = figures_of("mock:0")
    assert figures["Copy"]["limit"] and figures["Multiply"]["job"].endswith("tensor cores")
    assert "Read" not in figures and figures["Decode"]["share"] is None


def test_a_gpu_without_tensor_cores_is_limited_by_kernels(kernel_device, monkeypatch):
    monkeypatch.setitem(vars(kernel_device), "info", attrs.evolve(kernel_device.info, kind="discrete", units=1))
    monkeypatch.setitem(vars(kernel_device), "features", kernel_device.features - {"tensor_cores"})
    assert limits.reading(kernel_device, 1 << 20) > 0  # each checks its own result
    assert limits.arithmetic(kernel_device, 1 << 20)[1] == "float32 in registers"


def test_a_wrong_result_gets_no_figure_and_the_rest_go_on(monkeypatch):
    monkeypatch.setattr(ops, "add", ops.multiply)
    result = bench("--device", "cpu")
    assert result.exit_code == 107 and "launches failed" in result.stdout
    assert "Launch a" not in result.stdout and "queries/s" in result.stdout


@pytest.mark.parametrize(("arguments", "code"), [("--device cpu:9", 111), ("--device cpu --size 5", 122)])
def test_bad_arguments(arguments, code):
    assert bench(*arguments.split()).exit_code == code

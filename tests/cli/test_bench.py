import json
import os
import subprocess
import sys

import pytest
from click.testing import CliRunner

from gpucore import ops
from gpucore.cli import main


def bench(*arguments):
    return CliRunner().invoke(main, ["bench", "--size", "1MiB", *arguments])


def test_each_job_has_a_figure_and_those_bound_by_memory_a_limit(device):
    result = bench("--device", device.id, "--json")
    (report,) = json.loads(result.stdout)
    assert (result.exit_code, report["device"], report["failures"]) == (0, device.id, {})
    figures = {figure["job"].split()[0]: figure for figure in report["figures"]}
    assert figures.keys() >= {"Read", "Launch", "Search", "Decode", "Prompt"}
    assert figures["Decode"]["share"] == figures["Decode"]["value"] / figures["Read"]["value"]


def test_a_wrong_result_gets_no_figure_and_the_rest_go_on(monkeypatch):
    monkeypatch.setattr(ops, "add", ops.multiply)
    result = bench("--device", "cpu")
    assert result.exit_code == 107 and "launches failed" in result.stdout
    assert "Launch a" not in result.stdout and "queries/s" in result.stdout


@pytest.mark.parametrize(("arguments", "code"), [("--device cpu:9", 111), ("--device cpu --size 5", 122)])
def test_bad_arguments(arguments, code):
    assert bench(*arguments.split()).exit_code == code


def test_only_a_first_run_on_a_terminal_says_that_it_compiles(tmp_path):
    def notices(terminal, cache):
        ours, theirs = pytest.importorskip("pty").openpty() if terminal else os.pipe()
        environment = os.environ | {"GPUCORE_CACHE_DIR": str(tmp_path / cache), "GPUCORE_BACKEND": "cpu"}
        subprocess.run([sys.executable, "-c", code], stderr=theirs, env=environment, check=True)
        os.write(theirs, b"\n")
        with os.fdopen(ours, "rb", 0) as errors, os.fdopen(theirs, "wb"):
            return errors.read(4096).count(b"Compiling kernels")

    code = (
        "import numpy as np, gpucore; from gpucore.cli import main; x = gpucore.pick().asarray(np.ones((2, 64), 'f'))\n"
        "main(['devices'], standalone_mode=False); gpucore.ops.norm(x, gpucore.ops.Norm(x[0]))"
    )
    assert [notices(True, "a"), notices(True, "a"), notices(False, "b")] == [1, 0, 0]

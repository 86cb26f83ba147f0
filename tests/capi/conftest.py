import functools
import os
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from gpucore.cli import main
from support.c_programs import compile_c
from support.encoder_models import write_model
from support.gguf_models import write_random

collect_ignore_glob = [] if sys.platform == "linux" else ["*"]


@pytest.fixture(scope="session")
def sdk(tmp_path_factory):
    folder = tmp_path_factory.mktemp("capi") / "the sdk"
    result = CliRunner().invoke(main, ["c-api", "-o", str(folder)], catch_exceptions=False)
    written = ["include/gpucore.h", "lib/libgpucore.so", "lib/pkgconfig/gpucore.pc"]
    assert result.output.splitlines() == [f"Wrote {folder / name}" for name in written]
    return folder


@pytest.fixture(scope="session")
def models(sdk):
    llm = write_random(sdk.parent / "llm.gguf", "llama", "Q8_0")
    return {"LLM": str(llm), "EMBEDDER": str(write_model(sdk.parent / "embedder"))}


@pytest.fixture(scope="session")
def program(sdk):
    """Gives the path of a program here, compiled."""
    return functools.cache(lambda name: compile_c(Path(__file__).with_name(f"{name}.c"), sdk, sdk.parent / name))


@pytest.fixture
def run(models, tmp_path):
    """Runs a program, which must succeed and write nothing to standard error, and gives its output."""

    def run(*command, stdin="", inherit=True, **variables):
        inherited = {name: value for name, value in os.environ.items() if inherit and not name.startswith("PYTHON")}
        environment = inherited | models | {"DEVICE": "cpu:0"} | {name: str(each) for name, each in variables.items()}
        done = subprocess.run(command, input=stdin.encode(), env=environment, cwd=tmp_path, capture_output=True)
        assert not done.stderr and not done.returncode, done.stderr.decode()
        return done.stdout.decode()

    return run

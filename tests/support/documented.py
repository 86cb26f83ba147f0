"""Running the manual's programs, which load real models by name."""

import subprocess
import sys

import pytest


def output_of(done):
    """What a process printed. It must have succeeded, unless it could not download a model, which skips the test."""
    if done.returncode and "from the hub failed" in done.stderr:
        pytest.skip(f"needs to download a model: {done.stderr.splitlines()[-1]}")
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def python(*arguments, cwd):
    return output_of(
        subprocess.run([sys.executable, "-Xutf8", *arguments], cwd=cwd, capture_output=True, encoding="utf-8")
    )

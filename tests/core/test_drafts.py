"""What a killed writer leaves, and who clears it."""

import os
import signal
import subprocess
import sys

import numpy as np
import pytest

from gpucore.compiler import cache
from gpucore.core import files
from gpucore.core.files import DRAFT, clear_drafts, replacing
from gpucore.search import Index

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals and locks")

WRITER = """
import sys
from gpucore.core.files import replacing
with replacing(sys.argv[1]) as file:
    file.write(b"new")
    print(flush=True)
    sys.stdin.read()
"""


def start_writing(path):
    writer = subprocess.Popen([sys.executable, "-c", WRITER, path], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    writer.stdout.readline()
    return writer


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize("how", ["SIGTERM", "SIGKILL"])
def test_the_next_write_clears_a_killed_writers_draft_and_no_live_one(tmp_path, how):
    (tmp_path / "killed").write_text("old")
    with start_writing(tmp_path / "live") as live, start_writing(tmp_path / "killed") as killed:
        killed.send_signal(getattr(signal, how))
        killed.wait()
        assert len(list(tmp_path.glob(DRAFT.format("*")))) == 2
        Index(np.eye(2), device="cpu").save(tmp_path / "index")
        assert len(list(tmp_path.glob(DRAFT.format("*")))) == 1
    assert (live.returncode, names(tmp_path)) == (0, ["index", "killed", "live"])
    assert ((tmp_path / "killed").read_text(), (tmp_path / "live").read_text()) == ("old", "new")


def test_two_writes_in_one_process_leave_each_other_alone(tmp_path):
    with replacing(tmp_path / "a"), replacing(tmp_path / "b"):
        pass
    assert names(tmp_path) == ["a", "b"]


def test_a_draft_that_is_cleared_before_it_is_locked_is_made_again(tmp_path, monkeypatch):
    def late(file, how):
        monkeypatch.undo()
        clear_drafts(tmp_path)

    monkeypatch.setattr(files.fcntl, "flock", late)
    with replacing(tmp_path / "a") as file:
        file.write(b"whole")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["whole"]


def test_another_machines_draft_goes_once_it_is_idle_and_other_files_stay(tmp_path):
    busy, idle, stranger = DRAFT.format("00000000-1"), DRAFT.format("00000000-2"), "movie.part"
    for name in (busy, idle, stranger):
        (tmp_path / name).touch()
        if name != busy:
            os.utime(tmp_path / name, (1, 1))
    clear_drafts(tmp_path)
    assert names(tmp_path) == [busy, stranger]


def test_the_kernel_cache_clears_drafts(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUCORE_CACHE_DIR", str(tmp_path))
    (tmp_path / "kernels").mkdir()
    (tmp_path / "kernels" / DRAFT.format("0123456789abcdef")).touch()
    cache.store(key := cache.fingerprint("a"), b"binary")
    assert names(tmp_path / "kernels") == [key]

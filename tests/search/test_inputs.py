"""What an index is handed: it is understood, or refused."""

import collections
import io
import os
from pathlib import Path

import numpy as np
import pytest

import gpucore
from gpucore.search import Index

pd = pytest.importorskip("pandas")

ODD = {
    "dict": lambda: {0: 5, 1: 6},
    "mapping": lambda: collections.UserDict({0: 5, 1: 6}),
    "items": lambda: {0: 1}.items(),
    "bytes": lambda: b"\0\1",
    "bytearray": lambda: bytearray([0, 1]),
    "memoryview": lambda: memoryview(b"\0\1"),
    "file": io.BytesIO,
    "masked": lambda: np.ma.array([0, 1], mask=[True, False]),
    "text": lambda: "01",
}


@pytest.fixture
def index():
    return Index([[1, 0], [0, 1], [1, 1], [-1, 0]], device="cpu")


@pytest.mark.parametrize("kind", ODD)
def test_what_merely_iterates_is_refused(index, kind):
    calls = [lambda odd: Index(odd, device="cpu"), index.add, index.search, index.remove]
    for call in (*calls, lambda odd: index.search([1, 0], where=odd)):
        with pytest.raises((gpucore.InvalidArgument, gpucore.DtypeMismatch)):
            call(ODD[kind]())
    assert len(index) == 4


def test_a_set_is_ids_but_no_vector(index):
    for unordered in ({0.5, 2.0}, {(1, 2), (3, 4)}):
        with pytest.raises(gpucore.InvalidArgument, match="in order"):
            index.add(unordered)
    assert index.search([1, 0], where={3, 1})[1].tolist() == [1, 3]


def test_a_frame_is_vectors_but_no_ids(index):
    frame = pd.DataFrame({1: [0, 3], 0: [2, 0]})
    assert index.search(frame, 1)[1].tolist() == index.search({"a": [0, 2], "b": [3, 0]}.values(), 1)[1].tolist()
    assert index.search(frame, 1)[1].tolist() == [[1], [0]]
    with pytest.raises(gpucore.InvalidArgument, match="one column"):
        index.remove(frame)
    index.remove(frame[1])
    assert index.ids.tolist() == [1, 2]


def test_an_assignment_works_or_raises(index, tmp_path):
    for name in ("metric", "width", "device", "next_id", "k"):
        with pytest.raises(AttributeError):
            setattr(index, name, 1)
    with pytest.raises(gpucore.InvalidArgument):
        index.model = 3
    index.model, index.fingerprint = Path("model"), "abc"
    index.save(tmp_path / "saved")
    loaded = Index.load(tmp_path / "saved", "cpu")
    assert (loaded.model, loaded.fingerprint) == ("model", "abc")
    loaded.model = "another"
    assert loaded.fingerprint is None


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_forked_during_a_change_and_a_search_works(index):
    for _ in range(3):
        index.search([1, 0], 1)
    (replay,) = index._snapshot._replays.values()
    with index._writing, replay.busy:
        if not (child := os.fork()):
            try:
                os._exit(index.search([1, 0], 1)[1].tolist() != [0] or index.add([2, 2]).tolist() != [4])
            finally:
                os._exit(1)
    assert os.waitpid(child, 0)[1] == 0

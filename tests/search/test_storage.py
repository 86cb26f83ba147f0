import errno
import os
import threading
import zlib

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import gpucore
from gpucore.search import Index
from support.neighbours import assert_exact, make

MISSING = "No such|cannot find|not found"  # by POSIX, Windows and Wine


@pytest.fixture
def saved(tmp_path):
    index = Index(np.arange(12).reshape(4, 3), "dot", "cpu")
    index.model = "owner/model"
    index.save(path := tmp_path / "rows.index")
    return path


@pytest.mark.parametrize("metric", ["cosine", "l2"])
def test_an_index_moves_between_backends_with_its_ids(device, tmp_path, metric):
    vectors, queries = make("gaussian", 3000, 64, 3)
    index = Index(vectors[:2900], metric, device)
    index.add(vectors[2900:])
    index.remove([0, 17, 2999])
    index.save(first := tmp_path / "first")
    Index.load(first, "cpu").save(second := tmp_path / "second")
    assert first.read_bytes() == second.read_bytes()

    loaded = Index.load(second, device)
    assert (loaded.metric, loaded.width, loaded.ids.tolist()) == (metric, 64, index.ids.tolist())
    assert_exact(loaded.search(queries), vectors[index.ids], queries, metric, 10, index.ids)
    assert loaded.add(vectors[0]).tolist() == [3000]


def test_an_emptied_index_keeps_its_width_and_next_id(saved):
    index = Index.load(saved, "cpu")
    index.remove(index.ids)
    index.save(saved)
    loaded = Index.load(saved, "cpu")
    assert (len(loaded), loaded.width, loaded.next_id, loaded.model) == (0, 3, 4, "owner/model")


def test_the_safetensors_library_reads_it(saved):
    np.testing.assert_array_equal(load_file(saved)["vectors"], np.arange(12).reshape(4, 3))


@pytest.mark.parametrize("pieces", [False, True])
def test_a_change_to_any_byte_is_refused(saved, pieces):
    if pieces:
        index = Index.from_pieces(np.eye(3), [1, 2], device="cpu")
        index.model, index.fingerprint = "owner/model", "0123"
        index.save(saved)
    whole = saved.read_bytes()
    for at in range(len(whole)):
        flipped = whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]
        for damaged in [flipped] if pieces else [flipped, whole[:at]]:
            saved.write_bytes(damaged)
            with pytest.raises(gpucore.FileFormat, match=r"rows\.index"):
                Index.load(saved, "cpu")


def test_other_files_are_refused_by_name(saved, tmp_path):
    saved.write_bytes(saved.read_bytes().replace(b'"version":"1"', b'"version":"2"'))
    save_file({"weight": np.ones(3)}, tmp_path / "model")
    for path, text in [
        (saved, "version 2"),
        (tmp_path / "model", "not one that Index.save"),
        (tmp_path / "x", MISSING),
    ]:
        with pytest.raises(gpucore.FileFormat, match=text):
            Index.load(path, "cpu")


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_save_leaves_the_old_file(saved, monkeypatch, failure):
    def fail(descriptor):
        raise failure

    before = saved.read_bytes()
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises((gpucore.FileFormat, KeyboardInterrupt)):
        Index(np.eye(5), device="cpu").save(saved)
    assert [path.read_bytes() for path in saved.parent.iterdir()] == [before]


def test_what_names_no_file_is_refused():
    with pytest.raises(gpucore.InvalidArgument, match="not by NoneType"):
        Index.load(None, "cpu")
    with pytest.raises(gpucore.FileFormat, match=MISSING):
        Index.load("~no such user/rows.index", "cpu")


def test_version_1_as_documented_stays_readable(tmp_path):
    """Written without our writer, so that a change to both reader and writer cannot strand stored files."""
    ids, vectors = np.int64([1, 4]), np.float32([[0, 2], [3, 0]])
    checksum = np.uint32([zlib.crc32(b'["dot", "6", 2, 2]' + ids.tobytes() + vectors.tobytes())])
    metadata = {"format": "gpucore.search.Index", "version": "1", "metric": "dot", "next_id": "6"}
    save_file({"ids": ids, "vectors": vectors, "checksum": checksum}, tmp_path / "first.index", metadata)
    index = Index.load(tmp_path / "first.index", "cpu")
    assert [part.tolist() for part in index.search([1, 1])] == [[3, 2], [4, 1]]
    assert index.next_id == 6


def test_a_loaded_index_saves_over_its_file_while_another_program_reads_that(saved):
    index, reader = Index.load(saved, device="cpu"), saved.open("rb")
    index.add(np.ones((1, 3)))
    threading.Timer(0.2, reader.close).start()  # on Windows, the save must wait for this
    index.save(saved)
    assert len(Index.load(saved, device="cpu")) == len(index)

import datetime
import gc
import threading
from pathlib import Path

import numpy as np
import pytest

import gpucore
from gpucore.search import Collection, Hit, Index, segments, tables
from support.neighbours import assert_exact, make

STORED = Path(__file__).parent.parent / "released"


@pytest.fixture
def notes():
    notes = Collection(2, "l2", "cpu")
    metadata = [{"lang": "en", "tags": ["x", "y"], "n": 1}, {"lang": "de", "n": True, "deep": {"a": [None]}}, None]
    notes.upsert(["a", 7, "7"], [[0, 0], [1, 0], [2, 0]], metadata)
    return notes


def contents(collection):
    return [(each.key, each.vector.tolist(), each.metadata) for each in collection.get(collection.keys())]


def keys(hits):
    return [hit.key for hit in hits]


@pytest.mark.parametrize("metric", ["cosine", "l2"])
def test_searches_are_exact_through_changes(device, metric):
    rng, (vectors, queries) = np.random.default_rng(0), make("gaussian", 5000, 64, 2)
    collection, stored, used = Collection(64, metric, device), {}, 0
    for size, deleted in [(3000, 0), (700, 5), (1, 1), (40, 2200), (900, 0)]:
        rows = dict(zip(rng.permutation(3500)[:size].tolist(), range(used, used := used + size), strict=True))
        metadata = [{"half": row % 2, "rare": row % 1000, "tags": [row % 3, row % 5]} for row in rows.values()]
        collection.upsert(rows, vectors[list(rows.values())], metadata)
        stored |= rows
        gone = rng.permutation(list(stored))[:deleted]
        assert collection.delete(gone) == len([stored.pop(key) for key in gone])
        live = np.array(sorted(stored.values()))
        filters = [
            (None, live),
            ({"half": 1}, live[live % 2 == 1]),
            ({"rare": [3, 998]}, live[np.isin(live % 1000, [3, 998])]),
            ({"half": 0, "tags": 2}, live[(live % 2 == 0) & ((live % 3 == 2) | (live % 5 == 2))]),
        ]
        for where, kept in filters:  # the later ones are replayed
            found = collection.search(queries, where=where)
            scores = np.array([[hit.score for hit in hits] for hits in found], np.float32)
            ids = np.array([[stored[hit.key] for hit in hits] for hits in found])
            assert_exact((scores, ids), vectors[kept], queries, metric, 10, kept)
            assert [hit.metadata["rare"] for hit in found[0]] == (ids[0] % 1000).tolist()
        assert collection.search(queries[0], where={"half": 2}) == []
        assert len(collection) == len(stored)


@pytest.mark.parametrize(
    ("where", "found"),
    [
        ({}, ["a", 7, "7"]),
        ({"lang": "de"}, [7]),
        ({"lang": {"de", "en", "fr"}}, ["a", 7]),
        ({"lang": np.array(["de", "en"]), "tags": "y"}, ["a"]),
        ({"lang": []}, []),
        ({"absent": None}, []),
        ({"n": np.float32(1)}, ["a"]),
        ({"n": True}, [7]),
        ({"n": "1"}, []),
    ],
)
def test_filters(notes, where, found):
    assert keys(notes.search([0, 0], where=where)) == found


@pytest.mark.parametrize("where", [[0], "lang", {1: 2}, {"n": {"$gt": 1}}, {"n": [[1]]}, {"n": np.nan}, {"n": b"x"}])
def test_what_is_no_filter(notes, where):
    with pytest.raises(gpucore.InvalidArgument, match="where"):
        notes.search([0, 0], where=where)


def test_rows_are_replaced_read_and_deleted(notes):
    notes.upsert("a", [9, 0], metadata := {"lang": "fr", "at": np.int64(3)})
    metadata["lang"] = notes.get("a").metadata["lang"] = "changed"
    assert notes.search([8, 0], k=1) == [Hit("a", 1, {"lang": "fr", "at": 3})]
    assert notes.search([0, 0], where={"lang": "en"}) == []
    assert [each and each.vector.tolist() for each in notes.get(["a", "b", np.int8(7)])] == [[9, 0], None, [1, 0]]
    assert (list(notes), "7" in notes, "b" in notes) == ([7, "7", "a"], True, False)
    assert notes.delete(["7", "7", "b"]) == 1
    assert notes.delete(notes.keys()) == 2
    assert (notes.search([0, 0], where={"n": 1}), notes.get("a"), len(notes)) == ([], None, 0)


@pytest.mark.parametrize(
    ("given", "vectors", "metadata", "message"),
    [
        (["a", "b"], [[1, 1], [np.nan, 1]], None, "row 1 of the vectors"),
        (["a", "a"], [[1, 1], [2, 2]], None, "'a' is given twice"),
        (["a", "b"], [[1, 1]], None, "2 keys, but 1 vectors"),
        (["a"], [[1, 1, 1]], None, "width 3"),
        ({"a", "b"}, [[1, 1], [2, 2]], None, "a set"),
        (["a", 1.5], [[1, 1], [2, 2]], None, "not a float"),
        (["a", "b"], [[1, 1], [2, 2]], {"x": 1}, "a dict for each key"),
        (["a"], [[1, 1]], [{}, {}], "1 keys, but 2 dicts"),
        (["a"], [[1, 1]], ["text"], "must be a dict"),
        (["a"], [[1, 1]], [{"x": np.inf}], "'a' is not JSON"),
        (["a"], [[1, 1]], [{"x": datetime.date.min}], "holds a date"),
        (["a"], [[1, 1]], [{"x": [{1: 2}]}], "unlike 1"),
    ],
)
def test_a_refused_upsert_changes_nothing(notes, given, vectors, metadata, message):
    before = contents(notes)
    with pytest.raises(gpucore.Error, match=message):
        notes.upsert(given, vectors, metadata)
    assert contents(notes) == before


def test_nor_does_one_that_fails_at_its_last_step(notes, monkeypatch):
    before = contents(notes)
    monkeypatch.setattr(tables.Table, "of", lambda *_: notes.device.allocate(1 << 60))
    with pytest.raises(gpucore.OutOfMemory):
        notes.upsert(["a", "b"], [[1, 1], [2, 2]])
    assert (contents(notes), len(notes.search([0, 0]))) == (before, 3)


def test_changes_do_not_leak(monkeypatch):
    monkeypatch.setattr(segments, "_ALWAYS_MERGED", 0)
    collection, rng = Collection(8, device="cpu"), np.random.default_rng(0)
    gc.collect()
    start = collection.device.memory().used
    for step in range(200):
        collection.upsert([*range(10), *(f"{step} {i}" for i in range(10))], rng.random((20, 8)), [{"at": step}] * 20)
        collection.delete([f"{step - 3} {i}" for i in range(10)])
        assert sum(len(table.lines) for table in collection._state.tables) <= 2 * len(collection)
    assert len(collection) == 40
    assert collection.device.memory().used - start < 80 * (8 * 4 * 1.3 + 8 + 12) + 1024


def test_a_search_sees_each_upsert_whole(notes):
    def write():
        for step in range(60):
            notes.upsert(range(100, 104), np.full((4, 2), step), [{"step": step, "new": True}] * 4)

    (writer := threading.Thread(target=write)).start()
    while writer.is_alive():
        hits = notes.search([0, 0], where={"new": True})
        assert [hit.score for hit in hits] in ([], [2 * hit.metadata["step"] ** 2 for hit in hits[:1]] * 4)


def test_a_file_moves_between_backends(device, notes, tmp_path):
    notes.upsert("a\n\u2028\udc80", [3, 4], {"text": "é\r\n"})
    notes.delete(7)
    notes.model, notes.fingerprint = "owner/model", "abc"
    notes.save(path := tmp_path / "notes")
    loaded = Collection.load(path, device)
    assert (contents(loaded), loaded.model, loaded.fingerprint) == (contents(notes), "owner/model", "abc")
    assert keys(loaded.search([0, 0], where={"text": "é\r\n"})) == ["a\n\u2028\udc80"]
    loaded.delete(loaded)
    loaded.save(path)
    assert repr(Collection.load(path, "cpu")).startswith("<Collection of 0 × 2 by l2")


def test_any_damage_is_noticed(notes, tmp_path):
    notes.model = "owner/model"
    notes.save(path := tmp_path / "notes")
    whole = path.read_bytes()
    for damaged in [whole[:-1], *(whole.replace(old, new) for old, new in [(b'"de"', b'"fr"'), (b"owner", b"other")])]:
        path.write_bytes(damaged)
        with pytest.raises(gpucore.FileFormat, match=r"cut off|checksum"):
            Collection.load(path, "cpu")
    path.write_bytes(whole.replace(b'"version":"1"', b'"version":"2"'))
    with pytest.raises(gpucore.FileFormat, match="version 2"):
        Collection.load(path, "cpu")


def test_version_1_opens_whole(notes):
    assert contents(Collection.load(STORED / "notes.collection", "cpu")) == contents(notes)


def test_each_class_names_the_others_file():
    with pytest.raises(gpucore.FileFormat, match=r"is a saved Collection; open it with Collection\.load"):
        Index.load(STORED / "notes.collection")
    with pytest.raises(gpucore.FileFormat, match=r"is a saved Index; open it with Index\.load"):
        Collection.load(STORED / "rows.index")

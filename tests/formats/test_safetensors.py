import json

import numpy as np
import pytest

import gpucore
from gpucore.formats import safetensors
from gpucore.formats.safetensors import Pieces, Safetensors
from support.fuzzing import fuzz

theirs = pytest.importorskip("safetensors.numpy")

TYPES = [
    "bool",
    "uint8",
    "int8",
    "int16",
    "uint16",
    "int32",
    "uint32",
    "int64",
    "uint64",
    "float16",
    "float32",
    "float64",
]
TENSORS = {name: (np.arange(15).reshape(3, 5) % 7).astype(name) for name in TYPES} | {
    "scalar": np.array(2.5, np.float32),
    "empty": np.zeros((0, 4), np.float32),
    "名前": np.ones(3, np.uint8),
}


def raw(path, header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
    return path


def entry(start, end, shape, dtype="U8"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}


def read_all(path):
    file = Safetensors.open(path)
    return {name: file.array(name).copy() for name in file.entries}


def test_reads_what_the_library_writes(tmp_path):
    theirs.save_file(TENSORS, tmp_path / "t", {"kind": "test"})
    assert Safetensors.open(tmp_path / "t").metadata == {"kind": "test"}
    for name, array in read_all(tmp_path / "t").items():
        np.testing.assert_array_equal(array, TENSORS[name], strict=True)


def test_writes_what_the_library_reads(tmp_path):
    rows = np.arange(12, dtype=np.float32).reshape(4, 3)
    safetensors.write(
        tmp_path / "t", TENSORS | {"rows": Pieces((4, 3), "float32", iter(rows)), "T": rows.T}, {"a": "b"}
    )
    loaded = theirs.load_file(tmp_path / "t")
    for name, array in (TENSORS | {"rows": rows, "T": rows.T}).items():
        np.testing.assert_array_equal(loaded[name], array, strict=True)
    assert all(each.offset % each.dtype.itemsize == 0 for each in Safetensors.open(tmp_path / "t").entries.values())


@pytest.mark.parametrize(
    ("piece", "error"), [(np.ones(3, np.float32), gpucore.ShapeMismatch), (np.ones(2), gpucore.DtypeMismatch)]
)
def test_a_failed_write_leaves_the_old_file(tmp_path, piece, error):
    (tmp_path / "t").write_text("old")
    with pytest.raises(error, match="rows"):
        safetensors.write(tmp_path / "t", {"rows": Pieces((4,), "float32", [piece])})
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_a_place_that_cannot_be_written_is_named(tmp_path):
    for path in (tmp_path, tmp_path / "absent" / "t"):
        with pytest.raises(gpucore.FileFormat, match="cannot be written"):
            safetensors.write(path, TENSORS)


@pytest.mark.parametrize(
    ("header", "data", "message"),
    [
        ({"a": entry(0, 4, [4])}, b"123", "cut off: expected 72 bytes, found 71"),
        ({"a": entry(0, 4, [4])}, b"12345", "expected 72 bytes, found 73"),
        ({"a": entry(0, 4, [5])}, b"1234", r"a is U8\[5\], but is given 4 bytes"),
        ({"a": entry(0, 4, [4]), "b": entry(2, 6, [4])}, b"123456", "b starts at"),
        ({"a": entry(-2, 2, [4])}, b"12", "a starts at"),
        ({"a": entry(0, 4, [-2, -2])}, b"1234", "a lacks a valid"),
        ({"a": entry(0, 0, [0, 2**70])}, b"", "a lacks a valid"),
        ({"a": []}, b"", "a lacks a valid"),
        ({"__metadata__": {"a": 1}}, b"", "metadata"),
        (b'{"a": 1, "a": 2}', b"", "occurs twice"),
        (b'{"a":' + b"[" * 100_000, b"", "damaged header"),
        (b"[]", b"", "not a safetensors file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damage_is_named(tmp_path, header, data, message):
    with pytest.raises(gpucore.FileFormat, match=message):
        Safetensors.open(raw(tmp_path / "t", header, data))


def test_an_unknown_type_is_named(tmp_path):
    with pytest.raises(gpucore.DtypeMismatch, match=r"w in .* is F8_E4M3"):
        Safetensors.open(raw(tmp_path / "t", {"w": entry(0, 1, [1], "F8_E4M3")}, b"1"))


def test_mutants_are_read_or_refused(tmp_path):
    safetensors.write(tmp_path / "t.safetensors", {"a": TENSORS["int8"], "b": TENSORS["empty"]}, {"key": "value"})
    assert 0 < fuzz("gpucore.formats.safetensors:Safetensors.open", tmp_path / "t.safetensors", 1500) < 1500

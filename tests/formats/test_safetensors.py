import json

import numpy as np
import pytest

import gpucore
from gpucore import ops
from gpucore.formats import load_weights, safetensors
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


@pytest.mark.parametrize(
    ("code", "values"),
    [
        ("F8_E4M3", [2**-9, 1, 448, -1]),
        ("F8_E4M3FNUZ", [2**-10, 0.5, 224, -0.5]),
        ("F8_E5M2", [2**-16, 0.5, np.nan, -0.5]),
        ("F8_E5M2FNUZ", [2**-17, 0.25, 49152, -0.25]),
        ("F8_E8M0", [2**-126, 2**-71, 0.5, 2**57]),
    ],
)
def test_fp8_loads_and_widens(device, tmp_path, code, values):
    header = {"w": entry(0, 4, [2, 2], code), "scale": entry(4, 5, [], code), "b": entry(5, 6, [1])}
    weights = load_weights(raw(tmp_path / "t", header, bytes([0x01, 0x38, 0x7E, 0xB8, 0x38, 7])), device)
    for tensor in (weights["w"], weights["w"].to(gpucore.pick("cpu"))):
        np.testing.assert_array_equal(np.asarray(tensor), np.float32(values).reshape(2, 2), strict=True)
    assert (weights["scale"].numpy().tolist(), weights["b"].numpy().tolist(), weights.nbytes) == (values[1], [7], 6)
    with pytest.raises(gpucore.DtypeMismatch, match="float8"):
        ops.add(weights["w"], 1)


def test_complex_and_packed_floats_load(tmp_path):
    header = {"c": entry(0, 8, [1], "C64"), "f4": entry(8, 10, [2, 2], "F4"), "odd": entry(10, 13, [2, 3], "F4")}
    header |= {"e2": entry(13, 16, [4], "F6_E2M3"), "e3": entry(16, 19, [1, 4], "F6_E3M2")}
    path = raw(tmp_path / "t", header, np.complex64(1 - 2j).tobytes() + bytes(range(11)))
    wanted = {"c": [[1, -2]], "f4": [[0], [1]], "odd": [2, 3, 4], "e2": [5, 6, 7], "e3": [[8, 9, 10]]}
    assert {name: tensor.numpy().tolist() for name, tensor in load_weights(path, "cpu").items()} == wanted
    assert {name: array.tolist() for name, array in read_all(path).items()} == wanted


def test_what_was_loaded_takes_no_assignment(tmp_path):
    safetensors.write(tmp_path / "t", TENSORS, {"a": "b"})
    for name in ("nbytes", "seconds", "device"):
        with pytest.raises(AttributeError):
            setattr(load_weights(tmp_path / "t", "cpu"), name, 0)
    with pytest.raises(TypeError):
        Safetensors.open(tmp_path / "t").metadata["a"] = "c"


def test_an_unknown_type_is_named(tmp_path):
    with pytest.raises(gpucore.DtypeMismatch, match=r"w in .* is F3"):
        Safetensors.open(raw(tmp_path / "t", {"w": entry(0, 1, [1], "F3")}, b"1"))


def test_mutants_are_read_or_refused(tmp_path):
    safetensors.write(tmp_path / "t.safetensors", {"a": TENSORS["int8"], "b": TENSORS["empty"]}, {"key": "value"})
    assert 0 < fuzz("gpucore.formats.safetensors:Safetensors.open", tmp_path / "t.safetensors", 1500) < 1500

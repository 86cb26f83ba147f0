import contextlib
import json
import os
import sys
import tracemalloc

import numpy as np
import pytest

import gpucore
from gpucore import dtypes
from gpucore.core.staging import PIECE
from gpucore.formats import load_weights, safetensors
from gpucore.formats.safetensors import Entry, Pieces

rng = np.random.default_rng(0)
TENSORS = {
    "large": rng.standard_normal((2 * PIECE // 4 + 3,), np.float32),
    "half": rng.standard_normal((5, 7)).astype(np.float16),
    "ids": rng.integers(-9, 9, (1, 11)),
    "none": np.zeros((0, 3), np.int8),
}
NBYTES = sum(array.nbytes for array in TENSORS.values())


@pytest.fixture
def model(tmp_path):
    safetensors.write(tmp_path / "model.safetensors", TENSORS)
    return tmp_path / "model.safetensors"


@pytest.fixture
def sharded(tmp_path):
    homes = {name: f"model-{index % 2}.safetensors" for index, name in enumerate(TENSORS)}
    for shard in set(homes.values()):
        safetensors.write(tmp_path / shard, {name: TENSORS[name] for name in homes if homes[name] == shard})
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    return tmp_path


def assert_loaded(weights):
    assert weights.keys() == TENSORS.keys()
    for name, array in TENSORS.items():
        np.testing.assert_array_equal(weights[name].numpy(), array, strict=True)


def test_loads_names_and_reports(device, model, used):
    weights = load_weights(model, device)
    assert_loaded(weights)
    assert used() == weights.nbytes == NBYTES
    assert weights.seconds > 0
    assert {each.name for each in device.allocations()} >= TENSORS.keys()
    weights.free()
    assert used() == 0


def test_loads_shards_from_a_folder_or_their_index(device, sharded):
    assert_loaded(load_weights(sharded, device))
    assert_loaded(load_weights(str(sharded / "model.safetensors.index.json"), device.id))


def test_loads_only_what_is_named(model):
    assert list(load_weights(model, "cpu", names=["ids"])) == list(load_weights(model, "cpu", names="ids")) == ["ids"]
    with pytest.raises(gpucore.FileFormat, match="has no tensor bias"):
        load_weights(model, "cpu", names=["ids", "bias"])


def test_loads_bfloat16(device, tmp_path):
    values = np.float32([1, -2.5, 2**100])
    safetensors.write(tmp_path / "t", {"b": Pieces((3,), dtypes.bfloat16, [dtypes.bfloat16.encode(values)])})
    tensor = load_weights(tmp_path / "t", device)["b"]
    assert tensor.dtype is dtypes.bfloat16
    assert tensor.numpy().tolist() == values.tolist()


def test_loads_tensors_at_unaligned_offsets(device, tmp_path):
    byte, floats = {"dtype": "U8", "shape": [1]}, {"dtype": "F32", "shape": [2]}
    header = json.dumps({"a": byte | {"data_offsets": [0, 1]}, "b": floats | {"data_offsets": [1, 9]}}).encode()
    header += b" " * (-len(header) % 4)
    (tmp_path / "t").write_bytes(len(header).to_bytes(8, "little") + header + b"\1" + np.float32([3, 4]).tobytes())
    assert load_weights(tmp_path / "t", device)["b"].numpy().tolist() == [3, 4]


def test_an_lfs_pointer_says_how_to_fetch_the_file(model):
    model.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 90868376\n")
    with pytest.raises(gpucore.FileFormat, match=r"Git LFS pointer.*git lfs pull"):
        load_weights(model, "cpu")


def test_a_cut_off_file_is_refused_before_allocating(device, model, monkeypatch):
    size = model.stat().st_size
    os.truncate(model, size - 10)
    monkeypatch.setattr(device, "allocate", None)
    with pytest.raises(gpucore.FileFormat, match=f"model.safetensors is cut off: expected {size:,} .* {size - 10:,}"):
        load_weights(model, device)


def test_a_missing_shard_or_tensor_is_named(sharded):
    safetensors.write(sharded / "model-1.safetensors", {"half": TENSORS["half"]})
    with pytest.raises(gpucore.FileFormat, match=r"model-1\.safetensors has no tensor none"):
        load_weights(sharded, "cpu")
    (sharded / "model-1.safetensors").unlink()
    with pytest.raises(gpucore.FileFormat, match=r"model-1\.safetensors is missing"):
        load_weights(sharded, "cpu")


def test_the_budget_is_checked_before_allocating(device, model, monkeypatch):
    device.set_budget(device.memory().used + NBYTES // 2)
    monkeypatch.setattr(device, "allocate", None)
    with pytest.raises(gpucore.BudgetExceeded, match=r"model\.safetensors needs 16 MiB"):
        load_weights(model, device)


changes_open_file = pytest.mark.skipif(sys.platform == "win32", reason="there a mapped file cannot be cut or replaced")


@pytest.mark.parametrize("failure", [KeyboardInterrupt, pytest.param(gpucore.FileFormat, marks=changes_open_file)])
def test_a_failure_midway_leaves_memory_as_it_was(device, model, used, monkeypatch, failure):
    read = Entry.read

    def failing(entry, out, position):
        if position and failure is KeyboardInterrupt:
            raise KeyboardInterrupt
        os.truncate(model, PIECE + 1000)
        read(entry, out, position)

    monkeypatch.setattr(Entry, "read", failing)
    with pytest.raises(failure) as caught:
        load_weights(model, device)
    assert used() == 0, caught


@changes_open_file
def test_a_file_that_is_replaced_midway_loads_as_it_was(model, monkeypatch):
    wanted, read = load_weights(model, "cpu"), Entry.read
    safetensors.write(other := model.with_name("other"), {"zeros": np.zeros(model.stat().st_size, np.uint8)})

    def replacing(entry, out, position):
        with contextlib.suppress(FileNotFoundError):
            other.replace(model)
        read(entry, out, position)

    monkeypatch.setattr(Entry, "read", replacing)
    assert np.array_equal(load_weights(model, "cpu")["large"].numpy(), wanted["large"].numpy())


def test_host_memory_does_not_grow_with_the_file(tmp_path):
    safetensors.write(tmp_path / "t", {"w": Pieces((20, PIECE), "uint8", [np.ones(PIECE, np.uint8)] * 20)})
    load_weights(tmp_path / "t", "cpu")  # makes the staging buffers
    gpucore.pick("cpu").release_cached()
    tracemalloc.start()
    weights = load_weights(tmp_path / "t", "cpu")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak - weights.nbytes < PIECE

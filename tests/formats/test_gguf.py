import struct

import numpy as np
import pytest

pytest.importorskip("gguf")

import gguf

from gpucore.core import dtypes
from gpucore.core.errors import FileFormat, UnsupportedModel
from gpucore.core.quants import QUANTIZED, random_blocks
from gpucore.formats.gguf import GGUF
from support.fuzzing import fuzz
from support.gguf_models import TINY, reference_model, write_file, write_random, write_transformers

METADATA = {"count": 7, "ratio": 0.5, "flag": True, "name": "café", "words": ["a", "", "日本"], "numbers": [1, -2]}


@pytest.fixture
def small(tmp_path):
    tensors = {
        "aa": (np.arange(24, dtype=np.float32).reshape(2, 3, 4), "F32"),
        "bb": (random_blocks(dtypes.q8_0, (2, 32), np.random.default_rng(0)), "Q8_0"),
        "cc": (np.ones(32, np.float16), "F16"),
    }
    return write_file(tmp_path / "small.gguf", METADATA, tensors)


def patch(path, marker, skip, new):
    """Overwrite what lies `skip` bytes after `marker`."""
    data = bytearray(path.read_bytes())
    at = data.index(marker) + len(marker) + skip
    data[at : at + len(new)] = new
    path.write_bytes(data)


def test_metadata_is_typed(small):
    file = GGUF.open(small)
    assert {key: list(v) if key == "numbers" else v for key, v in file.metadata.items() if key in METADATA} == METADATA
    assert (file.get("count", int), file.get("count", float), file.get("absent", int, 3)) == (7, 7.0, 3)
    with pytest.raises(FileFormat, match="lacks the metadata absent"):
        file.get("absent", int)
    with pytest.raises(FileFormat, match=r"flag in .* should be int, not bool"):
        file.get("flag", int)


@pytest.mark.parametrize("kind", ["F32", "F16", "BF16", *QUANTIZED, "TQ1_0", "TQ2_0"], ids=str)
def test_tensors_equal_the_gguf_packages(tmp_path, kind):
    path = write_random(tmp_path / "m.gguf", "qwen2", kind, num_hidden_layers=1, vocab_size=270)
    tensors, theirs = GGUF.open(path).tensors, gguf.GGUFReader(path).tensors
    assert list(tensors) == [tensor.name for tensor in theirs]
    for other in theirs:
        tensor, expected = tensors[other.name], gguf.quants.dequantize(other.data, other.tensor_type)
        assert (tensor.offset, tensor.nbytes, tensor.shape) == (other.data_offset, other.n_bytes, expected.shape)
        assert tensor.data().nbytes == tensor.dtype.nbytes(tensor.shape)
        assert tensor.data().flags.writeable == bool(tensor.rare_type)
        np.testing.assert_array_equal(tensor.values(), expected.astype(np.float16) if tensor.rare_type else expected)


def test_types_come_from_the_tensors(tmp_path):
    tensors = GGUF.open(write_random(tmp_path / "m.gguf", "smollm", "Q4_K_M")).tensors
    assert {tensor.dtype.name for tensor in tensors.values()} == {"float32", "q5_0", "q8_0", "q4_k", "q6_k"}


@pytest.mark.parametrize("alignment", [1, 4096])
def test_any_alignment(tmp_path, alignment):
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "llama")
    writer.add_custom_alignment(alignment)
    writer.add_tensor("odd", np.ones(3, np.int8))
    writer.add_tensor("x", np.arange(5, dtype=np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    assert GGUF.open(tmp_path / "m.gguf").tensors["x"].data().tolist() == [0, 1, 2, 3, 4]


def test_strings_may_end_the_file(tmp_path):
    path = write_file(tmp_path / "m.gguf", {"words": ["first", "", "z"]})
    path.write_bytes(path.read_bytes().rstrip(b"\0"))
    assert GGUF.open(path).metadata["words"] == ["first", "", "z"]


class TestSplitFiles:
    @pytest.fixture
    def parts(self, tmp_path):
        write_random(tmp_path / "m.gguf", "llama", "Q4_0", split=8)
        return sorted(tmp_path.glob("m-*"))

    def test_any_part_opens_the_whole(self, parts, tmp_path):
        whole = GGUF.open(write_random(tmp_path / "whole.gguf", "llama", "Q4_0"))
        split = GGUF.open(parts[1])
        assert split.get("llama.block_count", int) == 2
        assert {tensor.path for tensor in split.tensors.values()} == set(parts)
        for name, tensor in whole.tensors.items():
            np.testing.assert_array_equal(split.tensors[name].data(), tensor.data())

    def test_a_missing_part(self, parts):
        parts[2].unlink()
        with pytest.raises(FileFormat, match=r"m-00003-of-00003\.gguf is missing"):
            GGUF.open(parts[0])

    def test_a_renamed_part(self, parts):
        with pytest.raises(FileFormat, match="part 1 of 3"):
            GGUF.open(parts[0].rename(parts[0].with_name("model.gguf")))

    def test_a_part_saved_twice(self, parts):
        parts[2].write_bytes(parts[1].read_bytes())
        with pytest.raises(FileFormat, match="part 2 of 3"):
            GGUF.open(parts[0])


def test_a_file_cut_anywhere_gives_its_sizes(small):
    data = small.read_bytes()
    for size in range(1, len(data)):
        small.write_bytes(data[:size])
        with pytest.raises(FileFormat, match=rf"small\.gguf is cut off.*expected .*found {size};") as raised:
            GGUF.open(small)
    raised.match(f"expected {len(data)} bytes")


@pytest.mark.parametrize(
    ("marker", "skip", "new", "message"),
    [
        (b"", 0, b"<htm", "not a GGUF file"),
        (b"", 0, b"version https://git-lfs", "LFS pointer"),
        (b"GGUF", 0, struct.pack("<I", 1), "version 1"),
        (b"GGUF", 0, struct.pack(">I", 3), "big-endian"),
        (b"GGUF", 4, struct.pack("<Q", 2**60), "over the limit"),
        (b"words", 8, struct.pack("<Q", 2**20), "cut off"),
        (b"words", 16, struct.pack("<Q", 2**64 - 1), "over the limit"),
        (b"words", 4, struct.pack("<I", 9), "unknown type 9"),
        (b"ratio", -5, b"count", "'count' appears twice"),
        (b"bb", -2, b"aa", "'aa' appears twice"),
        (b"bb", 0, struct.pack("<I", 99), "99 dimensions"),
        (b"bb", 4, struct.pack("<Q", 33), r"shape \(2, 33\)"),
        (b"bb", 4, struct.pack("<QQ", 0, 2**63), "cannot have the shape"),
        (b"bb", 24, struct.pack("<Q", 32), "overlap"),
        (b"bb", 24, struct.pack("<Q", 2**63), "cut off"),
    ],
)
def test_damage_is_named(small, marker, skip, new, message):
    patch(small, marker, skip, new)
    with pytest.raises(FileFormat, match=message):
        GGUF.open(small)


@pytest.mark.parametrize("type_id", [4, 15, 999])
def test_a_type_that_nothing_decodes_is_refused_at_once(small, type_id):
    patch(small, b"bb", 20, struct.pack("<I", type_id))
    with pytest.raises(UnsupportedModel, match=f"'bb' .* type {type_id}"):
        GGUF.open(small)


def test_fuzz(small):
    header = GGUF.open(small).tensors["aa"].offset
    assert 100 < fuzz("support.gguf_models:read_tensors", small, 4000, header) < 2000


@pytest.mark.parametrize("family", TINY)
def test_a_transformers_model_survives_the_round_trip(tmp_path, family):
    pytest.importorskip("torch")
    pytest.importorskip("transformers")
    first = GGUF.open(write_random(tmp_path / "first.gguf", family, rope="llama3"))
    second = GGUF.open(write_transformers(tmp_path / "second.gguf", reference_model(first.path)))
    assert first.tensors.keys() == second.tensors.keys()
    for name, tensor in first.tensors.items():
        np.testing.assert_allclose(second.tensors[name].data(), tensor.data(), atol=1e-6, rtol=0)

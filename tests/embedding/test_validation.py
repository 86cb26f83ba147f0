import json

import attrs
import numpy as np
import pytest

import gpucore
from gpucore.core.host import HostDevice
from gpucore.embedding import Embedder, Golden, validate
from gpucore.embedding.validation import sine_share
from support.encoder_models import edit_json
from support.fuzzing import fuzz


@pytest.fixture(scope="module")
def golden(tiny):
    return Golden.compute(tiny)


@pytest.fixture
def embedder(tiny):
    return Embedder.load(tiny, "cpu")


def test_a_sound_model_passes(device, tiny, golden, tmp_path):
    golden.write(tmp_path / "golden.json")
    report = validate(tiny, tmp_path / "golden.json", device=device, dimensions=64, max_latency=60)
    assert (report.device, report.texts, report.dimensions) == (device.id, len(golden.texts), 64)
    assert report.cosine >= 0.9999
    assert 0 < report.latency < 60


def test_it_needs_no_golden_vectors(embedder):
    assert validate(embedder).cosine is None


def test_a_limit_that_is_one_token_short_fails(model, golden):
    edit_json(model / "sentence_bert_config.json", max_seq_length=47)
    with pytest.raises(gpucore.ValidationFailed, match=r"under cosine 0\.9999"):
        validate(model, golden, device="cpu")
    assert validate(model, golden, device="cpu", min_cosine=0.9).cosine < 0.9999


def test_dimensions_latency_and_residency(embedder, golden, monkeypatch):
    with pytest.raises(gpucore.ShapeMismatch):
        validate(embedder, dimensions=384)
    with pytest.raises(gpucore.ShapeMismatch):
        validate(embedder, Golden(golden.texts, golden.vectors[:, :32]))
    with pytest.raises(gpucore.Timeout, match="over a budget"):
        validate(embedder, max_latency=1e-9)
    with pytest.raises(gpucore.InvalidArgument):
        validate(embedder, golden, min_cosine=float("nan"))
    monkeypatch.setattr(embedder.device, "raw_resident", lambda handle: False)
    with pytest.raises(gpucore.NotResident):
        validate(embedder)


def waves(vectors, frequency=0.37):
    return 0.3 + np.sin(frequency * np.arange(vectors.shape[-1]) + 50 * vectors[..., :1]) / 2


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        (lambda vectors: vectors * np.nan, gpucore.InferenceFailed, "not finite"),
        (lambda vectors: vectors * 20, gpucore.ValidationFailed, r"outside \[-1, 1\]"),
        (np.zeros_like, gpucore.SyntheticOutput, "same vector"),
        (lambda vectors: vectors * 0 + np.arange(64) % 7 / 9, gpucore.SyntheticOutput, "same vector"),
        (lambda vectors: vectors * 0 + vectors[..., :1], gpucore.SyntheticOutput, "one value"),
        (waves, gpucore.SyntheticOutput, "sine wave"),
        (np.negative, gpucore.ValidationFailed, r"worst is -1\.0"),
    ],
)
def test_faulty_output(embedder, golden, monkeypatch, fault, error, message):
    encode = embedder.encode
    monkeypatch.setattr(embedder, "encode", lambda texts: fault(encode(texts)))
    with pytest.raises(error, match=message):
        validate(embedder, golden)


@pytest.mark.parametrize("width", [64, 384, 1024])
def test_sines_of_any_frequency_stand_apart_from_noise(width):
    noise = np.random.default_rng(0).standard_normal((500, width))
    assert sine_share(noise).max() < 0.7
    assert min(sine_share(waves(noise[:9], frequency)).min() for frequency in np.linspace(0.01, 3.1, 200)) > 0.8


def test_a_mock_is_refused(tiny):
    with pytest.raises(gpucore.MockDevice):
        validate(tiny, device=HostDevice(attrs.evolve(gpucore.pick("cpu").info, mock=True)))


@pytest.mark.parametrize(
    "content",
    [[], {"texts": [], "vectors": []}, {"texts": [1], "vectors": [[1]]}]
    + [{"texts": ["a", "b"], "vectors": rows} for rows in ([[1]], [[1], [1, 2]], [[1], [None]], [1, 2], [[1], [{}]])],
)
def test_a_bad_golden_file_is_named(tmp_path, content):
    (tmp_path / "golden.json").write_text(json.dumps(content))
    with pytest.raises(gpucore.FileFormat, match=r"golden\.json"):
        Golden.read(tmp_path / "golden.json")


def test_mutated_golden_files_are_read_or_refused(tmp_path):
    Golden(("a", "b"), np.float32([[1, 2], [3, 4]])).write(tmp_path / "golden.json")
    assert 0 < fuzz("gpucore.embedding:Golden.read", tmp_path / "golden.json", 500) < 500

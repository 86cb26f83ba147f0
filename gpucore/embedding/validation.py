"""Checks that a model really runs on a device, and that its vectors are right."""

import statistics
import timeit
from collections.abc import Sequence

import attrs
import numpy as np

from gpucore.core.device import Device, active
from gpucore.core.dtypes import Array, TypeLike
from gpucore.core.errors import (
    InferenceFailed,
    InvalidArgument,
    MockDevice,
    ShapeMismatch,
    SyntheticOutput,
    Timeout,
    ValidationFailed,
)
from gpucore.embedding.embedder import Embedder
from gpucore.embedding.golden import TEXTS, Golden
from gpucore.formats.files import PathLike
from gpucore.registry import pick

MIN_COSINE = 0.9999  # a tokenizer that cuts texts at the wrong length still scores 0.99
_QUERY = TEXTS[2]
_UNLIKE = TEXTS[1:4]
_SINE_SHARE, _SINE_WIDTH = 0.8, 64  # real embeddings stay under 0.15; narrower vectors have too few bins to tell
_ROUNDING = 1e-6


@attrs.frozen
class Validation:
    """What a model that passed every check measured."""

    model: str
    device: str
    dimensions: int
    texts: int
    cosine: float | None  # the lowest to a golden vector, if there were any
    latency: float  # seconds for one short text

    def __str__(self) -> str:
        match = "no golden vectors given" if self.cosine is None else f"lowest cosine {self.cosine:.7f}"
        return (
            f"{self.model} passes on {self.device}: {self.texts} texts, {self.dimensions} dimensions, {match}, "
            f"{self.latency * 1000:.3g} ms for one text"
        )


def validate(
    model: Embedder | PathLike,
    golden: Golden | PathLike | None = None,
    *,
    revision: str | None = None,
    device: Device | str | None = None,
    dtype: TypeLike | None = None,
    min_cosine: float = MIN_COSINE,
    max_latency: float | None = None,
    dimensions: int | None = None,
) -> Validation:
    """Run a model, and raise the error of the first check that fails.

    `revision`, `device` and `dtype` are for one that is not loaded yet. `max_latency` is seconds for one short text.
    """
    if not -1 <= min_cosine <= 1 or not (max_latency is None or max_latency > 0):
        raise InvalidArgument(f"min_cosine lies in [-1, 1] and max_latency above 0, unlike {min_cosine}, {max_latency}")
    if golden is not None and not isinstance(golden, Golden):
        golden = Golden.read(golden)
    if isinstance(model, Embedder):
        device = model.device
    elif not isinstance(device, Device):
        device = (device is None and active()) or pick(device, strict=True)
    if device.info.mock:
        raise MockDevice(f"{device.id} is simulated, so it proves nothing; validate on a real device")
    embedder = model if isinstance(model, Embedder) else Embedder.load(model, device, dtype=dtype, revision=revision)

    texts = golden.texts if golden else TEXTS
    vectors = embedder.encode(texts)
    embedder.check_residency()
    device.health().check()
    for width in (embedder.dimensions, dimensions, golden and golden.vectors.shape[1]):
        if width is not None and vectors.shape != (len(texts), width):
            raise ShapeMismatch(f"{embedder.name} gave vectors of shape {vectors.shape}, not {(len(texts), width)}")
    _check_values(vectors, embedder.normalized)
    _check_not_synthetic(np.vstack([embedder.encode(_UNLIKE), vectors]))
    cosine = None
    if golden:  # a text alone takes other kernels than a batch does
        alone = np.stack([embedder.encode(text) for text in texts[: len(TEXTS)]])
        cosine = min(_check_cosine(each, golden.vectors[: len(each)], texts, min_cosine) for each in (vectors, alone))

    latency = statistics.median(timeit.repeat(lambda: embedder.encode(_QUERY), number=1, repeat=5))
    if max_latency is not None and latency > max_latency:
        raise Timeout(
            f"one text took {latency * 1000:.3g} ms on {device.id}, over a budget of {max_latency * 1000:g} ms"
        )
    return Validation(embedder.name, device.id, embedder.dimensions, len(texts), cosine, latency)


def sine_share(vectors: Array) -> Array:
    """For each vector, the largest share of its energy that three neighbouring frequencies hold."""
    centred = vectors - vectors.mean(1, np.float64, keepdims=True)
    energy = abs(np.fft.rfft(centred * np.hanning(vectors.shape[1]))) ** 2
    share: Array = (energy[:, :-2] + energy[:, 1:-1] + energy[:, 2:]).max(1) / energy.sum(1)
    return share


def _check_values(vectors: Array, normalized: bool) -> None:
    if not np.isfinite(vectors).all():
        raise InferenceFailed(f"{np.sum(~np.isfinite(vectors))} of the {vectors.size} values are not finite")
    if normalized and (largest := abs(vectors).max()) > 1 + _ROUNDING:
        raise ValidationFailed(f"the model normalises its vectors, but one holds {largest:.4g}, outside [-1, 1]")


def _check_not_synthetic(vectors: Array) -> None:
    noise = _ROUNDING * abs(vectors).max()
    if np.ptp(vectors, axis=0).max() <= noise:
        raise SyntheticOutput("every text gave the same vector, so the output does not come from the model")
    if vectors.shape[1] > 1 and np.ptp(vectors, axis=1).min() <= noise:
        raise SyntheticOutput("a vector holds one value throughout, so it does not come from the model")
    if vectors.shape[1] >= _SINE_WIDTH and (share := sine_share(vectors).max()) > _SINE_SHARE:
        raise SyntheticOutput(f"a vector is a sine wave, with {share:.0%} of its energy at one frequency")


def _check_cosine(vectors: Array, golden: Array, texts: Sequence[str], least: float) -> float:
    ours, theirs = vectors.astype(np.float64), golden.astype(np.float64)
    with np.errstate(invalid="ignore"):
        cosines = np.nan_to_num(np.vecdot(ours, theirs) / np.linalg.norm(ours, axis=1) / np.linalg.norm(theirs, axis=1))
    worst = int(cosines.argmin())
    if cosines[worst] < least:
        raise ValidationFailed(
            f"{np.sum(cosines < least)} of {len(cosines)} vectors are under cosine {least} to the golden ones; the "
            f"worst is {cosines[worst]:.6f}, for text {worst} ({len(texts[worst])} characters: {texts[worst][:40]!r})"
        )
    return float(cosines[worst])

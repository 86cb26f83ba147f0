"""Checks that a model really runs on a device, and that its vectors or scores are right."""

import statistics
import timeit
from collections.abc import Sequence
from functools import partial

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
from gpucore.embedding.either import load_either
from gpucore.embedding.embedder import Embedder
from gpucore.embedding.golden import QUERY, TEXTS, Golden, outputs
from gpucore.embedding.reranker import Reranker
from gpucore.formats.files import PathLike
from gpucore.registry import pick

MIN_COSINE = 0.9999  # a tokenizer that cuts texts at the wrong length still scores 0.99
MAX_ERRORS = {"float32": 5e-3, "float16": 5e-2}  # of a reranker's score, whose logits reach about 10
_SHORT = TEXTS[2]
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
    error: float | None = None  # a reranker's largest from a golden score, if there were any

    def __str__(self) -> str:
        match = "no golden vectors given" if self.cosine is None else f"lowest cosine {self.cosine:.7f}"
        if self.error is not None:
            match = f"largest error {self.error:.2g}"
        return (
            f"{self.model} passes on {self.device}: {self.texts} texts, {self.dimensions} dimensions, {match}, "
            f"{self.latency * 1000:.3g} ms for one text"
        )


def validate(
    model: Embedder | Reranker | PathLike,
    golden: Golden | PathLike | None = None,
    *,
    revision: str | None = None,
    device: Device | str | None = None,
    dtype: TypeLike | None = None,
    min_cosine: float = MIN_COSINE,
    max_latency: float | None = None,
    dimensions: int | None = None,
    max_error: float | None = None,
) -> Validation:
    """Run a model, and raise the error of the first check that fails.

    `revision`, `device` and `dtype` are for one that is not loaded yet. `max_latency` is seconds for one short text.
    `min_cosine` is for an embedder's vectors, and `max_error` for a reranker's scores.
    """
    if not (max_error is None or max_error >= 0):
        raise InvalidArgument(f"max_error cannot be {max_error}")
    if not -1 <= min_cosine <= 1 or not (max_latency is None or max_latency > 0):
        raise InvalidArgument(f"min_cosine lies in [-1, 1] and max_latency above 0, unlike {min_cosine}, {max_latency}")
    if golden is not None and not isinstance(golden, Golden):
        golden = Golden.read(golden)
    if isinstance(model, Embedder | Reranker):
        device = model.device
    elif not isinstance(device, Device):
        device = (device is None and active()) or pick(device, strict=True)
    if device.info.mock:
        raise MockDevice(f"{device.id} is simulated, so it proves nothing; validate on a real device")
    if not isinstance(model, Embedder | Reranker):
        model = load_either(model, device, dtype=dtype, revision=revision)
    if golden and (golden.query is None) != isinstance(model, Embedder):
        held, wanted = ("vectors", "scores") if golden.query is None else ("scores", "vectors")
        raise ShapeMismatch(f"the golden file holds {held}, but {model.name} gives {wanted}")

    texts = golden.texts if golden else TEXTS
    run = partial(outputs, model, query=QUERY if golden is None or golden.query is None else golden.query)
    rows, width = run(texts), model.dimensions if isinstance(model, Embedder) else model.labels
    model.check_residency()
    device.health().check()
    for wanted_width in (width, dimensions, golden and golden.vectors.shape[1]):
        if wanted_width is not None and rows.shape != (len(texts), wanted_width):
            raise ShapeMismatch(f"{model.name} gave vectors of shape {rows.shape}, not {(len(texts), wanted_width)}")
    _check_values(rows, isinstance(model, Embedder) and model.normalized)
    _check_not_synthetic(np.vstack([run(_UNLIKE), rows]))
    cosine = error = None
    if golden:  # a text alone takes other kernels than a batch does
        both = rows, np.vstack([run([text]) for text in texts[: len(TEXTS)]])
        if isinstance(model, Embedder):
            cosine = min(_check_cosine(each, golden.vectors[: len(each)], texts, min_cosine) for each in both)
        else:
            most = MAX_ERRORS[model.dtype.name] if max_error is None else max_error
            error = max(_check_scores(each, golden.vectors[: len(each)], most) for each in both)

    latency = statistics.median(timeit.repeat(lambda: run([_SHORT]), number=1, repeat=5))
    if max_latency is not None and latency > max_latency:
        raise Timeout(
            f"one text took {latency * 1000:.3g} ms on {device.id}, over a budget of {max_latency * 1000:g} ms"
        )
    return Validation(model.name, device.id, width, len(texts), cosine, latency, error)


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


def _check_scores(scores: Array, golden: Array, most: float) -> float:
    errors = abs(scores - golden).max(1)
    if errors.max() > most:
        raise ValidationFailed(
            f"{np.sum(errors > most)} of {len(errors)} scores are over {most} from the golden ones; the worst is off "
            f"by {errors.max():.3g}, for text {errors.argmax()}"
        )
    return float(errors.max())

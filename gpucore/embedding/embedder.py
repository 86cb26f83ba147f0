"""`Embedder`: texts in, vectors out."""

import threading
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Self

import attrs
import numpy as np

from gpucore.core import dtypes
from gpucore.core.device import Device
from gpucore.core.dtypes import Array, DType, TypeLike, dtype_of
from gpucore.core.errors import DtypeMismatch, InferenceFailed, InvalidArgument, NotInitialized, suggest
from gpucore.core.features import Feature
from gpucore.core.locking import ForkSafeLock
from gpucore.core.queues import drain, refuse_recording
from gpucore.core.sealed import Sealed
from gpucore.core.tensor import Tensor
from gpucore.embedding.description import Description, describe
from gpucore.embedding.fingerprint import Fingerprint
from gpucore.embedding.pipeline import load_pipeline
from gpucore.embedding.runner import Runner, plan_runner
from gpucore.embedding.splitting import Piece
from gpucore.embedding.tokens import Tokenizer, batches
from gpucore.formats.encoder import check_text
from gpucore.formats.files import PathLike
from gpucore.formats.sources import open_model
from gpucore.formats.text_lists import check_texts
from gpucore.formats.weights import leaving_nothing
from gpucore.models.loading import tensors_in
from gpucore.ops import Norm
from gpucore.registry import resolve


@attrs.frozen(eq=False)
class Embeddings:
    """A row for each text, in the order given."""

    vectors: Array  # float32 [texts, dimensions]
    tokens: Array  # how many the model saw, with the prompt and the special ones
    truncated: Array  # whether the text was cut to the model's limit


class _Calls(threading.local):
    under_way = False


class Embedder(Sealed):
    """A text embedding model, warm on one device. Threads may share it; their calls take turns, a piece at a time."""

    def __init__(
        self, name: str, description: Description, device: Device, dtype: DType, batch_tokens: int | None
    ) -> None:
        self.name, self.device, self.dtype = name, device, dtype
        self.dimensions = min(description.dimensions, description.kept_dimensions or description.dimensions)
        ends_in_norm = bool(description.head) and isinstance(description.head[-1].declared, Norm)
        self.normalized = ends_in_norm and self.dimensions == description.dimensions
        self._description, self._prompts, self._load_seconds = description, dict(description.prompts), 0.0
        self._tokenizer = Tokenizer(description)
        self._changing, self._this_thread = ForkSafeLock(), _Calls()
        pipeline = load_pipeline(description, device, dtype)
        self._runner: Runner | None = plan_runner(pipeline, batch_tokens, self.max_tokens)
        self._fingerprint = Fingerprint(description, pipeline.stored, self._tokenizer.encoder)
        self.check_residency()
        for words in (40, 4):  # a long pass and a short one may take different kernels
            self.embed(["warm " * words])
        if not device.memory().plannable:  # a driver may take memory of its own when it first runs a full batch
            self.embed(["warm " * self.max_tokens] * (self._runner.max_tokens // self.max_tokens))

    @classmethod
    def load(
        cls,
        model: PathLike,
        device: Device | str | None = None,
        *,
        revision: str | None = None,
        dtype: TypeLike | None = None,
        batch_tokens: int | None = None,
    ) -> Self:
        """Load a sentence-transformers model, a bare encoder or a GGUF file, by its path or its hub name.

        `revision` is the hub's branch, tag or commit.
        `dtype` is that of the activations: float16 on a device with tensor cores, else float32. Sums are float32 either
        way. `batch_tokens` is how many tokens run at a time, which sets the working memory.
        """
        started, device = time.perf_counter(), resolve(device)
        if dtype is None:
            dtype = dtypes.float16 if device.supports(Feature.TENSOR_CORES) else dtypes.float32
        if (dtype := dtype_of(dtype)) not in (dtypes.float32, dtypes.float16):
            raise DtypeMismatch(f"an embedding model runs in float32 or float16, not {dtype}")
        if batch_tokens is not None and not (isinstance(batch_tokens, int) and batch_tokens > 0):
            raise InvalidArgument(f"batch_tokens must be a positive whole number, not {batch_tokens!r}")
        description = describe(open_model(model, revision))
        with leaving_nothing(device):
            embedder = cls(str(model), description, device, dtype, batch_tokens)
        embedder._load_seconds = time.perf_counter() - started
        return embedder

    def encode(self, texts: str | Iterable[str], *, prompt: str | None = None, prompt_name: str | None = None) -> Array:
        """float32 [texts, dimensions] in the order given, or [dimensions] for a single string.

        `prompt`, or else the model's prompt called `prompt_name`, or else its default one, goes before each text.
        """
        vectors = self.embed(texts, prompt=prompt, prompt_name=prompt_name).vectors
        return vectors[0] if isinstance(texts, str) else vectors

    def embed(
        self,
        texts: str | Iterable[str],
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
        progress: Callable[[int], object] | None = None,
    ) -> Embeddings:
        """`encode`, with each text's token count and whether it was cut. `progress` gets each batch's size."""
        texts, prompt = check_texts(texts), self._prompt(prompt, prompt_name)
        count = len(texts)
        result = Embeddings(np.empty((count, self.dimensions), np.float32), np.empty(count, int), np.empty(count, bool))
        tokenizer, runner = self._tokenizer, self._open()  # in this order, a runner has room for the limit
        refuse_recording(self.device, "embed texts")
        if self._this_thread.under_way:
            raise InvalidArgument(f"{self.name} cannot embed from within its own progress callback")
        skip = 0 if self._description.pools_prompt else tokenizer.prompt_length(prompt)
        runs, done = tokenizer.stream(texts, prompt), 0
        try:
            self._this_thread.under_way = True
            for tokens, vectors in runner.run(batches(runs, runner.max_tokens, runner.max_texts), skip):
                self._check_finite(vectors, done)
                rows = slice(done, done := done + len(vectors))
                result.vectors[rows] = vectors[:, : self.dimensions]
                result.tokens[rows], result.truncated[rows] = tokens.counts, tokens.truncated
                if progress:
                    progress(len(vectors))
        except BaseException:
            drain(self.device)  # batches on their way still use memory that closing would free
            raise
        finally:
            self._this_thread.under_way = False
            runs.close()  # or the collector would join its threads later, perhaps from one of them
        return result

    def split(
        self, text: str, *, prompt: str | None = None, prompt_name: str | None = None, max_tokens: int | None = None
    ) -> list[Piece]:
        """Cut `text` at natural breaks into pieces that each fit the model behind the prompt, and join up to it.

        A text that fits is one piece. `max_tokens` asks for smaller ones, and counts only a piece's own tokens.
        """
        if not (max_tokens is None or (isinstance(max_tokens, int | np.integer) and max_tokens > 0)):
            raise InvalidArgument(f"max_tokens must be a whole number from 1 up, not {max_tokens!r}")
        return self._tokenizer.split(check_text(text), self._prompt(prompt, prompt_name), max_tokens)

    @property
    def max_tokens(self) -> int:
        """Where texts are cut, prompt and special tokens included. It can be set, up to the model's positions."""
        return self._tokenizer.limit

    @max_tokens.setter
    def max_tokens(self, limit: int) -> None:
        with self._changing:
            tokenizer, runner = self._tokenizer.with_limit(limit), self._open()
            if tokenizer.limit > runner.max_tokens:
                with leaving_nothing(self.device):
                    self._runner = Runner(runner.pipeline, tokenizer.limit)
            self._tokenizer = tokenizer

    @property
    def prompts(self) -> dict[str, str]:
        """The prompts that `prompt_name` chooses from. It can be changed or set."""
        return self._prompts

    @prompts.setter
    def prompts(self, prompts: Mapping[str, str]) -> None:
        if not isinstance(prompts, Mapping):
            raise InvalidArgument(f"prompts must map names to texts, but is {type(prompts).__name__}")
        self._prompts = {name: check_text(text, f"the prompt {name!r}") for name, text in prompts.items()}

    @property
    def load_seconds(self) -> float:
        return self._load_seconds

    @property
    def fingerprint(self) -> str:
        """Stands for the weights and the settings that decide the vectors, whatever the path, device or dtype."""
        return self._fingerprint.at(self.max_tokens, self._prompt(None, None), self._prompts)

    @property
    def nbytes(self) -> int:
        """The size of the weights on the device."""
        return sum(tensor.nbytes for tensor in self._weights())

    def check_residency(self) -> None:
        """Raise NotResident unless the driver says that every weight is in the device's own memory."""
        for tensor in self._weights():
            tensor.buffer.check_residency(self.name)

    def close(self) -> None:
        """Free its memory, once the calls under way have ended. Dropping it does the same."""
        with self._changing:
            self._runner = None
            self._fingerprint.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Embedder {self.name}, {self.dimensions} wide, {self.dtype} on {self.device.id}>"

    def _open(self) -> Runner:
        if (runner := self._runner) is None:
            raise NotInitialized(f"{self.name} was closed; load it again")
        return runner

    def _weights(self) -> list[Tensor]:
        pipeline = self._open().pipeline
        return tensors_in((pipeline.model, pipeline.head))

    def _prompt(self, prompt: str | None, name: str | None) -> str:
        if prompt is not None:
            return check_text(prompt, "the prompt")
        if name is None and not (name := self._description.default_prompt_name):
            return ""
        if name not in self.prompts:
            raise InvalidArgument(
                suggest("prompt", str(name), self.prompts)
                if self.prompts
                else f"{self.name} has no named prompts; pass the text itself as prompt="
            )
        return check_text(self.prompts[name], f"the prompt {name!r}")

    def _check_finite(self, vectors: Array, first: int) -> None:
        if not np.isfinite(vectors).all():
            text = first + np.isfinite(vectors).all(1).argmin()
            cause = "its weights may be damaged"
            if self.dtype is dtypes.float16:
                cause += ', or its activations too large for float16, in which case load it with dtype="float32"'
            raise InferenceFailed(f"{self.name} gave values that are not finite, at or near text {text}; {cause}")

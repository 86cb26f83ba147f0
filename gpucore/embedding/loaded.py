"""What `Embedder` and `Reranker` share: a model on a device, whose callers take turns."""

import threading
import time
from abc import abstractmethod
from collections.abc import Callable, Generator, Mapping
from typing import ClassVar, Generic, Self, TypeVar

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
from gpucore.embedding.description import Description
from gpucore.embedding.pipeline import load_pipeline
from gpucore.embedding.runner import Runner, plan_runner
from gpucore.embedding.tokens import Tokenizer, Tokens, batches
from gpucore.formats.encoder import check_text
from gpucore.formats.files import Folder, PathLike
from gpucore.formats.gguf import GGUF
from gpucore.formats.sources import open_model
from gpucore.formats.weights import leaving_nothing
from gpucore.models.loading import tensors_in
from gpucore.registry import resolve

Cutter = TypeVar("Cutter", bound=Tokenizer)


class _Calls(threading.local):
    under_way = False


class LoadedEncoder(Sealed, Generic[Cutter]):
    """Threads may share it; their calls take turns, a piece at a time."""

    _usual_owner: ClassVar[str]  # on the hub, of a model that is named without one

    def __init__(
        self,
        name: str,
        description: Description,
        device: Device,
        dtype: DType,
        batch_tokens: int | None,
        max_tokens: int | None = None,
    ) -> None:
        self.name, self.device, self.dtype = name, device, dtype
        self._description, self._prompts, self._load_seconds = description, dict(description.prompts), 0.0
        tokenizer = self._open_tokenizer()
        self._tokenizer = tokenizer if max_tokens is None else tokenizer.with_limit(max_tokens)
        self._changing, self._this_thread = ForkSafeLock(), _Calls()
        pipeline = load_pipeline(description, device, dtype)
        self._runner: Runner | None = plan_runner(pipeline, batch_tokens, self.max_tokens)
        self.check_residency()
        for words in (40, 4):  # a long pass and a short one may take different kernels
            self._warm(["warm " * words])
        if not device.memory().plannable:  # a driver may take memory of its own when it first runs a full batch
            self._warm(["warm " * self.max_tokens] * (self._runner.max_tokens // self.max_tokens))

    @classmethod
    def load(
        cls,
        model: PathLike,
        device: Device | str | None = None,
        *,
        revision: str | None = None,
        dtype: TypeLike | None = None,
        batch_tokens: int | None = None,
        max_tokens: int | None = None,
    ) -> Self:
        """Load a folder or a GGUF file, by its path or its hub name. `revision` is the hub's branch, tag or commit.

        `dtype` is that of the activations: float16 on a device with tensor cores if the model allows it, else float32.
        Sums are float32 either way. `batch_tokens` is how many tokens run at a time, and `max_tokens` where texts are
        cut. The larger of the two sets the working memory.
        """
        started, device = time.perf_counter(), resolve(device)
        wanted = None if dtype is None else dtype_of(dtype)
        if wanted not in (None, dtypes.float32, dtypes.float16):
            raise DtypeMismatch(f"an encoder runs in float32 or float16, not {wanted}")
        if batch_tokens is not None and not (isinstance(batch_tokens, int) and batch_tokens > 0):
            raise InvalidArgument(f"batch_tokens must be a positive whole number, not {batch_tokens!r}")
        description = cls._describe(open_model(model, revision, [cls._usual_owner]))
        dtype = _activation_type(description, device, wanted)
        with leaving_nothing(device):
            loaded = cls(str(model), description, device, dtype, batch_tokens, max_tokens)
        loaded._load_seconds = time.perf_counter() - started
        return loaded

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
                    self._runner = Runner(runner.pipeline, runner.batch_tokens, tokenizer.limit)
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
        """How long the model took to load."""
        return self._load_seconds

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

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @staticmethod
    @abstractmethod
    def _describe(source: GGUF | Folder) -> Description: ...

    @abstractmethod
    def _open_tokenizer(self) -> Cutter: ...

    @abstractmethod
    def _warm(self, texts: list[str]) -> None: ...

    def _run(
        self,
        runs: Generator[Tokens, None, None],
        shape: tuple[int, int],
        progress: Callable[[int], object] | None,
        skip: int = 0,
    ) -> tuple[Array, Array, Array]:
        """The outputs, cut to `shape`, with each text's count of tokens and whether it was truncated.

        `runs` must come from a tokenizer that was read before this call, so that the runner has room for its limit.
        """
        runner, (count, width), done = self._open(), shape, 0
        outputs, counts, truncated = np.empty(shape, np.float32), np.empty(count, int), np.empty(count, bool)
        refuse_recording(self.device, "embed texts")
        if self._this_thread.under_way:
            raise InvalidArgument(f"{self.name} cannot run from within its own progress callback")
        try:
            self._this_thread.under_way = True
            for tokens, vectors in runner.run(batches(runs, runner.batch_tokens, runner.max_texts), skip):
                self._check_finite(vectors, done)
                rows = slice(done, done := done + len(vectors))
                outputs[rows], counts[rows], truncated[rows] = vectors[:, :width], tokens.counts, tokens.truncated
                if progress:
                    progress(len(vectors))
        except BaseException:
            drain(self.device)  # batches on their way still use memory that closing would free
            raise
        finally:
            self._this_thread.under_way = False
            runs.close()  # or the collector would join its threads later, perhaps from one of them
        return outputs, counts, truncated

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


def _activation_type(description: Description, device: Device, wanted: DType | None) -> DType:
    if description.model.takes_float16:
        return wanted or (dtypes.float16 if device.supports(Feature.TENSOR_CORES) else dtypes.float32)
    if wanted is dtypes.float16:
        cause = f"the activations of {description.origin} can be too large for float16"
        raise DtypeMismatch(f"{cause}; leave out dtype, and it runs in float32")
    return dtypes.float32

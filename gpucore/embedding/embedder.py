"""`Embedder`: texts in, vectors out."""

from collections.abc import Callable, Iterable
from functools import partial

import attrs
import numpy as np

from gpucore.core.device import Device
from gpucore.core.dtypes import Array, DType
from gpucore.core.errors import InvalidArgument
from gpucore.embedding.description import Description, describe
from gpucore.embedding.fingerprint import Fingerprint
from gpucore.embedding.loaded import LoadedEncoder
from gpucore.embedding.splitting import Piece
from gpucore.embedding.tokens import Tokenizer, in_runs
from gpucore.formats.encoder import check_text
from gpucore.formats.sources import EMBEDDERS
from gpucore.formats.text_lists import check_texts
from gpucore.ops import Norm


@attrs.frozen(eq=False)
class Embeddings:
    """What `Embedder.embed` gives. Each field has a row for each text, in the order given."""

    vectors: Array  # float32 [texts, dimensions]
    tokens: Array  # how many the model saw, with the prompt and the special ones
    truncated: Array  # whether the text was cut to the model's limit


class Embedder(LoadedEncoder[Tokenizer]):
    """A text embedding model, warm on one device. Threads may share it; their calls take turns, a piece at a time."""

    _describe = staticmethod(describe)
    _usual_owner = EMBEDDERS

    def __init__(
        self,
        name: str,
        description: Description,
        device: Device,
        dtype: DType,
        batch_tokens: int | None,
        max_tokens: int | None = None,
    ) -> None:
        self.dimensions = min(description.dimensions, description.kept_dimensions or description.dimensions)
        ends_in_norm = bool(description.head) and isinstance(description.head[-1].declared, Norm)
        self.normalized = ends_in_norm and self.dimensions == description.dimensions
        super().__init__(name, description, device, dtype, batch_tokens, max_tokens)
        self._fingerprint = Fingerprint(description, self._open().pipeline.stored, self._tokenizer.encoder)

    def encode(
        self,
        texts: str | Iterable[str],
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
        dimensions: int | None = None,
    ) -> Array:
        """float32 [texts, dimensions] in the order given, or [dimensions] for a single string.

        `prompt`, or else the model's prompt called `prompt_name`, or else its default one, goes before each text.
        `dimensions` keeps only so many of the first, as `shorten` does.
        """
        vectors = self.embed(texts, prompt=prompt, prompt_name=prompt_name, dimensions=dimensions).vectors
        return vectors[0] if isinstance(texts, str) else vectors

    def embed(
        self,
        texts: str | Iterable[str],
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        progress: Callable[[int], object] | None = None,
    ) -> Embeddings:
        """`encode`, with each text's token count and whether it was cut. `progress` gets each batch's size."""
        texts, prompt, tokenizer = check_texts(texts), self._prompt(prompt, prompt_name), self._tokenizer
        width = self.dimensions if dimensions is None else self._check_dimensions(dimensions)
        skip = 0 if self._description.pools_prompt else tokenizer.prompt_length(prompt)
        runs = in_runs(partial(tokenizer.encode, prompt=prompt), texts, len)
        vectors, tokens, truncated = self._run(runs, (len(texts), width), progress, skip)
        return Embeddings(vectors if dimensions is None else self.shorten(vectors, width), tokens, truncated)

    def shorten(self, vectors: Array, dimensions: int) -> Array:
        """The first `dimensions` of this model's vectors. If it normalises them, they have unit length again."""
        short = vectors[..., : self._check_dimensions(dimensions)]
        if not self.normalized or dimensions == self.dimensions:
            return np.ascontiguousarray(short)
        unit: Array = short / np.maximum(np.linalg.norm(short, axis=-1, keepdims=True), 1e-12)
        return unit

    def split(
        self, text: str, *, prompt: str | None = None, prompt_name: str | None = None, max_tokens: int | None = None
    ) -> list[Piece]:
        """Cut `text` at natural breaks into pieces that each fit the model behind the prompt, and join up to it.

        A text that fits is one piece. `max_tokens` asks for smaller ones, and counts only a piece's own tokens.
        """
        return self.split_each([check_text(text)], prompt=prompt, prompt_name=prompt_name, max_tokens=max_tokens)[0]

    def split_each(
        self,
        texts: Iterable[str],
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
        max_tokens: int | None = None,
    ) -> list[list[Piece]]:
        """`split` of each text, with the tokenizer on every core."""
        if not (max_tokens is None or (isinstance(max_tokens, int | np.integer) and max_tokens > 0)):
            raise InvalidArgument(f"max_tokens must be a whole number from 1 up, not {max_tokens!r}")
        return self._tokenizer.split(check_texts(texts), self._prompt(prompt, prompt_name), max_tokens)

    @property
    def fingerprint(self) -> str:
        """Stands for the weights and the settings that decide the vectors, whatever the path, device or dtype."""
        return self._fingerprint.at(self.max_tokens, self._prompt(None, None), self._prompts)

    def close(self) -> None:
        """Free its memory, once the calls under way have ended. Dropping it does the same."""
        super().close()
        self._fingerprint.close()

    def __repr__(self) -> str:
        return f"<Embedder {self.name}, {self.dimensions} wide, {self.dtype} on {self.device.id}>"

    def _open_tokenizer(self) -> Tokenizer:
        # One more token tells a cut text from one that just fits.
        return Tokenizer(self._description, self._description.open_encoder(self._description.most_tokens + 1))

    def _warm(self, texts: list[str]) -> None:
        self.embed(texts)

    def _check_dimensions(self, dimensions: int) -> int:
        whole = isinstance(dimensions, int | np.integer) and not isinstance(dimensions, bool)
        if not (whole and 0 < dimensions <= self.dimensions):
            raise InvalidArgument(f"dimensions must be a whole number from 1 to {self.dimensions}, not {dimensions!r}")
        return int(dimensions)

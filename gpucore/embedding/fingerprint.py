"""What tells one model's vectors from another's. Saved indexes hold it, so the recipe must not change."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from gpucore.core.errors import FileFormat, NotInitialized
from gpucore.embedding.description import Description
from gpucore.formats.encoder import Encoder
from gpucore.models.blocks import Attention
from gpucore.models.checkpoint import FileTensor
from gpucore.ops import Norm

_READ, _SUMMED = 1 << 19, 1 << 10  # bytes at a time
# Shows what a tokenizer does to case, accents, spaces, ideographs and compatibility forms, whatever its file's layout.
_PROBES = ("Hello", "É ï", "a  b\n", "東京", "\ufb01 \uff21", "ΟΣ", "it's 1,234", "[MASK] <mask>")


class Fingerprint:
    """Reads the weights when it is first asked for, from the files as they were opened."""

    def __init__(self, description: Description, modules: list[dict[str, FileTensor]], encoder: Encoder) -> None:
        tensors: dict[str, FileTensor] = {}
        for module in modules:  # numbered, so that a folder's name is no part of a model's identity
            tensors |= {f"{len(tensors)}.{name}": tensor for name, tensor in module.items()}
        self._description, self._tensors, self._encoder = description, tensors, encoder
        self._stamps = {path: _stamp(path) for path in {entry.path for entry in tensors.values()}}
        self._digest = b""

    def at(self, max_tokens: int, default_prompt: str, prompts: Mapping[str, str]) -> str:
        """With the settings that can change after loading."""
        self._digest = self._digest or self._compute()
        settings = [max_tokens, default_prompt, sorted(item for item in prompts.items() if item[1])]
        return hashlib.sha256(self._digest + json.dumps(settings).encode()).hexdigest()[:32]

    def close(self) -> None:
        """Let go of the files."""
        self._tensors = {}

    def _compute(self) -> bytes:
        about, tensors, encoder = self._description, self._tensors, self._encoder
        if not tensors:
            raise NotInitialized(f"{about.origin} was closed before its fingerprint was taken; load it again")
        head = ["normalize" if isinstance(step.declared, Norm) else step.declared.activation for step in about.head]
        architecture = about.architecture
        encoding: list[object] = [architecture.heads, architecture.activation, architecture.epsilon, about.padding_id]
        mixers = (layer.mixer for layer in about.model.layers)
        encoding += [_with_rope(block) for block in mixers if isinstance(block, Attention) and block.rope]
        pooling = [about.pooling, about.pools_prompt, head, about.kept_dimensions]
        tokens = [encoder.vocabulary(), [encoder.encode(probe) for probe in _PROBES]]
        digest = hashlib.sha256(json.dumps([encoding, pooling, tokens]).encode())
        for entry in (tensors[name] for name in sorted(tensors)):
            for sums in _sums(entry):
                digest.update(sums)
        for path, (inode, changed) in self._stamps.items():
            inode_now, changed_now = _stamp(path)
            if inode_now == inode and changed_now != changed:
                raise FileFormat(f"{path} was written over since the model was loaded; load it again")
        return digest.digest()


def _with_rope(block: Any) -> list[object]:
    table = block.rope.frequencies
    frequencies = [f"{value:.4g}" for value in table.compute(*[None] * len(table.parts))]  # the same on any machine
    return [block.causal, block.window, block.scale, block.rope.magnitude, frequencies]


def _sums(entry: FileTensor) -> Iterator[bytes]:
    """Every byte counts, at the speed of memory, which is several times that of a hash."""
    buffer, nbytes = np.empty(_READ, np.uint8), entry.dtype.nbytes(entry.shape)
    for start in range(0, nbytes, _READ):
        piece = buffer[: min(_READ, nbytes - start)]
        entry.read(piece, start)
        whole = len(piece) - len(piece) % _SUMMED
        yield piece[:whole].view(np.uint64).reshape(-1, _SUMMED // 8).sum(1).tobytes() + piece[whole:].tobytes()


def _stamp(path: Path) -> tuple[int, int]:
    try:
        status = path.stat()
    except OSError:  # removed, which leaves the open file as it was
        return -1, -1
    return status.st_ino, status.st_mtime_ns

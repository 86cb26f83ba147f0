"""A model's JSON settings, which are understood or refused: each key is read, known to be inert, or an error."""

import posixpath
import re
import sys
import textwrap
from collections.abc import Mapping
from typing import Any, Self, TypeVar

import attrs

from gpucore.core.errors import FileFormat, UnsupportedModel
from gpucore.formats.files import Folder, read_json

T = TypeVar("T")

# Verbose patterns for `refuse_unread`.
# Arguments to transformers' loaders: where files come from, and choices that change only speed or rounding.
LOADING = """
    subfolder | token | cache_dir | revision | local_files_only | trust_remote_code | use_safetensors | use_fast
    | (torch_)?dtype | _?attn_implementation.* | device_map | low_cpu_mem_usage | add_pooling_layer
    | _flash_attn_2_enabled | use_flash_attention_2
"""

# config.json and tokenizer_config.json also hold free notes, which transformers keeps and never acts on. A key there
# is taken for a note unless its name has a word for a part of the computation.
COMPUTING = """
    (^|_)( rope | rotary | alibi | window | causal | attention | attn | positions? | norm | layernorm | bias | act
    | activation | scale | scaling | experts? | moe | quant[a-z]* | lower | accents | normaliz[a-z]* | prefix
    | truncat[a-z]* | split | softcapping | multiplier )(_|$)
"""


@attrs.frozen
class Settings:
    """A JSON object that checks its values as they are read, and notes which were."""

    origin: str
    values: Mapping[str, Any] = attrs.Factory(dict)
    overruling: "Settings | None" = None  # where some of the values came from
    _read: set[str] = attrs.Factory(set)

    @classmethod
    def of(cls, origin: object, values: Any) -> Self:
        if not isinstance(values, dict):
            raise FileFormat(f"{origin} holds {type(values).__name__} where an object belongs")
        return cls(str(origin), values)

    @classmethod
    def read(cls, folder: Folder, *parts: str, optional: bool = False, rare: bool = False) -> Self:
        """A `rare` file is optional, as in `Folder.find`."""
        name = posixpath.join(*parts)
        path = folder.find(name, rare=rare) if optional or rare else folder.file(name)
        return cls.of(path or name, read_json(path) if path else {})

    def overruled_by(self, other: "Settings") -> Self:
        return attrs.evolve(self, values={**self.values, **other.values}, overruling=other)

    def take(self, key: str) -> Any:
        """The value as it stands, or None."""
        self._read.add(key)
        return self.values.get(key)

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        value = default if self.take(key) is None else self.values[key]
        if value is None:
            raise FileFormat(f"{key} is missing from {self._home(key)}")
        if type(value) is not kind:
            raise FileFormat(f"{key} in {self._home(key)} must be {kind.__name__}, but is {value!r}")
        return value

    def part(self, key: str) -> "Settings":
        return Settings(f"{key} in {self._home(key)}", self.get(key, dict, {}))

    def count(self, key: str, default: int | None = None) -> int:
        if (value := self.get(key, int, default)) < 1:
            raise FileFormat(f"{key} in {self._home(key)} must be positive, but is {value}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = default if self.take(key) is None else self.values[key]
        if not isinstance(value, int | float) or isinstance(value, bool) or not 0 < value < sys.float_info.max:
            raise FileFormat(f"{key} in {self._home(key)} must be a positive number, but is {value!r}")
        return float(value)

    def choose(self, key: str, known: Mapping[str, T], default: str | None = None) -> T:
        if (value := self.get(key, str, default)) not in known:
            raise UnsupportedModel(f"{self._home(key)} has {key} {value!r}; gpucore runs {', '.join(known)}")
        return known[value]

    def only(self, **usual: Any) -> None:
        """Refuse options that would change the result, unless they are unset or have their usual value."""
        for key, value in usual.items():
            if self.take(key) not in (None, value):
                raise self._refusal(key)

    def refuse_unread(self, *inert: str, only: str = "") -> None:
        """Refuse any key that is set, was not read, and matches none of the `inert` patterns.

        Where a file may also hold free notes, `only` is the pattern found in the name of a key that is no note.
        """
        for key, value in self.values.items():
            if key in self._read or value is None or any(re.fullmatch(pattern, key, re.VERBOSE) for pattern in inert):
                continue
            if re.search(only, key, re.VERBOSE) or (self.overruling and key in self.overruling.values):
                raise self._refusal(key)

    def _home(self, key: str) -> str:
        return self.overruling.origin if self.overruling and key in self.overruling.values else self.origin

    def _refusal(self, key: str) -> UnsupportedModel:
        shown = textwrap.shorten(repr(self.values[key]), 200)  # a quantization_config may list every layer
        return UnsupportedModel(f"{self._home(key)} has {key} {shown}, which gpucore does not run")

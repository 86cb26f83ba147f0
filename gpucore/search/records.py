"""Keys, metadata and filters as callers give them, and as a collection keeps them.

A record is kept as one line of JSON, `[key, metadata]`, so that no caller can change it and the garbage collector has
nothing to walk. A *term* is the hash of a field with one of its values, and is what a filter looks for.
"""

import json
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from gpucore.core.dtypes import Array
from gpucore.core.errors import InvalidArgument, ShapeMismatch

Key: TypeAlias = str | int
Metadata: TypeAlias = Mapping[str, Any]

_NO_TERM = -1  # which `hash` never gives
_PARSED_AT_ONCE = 4096  # lines; one call for many is quicker, and this bounds the objects that it makes


class Records(NamedTuple):
    """Some rows' records, and their inverted index."""

    ids: Array
    lines: Array  # of str
    terms: Array
    owners: Array  # for each term, its row among these

    @classmethod
    def parse(cls, lines: Sequence[str], first_id: int) -> tuple[list[Key], Self]:
        """The keys too. Rows get ids in order."""
        keys, terms, owners = [], [], []
        for start in range(0, len(lines), _PARSED_AT_ONCE):
            some = json.loads(f"[{','.join(lines[start : start + _PARSED_AT_ONCE])}]")
            for row, (key, metadata) in enumerate(some, start):
                keys.append(key)
                for field, value in metadata.items():
                    for each in value if type(value) is list else (value,):
                        if type(each) not in (list, dict):
                            terms.append(_term(field, each))
                            owners.append(row)
        ids = np.arange(first_id, first_id + len(lines))
        return keys, cls(ids, np.array(lines, object), np.array(terms, np.int64), np.array(owners, np.int32))


def is_lone(keys: Any) -> bool:
    return isinstance(keys, str | bytes) or not isinstance(keys, Iterable)


def as_keys(keys: Any) -> list[Key]:
    return [key if type(key) in (str, int) else _as_key(key) for key in ([keys] if is_lone(keys) else keys)]


def as_lines(keys: Any, metadata: Any, count: int) -> list[str]:
    """The records of `count` rows."""
    if isinstance(keys, set | frozenset):
        raise InvalidArgument("keys must be in the order of their vectors, which a set is not; give a list")
    keys = as_keys(keys)
    if metadata is None:
        metadata = [None] * len(keys)
    elif isinstance(metadata, Mapping) and len(keys) == 1:
        metadata = [metadata]
    elif isinstance(metadata, Mapping | Set) or is_lone(metadata):
        raise InvalidArgument(f"metadata must be a list with a dict for each key, not a {type(metadata).__name__}")
    metadata = list(metadata)
    for name, length in ("vectors", count), ("dicts of metadata", len(metadata)):
        if length != len(keys):
            raise ShapeMismatch(f"there are {len(keys):,} keys, but {length:,} {name}")
    return [_line(key, fields) for key, fields in zip(keys, metadata, strict=True)]


def numbered(keys: Sequence[Key], first_id: int) -> dict[Key, int]:
    ids = dict(zip(keys, range(first_id, first_id + len(keys)), strict=True))
    if len(ids) < len(keys):
        repeated = next(key for number, key in enumerate(keys, first_id) if ids[key] != number)
        raise InvalidArgument(f"the key {repeated!r} is given twice")
    return ids


def as_terms(where: Any) -> Array:
    """[fields, choices]: a row must have one of the terms of each field."""
    if not isinstance(where, Mapping):
        raise InvalidArgument(f'where must be a dict such as {{"lang": "en"}}, not a {type(where).__name__}')
    clauses = []
    for field, value in where.items():
        if not isinstance(field, str):
            raise InvalidArgument(f"a field's name is a str, but where has {field!r}")
        choices = [value] if is_lone(value) or isinstance(value, Mapping) else value
        clauses.append([_term(str(field), _as_scalar(field, choice)) for choice in choices])
    most = max([1, *map(len, clauses)])
    return np.array([clause + [_NO_TERM] * (most - len(clause)) for clause in clauses], np.int64)


def _term(field: str, value: Any) -> int:
    """Python hashes text with SipHash, under a key of this process. 1.0 is 1, as in JSON, but neither is true."""
    return hash(f"{field!r}{int(value) if type(value) is float and value.is_integer() else value!r}")


def _as_scalar(field: str, value: Any) -> Any:
    """As it would come back from JSON."""
    if type(value) in (str, int):
        return value
    if not isinstance(value, str | int | float | np.number | np.bool_ | None):
        raise InvalidArgument(
            f"where[{field!r}] has a {type(value).__name__}, but must be a str, a number, a bool or None, "
            "or a list of those to choose from"
        )
    try:
        return json.loads(_encode(value))
    except (TypeError, ValueError) as error:
        raise InvalidArgument(f"where[{field!r}] is not JSON: {error}") from None


def _as_key(key: Any) -> Key:
    if isinstance(key, bool) or not isinstance(key, str | int | np.integer):
        raise InvalidArgument(f"a key is a str or an int, not a {type(key).__name__}")
    return str.__str__(key) if isinstance(key, str) else int(key)


def _line(key: Key, fields: Any) -> str:
    if not isinstance(fields, dict | Mapping | None):
        raise InvalidArgument(f"the metadata of {key!r} must be a dict, not a {type(fields).__name__}")
    try:
        line = _encode([key, fields or {}])
        _check_names(fields)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidArgument(f"the metadata of {key!r} is not JSON: {error}") from None
    return line


def _check_names(value: Any) -> None:
    """The encoder would turn {1: ...} into {"1": ...}."""
    if isinstance(value, dict | Mapping):
        for name in value:
            if not isinstance(name, str):
                raise TypeError(f"a field's name must be a str, unlike {name!r}")
        value = value.values()
    elif not isinstance(value, list | tuple):
        return
    for each in value:
        if type(each) not in (str, int, float):
            _check_names(each)


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, np.generic | np.ndarray) and value.dtype.kind in "biufUO":
        return value.tolist()
    raise TypeError(f"it holds a {type(value).__name__}")


_encode = json.JSONEncoder(allow_nan=False, separators=(",", ":"), default=_plain).encode

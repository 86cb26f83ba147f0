"""A sharded index on disk. docs/ray.md describes the folder."""

import contextlib
import json
import re
import secrets
from collections.abc import Iterable
from pathlib import Path
from typing import Self

import attrs
from attrs.validators import deep_iterable, ge, in_, instance_of, matches_re

from gpucore.core.errors import FileFormat
from gpucore.core.files import replacing
from gpucore.formats.files import read_json
from gpucore.ops.search.scoring import METRICS

FILE = "index.json"
FORMAT = "gpucore.cluster.ShardedIndex 1"
_TAG = r"[0-9a-f]{16}"


def new_tag() -> str:
    return secrets.token_hex(8)


def tags_on_disk(folder: Path) -> set[str]:
    """Those of all shards' files in `folder`, whether a manifest names them or not."""
    names = (re.fullmatch(rf"(?:shard|change)-\d+-({_TAG})\.\w+", path.name) for path in folder.glob("*-*-*"))
    return {name[1] for name in names if name}


def _tags(tags: Iterable[str]) -> tuple[str, ...]:
    return tuple(tags)


@attrs.frozen(kw_only=True)
class Manifest:
    """One state of the whole index: shards that were saved whole, and the changes since.

    A tag names one file for each shard, and those files never change. So a manifest is all that an actor needs to be
    told, and replacing the manifest on disk commits a change to every shard at once.
    """

    shards: int = attrs.field(validator=[instance_of(int), ge(1)])
    width: int = attrs.field(validator=[instance_of(int), ge(1)])
    metric: str = attrs.field(validator=in_(METRICS))
    count: int = attrs.field(default=0, validator=[instance_of(int), ge(0)])
    next_id: int = attrs.field(default=0, validator=[instance_of(int), ge(0)])
    base: str = attrs.field(default="", validator=matches_re(f"({_TAG})?"))  # none, for shards that start empty
    changes: tuple[str, ...] = attrs.field(default=(), converter=_tags, validator=deep_iterable(matches_re(_TAG)))
    changed_rows: int = attrs.field(default=0, validator=instance_of(int))  # added or removed since the base

    @classmethod
    def read(cls, folder: Path) -> Self:
        fields = read_json(path := folder / FILE)
        if not isinstance(fields, dict) or fields.pop("format", None) != FORMAT:
            raise FileFormat(f"{path} does not describe a sharded index that this gpucore can read")
        if odd := fields.keys() ^ attrs.fields_dict(cls).keys():
            raise FileFormat(f"{path} is damaged: its field {min(odd)!r} is missing or unknown")
        try:
            return cls(**fields)
        except (TypeError, ValueError) as error:
            raise FileFormat(f"{path} is damaged: {error.args[0]}") from None

    def write(self, folder: Path) -> None:
        with replacing(folder / FILE) as file:
            file.write(json.dumps({"format": FORMAT, **attrs.asdict(self)}, indent=2).encode() + b"\n")

    def after(self, tag: str, gain: int) -> Self:
        """With a change that adds so many rows, or if that is negative, removes them."""
        return attrs.evolve(
            self,
            changes=(*self.changes, tag),
            count=self.count + gain,
            next_id=self.next_id + max(gain, 0),
            changed_rows=self.changed_rows + abs(gain),
        )

    @property
    def tags(self) -> set[str]:
        return {self.base, *self.changes} - {""}

    def delete(self, folder: Path, tags: Iterable[str]) -> None:
        """Clear away files that no manifest names. One that stays only takes room."""
        for tag in tags:
            for shard in range(self.shards):
                for path in (base_file(folder, shard, tag), change_file(folder, shard, tag)):
                    with contextlib.suppress(OSError):
                        path.unlink()


def base_file(folder: Path, shard: int, tag: str) -> Path:
    return folder / f"shard-{shard}-{tag}.safetensors"


def change_file(folder: Path, shard: int, tag: str) -> Path:
    return folder / f"change-{shard}-{tag}.npz"

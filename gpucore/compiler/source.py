"""Kernel source: includes inlined, constants defined, and lines that still point at the user's own."""

import hashlib
import io
import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, Self, TypeAlias

import attrs
import numpy as np

import gpucore_kernels
from gpucore.core.dtypes import DType, dtype_of
from gpucore.core.errors import CompileFailed, FeatureNotSupported, FileFormat, InvalidArgument
from gpucore.core.files import as_path

Folders: TypeAlias = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

PORTABLE_KERNELS = Path(gpucore_kernels.__file__).parent

_INCLUDE = re.compile(r'[ \t]*#[ \t]*include[ \t]*"([^"]+)"')
_ONCE = re.compile(r"^[ \t]*#[ \t]*pragma[ \t]+once\b", re.MULTILINE)
_COMMENT_OR_STRING = re.compile(r'//[^\n]*|/\*.*?(?:\*/|\Z)|"(?:\\.|[^"\\\n])*+"?', re.DOTALL)
_FLOAT_MAX = float(np.finfo(np.float32).max)
_C_TYPES = {"float16": "half", "bfloat16": "bf16", "float32": "float", "float64": "double", "bool": "uint8_t"}
_C_TYPES |= {"complex64": "complex<float>", "complex128": "complex<double>"}
# The toolkit's and the C library's, which people include in quotes too.
_SYSTEM_HEADER = re.compile(r"(cuda\w*|device_\w+|cuComplex|cooperative_groups|math\w*|std\w+|float|limits|assert)\.h")


class NotPortable(CompileFailed, FeatureNotSupported):
    """CUDA C++ that is outside the portable language, and so runs on CUDA alone."""


@lru_cache(4)
def without_comments(text: str) -> str:
    """`text` with blanks for its comments, so that every position stays."""
    return _COMMENT_OR_STRING.sub(lambda m: m[0] if m[0][0] == '"' else re.sub(r"[^\n]", " ", m[0]), text)


@lru_cache(4)
def says_kernel(code: str) -> bool:
    """Whether it marks kernels with gpucore's KERNEL, and has no other use for that word."""
    return bool(re.search(r"\bKERNEL\s+[A-Za-z_]", code)) and not re.search(r"define\s+KERNEL\b", code)


@attrs.frozen
class Source:
    """The text of a kernel file or string, with everything it includes."""

    label: str
    text: str
    files: Mapping[str, str]  # each part as written, by label
    own: bool = False  # one of gpucore's portable kernels, which its tests have shown to be in the language

    @classmethod
    def from_string(cls, text: str, include_dirs: Folders = (), label: str = "source") -> Self:
        files: dict[str, str] = {}
        folders = [*_paths(include_dirs), PORTABLE_KERNELS]
        return cls(label, _inline(text, label, folders, files, ()), files)

    @classmethod
    def from_file(cls, path: str | os.PathLike[str], include_dirs: Folders = ()) -> Self:
        path = as_path(path)
        source = cls.from_string(read_text(path), [path.parent, *_paths(include_dirs)], path.name)
        return attrs.evolve(source, own=path.is_relative_to(PORTABLE_KERNELS))

    @property
    def code(self) -> str:
        return without_comments(self.text)

    @property
    def language(self) -> str | None:
        """The dialect whose compiler takes it even if it is not portable: none, if it says KERNEL."""
        if says_kernel(self.code):
            return None
        return "cuda" if "__global__" in self.code else "opencl"

    def declared(self, key: str) -> list[list[str]]:
        """The words of each `// key: ...` line in the main file."""
        return [line.split() for line in re.findall(rf"^// {key}:(.*)$", self.files[self.label], re.MULTILINE)]

    def variants(self) -> Iterator[dict[str, str]]:
        """The constants to build ahead of time: each combination on each `// variants: T=float,half N=1,2` line."""
        for words in self.declared("variants") or [[]]:
            choices = {name: values.split(",") for name, _, values in (word.partition("=") for word in words)}
            for values in itertools.product(*choices.values()):
                yield dict(zip(choices, values, strict=True))

    def refuse_overriding(self, constants: Iterable[str]) -> None:
        """The source's own #define would silently win over a constant, whose type the launch had checked."""
        code = self.code
        for name in constants:
            first = re.search(rf"^[ \t]*#[ \t]*(?:(define)[ \t]+|(?:if|elif|undef).*\b){name}\b", code, re.MULTILINE)
            if first and first[1]:
                raise CompileFailed(
                    f"{self.label} defines {name} itself, which would override the constant; "
                    f"put that line within #ifndef {name} and #endif"
                )

    def quote(self, log: str) -> str:
        """The first line of source that a compiler's log points at."""
        for label, line in re.findall(r"([\w.+-]+)[:(](\d+)[:)]", log[max(0, log.rfind("\n", 0, log.find("error"))) :]):
            if 0 < int(line) <= len(lines := self.files.get(label, "").split("\n")) and label in self.files:
                return f"{label}, line {line}: {lines[int(line) - 1].strip()}\n"
        return ""


def relabel(log: str, text: str) -> str:
    """`log` with places as #line gives them. NVIDIA's OpenCL compiler counts the lines of the whole `text` instead."""

    def place(mention: re.Match[str]) -> str:
        for distance, line in enumerate(reversed(text.split("\n")[: int(mention[1]) - 1])):
            if directive := re.fullmatch(r'#line (\d+) "(.*)"', line):
                return f"{directive[2]}:{int(directive[1]) + distance}"
        return mention[0]

    return re.sub(r"<kernel>:(\d+)", place, log)


@cache
def common_header() -> str:
    return Source.from_file(PORTABLE_KERNELS / "common.cuh").text


def c_constants(constants: Mapping[str, Any]) -> dict[str, str]:
    """Each constant as C text. Element types become their C names, and strings stand as they are."""
    if not isinstance(constants, Mapping):
        raise InvalidArgument(f'constants must be a dict such as {{"TILE": 16}}, not {type(constants).__name__}')
    return {name: _c_value(name, value) for name, value in sorted(constants.items())}


def _c_value(name: str, value: Any) -> str:
    if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
        raise InvalidArgument(f"{name!r} cannot name a constant")
    if isinstance(value, DType | np.dtype | type):
        if (dtype := dtype_of(value)).storage.names is not None:
            raise InvalidArgument(f"constant {name} cannot be a structured type; give the name of a struct")
        return _C_TYPES.get(dtype.name, f"{dtype.storage.name}_t")
    if isinstance(value, int | np.integer | np.bool_):
        return str(int(value)) if value >= 0 else f"({int(value)})"
    if isinstance(value, float | np.floating) and abs(float(value)) <= _FLOAT_MAX:
        return f"({float(value)!r}f)"
    if isinstance(value, str) and value.isprintable() and not value.endswith("\\"):
        return value
    raise InvalidArgument(
        f"constant {name} must be an integer, a finite float32, an element type or one line of C, not {value!r}"
    )


def _paths(folders: Folders) -> list[Path]:
    return [as_path(folders)] if isinstance(folders, str | os.PathLike) else [*map(as_path, folders)]


def read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise FileFormat(f"cannot read kernel source {path}: {error}") from error
    # This heeds a byte-order mark. Without one, source is ASCII outside its comments in any encoding.
    return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), "replace").read()


def _inline(text: str, label: str, folders: list[Path], files: dict[str, str], within: tuple[Path, ...]) -> str:
    text = files[label] = text.replace("\r\n", "\n")
    name = re.sub(r'["\\\n]', "_", label)
    lines = [f'#line 1 "{name}"']
    code = without_comments(text)
    for number, (line, bare) in enumerate(zip(text.split("\n"), code.split("\n"), strict=True), 1):
        if not (include := _INCLUDE.match(bare)):
            lines.append("" if _ONCE.match(bare) else line)
            continue
        path = next((path.resolve() for folder in folders if (path := folder / include[1]).is_file()), None)
        if path is None and _SYSTEM_HEADER.fullmatch(include[1]):
            lines.append(f"#include <{include[1]}>")
            continue
        if path is None:
            raise CompileFailed(
                f"{label}, line {number}: {include[1]} is not in {', '.join(map(str, folders))}; "
                "pass its folder in include_dirs, or use <...> for one of the compiler's own headers"
            )
        if path not in within:
            lines.append(_inline(read_text(path), path.name, [path.parent, *folders], files, (*within, path)))
        lines.append(f'#line {number + 1} "{name}"')
    if _ONCE.search(code):
        guard = f"GPUCORE_ONCE_{hashlib.sha256(text.encode()).hexdigest()[:16]}"
        lines = [f"#ifndef {guard}", f"#define {guard}", *lines, "#endif"]
    return "\n".join(lines)

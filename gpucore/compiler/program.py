"""From source and constants to a binary: out of a bundle, out of the cache, or compiled."""

import os
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path

import attrs

from gpucore.compiler import bundle, cache
from gpucore.compiler.signature import adapt
from gpucore.compiler.source import Source, common_header, relabel
from gpucore.core.errors import CompileFailed, FeatureNotSupported, FileFormat
from gpucore.core.files import as_path
from gpucore.core.toolchain import Toolchain

_DIALECTS = {"cuda": "CUDA C++", "opencl": "OpenCL C"}


@attrs.frozen
class Program:
    """One compilation, which serves every kernel in the source."""

    source: Source
    constants: Mapping[str, str]
    options: tuple[str, ...] = ()

    def suits(self, toolchain: Toolchain) -> bool:
        claims = [claim for words in self.source.declared("targets") for claim in words]
        return self.source.language in (None, toolchain.language) and (not claims or any(map(toolchain.serves, claims)))

    def text(self, toolchain: Toolchain) -> str:
        header = common_header() if self.source.language is None else ""
        defines = (f"#define {name} {value}" for name, value in self.constants.items())
        return "\n".join([header, *defines, adapt(self.source.text, toolchain.language, self.constants), ""])

    def key(self, toolchain: Toolchain) -> str:
        """Names this program whatever the target and the compiler's version."""
        return cache.fingerprint(toolchain.language, self.text(toolchain), *self.options)

    def binary(self, toolchain: Toolchain) -> bytes:
        if not self.suits(toolchain):
            language, targets = self.source.language, self.source.declared("targets")
            made_for = " ".join(targets[0]) if targets else _DIALECTS[language or toolchain.language]
            raise FeatureNotSupported(
                f"{self.source.label} is written for {made_for}, which {toolchain.target} cannot run; "
                "pick another device, or write it in the portable subset"
            )
        if log := os.environ.get("GPUCORE_KERNEL_LOG"):
            self.record(as_path(log))
        return bundle.find(self.key(toolchain), toolchain) or self.build(toolchain)

    def record(self, log: Path) -> None:
        """Add it to a file of programs that `gpucore compile` can build for other targets."""
        import json

        try:
            with log.open("ab", buffering=0) as lines:  # one write, so that processes can share the file
                lines.write(json.dumps(attrs.asdict(self)).encode() + b"\n")
        except OSError as error:
            raise FileFormat(f"cannot write GPUCORE_KERNEL_LOG={log}: {error.strerror}") from error

    def build(self, toolchain: Toolchain) -> bytes:
        self.source.refuse_overriding(self.constants)
        text = f"{toolchain.prelude}\n{self.text(toolchain)}"
        try:
            return _build(toolchain, text, self.options, self.source.label)
        except CompileFailed as error:
            log = relabel(error.message, text)
            raise CompileFailed(f"{self.source.quote(log)}for {toolchain.target}:\n{log}") from None


@lru_cache(64)
def _build(toolchain: Toolchain, text: str, options: tuple[str, ...], label: str) -> bytes:
    key = cache.fingerprint(toolchain.target, toolchain.version, text, *options)
    if (binary := cache.fetch(key)) is None:
        cache.note_miss(label, toolchain.target)
        binary = toolchain.compile(text, options)
        cache.store(key, binary)
    return binary

"""From source and constants to a binary: out of a bundle, out of the cache, or compiled."""

import contextlib
import json
import os
import re
import threading
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

import attrs

from gpucore.compiler import bundle, cache, native
from gpucore.compiler.emitter import Emitter
from gpucore.compiler.faults import Fault
from gpucore.compiler.interface import Interface
from gpucore.compiler.source import NotPortable, Source, common_header, relabel
from gpucore.compiler.symbols import symbol_of
from gpucore.core.errors import CompileFailed, FeatureNotSupported, FileFormat, InvalidArgument, suggest
from gpucore.core.files import as_path
from gpucore.core.locking import postponing_forks
from gpucore.core.toolchain import Parameter, Toolchain


def _lowering() -> Any:
    with postponing_forks():
        from gpucore.compiler import lowering
    return lowering


@attrs.frozen
class Program:
    """One compilation, which serves every kernel in the source."""

    source: Source
    constants: Mapping[str, str]
    options: tuple[str, ...] = ()
    instance: str = ""  # a kernel that is a template, with its arguments, as in "scale<float>"

    def suits(self, toolchain: Toolchain) -> bool:
        claims = [claim for words in self.source.declared("targets") for claim in words]
        foreign = self.source.language == "opencl" != toolchain.language
        return not foreign and (not claims or any(map(toolchain.serves, claims)))

    def defined(self, text: str) -> str:
        return "\n".join([*(f"#define {name} {value}" for name, value in self.constants.items()), text, ""])

    def _fingerprint(self, *parts: str) -> str:
        return cache.fingerprint(*parts, self.defined(self.source.text), self.instance, *self.options)

    def key(self, toolchain: Toolchain) -> str:
        """Names this program whatever the target, the compiler's version and gpucore's."""
        return self._fingerprint("program", toolchain.language)

    # What a launch must know.

    @property
    def interface_key(self) -> str:
        return self._fingerprint("interface")

    def interface(self) -> Interface:
        if self.source.language == "opencl":
            return Interface({})
        return _interface(_Keyed(self, cache.fingerprint(self.interface_key, cache.own_version())))

    def parameters(self, name: str) -> tuple[Parameter, ...]:
        if self.source.own or self.source.declared("targets"):  # a cold start on CUDA is spared the front end
            with contextlib.suppress(CompileFailed):
                return native.parameters_of(self.source.text, name, self.constants)
        if name in (kernels := self.interface().kernels):
            return kernels[name]
        if kernels and name not in native.kernel_names(self.source.text):
            raise InvalidArgument(suggest("kernel", name, kernels))
        try:
            return native.parameters_of(self.source.text, name, self.constants)
        except (CompileFailed, InvalidArgument):
            if self.source.language != "opencl":
                _lowering().verify(self)  # its reason is more exact
            raise

    def asserts(self) -> bool:
        return "assert" in self.source.text and not self.source.declared("targets") and self.interface().asserts

    def is_portable(self) -> bool:
        if self.source.language == "opencl" or self.source.declared("targets"):
            return False
        try:
            if not self.source.own:
                _lowering().verify(self)
        except NotPortable:
            return False
        return True

    def symbol(self, name: str, binary: bytes, toolchain: Toolchain) -> str:
        """What the binary calls a kernel."""
        if isinstance(toolchain, Emitter) or self.source.language == "opencl":
            return name
        printed = (
            symbol_of(name).encode() in binary if toolchain.language == "cuda" else not self._in_old_bundle(toolchain)
        )
        return symbol_of(name) if printed else name

    def explain(self, toolchain: Toolchain, checked: bool, kernel: str, fault: Fault) -> str:
        return str(_lowering().explain(self, toolchain, checked, kernel, fault))

    # Binaries.

    def binary(self, toolchain: Toolchain, checked: bool = False) -> bytes:
        if not self.suits(toolchain):
            targets = self.source.declared("targets")
            raise FeatureNotSupported(
                f"{self.source.label} is written for {' '.join(targets[0]) if targets else 'OpenCL C'}, "
                f"which {toolchain.target} cannot run; pick another device, or write it in the portable language"
            )
        if log := os.environ.get("GPUCORE_KERNEL_LOG"):
            self.record(as_path(log))
        if checked:
            return self.build(toolchain, checked)
        return bundle.find(self.key(toolchain), toolchain) or self._in_old_bundle(toolchain) or self.build(toolchain)

    def _in_old_bundle(self, toolchain: Toolchain) -> bytes | None:
        """Bundles of format 1 name a program by all the text that its compiler was given."""
        if not bundle.has_format_1():
            return None
        header = bundle.header_of_format_1() if re.search(r"\bKERNEL\b", self.source.code) else ""
        text = f"{header}\n{self.defined(native.adapt(self.source.text, toolchain.language, self.constants))}"
        return bundle.find(cache.fingerprint(toolchain.language, text, *self.options), toolchain)

    def record(self, log: Path) -> None:
        """Add it to a file of programs that `gpucore compile` can build for other targets."""
        try:
            with log.open("ab", buffering=0) as lines:  # one write, so that processes can share the file
                lines.write(json.dumps(attrs.asdict(self)).encode() + b"\n")
        except OSError as error:
            raise FileFormat(f"cannot write GPUCORE_KERNEL_LOG={log}: {error.strerror}") from error

    def build(self, toolchain: Toolchain, checked: bool = False) -> bytes:
        self.source.refuse_overriding(self.constants)
        compiler = toolchain.language, toolchain.target, toolchain.version, toolchain.prelude, cache.own_version()
        return _binary(_Keyed(self, self._fingerprint(*compiler, f"checked={checked}")), toolchain, checked)

    def compile(self, toolchain: Toolchain, checked: bool) -> bytes:
        cache.note_miss(self.source.label, toolchain.target)
        if self.source.language == "opencl":
            if checked:
                raise FeatureNotSupported(f"{self.source.label} is OpenCL C, and only portable kernels can be checked")
            return self._as_written(toolchain)
        takes_cuda = toolchain.language == "cuda" and not isinstance(toolchain, Emitter)
        if not takes_cuda or checked or self.instance or self.asserts():
            return self._from_tree(toolchain, checked)
        if self.source.declared("targets"):
            return self._as_written(toolchain)
        if self.source.own:
            with contextlib.suppress(CompileFailed):
                return self._as_written(toolchain)
        return self._for_cuda(toolchain)

    def _for_cuda(self, toolchain: Toolchain) -> bytes:
        """As written, while another thread reads it. From the tree, if only the front end can make sense of it."""
        refusals: list[Exception] = []

        def read() -> None:
            try:
                self.interface()
                part_native = self.source.language is not None or "__OPENCL_VERSION__" in self.source.code
                if not part_native:
                    _lowering().verify(self)
            except Exception as error:
                refusals.append(error)

        text = self._written(toolchain)  # first, since each read of a file would wait its turn for the interpreter
        (reader := threading.Thread(target=read, name="gpucore front end")).start()
        try:
            binary, failure = self._as_written(toolchain, text), None
        except CompileFailed as error:
            binary, failure = b"", error
        finally:
            reader.join()
        if refusals:
            raise refusals[0]
        # A kernel that a macro writes has not been given C linkage.
        linked = set(self.interface().kernels) <= set(native.kernel_names(self.source.text))
        if not failure and linked and not re.search(r"define\s+KERNEL\b", self.source.code):
            return binary
        try:
            return self._from_tree(toolchain, False)
        except NotPortable as refusal:
            if not failure:
                return binary
            raise CompileFailed(f"{failure.message}\nNor is it portable: {refusal.message}") from None

    def _written(self, toolchain: Toolchain) -> str:
        header = common_header() if self.source.language is None else ""
        written = self.defined(native.adapt(self.source.text, toolchain.language, self.constants))
        return f"{toolchain.prelude}\n{header}\n{written}"

    def _as_written(self, toolchain: Toolchain, text: str = "") -> bytes:
        text = text or self._written(toolchain)
        try:
            return toolchain.compile(text, self.options)
        except CompileFailed as error:
            log = relabel(error.message, text)
            raise CompileFailed(f"{self.source.quote(log)}for {toolchain.target}:\n{log}") from None

    def _from_tree(self, toolchain: Toolchain, checked: bool) -> bytes:
        text: str = _lowering().text(self, toolchain, checked)
        try:
            return toolchain.compile(text, native.without_preprocessing(self.options))
        except CompileFailed as error:
            raise CompileFailed(f"{self.source.label}, for {toolchain.target}:\n{error.message}") from None


@attrs.frozen
class _Keyed:
    program: Program = attrs.field(eq=False)
    key: str


# The last few stay in memory, so that the kernels of one source share their work even if the disk cannot be written.


@lru_cache(8)
def _binary(job: _Keyed, toolchain: Toolchain, checked: bool) -> bytes:
    if (binary := cache.fetch(job.key)) is None:
        cache.store(job.key, binary := job.program.compile(toolchain, checked))
    return binary


@lru_cache(8)
def _interface(job: _Keyed) -> Interface:
    program = job.program
    if data := bundle.find_interface(program.interface_key) or cache.fetch(job.key):
        return Interface.decode(data)
    try:
        interface: Interface = _lowering().interface(program)
    except CompileFailed as error:
        if not isinstance(error, NotPortable) and not program.source.declared("targets"):
            raise
        interface = Interface({})
    cache.store(job.key, interface.encode(), prune=False)  # that is slow in a full cache, and the binary follows
    return interface

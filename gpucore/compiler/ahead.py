"""Builds programs ahead of time, for targets that need not be present."""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from gpucore.compiler.bundle import INTERFACE
from gpucore.compiler.program import Program
from gpucore.compiler.source import Source, c_constants
from gpucore.core.errors import FileFormat
from gpucore.core.toolchain import Toolchain
from gpucore.registry import Backend


def programs_in(
    path: Path, constants: Mapping[str, str], include_dirs: Sequence[Path] = (), options: tuple[str, ...] = ()
) -> Iterator[Program]:
    """Each declared variant of a source file, or each program in a GPUCORE_KERNEL_LOG."""
    if path.suffix.lower() != ".jsonl":
        source = Source.from_file(path, include_dirs)
        for variant in source.variants():
            values = {name: _as_python(text) for name, text in (variant | dict(constants)).items()}
            yield Program(source, c_constants(values), options)
        return
    try:
        for record in map(json.loads, filter(bytes.strip, path.read_bytes().splitlines())):
            yield Program(
                Source(**record["source"]), record["constants"], tuple(record["options"]), record.get("instance", "")
            )
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise FileFormat(f"cannot read {path} as a GPUCORE_KERNEL_LOG: {error}") from error


def _as_python(text: str) -> int | float | str:
    """A number as a program would pass it, so that the program finds its binary in the bundle."""
    if re.fullmatch(r"-?(0|[1-9]\d*)", text):
        return int(text)
    return float(text) if re.fullmatch(r"-?(\d+\.\d*|\.\d+|\d+(?=e))(e[-+]?\d+)?", text) else text


def toolchains_for(backend: Backend, targets: Iterable[str]) -> list[Toolchain]:
    """One for each target, and one that serves hardware newer than them all."""
    toolchains = [backend.toolchain(target) for target in dict.fromkeys(targets)]
    older = {target for toolchain in toolchains for target in toolchain.compatible if target != toolchain.forward}
    newest = {toolchain.forward for toolchain in toolchains if toolchain.forward} - older
    return toolchains + [backend.toolchain(target) for target in sorted(newest)]


def plan(
    programs: Iterable[Program], toolchains: Sequence[Toolchain]
) -> dict[tuple[str, str], tuple[Program, Toolchain]]:
    """What there is to build, once each, by its name in a bundle."""
    return {
        (program.key(toolchain), toolchain.target): (program, toolchain)
        for program in programs
        for toolchain in toolchains
        if program.suits(toolchain)
    }


def build(
    jobs: Mapping[tuple[str, str], tuple[Program, Toolchain]], advance: Callable[[float], None]
) -> dict[tuple[str, str], bytes]:
    binaries = {}
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        for name, binary in zip(jobs, threads.map(lambda job: Program.build(*job), jobs.values()), strict=True):
            binaries[name] = binary
            advance(1)
    for program, _ in jobs.values():  # so that a program served from the bundle is not parsed either
        binaries[program.interface_key, INTERFACE] = program.interface().encode()
    return binaries

"""NVRTC, which needs neither a card nor a driver."""

import re
from typing import Any

from gpucore import CompileFailed, InvalidArgument
from gpucore.plugin import Toolchain, cached_property, postponing_forks

_TARGET = re.compile(r"(sm|compute)_(\d{2,3})")


class Nvrtc(Toolchain):
    """Builds machine code for "sm_90", or for "compute_90" PTX that the driver finishes on that card or a later one."""

    language = "cuda"

    def __init__(self, target: str) -> None:
        if not (match := _TARGET.fullmatch(target)):
            raise InvalidArgument(f"{target!r} is not a CUDA target, such as sm_90 or compute_90")
        self.target, self._level = target, int(match[2])
        # Machine code runs on later cards of its own generation only.
        cubins = [f"sm_{level}" for level in range(self._level - 1, self._level // 10 * 10 - 1, -1)]
        self.compatible = (*cubins, *(f"compute_{level}" for level in range(self._level, 49, -1)))
        self.forward = f"compute_{self._level}"

    @cached_property
    def version(self) -> str:  # type: ignore[override]
        return "NVRTC {}.{}".format(*_call("nvrtcVersion"))

    def serves(self, claim: str) -> bool:
        floor = re.fullmatch(r"sm_(\d+)\+", claim)
        return self._level >= int(floor[1]) if floor else super().serves(claim)

    def compile(self, source: str, options: tuple[str, ...]) -> bytes:
        architecture = self._architecture()
        flags = [f"--gpu-architecture={architecture}", "--std=c++17", *_header_folders(source), *options]
        (program,) = _call("nvrtcCreateProgram", source.encode(), b"source", 0, [], [])
        try:
            _call("nvrtcCompileProgram", program, len(flags), [flag.encode() for flag in flags])
            return _fetch(program, "CUBIN" if architecture.startswith("sm") else "PTX")
        except CompileFailed as error:
            log = _fetch(program, "ProgramLog").rstrip(b"\0").decode(errors="replace").strip()
            raise CompileFailed(log or error.message) from None
        finally:
            _call("nvrtcDestroyProgram", program)

    def _architecture(self) -> str:
        (known,) = _call("nvrtcGetSupportedArchs")
        if self._level > max(known):
            return f"compute_{max(known)}"
        if self._level not in known:
            targets = ", ".join(f"sm_{level}" for level in known)
            raise CompileFailed(f"{self.version} builds for {targets}; older cards need the cuda12 extra")
        return "sm_90a" if self.target == "sm_90" else self.target  # the same cards, with wgmma allowed


def _call(name: str, *args: Any) -> list[Any]:
    try:
        with postponing_forks():
            from cuda.bindings import nvrtc

        status, *results = getattr(nvrtc, name)(*args)
    except (ImportError, RuntimeError) as error:
        raise CompileFailed(f"NVRTC does not load ({error}); install gpucore's cuda13 or cuda12 extra") from error
    if status:
        raise CompileFailed(f"{name}: {status.name}")
    return list(results)


def _fetch(program: Any, part: str) -> bytes:
    (size,) = _call(f"nvrtcGet{part}Size", program)
    _call(f"nvrtcGet{part}", program, content := bytearray(size))
    return bytes(content)


def _header_folders(source: str) -> list[str]:
    if not re.search(r"#\s*include\s*<", source):
        return []
    with postponing_forks():
        from cuda.pathfinder import find_nvidia_header_directory

    return [f"-I{folder}" for library in ("cudart", "cccl") if (folder := find_nvidia_header_directory(library))]

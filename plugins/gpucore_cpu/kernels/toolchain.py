"""The CPU's compiler for portable kernels, as the core sees it."""

import base64
import pickle
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from gpucore.plugin import Emitter
from gpucore_cpu.kernels.variants import WARP, Traits
from gpucore_cpu.native import machine

if TYPE_CHECKING:
    from gpucore.plugin import tree


class Binary(NamedTuple):
    """Machine code depends on the shape of a block, so it is made later, from the trees."""

    traits: dict[str, Traits]  # by kernel
    trees: bytes  # pickled apart, so that a warm cache never loads them


class CpuToolchain(Emitter):
    language, target, prelude = "llvm", "cpu", f"#define WARP {WARP}\n"

    def __init__(self) -> None:
        self.version = machine.digest(Path(__file__).parent)

    def emit(self, module: "tree.Module") -> str:
        from gpucore_cpu.kernels import survey

        traits = {kernel.name: survey.traits(kernel, checked=module.checked) for kernel in module.kernels}
        trees = survey.pickled(module)
        return base64.b64encode(pickle.dumps(Binary(traits, trees))).decode()

    def compile(self, source: str, options: tuple[str, ...]) -> bytes:
        return base64.b64decode(source)


TOOLCHAIN = CpuToolchain()

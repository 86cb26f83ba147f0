"""Reads kernels/library, a file at a time, as a source comes to use its names."""

import re
from collections import ChainMap
from functools import cache, lru_cache

from gpucore.compiler import tree
from gpucore.compiler.language import syntax
from gpucore.compiler.language.expression_parser import FUNCTION_TEMPLATE, TYPE, TYPE_TEMPLATE
from gpucore.compiler.language.parser import parse
from gpucore.compiler.language.preprocessor import Macro, Preprocessor
from gpucore.compiler.language.scope import PRELUDE, Scope, Unit
from gpucore.compiler.language.statements import Checker
from gpucore.compiler.language.tokens import lines_of
from gpucore.compiler.source import PORTABLE_KERNELS

_FOLDER = PORTABLE_KERNELS / "library"
_POSITIONS = {"threadIdx": "thread", "blockIdx": "block", "blockDim": "block_size", "gridDim": "grid_size"}
TARGET_MACROS = ("WARP", "HAS_PTX", "HAS_OPENCL_C", "__CUDA_ARCH__")  # what users' source sees of a prelude


@cache
def _texts() -> dict[str, str]:
    return {path.name: path.read_text("utf-8") for path in sorted(_FOLDER.glob("*.cuh"))}


@cache
def _index() -> tuple[dict[str, list[str]], dict[str, str]]:
    """The files that may define each name, and the names that the parser must know of.

    A definition starts in the first column, and its name comes before any `{`, or as an argument of a macro there.
    """
    files: dict[str, list[str]] = {}
    kinds = {}
    for file, text in _texts().items():
        for template, head in re.findall(r"^(template <.*>\s)?([A-Za-z_](?:,\n|[^{\n])*)", text, re.MULTILINE):
            if found := re.match(r"struct (?:__align__\(.*\) )?(\w+)", head):
                names = [found[1]]
                kinds[found[1]] = TYPE_TEMPLATE if template else TYPE
            elif head.startswith("typedef"):
                names = re.findall(r"(\w+)[,;]", head)
                kinds |= dict.fromkeys(names, TYPE)
            elif re.match(r"[A-Z_]+\(", head):
                names = [name for name in re.findall(r"[(,]\s*(\w+)(?=[,)])", head) if kinds.get(name) != TYPE]
            elif names := re.findall(r"(\w+)(?:\(| =)", head)[:1]:
                kinds |= dict.fromkeys(names if template else [], FUNCTION_TEMPLATE)
            for name in names:
                files.setdefault(name, []).append(file)
    return files, kinds


class Library:
    """The library, as a toolchain's prelude shapes it."""

    def __init__(self, prelude: str) -> None:
        reader = Preprocessor(trusted=True)
        reader.run(lines_of(_texts()["macros.cuh"], "macros.cuh"))
        self.macros: dict[str, Macro] = dict(reader.macros)  # for users' source
        self._prelude = parse(reader.run(lines_of(prelude, "prelude")), self.names()).declarations
        self.macros |= {name: reader.macros[name] for name in TARGET_MACROS if name in reader.macros}
        self._files: dict[str, list[syntax.Declaration]] = {}

    def names(self) -> ChainMap[str, str]:
        return ChainMap({}, _index()[1])

    def _read(self, file: str) -> list[syntax.Declaration]:
        if file not in self._files:
            tokens = Preprocessor(self.macros).run(lines_of(_texts()[file], file))
            self._files[file] = parse(tokens, self.names()).declarations
        return self._files[file]

    def install(self, unit: Unit) -> Scope:
        """Fill `unit.library`, and give the scope that a source's own lies within."""
        checker, loaded = Checker(unit, unit.library), set[str]()

        def load(name: str) -> None:
            for file in _index()[0].get(name, ()):
                if file not in loaded:
                    loaded.add(file)
                    checker.declare(self._read(file))

        unit.library.load = load
        for name, intrinsic in _POSITIONS.items():
            axes = tuple(tree.Intrinsic(tree.UINT32, f"{intrinsic}_{axis}", ()) for axis in "xyz")
            unit.library.names[name] = tree.Compose(checker.vector("uint3"), axes)
        unit.prelude = Scope(unit.library, PRELUDE)
        Checker(unit, unit.prelude).declare(self._prelude)
        return unit.library


@lru_cache(8)
def library_for(prelude: str) -> Library:
    return Library(prelude)

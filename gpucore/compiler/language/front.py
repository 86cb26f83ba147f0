"""The front end's stages in a row: tokens, the preprocessor, the parser and the checker."""

import re
import traceback
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, TypeVar

from gpucore.compiler import tree
from gpucore.compiler.language import syntax
from gpucore.compiler.language.library import library_for
from gpucore.compiler.language.overloads import Candidate
from gpucore.compiler.language.parser import File, parse
from gpucore.compiler.language.preprocessor import Preprocessor
from gpucore.compiler.language.scope import Overload, Qualified, Scope, SpaceLearned, Unit
from gpucore.compiler.language.statements import Checker
from gpucore.compiler.language.tokens import Refusal, Token, lines_of, outside
from gpucore.compiler.source import read_text

_T = TypeVar("_T")
MAX_CHARACTERS = 4_000_000


class Declared(NamedTuple):
    """A kernel's parameter."""

    name: str
    written: str
    type: tree.Type
    optional: bool


def translate(text: str, prelude: str = "", options: Sequence[str] = ()) -> tree.Module:
    """The tree of every kernel in `text`, or raise Refusal."""
    return Translation(text, prelude, options).module()


class Translation:
    """One source, read for one prelude. Of the compiler's `options`, `-D`, `-U` and `-I` count here."""

    def __init__(self, text: str, prelude: str = "", options: Sequence[str] = ()) -> None:
        self._text, self._library = text, library_for(prelude)
        self._defines, self._folders = _read_options(options)
        self._asserts = True

    @cached_property
    def _pasted(self) -> bool:
        """Written for CUDA alone, so perhaps with host code, and with its own uses for our macros' names."""
        return not re.search(r"\bKERNEL\s", self._text)

    @cached_property
    def tokens(self) -> list[Token]:
        if len(self._text) > MAX_CHARACTERS:
            raise Refusal(tree.Line("source", 1), f"the source is longer than {MAX_CHARACTERS:,} characters")
        lines, macros = [*lines_of(self._defines), *lines_of(self._text)], dict(self._library.macros)
        for line in lines:
            for before, token, after in zip(line, line[1:], [*line[2:], line[0]], strict=False):
                defines = before.text == "define" and (self._pasted or token.text.startswith("M_"))
                if token.text in macros and (defines or after.text == "="):
                    del macros[token.text]
        reader = Preprocessor(macros, self._header)
        tokens = _bounded(lambda: reader.run(lines))
        self._asserts = "NDEBUG" not in reader.macros
        return tokens

    def _header(self, name: str) -> str | None:
        paths = (folder / name for folder in self._folders)
        return next((read_text(path) for path in paths if path.is_file()), None)

    @cached_property
    def syntax(self) -> File:
        return _bounded(lambda: parse(self.tokens, self._library.names(), self._pasted))

    def signatures(self) -> dict[str, list[Declared]]:
        """Each kernel's parameters, for which no body is read."""
        return self._attempt(
            lambda checker: {each.declaration.name: _declared(checker, each) for each in _kernels(checker)}
        )

    def module(self) -> tree.Module:
        def check(checker: Checker) -> tree.Module:
            for each in self.syntax.declarations:
                if isinstance(each, syntax.Assert):
                    checker.perform(each)
            kernels = []
            for overload in _kernels(checker):
                _declared(checker, overload)
                kernels.append(_instantiate(checker, overload))
            used = {key[0] for key in checker.unit.functions}  # type: ignore[index]
            for overload in _overloads(checker):  # CUDA would refuse an error in a helper that nothing calls
                declaration = overload.declaration
                if "__device__" in declaration.result.words and not (overload in used or declaration.template):
                    _instantiate(checker, overload, unused=True)
            return tree.Module(tuple(kernels))

        return self._attempt(check)

    def _attempt(self, work: Callable[[Checker], _T]) -> _T:
        spaces: dict[Hashable, tree.Space] = {}
        file, spent = self.syntax, 0
        while True:
            unit = Unit(spaces, file.unread, self._asserts, spent + len(file.declarations))
            checker = Checker(unit, Scope(self._library.install(unit)))
            try:
                checker.declare(file.declarations)
                return _bounded(lambda: work(checker))  # noqa: B023
            except SpaceLearned:
                spent = unit.work


def _bounded(work: Callable[[], _T]) -> _T:
    try:
        return work()
    except RecursionError as error:
        lines = (frame.f_locals.get("line") for frame, _ in traceback.walk_tb(error.__traceback__))
        line = next((line for line in lines if isinstance(line, tree.Line)), tree.Line("source", 1))
        raise Refusal(line, "the source is nested too deeply") from None


def _read_options(options: Sequence[str]) -> tuple[str, list[Path]]:
    defines, folders = [], []
    for option in re.sub(r"^(-[DUI])\s+", r"\1", "\n".join(options), flags=re.MULTILINE).split("\n"):
        if found := re.fullmatch(r"(?:-D|--define-macro=)([^=]+)(?:=(.*))?", option):
            defines.append(f"#define {found[1]} {'1' if found[2] is None else found[2]}")
        elif found := re.fullmatch(r"(?:-U|--undefine-macro=)(\w+)", option):
            defines.append(f"#undef {found[1]}")
        elif found := re.fullmatch(r"(?:-I|--include-path=)(.+)", option):
            folders.append(Path(found[1]))
    return "\n".join(defines), folders


def _overloads(checker: Checker) -> list[Overload]:
    groups = (meaning for meaning in checker.scope.names.values() if isinstance(meaning, list))
    return [overload for group in groups for overload in group if overload.declaration.body]


def _kernels(checker: Checker) -> list[Overload]:
    kernels: dict[str, Overload] = {}
    for overload in _overloads(checker):
        declaration = overload.declaration
        if "__global__" in declaration.result.words and not declaration.template:
            if kernels.setdefault(declaration.name, overload) is not overload:
                raise Refusal(declaration.line, f"the kernel `{declaration.name}` is defined twice")
            if checker.resolve(declaration.result).type is not tree.VOID:
                raise Refusal(declaration.line, "a kernel returns void")
    return list(kernels.values())


def _declared(checker: Checker, kernel: Overload) -> list[Declared]:
    found = []
    for written, kind in zip(kernel.declaration.parameters, checker.parameters_of(kernel, kernel.scope), strict=True):
        held = kind.type.target if isinstance(kind.type, tree.Pointer) else kind.type
        if kind.reference or _holds_pointer(held):
            raise outside(
                written.line,
                f"{kernel.declaration.name} cannot be given `{written.written}`: a reference, or a pointer kept in memory,",
                "pass each tensor as a parameter of its own",
            )
        found.append(Declared(written.name, written.written, kind.type, "__optional__" in written.type.words))
    return found


def _holds_pointer(kind: tree.Type) -> bool:
    pending, seen = [kind], set()
    while pending:
        if isinstance(kind := pending.pop(), tree.Array):
            pending.append(kind.element)
        elif isinstance(kind, tree.Struct) and kind not in seen:
            seen.add(kind)
            pending += [field.type for field in kind.fields]
        elif isinstance(kind, tree.Pointer):
            return True
    return False


def _instantiate(checker: Checker, overload: Overload, unused: bool = False) -> tree.Function:
    def passed(index: int, parameter: Qualified) -> tree.Type:
        kind = tree.Pointer(parameter.type, "global", parameter.const) if parameter.reference else parameter.type
        return checker.inferred(kind, (overload.declaration, index)) if unused else kind

    parameters = checker.parameters_of(overload, overload.scope)
    types = tuple(passed(index, parameter) for index, parameter in enumerate(parameters))
    return checker.function(Candidate(overload, overload.scope, (), parameters), types, overload.declaration.line)

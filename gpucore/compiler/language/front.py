"""The front end's stages in a row: tokens, the preprocessor, the parser and the checker."""

import re
import traceback
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

from gpucore.compiler import tree
from gpucore.compiler.language import syntax
from gpucore.compiler.language.expression_parser import ExpressionParser
from gpucore.compiler.language.library import library_for
from gpucore.compiler.language.overloads import Candidate
from gpucore.compiler.language.parser import File, parse
from gpucore.compiler.language.preprocessor import Preprocessor
from gpucore.compiler.language.scope import Overload, Qualified, Scope, SpaceLearned, Unit
from gpucore.compiler.language.statements import Checker
from gpucore.compiler.language.tokens import Refusal, Token, lines_of, outside
from gpucore.compiler.source import read_text, says_kernel, without_comments
from gpucore.core.locking import cached_property

_T = TypeVar("_T")
MAX_CHARACTERS = 4_000_000
MAX_FIELDS = 2048


class Declared(NamedTuple):
    """A kernel's parameter."""

    name: str
    written: str
    type: tree.Type
    optional: bool


class Translation:
    """One source, read for one prelude. Of the compiler's `options`, `-D`, `-U` and `-I` count here.

    Kernels that are templates are left out, but for the `instance` that is named, as in "scale<float>".
    """

    def __init__(self, text: str, prelude: str = "", options: Sequence[str] = (), instance: str = "") -> None:
        self._text, self._library, self._instance = text, library_for(prelude), instance
        self._defines, self._folders = _read_options(options)
        self._debugging = True
        self._names = self._library.names()

    @cached_property
    def _pasted(self) -> bool:
        """Written for CUDA alone, so perhaps with host code, and with its own uses for our macros' names."""
        return not says_kernel(without_comments(self._text))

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
        if self._pasted and "__CUDA_ARCH__" not in macros:  # or code for devices alone would silently be left out
            lines[:0] = lines_of("#define __CUDA_ARCH__ 700")
        reader = Preprocessor(macros, self._header)
        tokens = _bounded(lambda: reader.run(lines))
        self._debugging, self._macros = "NDEBUG" not in reader.macros, reader.macros
        return tokens

    def _header(self, name: str) -> str | None:
        paths = (folder / name for folder in self._folders)
        return next((read_text(path) for path in paths if path.is_file()), None)

    @cached_property
    def syntax(self) -> File:
        return _bounded(lambda: parse(self.tokens, self._names, self._pasted))

    @property
    def may_assert(self) -> bool:
        return any(token.text == "assert" for token in self.tokens) and self._debugging

    def signatures(self) -> dict[str, list[Declared]]:
        """Each kernel's parameters, for which no body is read."""
        return self._attempt(
            lambda checker: {
                name: _declared(checker, each, self._pasted) for name, each in self._kernels(checker).items()
            }
        )

    def module(self, asserts: bool = True) -> tree.Module:
        def check(checker: Checker) -> tree.Module:
            checker.unit.asserts = asserts and self._debugging
            for each in self.syntax.declarations:
                if isinstance(each, syntax.Assert):
                    checker.perform(each)
            kernels = []
            for name, candidate in self._kernels(checker).items():
                _declared(checker, candidate)
                kernels.append(_instantiate(checker, candidate))
                kernels[-1].name = name
            used = {key[0] for key in checker.unit.functions}  # type: ignore[index]
            for overload in _overloads(checker):  # CUDA would refuse an error in a helper that nothing calls
                declaration = overload.declaration
                if "__device__" in declaration.result.words and not (overload in used or declaration.template):
                    _instantiate(checker, _plain(checker, overload), unused=True)
            if checker.unit.bare_addresses and checker.unit.numbered_spaces - {"global"}:
                what = "a pointer made from an integer that may not be a global address"
                raise outside(checker.unit.bare_addresses[0], what, "add an offset to a pointer instead")
            return tree.Module(tuple(kernels))

        return self._attempt(check)

    def helpers(self) -> dict[str, tree.Function]:
        """Every function, for a pass to call. Their pointers are global."""
        return self._attempt(
            lambda checker: {
                each.declaration.name: _instantiate(checker, _plain(checker, each)) for each in _overloads(checker)
            }
        )

    def _kernels(self, checker: Checker) -> dict[str, Candidate]:
        kernels: dict[str, Candidate] = {}
        for overload in _overloads(checker):
            declaration = overload.declaration
            if "__global__" not in declaration.result.words:
                continue
            if declaration.name in kernels:
                raise Refusal(declaration.line, f"the kernel `{declaration.name}` is defined twice")
            if checker.resolve(declaration.result).type is not tree.VOID:
                raise Refusal(declaration.line, "a kernel returns void")
            if not declaration.template:
                kernels[declaration.name] = _plain(checker, overload)
            elif self._instance.partition("<")[0].strip() == declaration.name:
                kernels[self._instance] = self._instantiated(checker, overload)
        return kernels

    def _instantiated(self, checker: Checker, kernel: Overload) -> Candidate:
        line, template = kernel.declaration.line, kernel.declaration.template or ()
        tokens = Preprocessor(self._macros).run(lines_of(self._instance.partition("<")[2], "the kernel's name"))
        parser = ExpressionParser([*tokens, Token("end", "the end of the name", line)], self._names)
        given = [*map(checker.template_argument, parser.listed(parser.type_or_expression, ">"))]
        if not (bound := checker.bind(template, given, {}, kernel.scope, line)):
            raise Refusal(line, f"{self._instance} does not give the arguments that this template takes")
        return Candidate(kernel, *bound, checker.parameters_of(kernel, bound[0]))

    def _attempt(self, work: Callable[[Checker], _T]) -> _T:
        spaces: dict[Hashable, tree.Space] = {}
        file, spent = self.syntax, 0
        while True:
            unit = Unit(spaces, file.unread, spent + len(file.declarations))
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


def _plain(checker: Checker, overload: Overload) -> Candidate:
    return Candidate(overload, overload.scope, (), checker.parameters_of(overload, overload.scope))


def _declared(checker: Checker, kernel: Candidate, pasted: bool = False) -> list[Declared]:
    declaration, found = kernel.overload.declaration, []
    for written, kind in zip(declaration.parameters, kernel.parameters, strict=True):
        held = kind.type.target if isinstance(kind.type, tree.Pointer) else kind.type
        if kind.reference or _holds_pointer(held, written.line):
            what = f"{declaration.name} cannot be given `{written.written}`: a reference, or a pointer kept in memory,"
            raise outside(written.line, what, "pass each tensor as a parameter of its own")
        if held is not tree.VOID:
            checker.size_of(held, written.line)
        optional = "__optional__" in written.type.words or (pasted and _tests_for_null(declaration, written.name))
        found.append(Declared(written.name, written.written, kind.type, optional))
    return found


def _tests_for_null(kernel: syntax.Function, name: str) -> bool:
    """Which says OPTIONAL, in source that was written without that word."""
    tests = r"NAME [!=]= (nullptr|0) |nullptr [!=]= NAME |if \( (! )?NAME (\)|&&|\|\|)|[(=] NAME \?"
    return bool(name and re.search(tests.replace("NAME", rf"(?<![*.>] )\b{name}"), " ".join(kernel.words)))


def _holds_pointer(kind: tree.Type, line: tree.Line) -> bool:
    parts = [kind]
    for part in parts:
        if isinstance(part, tree.Array):
            parts.append(part.element)
        elif isinstance(part, tree.Struct):
            parts += [field.type for field in part.fields]
        if len(parts) > MAX_FIELDS:
            raise Refusal(line, f"a parameter's struct has at most {MAX_FIELDS} fields, with those of inner ones")
    return any(isinstance(part, tree.Pointer) for part in parts)


def _instantiate(checker: Checker, function: Candidate, unused: bool = False) -> tree.Function:
    declaration = function.overload.declaration

    def passed(index: int, parameter: Qualified) -> tree.Type:
        kind = tree.Pointer(parameter.type, "global", parameter.const) if parameter.reference else parameter.type
        return checker.inferred(kind, (declaration, index)) if unused else kind

    types = tuple(passed(index, parameter) for index, parameter in enumerate(function.parameters))
    return checker.function(function, types, declaration.line)

"""Finds the kernels and their parameters in CUDA C++ and OpenCL C, which the front end cannot parse in full."""

import re
from collections.abc import Mapping

from gpucore.compiler.arguments import CODES
from gpucore.compiler.source import without_comments
from gpucore.core.dtypes import dtype_of
from gpucore.core.errors import CompileFailed, InvalidArgument, suggest
from gpucore.core.toolchain import Parameter

_BRACKETS = r"\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)"
_KERNEL = re.compile(
    rf'(?P<linkage>extern\s+"C"\s+)?(?P<void>\bvoid\s+)?\b(?P<keyword>KERNEL|__global__|__kernel|kernel)\b'
    rf"(?(void)|(?:\s*\w+\s*{_BRACKETS})*\s+void\b)(?:\s*\w+\s*{_BRACKETS})*?"
    rf"\s*(?P<name>\w+)\s*\((?P<parameters>(?:[^()]|{_BRACKETS})*)\)\s*\{{"
)
_ALIASES = [
    re.compile(r"#[ \t]*define[ \t]+(?P<alias>\w+)[ \t]+(?P<meaning>\w[\w \t*]*)$", re.MULTILINE),
    re.compile(r"\btypedef\s(?P<meaning>[\w\s*]+?)\b(?P<alias>\w+)\s*;"),
    re.compile(r"\busing\s+(?P<alias>\w+)\s*=(?P<meaning>[\w\s*]+);"),
]
_TYPE_WORD = re.compile(r"\w+(?=\W+\w)")  # any but the last, which is the name
_ATTRIBUTE = re.compile(rf"\b__attribute__\s*{_BRACKETS}")
_QUALIFIER = re.compile(
    r"\b(?:__)?(?:const|volatile|restrict|global|constant|grid_constant|GLOBAL|RESTRICT|OPTIONAL)(?:__)?\b"
)

_LONGEST = 1000  # characters of a declaration; a macro that names itself would grow without end

_SPELLINGS = {
    "bool": "bool",
    "int8": "int8_t, char, signed char",
    "uint8": "uint8_t, uchar, unsigned char",
    "int16": "int16_t, short, short int",
    "uint16": "uint16_t, ushort, unsigned short, unsigned short int",
    "int32": "int32_t, int, signed, signed int",
    "uint32": "uint32_t, uint, unsigned, unsigned int",
    "int64": "int64_t, long, long int, long long, long long int, longlong, ptrdiff_t",
    "uint64": "uint64_t, ulong, unsigned long, unsigned long int, unsigned long long, unsigned long long int, "
    "ulonglong, size_t",
    "float16": "half, __half",
    "bfloat16": "bf16, __nv_bfloat16, nv_bfloat16",
    "float32": "float",
    "float64": "double",
}
_TYPES = {spelling: dtype_of(name) for name, spellings in _SPELLINGS.items() for spelling in spellings.split(", ")}


def kernel_names(text: str) -> list[str]:
    """Those that are written out, and not made by a macro."""
    code = re.sub(r"^[ \t]*#[ \t]*define\b(?:.*\\\n)*.*", "", without_comments(text), flags=re.MULTILINE)
    return list(dict.fromkeys(match["name"] for match in _KERNEL.finditer(code)))


def parameters_of(text: str, name: str, constants: Mapping[str, str]) -> tuple[Parameter, ...]:
    code = without_comments(text)
    lists = {" ".join(match["parameters"].split()) for match in _KERNEL.finditer(code) if match["name"] == name}
    if not lists:
        raise InvalidArgument(suggest("kernel", name, kernel_names(text)))
    if len(lists) > 1 or "#" in (declarations := lists.pop()):
        raise CompileFailed(f"the parameters of {name} depend on #if; choose their types with constants instead")

    aliases, parameters, offset = _aliases(code, constants), [], 0
    for declaration in _split(declarations):
        parameters.append(_parameter(name, declaration.strip(), aliases, offset))
        offset = parameters[-1].offset + parameters[-1].size
    return tuple(parameters)


def without_preprocessing(options: tuple[str, ...]) -> tuple[str, ...]:
    """The options for text that has been preprocessed already."""
    joined = re.sub(r"^(-[DUI])\n", r"\1", "\n".join(options), flags=re.MULTILINE)
    return tuple(option for option in joined.split("\n") if option and not option.startswith(("-D", "-U", "-I")))


def adapt(text: str, language: str, constants: Mapping[str, str]) -> str:
    """`text` as its compiler needs it, with every line where it was.

    CUDA kernels get C linkage. In OpenCL a sub-buffer must be aligned, so each pointer gains an offset parameter.
    """
    code = without_comments(text)
    for match in reversed(list(_KERNEL.finditer(code))):
        if language == "opencl":
            aliases, declarations, moves = _aliases(code, constants), _split(match["parameters"]), ""
            for index, written in enumerate(declarations):
                declaration = _spell_out(written, aliases)
                if "*" not in declaration:  # OpenCL has no bool parameters
                    declarations[index] = re.sub(r"\bbool\b", "uchar", declaration)
                else:
                    name = re.findall(r"\w+", declaration)[-1]
                    space = "__constant" if re.search(r"\b(__)?constant\b", declaration) else "__global"
                    declarations[index] = re.sub(r"(\*[\w\s]*?)\bconst\b", r"\1", declaration) + f", ulong {name}_at_"
                    moves += f" {name} = ({space} void*)(({space} char*){name} + {name}_at_);"
            start, end = match.span("parameters")
            text = text[:start] + ",".join(declarations) + text[end : match.end()] + moves + text[match.end() :]
        elif match["keyword"] == "__global__" and not match["linkage"]:
            text = text[: match.start()] + 'extern "C" ' + text[match.start() :]
    if language == "opencl":  # which has no macro that takes any number of arguments
        text = re.sub(rf"\b__launch_bounds__\s*{_BRACKETS}", lambda found: " " + "\n" * found[0].count("\n"), text)
    return text


def _split(declarations: str) -> list[str]:
    return [] if declarations.strip() in ("", "void") else declarations.split(",")


def _aliases(code: str, constants: Mapping[str, str]) -> dict[str, str]:
    """What each macro, typedef and constant stands for, unless that depends on #if or the name is known already."""
    meanings: dict[str, set[str]] = {}
    for match in (match for pattern in _ALIASES for match in pattern.finditer(code)):
        meanings.setdefault(match["alias"], set()).add(" ".join(match["meaning"].split()))
    aliases = {alias: each.pop() for alias, each in meanings.items() if len(each) == 1} | dict(constants)
    return {alias: meaning for alias, meaning in aliases.items() if alias not in _TYPES}


def _spell_out(declaration: str, aliases: Mapping[str, str]) -> str:
    """`declaration` with no attribute or alias, and with `* x` for `x[]`. Its line breaks stay."""
    declaration = _ATTRIBUTE.sub(lambda attribute: "\n" * attribute[0].count("\n"), declaration)
    declaration = re.sub(r"(\w+\s*)\[[\w ]*\]", r"* \1", declaration)
    for _ in aliases:  # no chain is longer, unless it is a loop
        before, declaration = declaration, _TYPE_WORD.sub(lambda word: aliases.get(word[0], word[0]), declaration)
        if declaration == before or len(declaration) > _LONGEST:
            break
    return declaration


def _parameter(kernel: str, written: str, aliases: Mapping[str, str], after: int) -> Parameter:
    declaration = _spell_out(written, aliases)
    *words, name = _QUALIFIER.sub(" ", declaration).replace("*", " ").split() or [""]
    spelled, pointer = " ".join(words), "*" in declaration
    vector = re.fullmatch(r"(.+?)(2|4|8|16)", spelled) if pointer and spelled not in _TYPES else None
    dtype = _TYPES.get(vector[1] if vector else spelled)
    if pointer and (dtype or spelled == "void") and declaration.count("*") == 1:
        alignment = min(16, dtype.itemsize * int(vector[2])) if dtype and vector else 1
        size, optional = 8, "OPTIONAL" in declaration.split()
    elif dtype and not pointer and dtype.name in CODES and name.isidentifier():
        alignment, size, optional = 1, dtype.itemsize, False
    elif spelled == "CUtensorMap" and not pointer:  # given as its bytes
        alignment, size, optional = 1, 128, False
    else:
        raise CompileFailed(
            f"{kernel} cannot be given `{written}`: a parameter is an integer, float or double, or a pointer to "
            f"global numbers or void. If {spelled or name} is a constant, or depends on #if, give it in constants="
        )
    return Parameter(name, written, dtype, pointer, -(-after // size) * size, size, alignment, optional)

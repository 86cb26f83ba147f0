"""Reads the kernels' parameters from source, and adapts their declarations to each dialect."""

import re
import struct
from collections.abc import Mapping

from gpucore.compiler.source import without_comments
from gpucore.core.dtypes import dtype_of
from gpucore.core.errors import CompileFailed, InvalidArgument, suggest
from gpucore.core.toolchain import Language, Parameter

_BRACKETS = r"\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)"
_KERNEL = re.compile(
    rf'(?P<linkage>extern\s+"C"\s+)?\b(?P<keyword>KERNEL|__global__|__kernel|kernel)\b'
    rf"(?:\s+void\b|\s*\w+\s*{_BRACKETS})+?\s*(?P<name>\w+)\s*\((?P<parameters>[^()]*)\)\s*\{{"
)
_ALIAS = re.compile(r"#[ \t]*define[ \t]+(\w+)[ \t]+([\w ]+?)[ \t]*$|\btypedef\s+([\w\s]+?)\s+(\w+)\s*;", re.MULTILINE)
_QUALIFIER = re.compile(
    r"\b(?:__)?(?:const|volatile|restrict|global|constant|grid_constant|GLOBAL|RESTRICT|OPTIONAL)(?:__)?\b"
)

_SPELLINGS = {
    "bool": "bool",
    "int8": "int8_t, char, signed char",
    "uint8": "uint8_t, uchar, unsigned char",
    "int16": "int16_t, short",
    "uint16": "uint16_t, ushort, unsigned short",
    "int32": "int32_t, int",
    "uint32": "uint32_t, uint, unsigned, unsigned int",
    "int64": "int64_t, long, long long, longlong, ptrdiff_t",
    "uint64": "uint64_t, ulong, unsigned long, unsigned long long, ulonglong, size_t",
    "float16": "half, __half",
    "bfloat16": "bf16, __nv_bfloat16, nv_bfloat16",
    "float32": "float",
    "float64": "double",
}
_TYPES = {spelling: dtype_of(name) for name, spellings in _SPELLINGS.items() for spelling in spellings.split(", ")}
_PACKED = {"bool": "?", "float32": "f", "float64": "d"} | {
    f"{sign}int{bits}": code.upper() if sign else code
    for sign in ("", "u")
    for bits, code in zip((8, 16, 32, 64), "bhiq", strict=True)
}


def kernel_names(text: str) -> list[str]:
    return list(dict.fromkeys(match["name"] for match in _KERNEL.finditer(without_comments(text))))


def parameters_of(text: str, name: str, constants: Mapping[str, str]) -> tuple[Parameter, ...]:
    code = without_comments(text)
    lists = {" ".join(match["parameters"].split()) for match in _KERNEL.finditer(code) if match["name"] == name}
    if not lists:
        raise InvalidArgument(suggest("kernel", name, kernel_names(text)))
    if len(lists) > 1 or "#" in (declarations := lists.pop()):
        raise CompileFailed(f"the parameters of {name} depend on #if; choose their types with constants instead")

    aliases: dict[str, set[str]] = {}
    for macro, meaning, original, alias in _ALIAS.findall(code):
        aliases.setdefault(macro or alias, set()).add(meaning or original)
    aliases |= {constant: {value} for constant, value in constants.items()}

    parameters, offset = [], 0
    for declaration in _split(declarations):
        parameters.append(_parameter(name, declaration.strip(), aliases, offset))
        offset = parameters[-1].offset + parameters[-1].size
    return tuple(parameters)


def packer(parameters: tuple[Parameter, ...]) -> struct.Struct:
    """Lays arguments out as the parameters lie, and refuses any that does not fit its type."""
    layout, end = "<", 0
    for parameter in parameters:
        code = "Q" if parameter.pointer else _PACKED.get(str(parameter.dtype), f"{parameter.size}s")
        layout += "x" * (parameter.offset - end) + code
        end = parameter.offset + parameter.size
    return struct.Struct(layout)


def adapt(text: str, language: Language) -> str:
    """`text` as its compiler needs it, with every line where it was.

    CUDA kernels get C linkage. In OpenCL a sub-buffer must be aligned, so each pointer gains an offset parameter.
    """
    code = without_comments(text)
    for match in reversed(list(_KERNEL.finditer(code))):
        if language == "opencl":
            declarations, moves = _split(match["parameters"]), ""
            for index, declaration in enumerate(declarations):
                if "*" in declaration:
                    name = re.findall(r"\w+", declaration)[-1]
                    space = "__constant" if re.search(r"\b(__)?constant\b", declaration) else "__global"
                    declarations[index] = re.sub(r"(\*[\w\s]*?)\bconst\b", r"\1", declaration) + f", ulong {name}_at_"
                    moves += f" {name} = ({space} void*)(({space} char*){name} + {name}_at_);"
            start, end = match.span("parameters")
            text = text[:start] + ",".join(declarations) + text[end : match.end()] + moves + text[match.end() :]
        elif match["keyword"] == "__global__" and not match["linkage"]:
            text = text[: match.start()] + 'extern "C" ' + text[match.start() :]
    return text


def _split(declarations: str) -> list[str]:
    return [] if declarations.strip() in ("", "void") else declarations.split(",")


def _parameter(kernel: str, declaration: str, aliases: Mapping[str, set[str]], after: int) -> Parameter:
    *words, name = _QUALIFIER.sub(" ", declaration).replace("*", " ").split() or [""]
    spelled, pointer = " ".join(words), "*" in declaration
    for _ in aliases:  # no chain is longer, unless it is a loop
        if spelled in _TYPES or len(aliases.get(spelled, ())) != 1:
            break
        (spelled,) = aliases[spelled]

    vector = re.fullmatch(r"(.+?)(2|4|8|16)", spelled) if pointer and spelled not in _TYPES else None
    dtype = _TYPES.get(vector[1] if vector else spelled)
    if pointer and (dtype or spelled == "void") and declaration.count("*") == 1:
        alignment = min(16, dtype.itemsize * int(vector[2])) if dtype and vector else 1
        size, optional = 8, "OPTIONAL" in declaration.split()
    elif dtype and not pointer and dtype.name in _PACKED and name.isidentifier():
        alignment, size, optional = 1, dtype.itemsize, False
    elif spelled == "CUtensorMap" and not pointer:  # given as its bytes
        alignment, size, optional = 1, 128, False
    else:
        raise CompileFailed(
            f"{kernel} cannot be given `{declaration}`: a parameter is an integer, float or double, or a pointer to "
            f"global numbers or void. If {spelled or name} is a constant, give it a value"
        )
    return Parameter(name, declaration, dtype, pointer, -(-after // size) * size, size, alignment, optional)

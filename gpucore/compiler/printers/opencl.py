"""The tree as OpenCL C 1.2.

A sub-buffer must be aligned, so each pointer of a kernel is followed by its offset in bytes. Extern shared memory is
one more parameter at the end. Only a kernel may declare shared memory, so helpers get pointers to what they use.
"""

import re
from functools import cache

from gpucore.compiler import tree
from gpucore.compiler.printers.c import Printer
from gpucore.compiler.tree import Array, Function, Pointer, Scalar, Struct, Variable

_SPACES = {"global": " __global", "shared": " __local", "constant": " __constant", "private": " __private"}
_POSITIONS = {"thread": "local_id", "block": "group_id", "block_size": "local_size", "grid_size": "num_groups"}
_ATOMICS = {"exchange": "xchg", "cas": "cmpxchg"}
_EXTENSIONS = ("cl_khr_fp64", "cl_khr_int64_base_atomics", "cl_khr_int64_extended_atomics")
_NO_DOUBLES = '#error "the kernel has a double, but this device lacks the feature fp64; use float"'
_HALVES = """\
static inline float from_half(ushort bits) { return vload_half(0, (const half*)&bits); }
static inline uint to_half(float value) { ushort bits; vstore_half_rte(value, 0, (half*)&bits); return bits; }"""
_LANE = "((uint)((get_local_id(2) * get_local_size(1) + get_local_id(1)) * get_local_size(0) + get_local_id(0)) & 31)"


class OpenclPrinter(Printer):
    scalars = {  # noqa: RUF012
        tree.VOID: "void",
        tree.BOOL: "uchar",
        tree.FLOAT32: "float",
        tree.FLOAT64: "double",
        tree.INT8: "char",
        tree.INT16: "short",
        tree.INT32: "int",
        tree.INT64: "long",
        tree.UINT8: "uchar",
        tree.UINT16: "ushort",
        tree.UINT32: "uint",
        tree.UINT64: "ulong",
    }
    long_suffix = "L"
    helper_prefix = "static inline __attribute__((always_inline))"
    constant_prefix = "__constant"

    def __init__(self) -> None:
        super().__init__()
        self._shared = cache(lambda function: tree.variables("shared", function))
        self._stores_doubles = False

    def module(self, module: tree.Module) -> str:
        text = super().module(module)
        lines = [f"#ifdef {name}\n#pragma OPENCL EXTENSION {name} : enable\n#endif" for name in _EXTENSIONS]
        lines.append('#pragma clang diagnostic ignored "-Weverything"')  # such as of brackets that are not needed
        # OpenCL reads `x * 0.5` as floats on a device with no doubles.
        without = _NO_DOUBLES if self._stores_doubles else "#define double float"
        lines.append(f"#ifndef cl_khr_fp64\n{without}\n#endif")
        return "\n".join([*lines, text])

    def header(self, module: tree.Module) -> list[str]:
        return [_HALVES]

    def type(self, kind: tree.Type) -> str:
        parts = [each.type for each in kind.fields] if isinstance(kind, Struct) else []
        parts += [getattr(kind, "target", None), getattr(kind, "element", None)]  # type: ignore[list-item]
        self._stores_doubles |= tree.FLOAT64 in parts
        return super().type(kind)

    def declaration(self, variable: Variable) -> str:
        self._stores_doubles |= variable.type is tree.FLOAT64 and bool(variable.name)
        return super().declaration(variable)

    def pointer(self, kind: Pointer) -> str:
        return f"{self.type(kind.target)}{' const' * kind.const}{' volatile' * kind.volatile}{_SPACES[kind.space]}*"

    def aligned(self, alignment: int) -> str:
        return f"__attribute__((aligned({alignment})))"

    def native_vector(self, kind: Struct) -> str | None:
        native = len(kind.fields) in (2, 4, 8, 16) and kind.size == kind.alignment
        return f"{self.type(kind.fields[0].type)}{len(kind.fields)}" if native else None

    def _shared_pointer(self, variable: Variable) -> str:
        """Its type in each function that uses it: an array is a pointer to its first element."""
        target = variable.type.element if isinstance(variable.type, Array) else variable.type
        return self.pointer(Pointer(target, "shared", volatile=variable.volatile))

    def variable(self, variable: Variable) -> str:
        pointed_at = variable.space == "shared" and not isinstance(variable.type, Array)
        return f"(*{self.name(variable)})" if pointed_at else self.name(variable)

    def expression(self, node: tree.Expression) -> str:
        match node:
            case tree.AddressOf(place=Variable(space="shared") as shared):
                return f"(({self.type(node.type)}){self.name(shared)})"
            case tree.Convert(type=Pointer(), operand=operand) if isinstance(operand.type, Scalar):
                return f"(({self.type(node.type)})(size_t){self.expression(operand)})"
        return super().expression(node)

    def parameters(self, function: Function) -> list[str]:
        shared = [f"{self._shared_pointer(each)} {self.name(each)}" for each in self._shared(function)]
        return [*super().parameters(function), *shared] or ["void"]

    def arguments(self, call: tree.Call) -> list[str]:
        return [*super().arguments(call), *map(self.name, self._shared(call.function))]

    def kernel(self, function: Function, symbol: str) -> list[str]:
        parameters, lines = [], []
        nodes = tree.walk(*function.body)
        changed = {tree.root_of(node.place) for node in nodes if isinstance(node, tree.Assign | tree.AddressOf)}
        for parameter in function.parameters:
            parameters.append(self.declaration(parameter))
            if isinstance(parameter.type, Struct) and parameter in changed:  # PoCL's threads would share one copy
                lines.append(f"{parameters[-1]} = {self.name(parameter)}_given;")
                parameters[-1] += "_given"
            if isinstance(parameter.type, Pointer):
                name = self.name(parameter)
                parameters.append(f"ulong {name}_at")
                lines.append(f"{name} = ({self.type(parameter.type)})((char __global*){name} + {name}_at);")
        for shared in self._shared(function):
            name, pointer = self.name(shared), self._shared_pointer(shared)
            if shared.type.size:
                lines += [
                    f"__local {self.declaration(shared)}_itself;",
                    f"{pointer} {name} = ({pointer})&{name}_itself;",
                ]
            else:
                lines.append(f"{pointer} {name} = ({pointer})extern_shared;")
        if not all(shared.type.size for shared in self._shared(function)):
            parameters.append("uint4 __local* extern_shared")
        return [f"__kernel void {symbol}({', '.join(parameters)}) {{", *("    " + line for line in lines)]

    def compose(self, node: tree.Compose) -> str:
        if self._is_native(node.type):
            return self.initializer(node)
        return f"(({self.type(node.type)}){self.initializer(node)})"

    def initializer(self, node: tree.Expression) -> str:
        if isinstance(node, tree.Compose) and isinstance(node.type, Struct) and self._is_native(node.type):
            items = [*map(self.expression, node.items), *["0"] * (len(node.type.fields) - len(node.items))]
            return f"(({self.type(node.type)})({', '.join(items)}))"
        return super().initializer(node)

    def _is_native(self, kind: tree.Type) -> bool:
        return isinstance(kind, Struct) and kind.vector and bool(self.native_vector(kind))

    def intrinsic(self, node: tree.Intrinsic, arguments: list[str]) -> str:
        name = node.name
        if name == "lane":
            return _LANE
        if name[:-2] in _POSITIONS:
            return f"((uint)get_{_POSITIONS[name[:-2]]}({'xyz'.index(name[-1])}))"
        if name in ("float_bits", "bits_float"):
            self._stores_doubles |= node.type.size == 8
            name = f"as_{self.type(node.type)}"
        name = {"half_to_float": "from_half", "float_to_half": "to_half"}.get(name, name)
        return f"{name}({', '.join(arguments)})"

    def assembly(self, node: tree.Assembly) -> str:
        if not any("C" in constraint for constraint in node.constraints):
            return super().assembly(node)
        operands = {str(index): f"({text})" for index, text in enumerate(self.operands(node.outputs + node.arguments))}
        return re.sub(r"%(\d+)", lambda found: operands.get(found[1], found[0]), node.template) + ";"

    def effect(self, node: tree.Effect, arguments: list[str]) -> str:
        if node.name in ("barrier", "fence"):
            return f"{'mem_' * (node.name == 'fence')}{node.name}(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)"
        assert node.name.startswith("atomic_") and node.result, f"{node.name} should have been lowered"
        operation = node.name.removeprefix("atomic_")
        prefix = "atom" if node.result.type.size == 8 else "atomic"
        return f"{prefix}_{_ATOMICS.get(operation, operation)}({', '.join(arguments)})"

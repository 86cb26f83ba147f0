"""The tree as CUDA C++: for checked mode, for asserts, and for source that NVRTC cannot take as it is written."""

from gpucore.compiler import tree
from gpucore.compiler.printers.c import Printer
from gpucore.compiler.tree import FLOAT32, INT32, INT64, UINT32, UINT64, Function, Pointer, Struct, Variable

_POSITIONS = {"thread": "threadIdx", "block": "blockIdx", "block_size": "blockDim", "grid_size": "gridDim"}
_BY_RESULT = {
    "mul_hi": {INT32: "__mulhi", UINT32: "__umulhi", INT64: "__mul64hi", UINT64: "__umul64hi"},
    "popcount": {UINT32: "(unsigned)__popc", UINT64: "(unsigned long long)__popcll"},
    "clz": {UINT32: "(unsigned)__clz", UINT64: "(unsigned long long)__clzll"},
    "float_bits": {UINT32: "__float_as_uint", UINT64: "(unsigned long long)__double_as_longlong"},
    "bits_float": {FLOAT32: "__uint_as_float", tree.FLOAT64: "__longlong_as_double"},
    "half_to_float": {FLOAT32: "from_half"},
    "float_to_half": {UINT32: "to_half"},
    "lane": {UINT32: "lane"},
}
_EFFECTS = {
    **{f"atomic_{name.lower()}": f"atomic{name}" for name in ("Add", "Min", "Max", "And", "Or", "Xor", "CAS")},
    "atomic_exchange": "atomicExch",
    "fence": "__threadfence",
    "barrier": "__syncthreads",
    "sync_warp": "__syncwarp",
    "shuffle": "__shfl_sync",
    "ballot": "__ballot_sync",
    "active_lanes": "__activemask",
}
_HEADER = r"""
static __device__ float from_half(unsigned short bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}
static __device__ unsigned to_half(float value) {
    unsigned short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}
static __device__ unsigned lane() { return ((threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x) & 31; }
static __device__ void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
extern __shared__ __align__(16) char extern_shared[];"""


class CudaPrinter(Printer):
    scalars = {  # noqa: RUF012
        tree.VOID: "void",
        tree.BOOL: "bool",
        FLOAT32: "float",
        tree.FLOAT64: "double",
        tree.INT8: "signed char",
        tree.INT16: "short",
        INT32: "int",
        INT64: "long long",
        tree.UINT8: "unsigned char",
        tree.UINT16: "unsigned short",
        UINT32: "unsigned",
        UINT64: "unsigned long long",
    }
    long_suffix = "LL"
    helper_prefix = "static __device__ __forceinline__"
    constant_prefix = "__constant__"

    def header(self, module: tree.Module) -> list[str]:
        self._most = 1024 if module.checked else None  # checks take registers, but must not rule out any block
        shared = [each for each in tree.variables("shared", *module.kernels) if each.type.size]
        return [_HEADER, *(f"__shared__ {self.declaration(each)};" for each in shared)]

    def pointer(self, kind: Pointer) -> str:
        volatile = kind.volatile and not isinstance(kind.target, Struct)  # C++ cannot copy a volatile struct
        return f"{self.type(kind.target)}{' const' * kind.const}{' volatile' * volatile}*"

    def aligned(self, alignment: int) -> str:
        return f"__align__({alignment})"

    def native_vector(self, kind: Struct) -> str | None:
        return None  # an aligned struct is loaded as widely

    def variable(self, variable: Variable) -> str:
        if variable.space != "shared" or (variable.type.size and not variable.volatile):
            return self.name(variable)
        address = f"&{self.name(variable)}" if variable.type.size else "extern_shared"
        if isinstance(variable.type, tree.Array):
            return f"(({self.pointer(Pointer(variable.type.element, 'shared', volatile=variable.volatile))}){address})"
        return f"(*({self.pointer(Pointer(variable.type, 'shared', volatile=True))}){address})"

    def expression(self, node: tree.Expression) -> str:
        match node:
            case tree.AddressOf(place=Variable(space="shared", type=tree.Array()) as shared):
                return f"(({self.type(node.type)}){self.variable(shared)})"
            case tree.Binary(type=tree.BOOL, operator="&" | "|" | "^"):  # C++ makes an int of it
                return f"((bool){super().expression(node)})"
        return super().expression(node)

    def kernel(self, function: Function, symbol: str) -> list[str]:
        most = function.max_threads or self._most
        bounds = f"__launch_bounds__({most}) " if most else ""
        head = f'extern "C" __global__ void {bounds}{symbol}({", ".join(self.parameters(function))}) {{'
        return [head, "    await_previous_kernel();"]  # in case it was made with overlap=True

    def compose(self, node: tree.Compose) -> str:
        return f"({self.type(node.type)}{self.initializer(node)})"

    def intrinsic(self, node: tree.Intrinsic, arguments: list[str]) -> str:
        name = node.name
        if name[:-2] in _POSITIONS:
            return f"{_POSITIONS[name[:-2]]}.{name[-1]}"
        name = _BY_RESULT[name][node.type] if name in _BY_RESULT else name + "f" * (node.type is FLOAT32)
        return f"({name}({', '.join(arguments)}))"

    def effect(self, node: tree.Effect, arguments: list[str]) -> str:
        if node.name == "warp_step":
            return "__syncwarp(__activemask())"
        return f"{_EFFECTS[node.name]}({', '.join(arguments)})"

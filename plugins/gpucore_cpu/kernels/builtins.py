"""The intrinsics that have no effect, and those that work across a warp."""

from gpucore_cpu.kernels import maths
from gpucore_cpu.kernels.arithmetic import operate
from gpucore_cpu.kernels.lanes import Lanes
from gpucore_cpu.kernels.values import BITS, Value, constant
from gpucore_cpu.kernels.variants import WARP
from gpucore_cpu.native import Form

_LLVM = {name: name for name in ("fabs", "sqrt", "copysign", "fma", "floor", "ceil", "trunc", "rint", "round")}
_LLVM |= {"fmin": "minnum", "fmax": "maxnum", "popcount": "ctpop"}


class Builtins:
    def __init__(self, lanes: Lanes, form: Form) -> None:
        self.lanes, self.code, self.form = lanes, lanes.code, form
        self.maths: dict[str, maths.Wanted] = {}  # to be linked in, by symbol

    def pure(self, name: str, kind: str, arguments: list[Value], *, signed: bool) -> Value:
        lanes, first = self.lanes, arguments[0]
        match name:
            case "min" | "max":
                less = operate(lanes, "<", *arguments, signed=signed)
                return lanes.select(less, *(arguments if name == "min" else arguments[::-1]))
            case "mul_hi":
                wide = [lanes.resize(each, f"i{2 * BITS[kind]}", signed=signed) for each in arguments]
                return lanes.resize(lanes.shift("lshr", lanes.binary("mul", *wide), BITS[kind]), kind)
            case "float_bits" | "bits_float":
                return lanes.reinterpret(first, kind)
            case "clz":
                return lanes.call(kind, "llvm.ctlz", first, flags=[("i1", 0)])
            case "pow" if arguments[1] == constant(kind, 2):
                return operate(lanes, "*", first, first)
            case "rsqrt":
                return operate(lanes, "/", constant(kind, 1), lanes.call(kind, "llvm.sqrt", first))
        if name in _LLVM:
            return lanes.call(kind, f"llvm.{_LLVM[name]}", *arguments)
        count = 0 if all(each.uniform for each in arguments) else lanes.width
        symbol = f"gpucore.{name}.{lanes.suffix(first.kind, count)}"
        self.maths[symbol] = maths.Wanted(name, tuple(each.kind for each in arguments), kind, count)
        return lanes.call(kind, f"gpucore.{name}", *arguments)

    def shuffle(self, value: Value, source: Value) -> Value:
        """Each lane gets the value of its source. LLVM turns constant sources into a plain permutation."""
        lanes, code = self.lanes, self.code
        source = lanes.binary("and", source, WARP - 1)
        if value.uniform or source.uniform:
            return lanes.lane(value, source.base or 0)
        values, sources = lanes.vector(value), lanes.vector(source)
        if "avx512f" in self.form.features:
            half, halves = "<16 x i32>", (range(16), range(16, WARP))
            low, high = ((half, lanes.shuffle("i32", WARP, values, values, each)) for each in halves)
            picks = ((half, lanes.shuffle("i32", WARP, sources, sources, each)) for each in halves)
            first, second = (code.call(half, "llvm.x86.avx512.vpermi2var.d.512", low, pick, high) for pick in picks)
            return Value("i32", vector=lanes.shuffle("i32", 16, first, second, range(WARP)))
        result, wide = "poison", lanes.type("i32")
        for lane in range(WARP):
            picked = lanes.lane(Value("i32", vector=values), lanes.lane(Value("i32", vector=sources), lane).scalar)
            result = code.emit(wide, f"insertelement {wide} {result}, i32 {picked.scalar}, i32 {lane}")
        return Value("i32", vector=result)

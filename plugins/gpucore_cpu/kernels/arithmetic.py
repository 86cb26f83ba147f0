"""C's operators and casts. Where C leaves a result open, these give CUDA's or at least never trap."""

from gpucore.plugin import tree
from gpucore_cpu.kernels.lanes import Lanes, known
from gpucore_cpu.kernels.ssa import Name
from gpucore_cpu.kernels.values import BITS, FLOATS, TRUE, Value, constant

_NAMES = {"+": "add", "-": "sub", "*": "mul", "/": "div", "&": "and", "|": "or", "^": "xor"}
_RELATIONS = {"==": "eq", "!=": "ne", "<": "lt", "<=": "le", ">": "gt", ">=": "ge"}


def kind_of(type: tree.Type) -> str:
    """LLVM's type for a scalar or a pointer. A private pointer is an offset into its thread's own variables."""
    if isinstance(type, tree.Pointer):
        return "i64" if type.space == "private" else "ptr"
    assert isinstance(type, tree.Scalar)
    if type.kind == "float":
        return "float" if type.size == 4 else "double"
    return "i1" if type.kind == "bool" else f"i{8 * type.size}"


def is_signed(type: tree.Type) -> bool:
    return isinstance(type, tree.Scalar) and type.kind == "int"


def operate(lanes: Lanes, symbol: str, a: Value, b: Value, *, signed: bool = False) -> Value:
    relation = _RELATIONS.get(symbol)
    if a.kind in FLOATS:
        if relation:
            return lanes.apply("i1", f"fcmp {'u' if relation == 'ne' else 'o'}{relation} " + "{T0} {0}, {1}", a, b)
        # As in CUDA, a product may fuse with a sum.
        return lanes.apply(a.kind, f"f{_NAMES[symbol]} contract " + "{R} {0}, {1}", a, b)
    if relation:
        return lanes.compare(relation if relation in ("eq", "ne") else "us"[signed] + relation, a, b)
    if symbol in ("<<", ">>"):
        return lanes.shift("shl" if symbol == "<<" else "ashr" if signed else "lshr", a, b)
    if symbol in ("/", "%"):
        return divide(lanes, a, b, signed=signed)[symbol == "%"]
    return lanes.binary(_NAMES[symbol], a, b)


def divide(lanes: Lanes, a: Value, b: Value, *, signed: bool) -> tuple[Value, Value]:
    """The quotient and the remainder."""
    kind, divisor = a.kind, b.constant or 0
    signed = signed and (a.limit is None or b.limit is None)
    if a.stride == 1:
        lanes.divisors.add(divisor)
    if divisor > 0 and a.constant is not None and a.constant >= 0:
        return constant(kind, a.constant // divisor), constant(kind, a.constant % divisor)
    if divisor > 0 and divisor.bit_count() == 1 and not signed:
        quotient = lanes.shift("lshr", a, divisor.bit_length() - 1)
    elif a.uniform and b.uniform:
        quotient = _plain_quotient(lanes, a, b, signed)
    else:
        exact = _plain_quotient if divisor > 0 and (kind == "i32" or divisor.bit_count() == 1) else _vector_quotient
        quotient = exact(lanes, Value(kind, vector=lanes.vector(a)), b, signed)
        span = a.stride * (lanes.width - 1)
        if a.base is not None and b.uniform and span >= 0 and not 0 < divisor <= span:
            quotient = _shared_quotient(lanes, a, b, lanes.vector(quotient), signed)
    rest = lanes.binary("sub", a, lanes.binary("mul", quotient, b))
    if signed or divisor <= 0:
        return quotient, rest
    quotient = known(quotient, 1, a.limit and a.limit // divisor)
    return quotient, known(rest, min(a.multiple, b.multiple), divisor - 1)


def _plain_quotient(lanes: Lanes, a: Value, b: Value, signed: bool) -> Value:
    template = ("sdiv" if signed else "udiv") + " {R} {0}, {1}"
    if (b.constant or 0) > 0:
        return lanes.apply(a.kind, template, a, b)
    # Zero would trap, and so would -1 under the lowest integer.
    special = lanes.compare("ule", lanes.binary("add", b, 1), 1) if signed else lanes.compare("eq", b, 0)
    quotient = lanes.apply(a.kind, template, a, lanes.select(special, constant(a.kind, 1), b))
    return lanes.select(special, lanes.binary("sub", constant(a.kind, 0), a), quotient)


def _shared_quotient(lanes: Lanes, a: Value, b: Value, vector: str, signed: bool) -> Value:
    """In `i / width`, neighbours mostly lie in one row."""
    first, span = Value(a.kind, a.base), a.stride * (lanes.width - 1)
    quotient = _plain_quotient(lanes, first, b, signed)
    last = lanes.binary("add", lanes.binary("sub", first, lanes.binary("mul", quotient, b)), span)
    positive = lanes.compare("sge", lanes.binary("or", first, b), 0)
    guards = a.guard or 1, lanes.unwrapped(a, signed=True), positive.scalar, lanes.compare("ult", last, b).scalar
    return lanes.guarded(quotient, vector, *guards)


def _vector_quotient(lanes: Lanes, a: Value, b: Value, signed: bool) -> Value:
    """Processors have no vector division of integers, but float64 divides those of 32 bits exactly."""
    if a.kind == "i64":

        def narrow() -> str:
            quotient = _vector_quotient(lanes, lanes.resize(a, "i32"), lanes.resize(b, "i32"), True)
            return lanes.vector(lanes.resize(quotient, "i64"))

        def scalar(x: Name, y: Name) -> Name:
            return _plain_quotient(lanes, Value("i64", x), Value("i64", y), signed).scalar

        def wide() -> str:
            return lanes.vector(lanes.one_by_one(TRUE, "i64", scalar, a, b))

        small = lanes.all(lanes.compare("ult", lanes.binary("or", a, b), 1 << 31))
        return Value("i64", vector=lanes.code.either(small.scalar, lanes.type("i64"), narrow, wide))
    x, y = (convert(lanes, each, "double", from_signed=signed) for each in (a, b))
    if b.uniform:  # half a step from zero, no rounding of the product can cross a whole number
        x = operate(lanes, "+", x, lanes.call("double", "llvm.copysign", constant("double", 0.5), x))
        ratio = operate(lanes, "*", x, operate(lanes, "/", constant("double", 1), y))
    else:
        ratio = operate(lanes, "/", x, y)
    whole = lanes.apply("i32", ("fptosi" if signed else "fptoui") + " {T0} {0} to {R}", ratio)
    return lanes.apply("i32", "freeze {R} {0}", whole)


def convert(lanes: Lanes, value: Value, kind: str, *, from_signed: bool = False, to_signed: bool = False) -> Value:
    if kind == value.kind:
        return value
    if kind == "i1":
        return operate(lanes, "!=", value, constant(value.kind, 0))
    if "ptr" in (kind, value.kind):
        return lanes.reinterpret(value, kind)
    if kind in FLOATS:
        value = lanes.resize(value, "i32") if value.kind == "i1" else value
        widening = "fpext" if kind == "double" else "fptrunc"
        name = widening if value.kind in FLOATS else "sitofp" if from_signed or value.limit is not None else "uitofp"
        return lanes.apply(kind, name + " {T0} {0} to {R}", value)
    if value.kind not in FLOATS:
        return lanes.resize(value, kind, signed=from_signed)
    if BITS[kind] < 32:
        return lanes.resize(convert(lanes, value, "i32", to_signed=to_signed), kind)
    return _saturated(lanes, value, kind, to_signed)


def _saturated(lanes: Lanes, value: Value, kind: str, signed: bool) -> Value:
    """The nearest integer towards zero that the type holds, and 0 for NaN. LLVM's own goes lane by lane."""
    end = 1 << BITS[kind] - signed
    lowest = -end if signed else 0
    result = lanes.apply(kind, ("fptosi" if signed else "fptoui") + " {T0} {0} to {R}", value)
    for relation, bound, outcome in ("oge", end, end - 1), ("ole", lowest, lowest), ("uno", 0, 0):
        beyond = lanes.apply("i1", f"fcmp {relation} " + "{T0} {0}, {1}", value, constant(value.kind, bound))
        result = lanes.apply(kind, "select {T0} {0}, {R} {1}, {R} {2}", beyond, constant(kind, outcome), result)
    return lanes.apply(kind, "freeze {R} {0}", result)  # or LLVM would move a later widening before the selections

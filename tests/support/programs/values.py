"""The types and expressions of random programs, as text.

Each expression carries bounds on its value. Operands are narrowed until nothing can overflow, so that no program has
undefined behaviour. Brackets appear only where C's precedence needs them.
"""

from typing import NamedTuple

FLOAT_BOUND = 2**40  # on every stored float. A store keeps to half of it, which leaves room for what `+=` adds.


class Scalar(NamedTuple):
    name: str
    bits: int
    low: int
    high: int
    floating: bool = False


class Array(NamedTuple):
    element: "Scalar | Array | Struct"
    length: int


class Struct(NamedTuple):
    name: str
    fields: tuple[tuple[str, "Scalar | Array | Struct"], ...]


def _integers(name, bits):
    signed = Scalar("signed char" if name == "char" else name, bits, -(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
    return signed, Scalar(f"unsigned {name}", bits, 0, 2**bits - 1)


BOOL = Scalar("bool", 1, 0, 1)
CHAR, UCHAR = _integers("char", 8)
SHORT, USHORT = _integers("short", 16)
INT, UINT = _integers("int", 32)
LONG, ULONG = _integers("long long", 64)
FLOAT = Scalar("float", 32, -FLOAT_BOUND, FLOAT_BOUND, floating=True)
DOUBLE = Scalar("double", 64, -FLOAT_BOUND, FLOAT_BOUND, floating=True)
WORDS = [INT, UINT, LONG, ULONG]
INTEGERS = [CHAR, UCHAR, SHORT, USHORT, *WORDS]
SCALARS = [BOOL, *INTEGERS, INT, INT, UINT, FLOAT, FLOAT, DOUBLE]

_ELEMENTS = {"char": CHAR, "uchar": UCHAR, "short": SHORT, "int": INT, "uint": UINT, "float": FLOAT}
VECTORS = [
    Struct(f"{name}{count}", tuple((axis, element) for axis in "xyzw"[:count]))
    for name, element in {**_ELEMENTS, "longlong": LONG, "double": DOUBLE}.items()
    for count in (2, 3, 4)
    if element.bits * count < 256  # CUDA 13 deprecates the larger ones
]

_LOOSEST_FIRST = ["?", "||", "&&", "|", "^", "&", "== !=", "< <= > >=", "<< >>", "+ -", "* / %"]
_PRECEDENCE = {symbol: level for level, symbols in enumerate(_LOOSEST_FIRST) for symbol in symbols.split()}
_UNARY, _PRIMARY = len(_LOOSEST_FIRST), len(_LOOSEST_FIRST) + 1
COMPARISONS = ["==", "!=", "<", "<=", ">", ">="]


class Value(NamedTuple):
    text: str
    type: Scalar
    low: int
    high: int
    precedence: int = _PRIMARY

    def __str__(self):
        return self.text

    def within(self, precedence):
        return self.text if self.precedence >= precedence else f"({self.text})"

    @property
    def magnitude(self):
        return max(-self.low, self.high)

    def fits(self, low, high):
        return low <= self.low and self.high <= high


def any_of(type, text):
    return Value(text, type, type.low, type.high)


def number(value):
    return Value(str(value), INT, value, value, _PRIMARY if value >= 0 else _UNARY)


def promoted(type):
    return INT if type.bits < 32 else type


def unsigned(type):
    return ULONG if type.bits == 64 else UINT


def common(first, second):
    """C's usual arithmetic conversions."""
    return max(promoted(first), promoted(second), key=lambda type: (type.floating, type.bits, type.high))


def _converted(value, type):
    if type.floating:  # rounding may go outwards
        return value._replace(
            type=type, low=value.low - (abs(value.low) >> 20), high=value.high + (abs(value.high) >> 20)
        )
    if value.fits(type.low, type.high):
        return value._replace(type=type)
    return value._replace(type=type, low=type.low, high=type.high)


def convertible(value, type):
    """`value`, changed if C would leave its conversion to `type` undefined."""
    if type.floating or type is BOOL or not value.type.floating or value.fits(type.low // 2, type.high // 2):
        return value
    limit = min(type.high // 2, 2**20)
    return Value(f"fmod(fabs({value}), {limit}.0{'f' * (value.type is FLOAT)})", value.type, 0, limit)


def cast(value, type):
    value = convertible(value, type)
    return _converted(value, type)._replace(text=f"({type.name}){value.within(_UNARY)}", precedence=_UNARY)


def unary(symbol, value):
    type = promoted(value.type)
    if symbol == "-" and not type.floating and value.low == type.low < 0:
        return unary(symbol, cast(value, unsigned(type)))
    text = symbol + value.within(_PRIMARY)
    if symbol == "!":
        return Value(text, BOOL, 0, 1, _UNARY)
    less = symbol == "~"
    return _converted(Value(text, type, -value.high - less, -value.low - less, _UNARY), type)


def _bounds(symbol, a, b):
    """Of `a symbol b` in unlimited integers, or None if it may be any value of its type."""
    match symbol:
        case "+":
            return a.low + b.low, a.high + b.high
        case "-":
            return a.low - b.high, a.high - b.low
        case "*":
            corners = [x * y for x in (a.low, a.high) for y in (b.low, b.high)]
            return min(corners), max(corners)
        case "/" if b.low > 0:
            return min(a.low, 0), max(a.high, 0)
        case "%":
            return (1 - b.magnitude if a.low < 0 else 0), b.magnitude - 1
        case "&" if max(a.low, b.low) >= 0:
            return 0, min(each.high for each in (a, b) if each.low >= 0)
        case "|" | "^" if min(a.low, b.low) >= 0:
            return 0, 2 ** max(a.high, b.high).bit_length() - 1
        case "<<":
            return a.low, a.high << b.high
        case ">>":
            return min(a.low >> b.low, 0), max(a.high >> b.low, 0)
    return None


def binary(symbol, a, b):
    """The caller sees to it that a divisor, or the count of a shift, is allowed."""
    level = _PRECEDENCE[symbol]
    text = f"{a.within(level)} {symbol} {b.within(level + 1)}"
    if symbol in (*COMPARISONS, "&&", "||"):
        return Value(text, BOOL, 0, 1, level)
    shift = symbol in ("<<", ">>")
    type = promoted(a.type) if shift else common(a.type, b.type)
    bounds = _bounds(symbol, _converted(a, type), b if shift else _converted(b, type)) or (type.low, type.high)
    result = Value(text, type, *bounds, level)
    if type.floating or type.low == 0:
        return _converted(result, type)
    if symbol == "<<" and not result.fits(0, type.high):
        return binary(symbol, cast(a, unsigned(type)), b)
    if result.fits(type.low, type.high):
        return result
    if a.magnitude >= b.magnitude:
        return binary(symbol, _smaller(a), b)
    return binary(symbol, a, _smaller(b))


def _smaller(value):
    return binary(">>", value, number(max(1, value.magnitude.bit_length() // 2 - 1)))


def choice(condition, a, b):
    type = a.type if a.type is b.type else common(a.type, b.type)
    a, b = _converted(a, type), _converted(b, type)
    return Value(f"{condition.within(1)} ? {a} : {b}", type, min(a.low, b.low), max(a.high, b.high), 0)


def below(value, count):
    """An integer from 0 to `count - 1`."""
    if value.fits(0, count - 1):
        return value
    if count & (count - 1) == 0:
        return binary("&", value, number(count - 1))
    return binary("%", value if value.low >= 0 else cast(value, UINT), number(count))

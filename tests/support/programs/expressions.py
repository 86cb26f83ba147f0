"""Random expressions without side effects, whose results are the same to the bit on every device.

Compilers may fuse a multiplication with an addition, so every product of floats is exact. OpenCL need not round a
float's division or square root correctly, so those are done in double.
"""

from enum import IntEnum
from typing import NamedTuple

from support.programs import values as v
from support.programs.values import BOOL, DOUBLE, FLOAT, INT, LONG, UINT, ULONG, Array, Scalar, Struct, Value


class Level(IntEnum):
    """The threads that are sure to agree on a value, or to run a statement together."""

    THREAD = 0
    WARP = 1
    BLOCK = 2


class Variable(NamedTuple):
    text: str
    type: Scalar | Array | Struct
    space: str = "private"
    writable: bool = True
    level: Level = Level.THREAD
    bounds: tuple[int, int] | None = None


class Helper(NamedTuple):
    name: str
    result: Scalar | Struct
    parameters: list[tuple[Scalar | Struct, str]]  # each with "", "&" or "*"
    level: Level

    @property
    def pure(self):
        return self.level is Level.THREAD and not any(passing for _, passing in self.parameters)


# The result's type and the parameters' types.
_INTRINSICS = {
    "__popc": (INT, UINT),
    "__popcll": (INT, ULONG),
    "__clz": (INT, INT),
    "__clzll": (INT, LONG),
    "__ffs": (INT, INT),
    "__ffsll": (INT, LONG),
    "__brev": (UINT, UINT),
    "__mulhi": (INT, INT, INT),
    "__umulhi": (UINT, UINT, UINT),
    "__mul64hi": (LONG, LONG, LONG),
    "__umul64hi": (ULONG, ULONG, ULONG),
    "__umul24": (UINT, UINT, UINT),
    "__funnelshift_l": (UINT, UINT, UINT, UINT),
    "__funnelshift_r": (UINT, UINT, UINT, UINT),
}
_SUFFIXES = {INT: "", UINT: "u", LONG: "LL", ULONG: "ULL"}


def parts(type):
    """The text that selects each part of an array or struct, with the part's type."""
    if isinstance(type, Array):
        return [(f"[{index}]", type.element) for index in range(type.length)]
    return [(f".{name}", field) for name, field in type.fields]


def holds(type, wanted):
    return wanted(type) or (not isinstance(type, Scalar) and any(holds(part, wanted) for _, part in parts(type)))


def is_scalar(type):
    return isinstance(type, Scalar)


class Expressions:
    """Makes expressions over `variables`, on which all threads of `level` agree."""

    def __init__(self, random, variables, helpers, level=Level.THREAD):
        self.random, self.level = random, level
        self.variables = [variable for variable in variables if variable.level >= level]
        self.helpers = [helper for helper in helpers if helper.pure and level is Level.THREAD]

    def place(self, wanted=is_scalar, *, depth=1, writable=False, space=None):
        """A variable, or part of one, of a type that is `wanted`; or None."""
        found = [each for each in self.variables if holds(each.type, wanted)]
        found = [each for each in found if each.writable >= writable and space in (None, each.space)]
        if not found:
            return None
        place = self.random.choice(found[-4:] if self.random.random() < 0.3 else found)
        while not wanted(place.type):
            selector, type = self.random.choice([part for part in parts(place.type) if holds(part[1], wanted)])
            if isinstance(place.type, Array) and depth > 0 and self.random.random() < 0.7:
                index = self.random.choice([self, self, Expressions(self.random, self.variables, [], Level.BLOCK)])
                selector = f"[{v.below(index.integer(depth - 1), place.type.length)}]"
            place = place._replace(text=place.text + selector, type=type)
        return place

    def _read(self, wanted, depth):
        place = self.place(lambda type: is_scalar(type) and wanted(type), depth=depth)
        return place and Value(place.text, place.type, *(place.bounds or (place.type.low, place.type.high)))

    def scalar(self, depth=2):
        return self.floating(depth) if self.random.random() < 0.25 else self.integer(depth)

    def of(self, type, depth=2):
        """What may be stored in a scalar of `type`."""
        if not type.floating:
            return v.convertible(self.floating(depth) if self.random.random() < 0.12 else self.integer(depth), type)
        value = self.floating(depth) if self.random.random() < 0.8 else self.integer(depth)
        if value.magnitude <= v.FLOAT_BOUND // 2:
            return value
        if not value.type.floating:
            return v.cast(value, INT)
        suffix = "f" * (value.type is FLOAT)
        text = self.random.choice(["fmod({0}, 1021.0{1})", "fmin(fmax({0}, -1e9{1}), 1e9{1})"]).format(value, suffix)
        return Value(text, value.type, -(2**30), 2**30)

    def initializer(self, type, depth=1):
        """Parts that it leaves out are zero."""
        if is_scalar(type):
            return v.cast(self.of(type, depth), type).text
        given = parts(type)
        if self.random.random() < 0.3:
            given = given[: self.random.randint(1, len(given))]
        return "{" + ", ".join(self.initializer(part, min(depth, len(given) < 4)) for _, part in given) + "}"

    def argument(self, type, depth=1):
        if is_scalar(type):
            return self.of(type, depth).text
        if self.random.random() < 0.7 and (place := self.place(type.__eq__, depth=depth)):
            return place.text
        if type in v.VECTORS:
            return f"make_{type.name}({', '.join(self.argument(part, 0) for _, part in parts(type))})"
        return type.name + self.initializer(type, 0)

    def literal(self):
        if self.random.random() < 0.6:
            return v.number(self.random.randint(-3, 12))
        type = self.random.choice(v.WORDS)
        edge = min(2 ** self.random.randrange(type.bits) - self.random.randint(0, 1), type.high)
        value = self.random.choice([type.high, edge, self.random.randint(0, type.high)])
        return Value(self.random.choice([str, hex])(value) + _SUFFIXES[type], type, value, value)

    def condition(self, depth=2):
        draw = self.random.random()
        if depth > 0 and draw < 0.25:
            return v.binary(self.random.choice(["&&", "||"]), self.condition(depth - 1), self.condition(depth - 1))
        if depth > 0 and draw < 0.32:
            return v.unary("!", self.condition(depth - 1))
        if draw < 0.55:
            return v.binary("&", self.integer(depth - 1), v.number(self.random.choice([1, 2, 3, 4, 8])))
        symbol = self.random.choice(v.COMPARISONS)
        if draw < 0.75:
            return v.binary(symbol, v.below(self.integer(depth - 1), self.random.randint(3, 9)), v.number(2))
        left = self.scalar(depth - 1)
        if depth > 0 and left.type.floating and self.random.random() < 0.4:
            left = v.choice(self.condition(0), v.any_of(FLOAT, "NAN"), left)
        return v.binary(symbol, left, self.scalar(depth - 1))

    def divisor(self, depth):
        """Neither 0 nor -1."""
        small = v.below(self.integer(depth), self.random.choice([4, 13, 1024]))
        constant = v.number(self.random.choice([1, 2, 3, 7, 8, 10, 32, 1000, -2, -5]))
        return self.random.choice([constant, v.binary("+", small, v.number(1)), self._negative(small)])

    @staticmethod
    def _negative(small):
        return v.binary("-", v.number(-2), v.cast(small, INT))

    def integer(self, depth=2):
        if depth <= 0 or self.random.random() < 0.2:
            variable = self.random.random() < 0.8 and self._read(lambda type: not type.floating, depth)
            return variable or self.literal()
        makers = {
            self._arithmetic: 10,
            self._shift: 2,
            self._division: 2,
            self._conversion: 3,
            self._unary: 1,
            self._integer_choice: 2,
            self._intrinsic: 2,
            self._call: 2,
            self.condition: 1,
            self._random_bits: 0.15,
        }
        return self.random.choices([*makers], [*makers.values()])[0](depth - 1)

    def _arithmetic(self, depth):
        return v.binary(self.random.choice("++--**&|^^"), self.integer(depth), self.integer(depth))

    def _shift(self, depth):
        value = self.integer(depth)
        count = v.below(self.integer(depth), self.random.choice([8, v.promoted(value.type).bits]))
        return v.binary(self.random.choice(["<<", ">>"]), value, count)

    def _division(self, depth):
        symbol, value = self.random.choice("/%"), self.integer(depth)
        if self.random.random() < 0.6:
            return v.binary(symbol, value, self.divisor(depth))
        divisor = self._read(lambda type: not type.floating, 0) or v.number(3)  # threads that skip it must not trap
        quotient = v.binary(symbol, value, divisor._replace(low=1, high=max(divisor.magnitude, 1)))
        return v.choice(v.binary(">", divisor, v.number(0)), quotient, self.integer(0))

    def _conversion(self, depth):
        return v.cast(self.scalar(depth), self.random.choice([BOOL, *v.INTEGERS]))

    def _unary(self, depth):
        return v.unary(self.random.choice("-~!"), self.integer(depth))

    def _integer_choice(self, depth):
        return v.choice(self.condition(depth), self.integer(depth), self.integer(depth))

    def _intrinsic(self, depth):
        draw = self.random.random()
        if draw < 0.4:
            type = self.random.choice(v.WORDS)
            name = self.random.choice(["min", "max", "larger"])
            return v.any_of(type, f"{name}({v.cast(self.integer(depth), type)}, {v.cast(self.integer(depth), type)})")
        if draw < 0.5:
            return Value(f"sizeof({self.scalar(depth)})", ULONG, 1, 8)
        if draw < 0.6:
            return v.any_of(ULONG, f"rotated<{self.random.randint(1, 63)}>({self.integer(depth)})")
        name, (result, *parameters) = self.random.choice([*_INTRINSICS.items()])
        return v.any_of(result, f"{name}({', '.join(self.integer(depth).text for _ in parameters)})")

    def _call(self, depth):
        helpers = [helper for helper in self.helpers if helper.result in v.INTEGERS]
        if not helpers:
            return self._arithmetic(depth)
        helper = self.random.choice(helpers)
        arguments = ", ".join(self.argument(type, min(depth, 1)) for type, _ in helper.parameters)
        return v.any_of(helper.result, f"{helper.name}({arguments})")

    def _random_bits(self, depth):
        arguments = ", ".join(self.integer(depth).text for _ in range(self.random.randint(2, 3)))
        return v.any_of(UINT, f"random_bits({arguments}).{self.random.choice('xyzw')}")

    def floating(self, depth=2):
        type = self.random.choice([FLOAT, FLOAT, DOUBLE])
        suffix = "f" * (type is FLOAT)
        if depth <= 0 or self.random.random() < 0.2:
            variable = self.random.random() < 0.8 and self._read(lambda type: type.floating, depth)
            return variable or Value(
                f"{self.random.uniform(0, 100):.{self.random.randint(1, 9)}f}{suffix}", type, 0, 100
            )
        x, whole = self.floating(depth - 1), self.integer(depth - 1)
        bound = x.magnitude + 1
        match self.random.randrange(13):
            case 0 | 1 | 2:
                return v.binary(self.random.choice("+-"), x, self.scalar(depth - 1))
            case 3:
                eighths = v.binary("*", v.cast(whole, v.SHORT), Value(f"0.125{suffix}", type, 0, 1))
                return v.binary("*", eighths, v.cast(self.integer(depth - 1), v.CHAR))
            case 4:
                return v.cast(self.random.choice([x, whole]), type)
            case 5:
                return v.unary("-", x)
            case 6:
                return v.choice(self.condition(depth - 1), x, self.scalar(depth - 1))
            case 7:
                name = self.random.choice(["floor", "ceil", "trunc", "rint", "round", "fabs"])
                return Value(f"{name}({x})", x.type, -bound, bound)
            case 8:
                other = v.cast(self.floating(depth - 1), x.type)
                bound = max(bound, other.magnitude)
                return Value(f"{self.random.choice(['fmin', 'fmax', 'larger'])}({x}, {other})", x.type, -bound, bound)
            case 9:
                factor, addend = v.cast(v.cast(whole, v.CHAR), x.type), v.cast(self.floating(depth - 1), x.type)
                bound = 129 * bound + 2 * addend.magnitude
                return Value(f"fma({x}, {factor}, {addend})", x.type, -bound, bound)
            case 10:
                odd = v.binary("|", v.below(whole, 64), v.number(3))  # a power of two would become a product
                return Value(f"sqrt(fabs({v.binary('/', v.cast(x, DOUBLE), odd)}))", DOUBLE, 0, bound)
            case 11:
                narrow = self.random.choice(["half", "bf16"])
                return Value(f"{narrow}_to_float(float_to_{narrow}(fmodf({x}, 60000.0f)))", FLOAT, -65536, 65536)
            case _ if self.random.random() < 0.2:
                return Value(f"random_uniform({whole}, {self.integer(0)})", FLOAT, 0, 1)
        return v.binary("*", x, v.number(self.random.choice([2, -4])))

"""The values of inline functions. Computing with them emits LLVM IR."""

import contextvars
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np
from llvmlite import ir
from numpy.typing import DTypeLike

Operand: TypeAlias = "Tile | float | np.floating[Any]"

emitting: contextvars.ContextVar[Any] = contextvars.ContextVar("emitting")  # the builder that takes the instructions
builder = emitting.get


def llvm_type(dtype: DTypeLike, lanes: int = 1) -> Any:
    """A vector type, or the scalar type for one lane."""
    dtype = np.dtype(dtype)
    if dtype.kind == "f":
        element = {2: ir.HalfType, 4: ir.FloatType, 8: ir.DoubleType}[dtype.itemsize]()
    else:
        element = ir.IntType(1 if dtype.kind == "b" else 8 * dtype.itemsize)
    return element if lanes == 1 else ir.VectorType(element, lanes)


def call(name: str, result: Any, *args: Any) -> Any:
    """Call an LLVM intrinsic."""
    module = builder().module
    known = module.globals.get(name) or ir.Function(module, ir.FunctionType(result, [arg.type for arg in args]), name)
    return builder().call(known, args)


def shuffle(first: Any, second: Any, lanes: Sequence[int]) -> Any:
    return builder().shuffle_vector(first, second, llvm_type(np.int32, len(lanes))(list(lanes)))


def _operator(signed: str, unsigned: str = "", floating: str = "") -> tuple[Callable[["Tile", Any], "Tile"], ...]:
    """A binary operator and its mirror image, from the names of its instructions."""

    def forward(left: Operand, right: Operand) -> "Tile":
        first, second = broadcast(left, right)
        instruction = {"f": floating, "i": signed}.get(first.dtype.kind, unsigned or signed)
        return first.map(getattr(builder(), instruction), second)

    return forward, lambda right, left: forward(left, right)


def _comparison(symbol: str) -> Callable[["Tile", Any], "Tile"]:
    def compare(left: Operand, right: Operand) -> "Tile":
        first, second = broadcast(left, right)
        name = {"f": "fcmp_unordered" if symbol == "!=" else "fcmp_ordered", "i": "icmp_signed"}
        instruction = getattr(builder(), name.get(first.dtype.kind, "icmp_unsigned"))
        return first.map(lambda a, b: instruction(symbol, a, b), second, dtype=np.bool_)

    return compare


@attrs.frozen(eq=False)
class Tile:
    """Rows of lanes. One row is a vector, one lane is a column, and one of each is a scalar.

    Rows and columns broadcast as in NumPy. Mixed types take the type of the widest operand, and never grow.
    `tile[i]` is a row, for a constant `i`. Lanes should be a power of two; more than a register holds is fine.
    """

    dtype: np.dtype[Any]
    rows: tuple[Any, ...]

    @property
    def lanes(self) -> int:
        return int(getattr(self.rows[0].type, "count", 1))

    @property
    def value(self) -> Any:
        """The only row."""
        (row,) = self.rows
        return row

    def map(self, function: Callable[..., Any], *others: "Tile", dtype: DTypeLike | None = None) -> "Tile":
        """Emit `function` for each row, once for rows that are only broadcast."""
        done: dict[tuple[int, ...], Any] = {}
        rows = []
        for args in zip(self.rows, *(other.rows for other in others), strict=True):
            key = tuple(map(id, args))
            if key not in done:
                done[key] = function(*args)
            rows.append(done[key])
        return Tile(np.dtype(dtype or self.dtype), tuple(rows))

    def astype(self, dtype: DTypeLike) -> "Tile":
        source, target = self.dtype, np.dtype(dtype)
        bits, new_bits = (1 if kind == np.bool_ else 8 * kind.itemsize for kind in (source, target))
        if source.kind == "f" and target.kind == "f":
            name = "fpext" if new_bits > bits else "fptrunc"
        elif source.kind == "f":
            name = "fptosi" if target.kind == "i" else "fptoui"
        elif target.kind == "f":
            name = "sitofp" if source.kind == "i" else "uitofp"
        else:
            name = "trunc" if new_bits <= bits else "sext" if source.kind == "i" else "zext"
        return self.map(lambda row: getattr(builder(), name)(row, llvm_type(target, self.lanes)), dtype=target)

    def view(self, dtype: DTypeLike) -> "Tile":
        lanes = self.lanes * self.dtype.itemsize // np.dtype(dtype).itemsize
        return self.map(lambda row: builder().bitcast(row, llvm_type(dtype, lanes)), dtype=dtype)

    def expand(self, lanes: int, rows: int) -> "Tile":
        """This tile, broadcast to a shape."""
        if self.lanes not in (1, lanes) or len(self.rows) not in (1, rows):
            raise ValueError(f"{len(self.rows)} rows of {self.lanes} lanes do not broadcast to {rows} of {lanes}")

        def splat(scalar: Any) -> Any:
            vector = builder().insert_element(llvm_type(self.dtype, lanes)(None), scalar, ir.IntType(32)(0))
            return shuffle(vector, vector, [0] * lanes)

        wide = self if self.lanes == lanes else self.map(splat)
        return Tile(self.dtype, wide.rows * (rows // len(self.rows)))

    def __getitem__(self, row: int) -> "Tile":
        return Tile(self.dtype, (self.rows[row],))

    def __neg__(self) -> "Tile":
        return self.map(builder().fneg if self.dtype.kind == "f" else builder().neg)

    __add__, __radd__ = _operator("add", floating="fadd")
    __sub__, __rsub__ = _operator("sub", floating="fsub")
    __mul__, __rmul__ = _operator("mul", floating="fmul")
    __truediv__, __rtruediv__ = _operator("", floating="fdiv")
    __floordiv__, __rfloordiv__ = _operator("sdiv", "udiv")  # these two round towards zero
    __mod__, __rmod__ = _operator("srem", "urem")
    __and__, __rand__ = _operator("and_")
    __or__, __ror__ = _operator("or_")
    __xor__, __rxor__ = _operator("xor")
    __lshift__, __rlshift__ = _operator("shl")
    __rshift__, __rrshift__ = _operator("ashr", "lshr")
    __lt__, __le__, __gt__, __ge__ = _comparison("<"), _comparison("<="), _comparison(">"), _comparison(">=")
    __eq__, __ne__ = _comparison("=="), _comparison("!=")  # type: ignore[assignment]

    def __bool__(self) -> bool:
        raise TypeError("an inline function cannot branch on a value that is known only at run time")


def tile_of(operand: Operand, dtype: DTypeLike) -> Tile:
    if isinstance(operand, Tile):
        return operand.astype(dtype)
    constant = np.array(operand, dtype)
    return Tile(constant.dtype, (llvm_type(dtype)(constant.item()),))


def broadcast(*operands: Operand) -> list[Tile]:
    """The operands in one shape and type."""
    tiles = [operand for operand in operands if isinstance(operand, Tile)]
    if not tiles:
        return [tile_of(operand, np.result_type(*operands)) for operand in operands]
    widest = max(tiles, key=lambda tile: (tile.lanes, len(tile.rows) > 1, tile.dtype.kind == "f", tile.dtype.itemsize))
    rows = max(len(tile.rows) for tile in tiles)
    return [tile_of(operand, widest.dtype).expand(widest.lanes, rows) for operand in operands]


@attrs.frozen(eq=False)
class Pointer:
    """Where an array starts. `p[i]` is an element and `p + i` points to it. Nothing checks bounds."""

    dtype: np.dtype[Any]
    value: Any

    def __add__(self, offset: "Tile | int") -> "Pointer":
        return Pointer(self.dtype, builder().gep(self.value, [tile_of(offset, np.int64).value]))

    def __getitem__(self, index: "Tile | int") -> Any:
        return Tile(self.dtype, (builder().load((self + index).value, align=1),))

    def __setitem__(self, index: "Tile | int", value: Any) -> None:
        builder().store(tile_of(value, self.dtype).value, (self + index).value, align=1)

    def to(self, llvm: Any) -> Any:
        """This address as a pointer to another LLVM type."""
        return builder().bitcast(self.value, llvm.as_pointer())


class Seat:
    """Given to a task as an argument, the class itself arrives as the seat of the thread that runs it."""

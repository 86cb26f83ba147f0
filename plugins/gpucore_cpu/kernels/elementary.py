"""The maths library on vectors, within the errors that CUDA documents.

Each function reduces its argument to a short range and sums a series there, to so many `bits`.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable
from fractions import Fraction
from typing import Any

import numpy as np
from llvmlite import ir

from gpucore_cpu.native import Tile, simd
from gpucore_cpu.native.simd import absolute, fma, lanewise, polynomial, where
from gpucore_cpu.native.tiles import Operand, builder, call, llvm_type

_HALF_PI = Fraction("1.5707963267948966192313216916397514420985846996875529104874722961539")
_LN2 = Fraction("0.69314718055994530941723212145817656807550013436025525412068")
_INFINITY = math.inf


def by_libm(name: str, *operands: Tile) -> Tile:
    """The C library's function, lane by lane."""
    code, first = builder(), operands[0]
    if first.lanes == 1:
        return Tile(first.dtype, (call(name, first.value.type, *(each.value for each in operands)),))
    before, loop, after = code.block, code.append_basic_block(), code.append_basic_block()
    code.branch(loop)
    code.position_at_end(loop)
    lane, results = code.phi(ir.IntType(32)), code.phi(first.value.type)
    scalar = call(name, llvm_type(first.dtype), *(code.extract_element(each.value, lane) for each in operands))
    following, more = code.add(lane, lane.type(1)), code.insert_element(results, scalar, lane)
    for phi, initial, later in (lane, lane.type(0), following), (results, first.value, more):
        phi.add_incoming(initial, before)
        phi.add_incoming(later, loop)
    code.cbranch(code.icmp_unsigned("<", following, lane.type(first.lanes)), loop, after)
    code.position_at_end(after)
    return Tile(first.dtype, (more,))


def _except(hard: Tile, result: Tile, name: str, *operands: Tile) -> Tile:
    """`result`, but from the C library in the lanes that are too hard."""
    code, before = builder(), builder().block
    with code.if_then((hard if hard.lanes == 1 else simd.bitmask(hard) != 0).value, likely=False):
        exact = by_libm(name, *(each.astype(np.float64) for each in operands))
        mended, inside = where(hard, exact.astype(result.dtype), result), code.block
    phi = code.phi(result.value.type)
    phi.add_incoming(result.value, before)
    phi.add_incoming(mended.value, inside)
    return Tile(result.dtype, (phi,))


def _series(x: Tile, coefficients: Iterable[float], largest: float, bits: int) -> Tile:
    """A power series, as far as its terms matter for `x` up to `largest`."""
    terms = itertools.takewhile(lambda term: abs(term[1]) * largest ** term[0] > 2.0**-bits, enumerate(coefficients))
    return polynomial(x, [coefficient for _, coefficient in terms][::-1])


def _fitted(x: Tile, function: Callable[[float], float], low: float, high: float, degree: int) -> Tile:
    """The polynomial that meets a function at Chebyshev's points, which is close to the best."""
    middle = float(np.float32((low + high) / 2))
    fit = np.polynomial.Chebyshev.interpolate(
        np.vectorize(lambda t: function(t + middle)), degree, [low - middle, high - middle]
    )
    return polynomial(x - middle, fit.convert(kind=np.polynomial.Polynomial).coef[::-1].tolist())


def _pieces(number: Fraction, dtype: np.dtype[Any], count: int, spare_bits: int = 0) -> list[float]:
    """Floats that add up to a number. With spare bits, the first can be multiplied by a whole number exactly."""
    scale = 2 ** (np.finfo(dtype).nmant - spare_bits)
    pieces = [round(number * scale) / scale]
    while len(pieces) < count:
        pieces.append(float(dtype.type(number - sum(map(Fraction, pieces)))))
    return pieces


def _integer(x: Tile) -> np.dtype[Any]:
    return np.dtype(f"i{x.dtype.itemsize}")


def _nearest(x: Tile, factor: float) -> tuple[Tile, Tile]:
    """The whole number nearest a product, as a float and as an integer."""
    rounder = x.dtype.type(1.5 * 2 ** np.finfo(x.dtype).nmant)  # adding it leaves no bits for a fraction
    shifted = fma(x, factor, rounder)
    return shifted - rounder, shifted.view(_integer(x)) - int(rounder.view(_integer(x)))


def _power_of_two(exponent: Tile, dtype: np.dtype[Any]) -> Tile:
    info = np.finfo(dtype)
    return ((exponent + (info.maxexp - 1)) << info.nmant).view(dtype)


def _scaled(x: Tile, exponent: Tile) -> Tile:
    """In two steps, so as to reach subnormal numbers and infinity."""
    half = exponent >> 1
    scaled: Tile = x * _power_of_two(half, x.dtype) * _power_of_two(exponent - half, x.dtype)
    return scaled


def _limited(x: Tile, factor: float) -> Tile:
    """Within the range where `2 ** (x / factor)` is neither zero nor infinite, or just beyond. NaN stays."""
    info = np.finfo(x.dtype)
    limited: Tile = simd.minimum((info.maxexp + 1) * factor, simd.maximum((info.minexp - info.nmant - 2) * factor, x))
    return limited


def _copysign(magnitude: Operand, sign: Tile) -> Tile:
    return lanewise("copysign", magnitude, sign)


# Powers and logarithms.


def _small_expm1(x: Tile, bits: int) -> Tile:
    return fma(x * x, _series(x, (1 / math.factorial(n) for n in itertools.count(2)), 0.35, bits - 2), x)


def _reduced_exp(x: Tile, bits: int) -> tuple[Tile, Tile]:
    """`p` and `n` such that e**x is `(1 + p) * 2**n`."""
    x = _limited(x, math.log(2))
    count, exponent = _nearest(x, 1 / math.log(2))
    high, low = _pieces(_LN2, x.dtype, 2, spare_bits=np.finfo(x.dtype).nexp)
    return _small_expm1(fma(count, -low, fma(count, -high, x)), bits), exponent


def exp(x: Tile, bits: int) -> Tile:
    excess, exponent = _reduced_exp(x, bits)
    return _scaled(excess + 1, exponent)


def exp2(x: Tile, bits: int) -> Tile:
    x = _limited(x, 1)
    count, exponent = _nearest(x, 1)
    rest, terms = x - count, (float(_LN2**n / math.factorial(n)) for n in itertools.count())
    return _scaled(_series(rest, terms, 0.5, bits + 1), exponent)


def expm1(x: Tile, bits: int) -> Tile:
    excess, exponent = _reduced_exp(simd.minimum(100, simd.maximum(-100, x)), bits)
    scale = _power_of_two(exponent, x.dtype)
    return _copysign(fma(scale, excess, scale - 1), x)


def _reduced_log(x: Tile) -> tuple[Tile, Tile]:
    """`f` and `n` such that x is `(1 + f) * 2**n`, with `1 + f` between the roots of 1/2 and 2."""
    info, integer = np.finfo(x.dtype), _integer(x)
    tiny = x < float(info.smallest_normal)
    word = where(tiny, x * 2.0**info.nmant, x).view(integer)
    exponent = (word - int(x.dtype.type(math.sqrt(0.5)).view(integer))) >> info.nmant
    count = exponent.astype(np.int32).astype(x.dtype)
    return (word - (exponent << info.nmant)).view(x.dtype) - 1, where(tiny, count - info.nmant, count)


def _log_tail(ratio: Tile, bits: int) -> Tile:
    """What `log((1 + ratio) / (1 - ratio)) / ratio` has beyond 2."""
    square = ratio * ratio
    tail: Tile = square * _series(square, (2 / n for n in itertools.count(3, 2)), 0.0295, bits - 5)
    return tail


def _log_edges(x: Tile, result: Tile) -> Tile:
    return where(x > 0, where(x < _INFINITY, result, x), where(x == 0, simd.full(-_INFINITY, x.dtype, 1), math.nan))


def log(x: Tile, bits: int) -> Tile:
    excess, count = _reduced_log(x)
    ratio, half_square = excess / (excess + 2), excess * excess * 0.5
    high, low = _pieces(_LN2, x.dtype, 2, spare_bits=np.finfo(x.dtype).nexp)
    small = fma(ratio, half_square + _log_tail(ratio, bits), count * low) - half_square
    return _log_edges(x, fma(count, high, excess + small))


def log1p(x: Tile, bits: int) -> Tile:
    whole = x + 1
    lost = where((whole > 0) & (whole < _INFINITY), (x - (whole - 1)) / whole, 0)
    return _copysign(log(whole, bits) + lost, x)


def _signed_power(x: Tile, y: Tile, magnitude: Tile) -> Tile:
    """C's pow, from `abs(x) ** y` as logarithms give it."""
    whole, half = lanewise("trunc", y) == y, y * 0.5
    result = where(whole & (lanewise("trunc", half) != half), _copysign(magnitude, x), magnitude)
    result = where((x < 0) & (x > -_INFINITY), where(whole, result, math.nan), result)
    return where((y == 0) | (x == 1) | ((x == -1) & (absolute(y) == _INFINITY)), 1, result)


def short_pow(x: Tile, y: Tile, bits: int) -> Tile:
    return _signed_power(x, y, exp(y * log(absolute(x), bits + 7), bits))


def long_pow(x: Tile, y: Tile, bits: int) -> Tile:
    """Takes the logarithm in two floats, which is enough for results from 1e-17 to 1e17."""
    excess, count = _reduced_log(absolute(x))
    divisor = excess + 2
    ratio = excess / divisor
    ratio_error = (fma(ratio, -divisor, excess) - ratio * (excess - (divisor - 2))) / divisor
    high, low = _pieces(_LN2, x.dtype, 2, spare_bits=np.finfo(x.dtype).nexp)
    rough = fma(ratio, 2, count * high)
    rest = fma(ratio, 2, count * high - rough) + fma(
        count, low, fma(ratio, _log_tail(ratio, bits + 6), ratio_error * 2 * fma(ratio, ratio, 1))
    )
    logarithm = rough + rest
    product = y * logarithm
    error = fma(y, rest - (logarithm - rough), fma(y, logarithm, -product))
    growth, exponent = _reduced_exp(product, bits)
    result = _signed_power(x, y, _scaled(fma(growth + 1, error, growth) + 1, exponent))
    easy = (absolute(product) < 40) & (x != 0) & (absolute(x) < _INFINITY)
    return _except(easy ^ True, result, "pow", x, y)


def cbrt(x: Tile, bits: int) -> Tile:
    return _copysign(exp(log(absolute(x), bits + 7) * (1 / 3), bits), x)


def hypot(x: Tile, y: Tile, bits: int) -> Tile:
    return where((absolute(x) == _INFINITY) | (absolute(y) == _INFINITY), _INFINITY, simd.sqrt(x * x + y * y))


def fmod(x: Tile, y: Tile, bits: int) -> Tile:
    quotient = lanewise("trunc", x / y)
    easy = (absolute(quotient) < 2**24) & (absolute(y) < _INFINITY)
    return _except(easy ^ True, _copysign(x - quotient * y, x), "fmod", x, y)


# Angles.


def _quadrant(x: Tile, bits: int) -> tuple[Tile, Tile, Tile]:
    """The sine and cosine of what whole quarter turns leave of an angle, and their number."""
    count, quarters = _nearest(x, 2 / math.pi)
    rest = functools.reduce(lambda rest, piece: fma(count, -piece, rest), _pieces(_HALF_PI, x.dtype, 3), x)
    square = rest * rest
    odd, even = (((-1) ** (n // 2) / math.factorial(n) for n in itertools.count(first, 2)) for first in (3, 2))
    sine = fma(rest * square, _series(square, odd, 0.62, bits), rest)
    return sine, fma(square, _series(square, even, 0.62, bits), 1), quarters


def _turned(name: str, x: Tile, result: Tile) -> Tile:
    """Three floats hold too little of pi for large angles."""
    return _except(absolute(x) > 2.0 ** (16 if x.dtype.itemsize == 4 else 30), result, name, x)


def _sine(x: Tile, bits: int, ahead: int) -> Tile:
    sine, cosine, quarters = _quadrant(x, bits)
    quarters = quarters + ahead
    result = where(quarters & 1 == 0, sine, cosine)
    return where(quarters & 2 == 0, result, -result)


def sin(x: Tile, bits: int) -> Tile:
    return _turned("sin", x, where(x == 0, x, _sine(x, bits, 0)))


def cos(x: Tile, bits: int) -> Tile:
    return _turned("cos", x, _sine(x, bits, 1))


def tan(x: Tile, bits: int) -> Tile:
    sine, cosine, quarters = _quadrant(x, bits)
    even = quarters & 1 == 0
    return _turned("tan", x, where(x == 0, x, where(even, sine, -cosine) / where(even, cosine, sine)))


def atan2(y: Tile, x: Tile, bits: int) -> Tile:
    across, up = absolute(x), absolute(y)
    steep = up > across
    long, short = where(steep, up, across), where(steep, across, up)
    # Zeros and infinities have a direction, though no ratio. Halving keeps the sum below finite.
    endless = long == _INFINITY
    long, short = where(endless | (long == 0), 1, long), where(endless, (short == _INFINITY).astype(x.dtype), short)
    long, short = (where(long > 2.0**100, each * 0.5, each) for each in (long, short))
    diagonal = short > long * 0.5
    ratio = where(diagonal, short - long, short) / where(diagonal, short + long, long)
    square = ratio * ratio
    terms = ((-1) ** (n // 2) / n for n in itertools.count(3, 2))
    angle = fma(ratio * square, _series(square, terms, 0.25, bits - 2), ratio)
    # The result is so many eighths of a turn, plus or minus that angle.
    eighths, backwards = diagonal.astype(x.dtype), x.view(_integer(x)) < 0
    eighths = where(steep, 2 - eighths, eighths)
    eighths, angle = where(backwards, 4 - eighths, eighths), where(steep ^ backwards, -angle, angle)
    high, low = _pieces(_HALF_PI / 2, x.dtype, 2, spare_bits=2)
    return where((x == x) & (y == y), _copysign(fma(eighths, high, fma(eighths, low, angle)), y), math.nan)


def atan(x: Tile, bits: int) -> Tile:
    return atan2(x, simd.full(1, x.dtype, x.lanes), bits)


def asin(x: Tile, bits: int) -> Tile:
    return atan2(x, simd.sqrt(fma(x, -x, 1)), bits)


def acos(x: Tile, bits: int) -> Tile:
    return atan2(simd.sqrt(fma(x, -x, 1)), x, bits)


# Hyperbolic functions.


def _tanh_coefficients() -> Iterable[float]:
    """Of x**3, x**5 and so on, from `tanh' = 1 - tanh**2`."""
    found = [Fraction(1)]
    for n in itertools.count(3, 2):
        found.append(-sum(a * b for a, b in zip(found, reversed(found), strict=True)) / Fraction(n))
        yield float(found[-1])


def tanh(x: Tile, bits: int) -> Tile:
    size, square = absolute(x), x * x
    near = fma(size * square, _series(square, _tanh_coefficients(), 0.625**2, bits - 1), size)
    excess, exponent = _reduced_exp(simd.minimum(40, size * 2), bits)
    scale = _power_of_two(exponent, x.dtype)
    return _copysign(where(size < 0.625, near, 1 - 2 / fma(scale, excess, scale + 1)), x)


def sinh(x: Tile, bits: int) -> Tile:
    excess = expm1(absolute(x), bits)
    return _copysign((excess + excess / (excess + 1)) * 0.5, x)


def cosh(x: Tile, bits: int) -> Tile:
    power = exp(absolute(x), bits)
    mean: Tile = (power + 1 / power) * 0.5
    return mean


def asinh(x: Tile, bits: int) -> Tile:
    size = absolute(x)
    return where(size < _INFINITY, _copysign(log1p(size + x * x / (1 + simd.sqrt(fma(x, x, 1))), bits), x), x)


def acosh(x: Tile, bits: int) -> Tile:
    return where(x < 1, math.nan, log(x + simd.sqrt(x * x - 1), bits))


def atanh(x: Tile, bits: int) -> Tile:
    size = absolute(x)
    return where(size > 1, math.nan, _copysign(log1p(size * 2 / (1 - size), bits) * 0.5, x))


# The error function, to the precision of float32.


def erf(x: Tile, bits: int) -> Tile:
    size = simd.minimum(4, absolute(x))
    near = fma(size, _fitted(size * size, lambda square: math.erf(square**0.5) / square**0.5 - 1, 0, 1, 6), size)
    far = 1 - exp(_fitted(size, lambda at: math.log(math.erfc(at)), 1, 4, 9), bits)
    return _copysign(where(size < 1, near, far), x)


def erfc(x: Tile, bits: int) -> Tile:
    def scaled(nearness: float) -> float:
        at = 3 / nearness - 3
        return math.erfc(at) * math.exp(at * at) / nearness

    size = simd.minimum(11, absolute(x))
    nearness = 3 / (size + 3)
    tail = exp(-size * size, bits) * nearness * _fitted(nearness, scaled, 3 / 14, 1, 11)
    return where(x < 0, 2 - tail, tail)

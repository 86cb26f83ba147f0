"""Byte counts and times as people write and read them."""

import operator
import re
from numbers import Integral

from gpucore.core.errors import InvalidArgument

_SIZE = re.compile(r"\s*(\d{1,30}(?:\.\d*)?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


def parse_size(size: int | str) -> int:
    """Bytes in `size`: a count, or text such as "16GiB" (powers of 1024) or "500 MB" (powers of 1000)."""
    if isinstance(size, str):
        if match := _SIZE.fullmatch(size):
            number, prefix, binary = match.groups()
            power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
            if prefix or float(number).is_integer():  # a bare "0.9" was meant as a share, or has lost its unit
                return round(float(number) * int((1024 if binary else 1000) ** power))
    elif isinstance(size, Integral) and not isinstance(size, bool) and size >= 0:
        return operator.index(size)
    raise InvalidArgument(f'{size!r} is not a size; give a whole number of bytes, or text such as "8GiB"')


def format_size(nbytes: int) -> str:
    for power, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if nbytes >= 1 << power:
            return f"{nbytes / (1 << power):.4g} {unit}"
    return f"{nbytes} bytes"


def format_time(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.1f} us"

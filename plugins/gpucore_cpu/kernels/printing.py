"""printf: threads append records to a buffer, which is formatted when the launch ends."""

import ctypes
import sys
from collections.abc import Sequence

import numpy as np

from gpucore.plugin import Array
from gpucore_cpu.kernels.frame import Format

CAPACITY = 1 << 23  # int64 words, whose pages cost nothing until they are used
# The buffer starts with the words claimed and the records dropped. A record is its format's number + 1, then values.
CLAIMED, DROPPED, RECORDS = range(3)
_MAX_FIELD = 1024
_snprintf = ctypes.pythonapi["PyOS_snprintf"]
_snprintf.argtypes = ctypes.c_char_p, ctypes.c_size_t, ctypes.c_char_p


def flush(buffer: Array, formats: Sequence[Format]) -> None:
    words = iter(buffer[RECORDS : RECORDS + buffer[CLAIMED]].tolist())
    pieces = []
    while number := next(words, 0):
        texts, conversions, sizes = formats[number - 1]
        pieces.append(texts[0])
        for conversion, size, text in zip(conversions, sizes, texts[1:], strict=True):
            pieces += _formatted(conversion, next(words), size), text
    if buffer[DROPPED]:
        pieces.append(f"[{buffer[DROPPED]} more calls to printf did not fit in this launch's buffer]\n")
    print(end="".join(pieces), file=sys.stdout, flush=True)


def _formatted(conversion: str, word: int, size: int) -> str:
    """By C's own snprintf, since Python's % differs from it in `a`, `#` and the precision of integers."""
    letter = conversion[-1]
    value: ctypes.c_double | ctypes.c_int | ctypes.c_longlong
    if letter in "fFeEgGaA":
        value = ctypes.c_double(np.int64(word).view(np.float64))
    elif letter == "c":
        value = ctypes.c_int(word)
    else:
        conversion = f"{conversion[:-1]}ll{letter}"
        value = ctypes.c_longlong(word if letter in "di" else word % (1 << 8 * size))
    text = ctypes.create_string_buffer(_MAX_FIELD)
    _snprintf(text, len(text), conversion.encode(), value)
    return text.value.decode("latin-1")

"""What a kernel is called in the OpenCL C or CUDA C++ that gpucore writes."""

import re


def symbol_of(name: str) -> str:
    """Never a word of either language, nor the name of one of its functions."""
    return "gpucore_" + re.sub(r"[^A-Za-z0-9_]", lambda found: f"_{ord(found[0]):x}_", name)

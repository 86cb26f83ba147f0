"""Files of texts or vectors, in the formats that people keep them in. docs/files.md gives the rules."""

from gpucore.formats.data.options import FORMATS, ReadOptions, Wanted, format_given
from gpucore.formats.data.reader import format_of_name, open_rows, read_vectors

__all__ = ["FORMATS", "ReadOptions", "Wanted", "format_given", "format_of_name", "open_rows", "read_vectors"]

"""What the commands that read texts or vectors share."""

import contextlib
import os
import sys
from pathlib import Path

import click

from gpucore.cli.common import Decorator, combined
from gpucore.core.errors import InvalidArgument
from gpucore.core.files import as_path
from gpucore.formats.data import FORMATS, format_of_name
from gpucore.formats.data.source import PACKED_SUFFIXES, STANDARD_INPUT

_OTHER_SUFFIXES = (*PACKED_SUFFIXES, ".safetensors", ".yaml", ".yml", ".xlsx", ".pt", ".pkl", ".h5", ".faiss", ".arrow")


def reading_options(of: str = "FILE", prefix: str = "") -> Decorator:
    """The options that say how to read the argument called `of`."""
    return combined(
        click.option(
            f"--{prefix}field",
            metavar="NAME",
            help=f'The column, field or array of {of}, or FIRST:LAST for columns of numbers. Default: "text", or the '
            "only one that fits.",
        ),
        click.option(f"--{prefix}lines", is_flag=True, help=f"Take each line of {of} as it is, even JSON or a table."),
        click.option(
            f"--{prefix}format", type=click.Choice(FORMATS, case_sensitive=False), help=f"If {of}'s name does not tell."
        ),
        click.option(
            f"--{prefix}header/--{prefix}no-header", default=None, help=f"Whether {of}'s first row names its columns."
        ),
    )


def refuse_overwriting(output: Path, flag: str, *inputs: str | None) -> None:
    for name in filter(None, inputs):
        with contextlib.suppress(OSError):  # either may not exist
            status = os.fstat(sys.stdin.fileno()) if name == STANDARD_INPUT else as_path(name).stat()
            if os.path.samestat(status, output.stat()):
                raise InvalidArgument(f"that would overwrite {output}, which is an input; give another {flag}")


def refuse_other_suffix(output: Path, what: str, format: str) -> None:
    """A name must not promise what the file will not hold."""
    suffix = output.suffix.lower()
    promised = suffix[1:] if suffix in _OTHER_SUFFIXES else format_of_name(output.name)
    if str(output) == STANDARD_INPUT or promised not in (None, format):
        raise InvalidArgument(f"{what}, which the name {output} would hide; give another")


def lasting_name(model: str) -> str:
    """A model's name that holds in any working directory."""
    return str(as_path(model).resolve()) if as_path(model).exists() else model

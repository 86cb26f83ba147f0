"""Options and output that commands share."""

import contextlib
import functools
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import click

from gpucore.core.device import Device

Decorator: TypeAlias = Callable[[Callable[..., Any]], Callable[..., Any]]

_CONTROLS = dict.fromkeys([*range(32), *range(127, 160)], " ")

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
device_option = click.option(
    "--device", metavar="NAME", help='Such as "cuda", "cuda:1", "cuda,cpu" or "-opencl". Default: the best one.'
)
every_device_option = click.option(
    "--device", metavar="NAME", help='Such as "cuda", "cuda:1", "cuda,cpu" or "-opencl". Default: all of them.'
)
devices_option = click.option(
    "--device",
    metavar="NAME",
    help='Such as "cuda:1" or "-opencl", or "cuda:0+cpu" to split a language model over both. Default: the best one.',
)
dtype_option = click.option(
    "--dtype",
    type=click.Choice(["float16", "float32"], case_sensitive=False),
    help="Of an embedding model's activations. Default: float16 on tensor cores, else float32.",
)
cache_dtype_option = click.option(
    "--cache-dtype",
    type=click.Choice(["float16", "int8"], case_sensitive=False),
    help="Of a language model's KV cache; int8 about halves it. Default: float16.",
)
revision_option = click.option(
    "--revision", metavar="NAME", help="The branch, tag or commit of a model from the hub. Default: main."
)
encoding_option = click.option(
    "--encoding", metavar="NAME", help="Of input that has no byte-order mark, such as cp1252. Default: UTF-8."
)


def combined(*options: Decorator) -> Decorator:
    """One decorator that adds them all, in this order."""
    return lambda command: functools.reduce(lambda decorated, option: option(decorated), reversed(options), command)


def example(*command_lines: str) -> str:
    """A command's epilog. The backspace tells click not to wrap the lines, so that they can be pasted."""
    return "\b\nExample:\n" + "\n".join(f"  {line}" for line in command_lines)


def device_ids(devices: Iterable[Device]) -> str:
    """As --device takes them."""
    return "+".join(device.id for device in devices)


def printable(text: str) -> str:
    """Without the control characters that a terminal would act on."""
    return text.translate(_CONTROLS)


def print_json(report: object) -> None:
    click.echo(json.dumps(report, indent=2))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Cells are shown as they are, never read as markup, and are cut to fit only on a terminal."""
    from rich.console import Console
    from rich.table import Table

    table = Table(*headings, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(str, row))
    Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else 10_000).print(table)


@contextlib.contextmanager
def progress(label: str, total: float | None = None) -> Iterator[Callable[[float], None]]:
    """Yields `advance(amount)`. Draws a bar on standard error if that is a terminal."""
    if not sys.stderr.isatty():
        yield lambda amount: None
        return
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(escape(label), total=total)
        yield lambda amount: bar.advance(task, amount)

"""The `gpucore` command. Each subcommand is the `command` of one module, imported only when it is needed."""

import atexit
import gc
import io
import sys
from importlib import import_module
from typing import Any

import click

import gpucore
from gpucore.core.errors import Error

COMMANDS = [
    "demo",
    "search",
    "compile",
    "devices",
    "doctor",
    "new-backend",
    "embed",
    "validate",
    "generate",
    "chat",
    "serve",
    "c-api",
    "bench",
]


class _Commands(click.Group):
    def main(self, *args: Any, **keywords: Any) -> Any:
        _write_any_text()
        return super().main(*args, **keywords)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return COMMANDS

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = import_module(f"gpucore.cli.{cmd_name.replace('-', '_')}").command
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except Error as error:
            click.echo(str(error), err=True)
            ctx.exit(error.code)


def _write_any_text() -> None:
    """Redirected output is UTF-8, since Windows would choose a code page that lacks most characters."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding=None if stream.isatty() else "utf-8", errors="backslashreplace")


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(gpucore.__version__, prog_name="gpucore")
def main() -> None:
    """Pick the best compute device, then run kernels, vector search, embeddings and LLMs on it."""


def run() -> None:
    """`main`, as a whole process. Modules live to its end, so searching them for cycles only delays it."""
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    main(prog_name="gpucore")

"""`gpucore chat`"""

import contextlib
import io
import sys
from collections.abc import Iterator
from importlib import import_module
from typing import Any

import click

from gpucore.cli.common import example
from gpucore.cli.generate import generation_options, input_lines, load, opening_messages, stream
from gpucore.core.errors import InvalidArgument


@click.command(
    "chat",
    short_help="Talk with a language model in the terminal.",
    epilog=example('gpucore chat HuggingFaceTB/SmolLM2-135M-Instruct --system "Be brief."'),
)
@click.argument("model")
@click.option("--system", metavar="TEXT", help="The system message.")
@generation_options
def command(model: str, system: str | None, encoding: str | None, **options: Any) -> None:
    """Talk with MODEL (a GGUF file, a Hugging Face folder or a hub name), one line a message.

    Ctrl-C cuts a reply short, /clear starts a new conversation, and Ctrl-D leaves.
    """
    messages = opening = opening_messages(system)
    with load(model, options) as llm:
        for line in _typed_lines() if sys.stdin.isatty() else input_lines(encoding):
            if not (line := line.rstrip("\r\n")).strip():
                continue
            if line.strip() == "/clear":
                messages = opening
                continue
            asked = [*messages, {"role": "user", "content": line}]
            try:
                reply = llm.chat(asked, **options)
            except InvalidArgument as error:
                if not sys.stdin.isatty():
                    raise
                click.echo(f"{error}\nThat message was not sent. /clear starts a new conversation.", err=True)
                continue
            with reply:
                try:
                    stream(reply)
                except KeyboardInterrupt:
                    if not sys.stdin.isatty():
                        raise
                    click.echo()
            messages = [*asked, reply.message]


def _typed_lines() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        import_module("readline")  # gives `input` editing and history
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")  # the tokenizer then names what is wrong
    with contextlib.suppress(EOFError):
        while True:
            yield input("> ")

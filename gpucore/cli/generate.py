"""`gpucore generate`, and what it shares with `gpucore chat`."""

import sys
import time
from collections.abc import Iterator
from typing import Any

import click

from gpucore.cli.common import (
    cache_dtype_option,
    combined,
    device_ids,
    devices_option,
    encoding_option,
    example,
    json_option,
    print_json,
    progress,
    revision_option,
)
from gpucore.core.errors import FileFormat, InvalidArgument
from gpucore.formats.data.source import STANDARD_INPUT, buffered, checked_lines, decoded
from gpucore.llm import LLM, Generation, Options

generation_options = combined(
    click.option("-n", "--max-tokens", type=int, help="Default: until the turn or the context ends."),
    click.option("-t", "--temperature", type=float, default=0.0, help="Default: 0, which takes the likeliest token."),
    click.option("--top-k", type=int, default=0, help="Draw from only this many tokens."),
    click.option("--top-p", type=float, default=1.0, help="Draw from the fewest tokens with this much probability."),
    click.option("--min-p", type=float, default=0.0, help="Skip tokens below this share of the likeliest one."),
    click.option("--repetition-penalty", type=float, default=1.0, help="Above 1, tokens already seen are less likely."),
    click.option("--seed", type=int, help="Makes the draws repeatable."),
    click.option("--stop", multiple=True, metavar="TEXT", help="End before this text. Repeatable."),
    click.option("--context", type=int, help="The most tokens in all. Default: the model's own, up to 8192."),
    cache_dtype_option,
    revision_option,
    devices_option,
    encoding_option,
)


@click.command(
    "generate",
    short_help="Continue a prompt with a language model.",
    epilog=example('gpucore generate HuggingFaceTB/SmolLM2-135M-Instruct "Name a colour." --chat'),
)
@click.argument("model")
@click.argument("prompt")
@click.option("--chat", is_flag=True, help="Send PROMPT as a user's message, in the model's chat template.")
@click.option("--system", metavar="TEXT", help="A system message to go before it. Implies --chat.")
@click.option(
    "--parse-special/--no-parse-special",
    default=True,
    help="Whether special tokens in PROMPT, such as <|im_start|>, count. Default: they do, but never with --chat.",
)
@generation_options
@json_option
def command(
    model: str,
    prompt: str,
    chat: bool,
    system: str | None,
    parse_special: bool,
    encoding: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Continue PROMPT, or standard input if it is "-", with MODEL.

    MODEL is a GGUF file, a Hugging Face folder, or a hub name: "owner/repository" or "owner/repository:Q4_K_M".
    """
    prompt = "".join(input_lines(encoding)) if prompt == STANDARD_INPUT else prompt
    chat = chat or system is not None
    with load(model, options) as llm:
        if chat:
            reply = llm.chat([*opening_messages(system), {"role": "user", "content": prompt}], **options)
        else:
            reply = llm.generate(prompt, parse_special=parse_special, **options)
        report = stream(reply, show=not as_json)
        if not (chat or reply.text.strip()) and reply.finish_reason == "stop" and llm.tokenizer.chat_template:
            click.echo("The model said nothing. It has a chat template, so try --chat.", err=True)
    if as_json:
        print_json(report | {"device": device_ids(llm.devices), "load_seconds": llm.load_seconds})


def opening_messages(system: str | None) -> list[dict[str, str]]:
    return [] if system is None else [{"role": "system", "content": system}]


def input_lines(encoding: str | None) -> Iterator[str]:
    """Of standard input, with their endings, each as soon as it comes."""
    name = "standard input"
    try:
        text = decoded(buffered(name, sys.stdin.buffer), encoding)
        yield from checked_lines(text, name, text.encoding)
    except FileFormat as error:
        raise InvalidArgument(error.message) from None


def load(model: str, options: dict[str, Any]) -> LLM:
    """This takes what is for loading out of `options`, which leaves those for generating."""
    loading = {name: options.pop(name) for name in ("revision", "device", "context", "cache_dtype")}
    Options(**options)  # a bad one should not wait for the load
    with progress(f"Loading {model}", 1) as advance:
        shares = [0.0]

        def show(done: int, total: int) -> None:
            advance(done / total - shares[-1])
            shares.append(done / total)

        llm = LLM.load(model, max_sequences=1, progress=show, **loading)
    click.secho(f"Loaded on {device_ids(llm.devices)} in {llm.load_seconds:.2g} s. {llm.plan}.", err=True, dim=True)
    return llm


def stream(reply: Generation, show: bool = True) -> dict[str, Any]:
    """Run a generation, and report on it. With `show`, print its text as it comes, and then its speed."""
    times, reasoning = [time.perf_counter()], False
    for token in reply:
        times.append(time.perf_counter())
        if show and token.reasoning:
            click.secho(token.reasoning, nl=False, err=True, dim=True)
            reasoning = True
        elif show and reasoning and token.text:
            click.echo(err=True)
            reasoning = False
        if show:
            click.echo(token.text, nl=False, color=True)  # or it would drop escape codes on the way to a file
    first = times[min(1, len(times) - 1)]
    rate = (len(times) - 2) / (times[-1] - first) if len(times) > 2 else None
    if show:
        click.echo()
        speed = f" at {rate:,.1f} tokens/s" if rate else ""
        ending = ", cut at the limit" if reply.finish_reason == "length" else ""
        click.secho(
            f"Prompt: {reply.prompt_tokens:,} tokens ({reply.cached_tokens:,} cached) in {first - times[0]:.2g} s. "
            f"Reply: {reply.completion_tokens:,} tokens{speed}{ending}.",
            err=True,
            dim=True,
        )
    report = {name: getattr(reply, name) for name in ("text", "finish_reason", "prompt_tokens", "completion_tokens")}
    if reply.reasoning:
        report["reasoning"] = reply.reasoning
    return report | {"prompt_seconds": first - times[0], "tokens_per_second": rate}

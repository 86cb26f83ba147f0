"""`gpucore validate`"""

from pathlib import Path
from typing import Any

import attrs
import click

from gpucore.cli.common import device_option, dtype_option, example, json_option, print_json, revision_option
from gpucore.cli.data_files import refuse_other_suffix
from gpucore.core.files import as_path
from gpucore.embedding import Golden, validate
from gpucore.embedding.validation import MIN_COSINE


@click.command(
    "validate",
    short_help="Check that an embedder or a reranker gives right results.",
    epilog=example("gpucore validate sentence-transformers/all-MiniLM-L6-v2"),
)
@click.argument("model")
@click.option("--golden", type=as_path, metavar="FILE", help="Texts, and the vectors or scores that they should give.")
@click.option(
    "--write-golden",
    "write",
    is_flag=False,
    flag_value="",
    metavar="[FILE]",
    help="First make that file, from the NumPy definitions.",
)
@click.option("--min-cosine", default=MIN_COSINE, show_default=True, help="To each golden vector.")
@click.option("--max-error", type=float, help="Of each of a reranker's scores.  [default: 0.005, or 0.05 in float16]")
@click.option("--max-latency-ms", type=float, help="For one short text.")
@click.option("--dimensions", type=int, help="The width that the vectors must have.")
@revision_option
@device_option
@dtype_option
@json_option
def command(
    model: str,
    golden: Path | None,
    write: str | None,
    max_latency_ms: float | None,
    revision: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Run MODEL, an embedder or a reranker, and check it. The exit code is that of the first check that fails."""
    if write is not None:
        if bool(write) == bool(golden):
            raise click.UsageError("name the file to write once: --write-golden FILE")
        golden = golden or as_path(write)
        refuse_other_suffix(golden, "a golden file is JSON", "json")
        Golden.compute(model, revision=revision).write(golden)
        click.echo(f"Wrote {golden}.", err=True)
    budget = None if max_latency_ms is None else max_latency_ms / 1000
    report = validate(model, golden, revision=revision, max_latency=budget, **options)
    if as_json:
        print_json(attrs.asdict(report))
    else:
        click.echo(str(report))

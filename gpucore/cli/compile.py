"""`gpucore compile`"""

import zipfile
from collections import Counter
from pathlib import Path

import click

from gpucore import registry
from gpucore.cli.common import example, json_option, print_json, progress
from gpucore.compiler import ahead
from gpucore.compiler.bundle import write_bundle
from gpucore.compiler.source import PORTABLE_KERNELS
from gpucore.core.errors import InvalidArgument
from gpucore.core.files import as_path, replacing
from gpucore.core.units import format_size


@click.command(
    "compile",
    short_help="Build kernels ahead of time, with no GPU.",
    epilog=example("gpucore compile saxpy.cu --arch sm_80,sm_90 --output kernels.zip"),
)
@click.argument("files", nargs=-1, type=as_path)
@click.option("--arch", required=True, metavar="TARGETS", help="Such as sm_80,sm_90.")
@click.option(
    "-o",
    "--output",
    type=as_path,
    metavar="FILE",
    default="kernels.zip",
    show_default=True,
    help="The bundle to write.",
)
@click.option("-D", "defines", multiple=True, metavar="NAME=VALUE", help="A constant. Repeatable.")
@click.option(
    "-I", "include_dirs", multiple=True, type=as_path, metavar="FOLDER", help="A folder for #include. Repeatable."
)
@click.option("--option", "options", multiple=True, help="An option for the compiler. Repeatable.")
@click.option("--backend", default="cuda", show_default=True, help="Whose compiler to use.")
@json_option
def command(
    files: tuple[Path, ...],
    arch: str,
    output: Path,
    defines: tuple[str, ...],
    include_dirs: tuple[Path, ...],
    options: tuple[str, ...],
    backend: str,
    as_json: bool,
) -> None:
    """Build kernels ahead of time: FILES (source, or a GPUCORE_KERNEL_LOG), or else gpucore's own. Needs no GPU."""
    if output.is_file() and output.stat().st_size and not zipfile.is_zipfile(output):
        raise InvalidArgument(f"the bundle would overwrite {output}, which is not one; give another -o")
    owner = registry.backend(backend)
    toolchains = ahead.toolchains_for(owner, arch.lower().replace(",", " ").split())
    constants = {name: value or "1" for name, _, value in (define.partition("=") for define in defines)}
    sources = files or [*sorted(PORTABLE_KERNELS.rglob("*.cu")), *owner.kernel_files()]
    jobs = ahead.plan(
        (program for path in sources for program in ahead.programs_in(path, constants, include_dirs, options)),
        toolchains,
    )
    if not jobs:
        raise InvalidArgument(f"none of these kernels is written for --arch {arch!r}")
    with replacing(output) as file, progress("Compiling", len(jobs)) as advance:
        write_bundle(file, ahead.build(jobs, advance))

    counts, size = Counter(target for _, target in jobs), output.stat().st_size
    if as_json:
        print_json({"bundle": str(output), "bytes": size, "binaries": counts})
    else:
        click.echo(f"Wrote {len(jobs)} binaries for {', '.join(counts)} to {output} ({format_size(size)}).")

"""`gpucore c-api`"""

from pathlib import Path

import click

from gpucore.capi.library import build
from gpucore.cli.common import example


@click.command("c-api", epilog=example("gpucore c-api -o sdk"))
@click.option("-o", "--output", type=Path, required=True, metavar="DIR", help="The folder to write in.")
def command(output: Path) -> None:
    """Build a library for programs in C, C++, Rust or Go.

    This writes include/gpucore.h, lib/libgpucore.so and lib/pkgconfig/gpucore.pc under DIR. The library runs gpucore
    from this Python environment, which must stay where it is. It needs Linux, a C compiler and the c-api extra.

    \b
    Then compile a program with:
      export PKG_CONFIG_PATH=DIR/lib/pkgconfig
      cc main.c $(pkg-config --cflags --libs gpucore)
    """
    for path in build(output):
        click.echo(f"Wrote {path}")

"""`gpucore devices`"""

import click

from gpucore.cli.common import every_device_option, example, json_option, print_json, print_table
from gpucore.core.info import DeviceInfo
from gpucore.core.units import format_size
from gpucore.registry import explain


@click.command(
    "devices",
    short_help="List the devices, and say why any cannot be used.",
    epilog=example("gpucore devices --require fp64 --min-memory 8GiB"),
)
@every_device_option
@click.option("--require", multiple=True, metavar="FEATURE", help="A feature that the device must have. Repeatable.")
@click.option("--min-memory", metavar="SIZE", help="Such as 16GiB.")
@json_option
def command(device: str | None, require: tuple[str, ...], min_memory: str | None, as_json: bool) -> None:
    """List the devices, best first, and say why any other cannot be used."""
    verdicts = explain(device, require=require, min_memory=min_memory)
    if as_json:
        print_json([verdict.as_dict() for verdict in verdicts])
        return
    if usable := [verdict.info for verdict in verdicts if verdict.usable and verdict.info]:
        print_table(("device", "name", "kind", "level", "memory", "features"), map(_row, usable))
        click.echo(f"\n{usable[0].id} is picked.")
    else:
        click.echo("No device is usable.")
    for verdict in verdicts[len(usable) :]:
        click.echo(str(verdict))


def _row(info: DeviceInfo) -> tuple[str, ...]:
    level = "{}.{}".format(*info.level)
    return info.id, info.name, info.kind, level, format_size(info.memory), " ".join(sorted(info.features))

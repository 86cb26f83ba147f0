"""`gpucore bench`"""

import attrs
import click

from gpucore.cli.common import every_device_option, example, json_option, print_json, print_table, progress
from gpucore.cli.measuring import JOBS, Figure, Measurements
from gpucore.core.errors import Error
from gpucore.registry import devices, pick


@click.command(
    "bench",
    short_help="Time gpucore on each device, beside the device's limits.",
    epilog=example("gpucore bench --device cpu --size 64MiB"),
)
@every_device_option
@click.option(
    "--size", metavar="SIZE", help="Of the data that each job reads. Default: 1GiB on a GPU, 256MiB on a CPU."
)
@json_option
def command(device: str | None, size: str | None, as_json: bool) -> None:
    """Time gpucore on each device, beside limits that are measured on the same device. Every result is checked.

    Run it on an idle machine: other work lowers the limits too. A job that beats its limit gets no share.
    """
    reports, errors = [], []
    for info in devices(device) or [pick(device).info]:  # with none, `pick` says why
        figures: list[Figure] = []
        failures = {}
        with progress(f"Timing {info.id}", len(JOBS)) as advance:
            measurements = Measurements(info, size)
            for name, job in JOBS.items():
                try:
                    figures += job(measurements)
                except Error as error:
                    failures[name] = str(error)
                    errors.append(error)
                advance(1)
        if not as_json:
            click.secho(f"\n{info.id}, {info.name}", bold=True)
            print_table(("job", "speed", "limit", "share", "the limit is"), map(_cells, figures))
            for name, failure in failures.items():
                click.echo(f"{name} failed: {failure}")
        records = [attrs.asdict(figure) | {"share": figure.share} for figure in figures]
        reports.append({"device": info.id, "name": info.name, "figures": records, "failures": failures})
    if as_json:
        print_json(reports)
    if errors:
        raise errors[0]


def _cells(figure: Figure) -> tuple[str, ...]:
    def shown(value: float) -> str:
        return f"{value:,.0f} {figure.unit}" if value >= 100 else f"{value:.3g} {figure.unit}"

    if figure.limit is None:
        return figure.job, shown(figure.value), "", "", figure.limited_by
    share = "beaten" if figure.share is None else f"{figure.share:.0%}"
    return figure.job, shown(figure.value), shown(figure.limit), share, figure.limited_by

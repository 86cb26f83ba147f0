"""Times gpucore beside its peers: python tests/benchmarks/run.py [GROUP...] [--device cuda] [--json FILE]

A group is a module bench_GROUP.py here, whose `rows(device, peers)` yields a Row for each job.
"""

import gc
import json
import sys
import traceback
from importlib import import_module
from pathlib import Path

import attrs
import click

import gpucore
from gpucore.cli.common import device_option, print_table

HERE = Path(__file__).parent
GROUPS = sorted(path.stem.removeprefix("bench_") for path in HERE.glob("bench_*.py"))
sys.path += [str(HERE), str(HERE.parent)]  # for the groups, even under `python -P`, and for `support`


def figure(value):
    return "" if value is None else f"{value:,.0f}" if value >= 1000 else f"{value:.3g}"


def cells(row):
    target = f"{row.ratio_target}x" if row.ratio_target else figure(row.target)
    verdict = {True: "met", False: "MISSED", None: ""}[row.met]
    return row.job, figure(row.ours), row.unit, row.peer, figure(row.theirs), figure(row.ratio), target, verdict


@click.command(help=__doc__)
@click.argument("groups", nargs=-1, type=click.Choice(GROUPS))
@device_option
@click.option("--peers/--no-peers", default=True, help="Time the peers too.")
@click.option("--json", "report", type=click.File("w"), help="Also write the rows as JSON.")
def main(groups, device, peers, report):
    device, rows, failed = gpucore.pick(device), [], False
    for group in groups or GROUPS:
        try:
            for row in import_module(f"bench_{group}").rows(device, peers):
                rows.append(row)
                click.echo(" ".join(filter(None, cells(row))), err=True)
        except Exception:
            failed = True
            traceback.print_exc()
        gc.collect()
    click.echo(f"{device.id}, {device.name}")
    print_table(["Job", "gpucore", "", "Peer", "", "Ratio", "Target", ""], map(cells, rows))
    if report:
        records = [attrs.asdict(row) | {"ratio": row.ratio, "met": row.met} for row in rows]
        json.dump({"device": device.id, "name": device.name, "rows": records}, report, indent=2, default=bool)
    sys.exit(failed)


if __name__ == "__main__":
    main()

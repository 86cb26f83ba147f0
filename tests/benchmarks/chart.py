"""Draws the rows that have a peer, from run.py's --json: python tests/benchmarks/chart.py ROWS.json... -o CHART.svg"""

import json

import click
import matplotlib as mpl
from matplotlib.figure import Figure


@click.command(help=__doc__)
@click.argument("reports", nargs=-1, required=True, type=click.File())
@click.option("--peer", default="llama.cpp", show_default=True, help="Draw the rows whose peer starts with this.")
@click.option("-o", "--output", required=True, type=click.Path(dir_okay=False))
def main(reports, peer, output):
    panels = [
        (report["name"], [row for row in report["rows"] if row["theirs"] and row["peer"].startswith(peer)])
        for report in map(json.load, reports)
    ]
    heights = [len(rows) + 2 for _, rows in panels]
    figure = Figure((9, 0.28 * sum(heights) + 0.4), layout="constrained")
    axes = figure.subplots(len(panels), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    for plot, (name, rows) in zip(axes, panels, strict=True):
        bars = plot.barh([row["job"] for row in rows], [row["ratio"] for row in rows], 0.6, color="#2a7ab0")
        labels = [f"{row['ratio']:.1f}×: {row['ours']:,.0f} against {row['theirs']:,.0f}" for row in rows]
        plot.bar_label(bars, labels, padding=4, fontsize=9)
        plot.axvline(1, color="black", linewidth=1)
        plot.margins(x=0.5)
        plot.invert_yaxis()
        plot.set_title(f"{name}, {rows[0]['unit']}", loc="left", fontsize=10)
        plot.spines[["top", "right"]].set_visible(False)
    axes[-1].set_xlabel(f"gpucore's speed, as a multiple of {peer}'s")
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "gpucore"}):  # small, and the same each time
        figure.savefig(output, metadata={"Date": None})


if __name__ == "__main__":
    main()

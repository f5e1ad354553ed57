"""Draws the time and the memory of AdamHess and its peers, from bench/test_update.py's results."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure
from peers import PEERS
from update_report import Row, rows_of

OURS = {
    "clipped-adam": "AdamHess",
    "lean-adam": "AdamHess, bf16 state",
    "int8-adam": "AdamHess, int8 state",
}


def label(row: Row) -> str | None:
    """Returns the name of a row that clips the gradient and takes Adam's step, or None."""
    if row.contender == "clip+fused-adamw":
        return "torch's fused AdamW"
    if row.case not in OURS:
        return None
    if row.contender in PEERS:
        return PEERS[row.contender].label
    return OURS[row.case] if row.contender == "native" else None


def chart(rows: list[Row]) -> Figure:
    rows = [row for row in rows if label(row)]
    workloads = list(dict.fromkeys((row.model, row.dtype) for row in rows))
    figure = Figure(figsize=(9, 2.7 * len(workloads)), layout="constrained")
    grid = figure.subplots(len(workloads), 2, sharey="row", squeeze=False)
    for (time, memory), workload in zip(grid, workloads, strict=True):
        shown = sorted((r for r in rows if (r.model, r.dtype) == workload), key=lambda r: -r.ratio)
        names = [str(label(row)) for row in shown]
        colors = ["C0" if row.contender == "native" else "darkgray" for row in shown]
        ratios = [1 if row.contender == row.baseline else row.ratio for row in shown]
        time.bar_label(time.barh(names, ratios, color=colors), fmt=" %.2f")
        sizes = [row.parameter_bytes for row in shown]
        memory.bar_label(memory.barh(names, sizes, color=colors), fmt=" %.1f")
        time.set(title=", ".join(workload), xlabel="time of the clip and the step, torch's = 1")
        memory.set(xlabel="bytes per parameter, with its gradient")
        for panel in (time, memory):
            panel.margins(x=0.2)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="a file that pytest's --benchmark-json wrote")
    parser.add_argument("picture", type=Path, help="the image file to write")
    args = parser.parse_args()
    if not any(map(label, rows := rows_of(json.loads(args.file.read_bytes())["benchmarks"]))):
        parser.error(f"{args.file} has none of the cases {', '.join(OURS)}")
    chart(rows).savefig(args.picture, dpi=110)


if __name__ == "__main__":
    main()

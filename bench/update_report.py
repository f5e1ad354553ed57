"""Prints the results of bench/test_update.py as a table of ratios to torch's optimizers."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import report_command


@dataclass(frozen=True)
class Row:
    model: str
    dtype: str
    case: str
    contender: str
    seconds: float  # the median
    baseline: str
    ratio: float  # `seconds` divided by the baseline's, which was timed between the rounds
    copy_share: float | None  # bytes moved per second, as a share of a plain copy's
    bytes_moved: int  # the fewest bytes that the update must read and write; 0 if unknown
    state_bytes: int
    temporary_bytes: int
    host_seconds: float = 0.0  # on a GPU, the time that the host needs to launch the update
    parameter_bytes: float = 0.0  # for each weight, with its gradient and its state


def rows_of(benchmarks: Iterable[Mapping[str, Any]]) -> list[Row]:
    """Returns this benchmark's rows, given the "benchmarks" list of pytest-benchmark's JSON."""
    results = [
        (b["extra_info"], b["stats"]["median"] / b["extra_info"].get("steps_per_round", 1))
        for b in benchmarks
        if "bytes_moved" in b["extra_info"]
    ]
    copy_rates = {
        (info["model"], info["dtype"]): info["bytes_moved"] / seconds
        for info, seconds in results
        if info["contender"] == "copy"
    }
    rows = []
    for info, seconds in results:
        copy_rate = copy_rates.get((info["model"], info["dtype"]))
        share = (
            info["bytes_moved"] / seconds / copy_rate if copy_rate and info["bytes_moved"] else None
        )
        names = (
            "model",
            "dtype",
            "case",
            "contender",
            "baseline",
            "bytes_moved",
            "state_bytes",
            "temporary_bytes",
            "host_seconds",
            "parameter_bytes",
        )
        ratio = seconds / info["baseline_seconds"]
        rows.append(
            Row(seconds=seconds, ratio=ratio, copy_share=share, **{n: info[n] for n in names})
        )
    return rows


def table(rows: Iterable[Row]) -> str:
    lines = [
        "| model | dtype | case | contender | ms | host ms | time / torch's |"
        " share of copy bandwidth | bytes per parameter | temporary MB |",
        "|---|---|---|---|--:|--:|--:|--:|--:|--:|",
    ]
    for row in rows:
        share = "" if row.copy_share is None else f"{row.copy_share:.0%}"
        figures = (
            f"{row.seconds * 1e3:.3f}",
            f"{row.host_seconds * 1e3:.3f}",
            f"{row.ratio:.2f}",
            share,
        )
        memory = f"{row.parameter_bytes:.2f}", f"{row.temporary_bytes / 1e6:.1f}"
        lines.append(
            f"| {' | '.join((row.model, row.dtype, row.case, row.contender, *figures, *memory))} |"
        )
    return "\n".join(lines)


if __name__ == "__main__":
    report_command.main(__doc__, rows_of, table)

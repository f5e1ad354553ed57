"""Writes report.json and report.md."""

import itertools
import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import step_report
import targets
import update_report
from machine import Machine
from running import Result
from stages import DTYPES, MODELS

from sgdhess_fused.update.backends import FUSED


def write(folder: Path, machine: Machine, results: Sequence[Result]) -> str:
    """Returns the Markdown, less its tables of timings."""
    benchmarks = [benchmark for result in results for benchmark in result.benchmarks]
    rows, steps = update_report.rows_of(benchmarks), step_report.rows_of(benchmarks)
    backends = FUSED["cuda" if machine.gpu else "cpu"]
    workloads = list(itertools.product(MODELS, DTYPES)) if machine.gpu else [("tiny", "float32")]
    verdicts = targets.judge(rows, backends, workloads)
    ratio = targets.triton_over_native(rows)
    faster = None if ratio is None else "native" if ratio >= 1 else "triton"

    contents = {
        "machine": asdict(machine),
        "stages": list(map(asdict, results)),
        "targets": list(map(asdict, verdicts)),
        "backends": {"auto_prefers": backends[0], "faster": faster, "triton_over_native": ratio},
        "update": list(map(asdict, rows)),
        "step": list(map(asdict, steps)),
    }
    (folder / "report.json").write_text(json.dumps(contents, indent=1) + "\n", encoding="utf-8")

    race = "The two backends were not both timed."
    if ratio is not None:
        race = f"Measured faster: **{faster}** (Triton's time over native's: {ratio:.3f})."
    summary = "\n\n".join(
        [
            *_machine(machine),
            *_stages(results),
            *_targets(machine, verdicts),
            "## Backends",
            f"{race} `auto` prefers **{backends[0]}**.",
        ]
    )
    timings = f"\n\n## The update\n\n{update_report.table(rows)}" if rows else ""
    timings += f"\n\n## The whole step\n\n{step_report.table(steps)}" if steps else ""
    (folder / "report.md").write_text(f"{summary}{timings}\n", encoding="utf-8")
    return summary


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def _machine(machine: Machine) -> list[str]:
    versions = ", ".join(
        f"{name} {version or 'none'}" for name, version in machine.versions.items()
    )
    title = f"# GPU check on {machine.gpu} ({machine.gpu_count} × {machine.gpu_gib} GiB)"
    return [
        title if machine.gpu else "# Rehearsal on the CPU: no GPU was used",
        f"{machine.date}; {versions}.",
    ]


def _stages(results: Sequence[Result]) -> list[str]:
    rows = [(result.name, result.status.value, f"{result.seconds:.0f}") for result in results]
    notes = ["\n".join([f"{r.name}:", "```", *r.notes, "```"]) for r in results if r.notes]
    return ["## Stages", _table(("stage", "outcome", "seconds"), rows), *notes]


def _targets(machine: Machine, verdicts: Sequence[targets.Verdict]) -> list[str]:
    def cell(verdict: targets.Verdict) -> str:
        case = verdict.worst_case
        return f"{verdict.outcome}: {verdict.ratios[case]:.2f}, {case}" if case else verdict.outcome

    backends = list(dict.fromkeys(verdict.backend for verdict in verdicts))
    lines = itertools.groupby(verdicts, lambda v: (v.target, v.bound, f"{v.model} {v.dtype}"))
    rows = [(*line, *map(cell, group)) for line, group in lines]
    caveat = (
        "" if "H100" in (machine.gpu or "") else " The bounds are for an H100; this is not one."
    )
    return [
        "## Targets",
        f"Each cell has the worst ratio among the target's cases, and that case.{caveat}",
        _table(("target", "bound", "weights", *backends), rows),
    ]

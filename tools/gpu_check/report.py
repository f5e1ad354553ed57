"""Writes report.json and report.md."""

import itertools
import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import profile_report
import step_report
import step_targets
import targets
import update_report
from machine import Machine
from running import Result
from stages import workloads

from sgdhess_fused.update.backends import FUSED

PRECISION_NOTE = "In bfloat16 the forward pass runs under autocast, and the weights stay in fp32."


def write(folder: Path, machine: Machine, results: Sequence[Result]) -> str:
    """Returns the part of the Markdown that suits a terminal."""
    benchmarks = [benchmark for result in results for benchmark in result.benchmarks]
    steps, profiles = step_report.rows_of(benchmarks), profile_report.rows_of(benchmarks)
    # Two stages may time the same update.
    latest = {(r.model, r.dtype, r.case, r.contender): r for r in update_report.rows_of(benchmarks)}
    rows = list(latest.values())
    backends = FUSED["cuda" if machine.gpu else "cpu"]
    verdicts = targets.judge(rows, backends, *workloads(machine))
    pass_verdicts = step_targets.judge(steps, benchmarks)
    adam_verdicts = targets.judge_clipped_adam(rows, backends)
    ratio = targets.triton_over_native(rows)
    faster = None if ratio is None else "native" if ratio >= 1 else "triton"

    contents = {
        "machine": asdict(machine),
        "stages": list(map(asdict, results)),
        "targets": list(map(asdict, verdicts)),
        "hessian_targets": [v._asdict() | {"outcome": v.outcome} for v in pass_verdicts],
        "adam_targets": [v._asdict() | {"outcome": v.outcome} for v in adam_verdicts],
        "backends": {"auto_prefers": backends[0], "faster": faster, "triton_over_native": ratio},
        "update": list(map(asdict, rows)),
        "step": list(map(asdict, steps)),
        "profile": list(map(asdict, profiles)),
    }
    (folder / "report.json").write_text(json.dumps(contents, indent=1) + "\n", encoding="utf-8")

    race = "The two backends were not both timed."
    if ratio is not None:
        race = f"Measured faster: **{faster}** (Triton's time over native's: {ratio:.3f})."
    summary = [*_machine(machine), *_stages(results)]
    if steps:
        summary += ["## The whole step", PRECISION_NOTE, step_report.table(steps)]
    if any(verdict.ratio for verdict in pass_verdicts):
        summary += ["## The Hessian pass's targets", _time_targets(pass_verdicts)]
    if adam_verdicts:
        summary += ["## The clipped Adam step's targets", _time_targets(adam_verdicts)]
    details = ["## The step by kernel", profile_report.table(profiles)] if profiles else []
    if rows:
        details += [*_targets(verdicts), "## Backends"]
        details += [f"{race} `auto` prefers **{backends[0]}**."]
        details += ["## The update", update_report.table(rows)]
    (folder / "report.md").write_text("\n\n".join(summary + details) + "\n", encoding="utf-8")
    return "\n\n".join(summary)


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


def _time_targets(verdicts: Sequence[step_targets.Verdict]) -> str:
    rows = [
        (v.subject, "" if v.ratio is None else f"{v.ratio:.2f}", f"{v.bound:.2f}", v.outcome)
        for v in verdicts
    ]
    return _table(("time of", "ratio", "at most", ""), rows)


def _targets(verdicts: Sequence[targets.Verdict]) -> list[str]:
    def cell(verdict: targets.Verdict) -> str:
        if not verdict.comparisons:
            return verdict.outcome
        worst = verdict.comparisons[0]
        return f"{verdict.outcome}: {worst.ratio:.2f} (at most {worst.bound:.2f}), {worst.case}"

    backends = list(dict.fromkeys(verdict.backend for verdict in verdicts))
    lines = itertools.groupby(verdicts, lambda v: (v.rival, f"{v.model} {v.dtype}"))
    rows = [(*line, *map(cell, group)) for line, group in lines]
    return [
        "## The update's targets",
        "Each cell has our time over the rival's, in the case that fares worst. Its bound is the "
        f"ratio of the bytes that the two move, at {targets.LEAST_RATE:.0%} of the rival's rate.",
        _table(("rival", "weights", *backends), rows),
    ]

"""The targets for an H100, as ratios between timings of one run, and the race between backends."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

Row = Any  # bench/update_report.py has it
COMPARISONS = {"≥": operator.ge, ">": operator.gt, "≤": operator.le}
PLAIN_CASES = ("plain", "adaptive", "corrected", "lookahead")
NORM_CASES = ("clipped", "normalized")


@dataclass(frozen=True)
class Target:
    name: str
    cases: tuple[str, ...]
    comparison: str
    bound: float
    rival: str | None = None  # the ratio is its time over ours
    field: str = ""  # or else the ratio is this field of our row


TARGETS = (
    Target("share of copy bandwidth", (*PLAIN_CASES, *NORM_CASES), "≥", 0.9, field="copy_share"),
    Target("time over fused SGD's", PLAIN_CASES, "≤", 1.2, field="ratio"),
    Target("speed-up on clip_grad_norm_ + fused SGD", NORM_CASES, ">", 1, "clip+fused-sgd"),
    Target("speed-up on _foreach", ("plain", "adaptive", *NORM_CASES), "≥", 2, "foreach"),
    Target("speed-up on compiled _foreach", ("plain", "clipped"), ">", 1, "compiled-foreach"),
    Target("time over fused AdamW's", ("adam",), "≤", 1.1, field="ratio"),
)


@dataclass(frozen=True)
class Verdict:
    target: str
    bound: str
    backend: str
    model: str
    dtype: str
    ratios: dict[str, float | None]  # by case; None where it was not measured
    worst_case: str | None
    outcome: str


def judge(
    rows: Sequence[Row], backends: Sequence[str], workloads: Sequence[tuple[str, str]]
) -> list[Verdict]:
    """A target is met only if all of its cases were measured and meet it."""
    verdicts = []
    for target in TARGETS:
        meets = COMPARISONS[target.comparison]
        for workload in workloads:
            timed = {(r.case, r.contender): r for r in rows if (r.model, r.dtype) == workload}
            for backend in backends:
                ratios = {case: _ratio(target, timed, case, backend) for case in target.cases}
                known = {case: ratio for case, ratio in ratios.items() if ratio is not None}
                pick = max if target.comparison == "≤" else min
                worst = pick(known, key=known.__getitem__) if known else None
                outcome = "met" if len(known) == len(ratios) else "not measured"
                if worst and not meets(known[worst], target.bound):
                    outcome = "missed"
                bound = f"{target.comparison} {target.bound:g}"
                verdicts.append(
                    Verdict(target.name, bound, backend, *workload, ratios, worst, outcome)
                )
    return verdicts


def _ratio(
    target: Target, timed: dict[tuple[str, str], Row], case: str, backend: str
) -> float | None:
    ours = timed.get((case, backend))
    if ours is None:
        return None
    if target.rival is None:
        return getattr(ours, target.field)
    rival = timed.get((case, target.rival)) or timed.get(("baseline", target.rival))
    return rival.seconds / ours.seconds if rival else None


def triton_over_native(rows: Sequence[Row]) -> float | None:
    """The geometric mean of their times' ratio, over all that both ran."""
    native = {(r.model, r.dtype, r.case): r.seconds for r in rows if r.contender == "native"}
    logarithms = [
        math.log(r.seconds / native[key])
        for r in rows
        if r.contender == "triton" and (key := (r.model, r.dtype, r.case)) in native
    ]
    return math.exp(math.fsum(logarithms) / len(logarithms)) if logarithms else None

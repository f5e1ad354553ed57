"""The update's targets, as ratios between timings of one run, and the race between backends.

The update is bound by memory. So each target is to move bytes nearly as fast as a rival does, and
its bound on our time follows from the bytes that the two must move in that case and dtype.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from step_targets import Verdict as TimeVerdict

Row = Any  # bench/update_report.py has it
LEAST_RATE = 0.9  # of the rival's bytes a second
PLAIN_CASES = ("plain", "adaptive", "corrected", "lookahead")
NORM_CASES = ("clipped", "normalized")
CASES = (*PLAIN_CASES, *NORM_CASES, "adam")
# Contenders of bench/test_update.py, and the cases in which ours is held against each.
RIVALS = {
    "copy": CASES,
    "fused-sgd": PLAIN_CASES,
    "clip+fused-sgd": NORM_CASES,
    "fused-adamw": ("adam",),
    "eager-foreach": ("plain", "adaptive", *NORM_CASES),
    "compiled-foreach": ("plain", "clipped"),
}
# The clipped Adam step, by the weights' dtype, and its bounds.
CLIPPED_ADAM = {"float32": "clipped-adam", "bfloat16": "lean-adam"}
ADAM_BOUND, HOST_BOUND = 0.85, 0.5


@dataclass(frozen=True)
class Comparison:
    case: str
    ratio: float  # our time over the rival's
    bound: float


@dataclass(frozen=True)
class Verdict:
    rival: str
    model: str
    dtype: str
    backend: str
    outcome: str
    comparisons: list[Comparison]  # of the cases that were measured, the worst first


def judge(
    rows: Sequence[Row], backends: Sequence[str], models: Sequence[str], dtypes: Sequence[str]
) -> list[Verdict]:
    """A target is met only if all of its cases were measured and meet it."""
    verdicts = []
    for rival, model, dtype, backend in itertools.product(RIVALS, models, dtypes, backends):
        timed = {(r.case, r.contender): r for r in rows if (r.model, r.dtype) == (model, dtype)}
        comparisons = [
            _compare(ours, theirs)
            for case in RIVALS[rival]
            if (ours := timed.get((case, backend)))
            and (theirs := timed.get((case, rival)) or timed.get(("baseline", rival)))
        ]
        comparisons.sort(key=lambda each: each.ratio / each.bound, reverse=True)
        outcome = "met" if len(comparisons) == len(RIVALS[rival]) else "not measured"
        if any(each.ratio > each.bound for each in comparisons):
            outcome = "missed"
        verdicts.append(Verdict(rival, model, dtype, backend, outcome, comparisons))
    return verdicts


def _compare(ours: Row, theirs: Row) -> Comparison:
    # A baseline was also timed between our rounds, which cancels drift.
    ratio = ours.ratio if theirs.contender == ours.baseline else ours.seconds / theirs.seconds
    return Comparison(ours.case, ratio, ours.bytes_moved / theirs.bytes_moved / LEAST_RATE)


def judge_clipped_adam(rows: Sequence[Row], backends: Sequence[str]) -> list[TimeVerdict]:
    verdicts = []
    for row in rows:
        if row.case == CLIPPED_ADAM.get(row.dtype) and row.contender in backends:
            subject = f"{row.contender} on {row.model} in {row.dtype}"
            to_copy = row.copy_share and 1 / row.copy_share
            verdicts += [
                TimeVerdict(f"{subject}, to clip_grad_norm_ and AdamW", row.ratio, ADAM_BOUND),
                TimeVerdict(f"{subject}, to a copy of its bytes", to_copy, 1 / LEAST_RATE),
                TimeVerdict(
                    f"the host for {subject}, to the step",
                    row.host_seconds / row.seconds,
                    HOST_BOUND,
                ),
            ]
    return verdicts


def triton_over_native(rows: Sequence[Row]) -> float | None:
    """The geometric mean of their times' ratio, over all that both ran."""
    native = {(r.model, r.dtype, r.case): r.seconds for r in rows if r.contender == "native"}
    logarithms = [
        math.log(r.seconds / native[key])
        for r in rows
        if r.contender == "triton" and (key := (r.model, r.dtype, r.case)) in native
    ]
    return math.exp(math.fsum(logarithms) / len(logarithms)) if logarithms else None

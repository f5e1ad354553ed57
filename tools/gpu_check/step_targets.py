"""The targets of the Hessian pass, for an H100 in bf16."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

Row = Any  # bench/step_report.py has it
STEP_BOUNDS = {"correct": 3.3, "eighth": 1.3}  # to a plain step
TASKS = ("gpt2", "gpt2-batch16")
ATTENTION_BOUND = 1 / 5  # to the tile loop


class Verdict(NamedTuple):
    subject: str
    ratio: float | None
    bound: float

    @property
    def outcome(self) -> str:
        if self.ratio is None:
            return "not measured"
        return "met" if self.ratio <= self.bound else "missed"


def judge(steps: Sequence[Row], benchmarks: Iterable[Mapping[str, Any]]) -> list[Verdict]:
    ratios = {(row.task, row.way): row.time_ratio for row in steps if row.precision == "bfloat16"}
    verdicts = [
        Verdict(f"{way} on {task}, to a plain step", ratios.get((task, way)), bound)
        for way, bound in STEP_BOUNDS.items()
        for task in TASKS
    ]
    infos = (benchmark["extra_info"] for benchmark in benchmarks)
    attention = {info["attention"]: info["time_ratio"] for info in infos if "attention" in info}
    return verdicts + [
        Verdict(f"attention ({case}), to the tile loop", attention.get(case), ATTENTION_BOUND)
        for case in attention or ["any"]
    ]

"""The protocol of a comparison: equal tuning, several seeds, equal steps and equal time."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from experiments.costs import hardware, recorded_step_seconds
from experiments.loop import FORMAT, Result, train
from experiments.methods import METHODS
from experiments.run import Run
from experiments.tasks.task import Task


@dataclass(frozen=True)
class Entry:
    """One optimizer with its settings, which becomes a row in one of the study's tables."""

    table: str
    optimizer: str
    lr: float = 0.0  # the learning rate, or with `tuned` the first one to try
    tuned: bool = False
    lr_from: "Entry | None" = None  # use that entry's tuned learning rate
    timed: bool = False  # also runs for the time that the study's first entry takes
    changes: dict[str, Any] = field(default_factory=dict)  # fields of the preset's Run to replace
    note: str = ""

    def run(self, base: Run) -> Run:
        changes = self.changes | {"options": base.options | self.changes.get("options", {})}
        return replace(base, optimizer=self.optimizer, lr=self.lr, **changes)


@dataclass(frozen=True)
class Protocol:
    seeds: tuple[int, ...] = (0, 1, 2)
    trials: int = 4
    factor: float = 3.0  # the ratio between neighbouring learning rates
    timing_rounds: int = 20
    widening: int = 0  # extra trials, made while the best value is the lowest or highest tried


def objective(result: Result) -> float:
    return math.inf if result["diverged"] else result["objective"]


def climb(trial: Callable[[float], Result], start: float, protocol: Protocol) -> list[Result]:
    """Tries values on a geometric grid, which it extends at the end nearer to the best so far."""
    tried: dict[int, Result] = {}
    rung = 0
    for count in range(1, protocol.trials + protocol.widening + 1):
        tried[rung] = trial(float(f"{start * protocol.factor**rung:.3g}"))
        low, high = min(tried), max(tried)
        best = min(sorted(tried), key=lambda rung: objective(tried[rung]))
        if count >= protocol.trials and low < best < high:
            break
        # On a tie it extends the better end, since the optimum is more likely on that side.
        upward = (high - best, objective(tried[high])) <= (best - low, objective(tried[low]))
        rung = high + 1 if upward and not tried[high]["diverged"] else low - 1
    return [tried[rung] for rung in sorted(tried)]


class Study:
    def __init__(
        self, task: Task, base: Run, entries: list[Entry], protocol: Protocol, folder: Path
    ) -> None:
        self.task, self.base, self.entries, self.protocol = task, base, entries, protocol
        self.folder = folder

    def step_seconds(self) -> list[float]:
        runs = [entry.run(self.base) for entry in self.entries if entry.timed]
        rounds = self.protocol.timing_rounds
        return recorded_step_seconds(self.task, runs, rounds, self.folder) if runs else []

    def _trial(self, run: Run) -> Result:
        result = train(self.task, run, self.folder, test=False)
        return {key: value for key, value in result.items() if key != "test"}

    def _trials(self, entry: Entry) -> list[Result]:
        run = replace(entry.run(self.base), seed=self.protocol.seeds[0])
        return climb(lambda lr: self._trial(replace(run, lr=lr)), entry.lr, self.protocol)

    def _seeds(self, run: Run) -> list[Result]:
        return [train(self.task, replace(run, seed=s), self.folder) for s in self.protocol.seeds]

    def _row(self, entry: Entry, cost: float | None) -> dict[str, Any]:
        label = ", ".join(filter(None, [METHODS[entry.optimizer].label, entry.note]))
        row: dict[str, Any] = {"table": entry.table, "label": label}
        run = entry.run(self.base)
        if source := entry if entry.tuned else entry.lr_from:
            trials = self._trials(source)
            run = replace(run, lr=min(trials, key=objective)["run"]["lr"])
            if entry.tuned:
                row["trials"] = trials
        row["equal_steps"] = self._seeds(run)
        if cost is not None:
            # The cost is rounded to a tenth, which is about what a timing resolves.
            row["cost"] = max(0.1, round(cost, 1))
            steps = max(1, round(run.steps / row["cost"]))
            every = max(1, round(run.evaluate_every / row["cost"]))
            row["equal_time"] = self._seeds(replace(run, steps=steps, evaluate_every=every))
        return row

    def results(self) -> dict[str, Any]:
        seconds = self.step_seconds()
        costs = (each / seconds[0] for each in seconds)
        return {
            "format": FORMAT,
            "hardware": hardware(self.task.device),
            "torch": torch.__version__,
            "data": self.task.fingerprint,
            "step_seconds": seconds,
            "rows": [self._row(e, next(costs) if e.timed else None) for e in self.entries],
        }

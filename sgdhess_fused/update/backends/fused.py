"""What the fused backends share: which sweeps make a step."""

from abc import ABC, abstractmethod
from enum import IntEnum
from functools import partial

from torch import Tensor

from sgdhess_fused.update.atomic import Write
from sgdhess_fused.update.backends.table import Table
from sgdhess_fused.update.plan import Plan, Step


class Sweep(IntEnum):
    SINGLE = 0  # the whole step, when nothing in it depends on a sum
    ACCUMULATE = 1  # write m and sum it
    APPLY = 2  # clip or normalize, and move x
    MEASURE = 3  # sum the m that would be written, so that the step can still be skipped
    UPDATE = 4  # the whole step, given the sums
    GRADIENT = 5  # sum u = g + c·h, to clip it by, and to skip the step if it is not finite


READ_ONLY = (Sweep.GRADIENT, Sweep.MEASURE)


def sweeps_of(step: Step, plan: Plan) -> list[Sweep]:
    sweeps = [Sweep.GRADIENT] if step.max_grad_norm else []
    if not step.needs_sums(plan):
        return [*sweeps, Sweep.SINGLE]
    # Joining sums can fail, as when a rank is lost, and then nothing may have been written. And a
    # second rounding with the same random bits would be biased.
    if step.checks_moments or plan.is_partial or step.rule.rounds_state:
        return [*sweeps, Sweep.MEASURE, Sweep.UPDATE]
    return [*sweeps, Sweep.ACCUMULATE, Sweep.APPLY]


class FusedRunner(ABC):
    def __init__(self, plan: Plan, step: Step) -> None:
        self.plan = plan
        for planned in plan.params:
            if planned.weight.numel() and not planned.weight.data_ptr():
                raise RuntimeError(
                    f"Parameter {planned.position} ({type(planned.weight).__name__}) has no memory "
                    "that a kernel can address. For a tensor subclass, pass "
                    'backend="reference".'
                )
        self.table = Table(plan, step)
        self.launched: dict[object, None] = {}  # in this step, for `call_once`

    @abstractmethod
    def sweep(self, sweep: Sweep, step: Step, inputs: Tensor) -> None:
        """Pass over `self.table` unless this step already has. Never wait for the device."""

    def bind(self, step: Step) -> None:
        """Do all that may fail, ahead of the sweeps."""
        self.table.bind(step)

    def prepare(self, step: Step, inputs: Tensor) -> None:
        self.launched = {}
        self.bind(step)
        self._sweeps = sweeps_of(step, self.plan)
        if Sweep.GRADIENT in self._sweeps:
            self.sweep(Sweep.GRADIENT, step, inputs)

    def measure(self, step: Step, inputs: Tensor) -> None:
        if Sweep.MEASURE in self._sweeps:
            self.sweep(Sweep.MEASURE, step, inputs)

    def writes(self, step: Step, inputs: Tensor) -> list[Write]:
        writing = [sweep for sweep in self._sweeps if sweep not in READ_ONLY]
        return [
            *(partial(self.sweep, sweep, step, inputs) for sweep in writing),
            self.table.release,
        ]

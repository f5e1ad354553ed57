"""What the fused backends share: which sweeps make a step."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from enum import IntEnum

from torch import Tensor

from sgdhess_fused.update.backends.table import Table
from sgdhess_fused.update.plan import Plan, Step


class Sweep(IntEnum):
    SINGLE = 0  # the whole step, when nothing in it depends on a sum
    ACCUMULATE = 1  # write m and sum it
    APPLY = 2  # clip or normalize, and move x
    MEASURE = 3  # sum the m that would be written, so that the step can still be skipped
    UPDATE = 4  # the whole step, given the sums


def sweeps_of(step: Step, plan: Plan) -> tuple[Sweep, Sweep | None]:
    if step.may_skip:
        return Sweep.MEASURE, Sweep.UPDATE
    if step.needs_sums(plan):
        return Sweep.ACCUMULATE, Sweep.APPLY
    return Sweep.SINGLE, None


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

    @abstractmethod
    def sweep(self, sweep: Sweep, step: Step, inputs: Tensor) -> None:
        """Pass over `self.table` once, without waiting for the device."""

    def run(self, step: Step, inputs: Tensor) -> Iterator[None]:
        first, second = sweeps_of(step, self.plan)
        self.table.bind(step)
        self.sweep(first, step, inputs)
        yield
        if second is not None:
            self.sweep(second, step, inputs)
        self.table.release()

"""What a step is, as plain data. The optimizers write it and the backends read it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from sgdhess_fused.distributed.dtensor import local
from sgdhess_fused.update.scalars import Ledger

# A folded gradient divides h by the weight of g, so that weight cannot be zero. This one is below
# rounding. csrc/scalars.h has its twin.
LEAST_TAKE = 2.0**-50

Operands = Sequence[Tensor | None]


class Rule(IntEnum):
    SGD = 0
    NORMALIZED = 1
    ADAPTIVE = 2
    ADAM = 3


class Signal(IntEnum):
    """Inputs of a step that are known only on the device."""

    GRAD_SCALE = 0  # .grad is this many times g
    HVP_SCALE = 1
    FOUND_INF = 2
    MAY_BE_BLANK = 3  # a first step at lr 0, which leaves no trace if g is zero too
    SQUARED_NORM = 4  # G², if the step is folded


class Group(NamedTuple):
    """One parameter group's options, in the terms that all rules share."""

    lr: float | Tensor  # a tensor only if reading it would wait for a device
    keep: float  # the weight of m
    take: float  # the weight of g
    decay: float
    correction: float
    sign: float
    nesterov: float = 0.0
    K: float = 0.0
    w: float = 0.0
    beta2: float = 0.0
    eps: float = 0.0

    def adaptive_rates(self, last_eta: Tensor, past_squared_norms: Tensor) -> tuple[Tensor, Tensor]:
        """Algorithm 3's η and α."""
        lr = self.lr.to(last_eta).reshape(()) if isinstance(self.lr, Tensor) else self.lr
        eta = lr / (self.w + past_squared_norms) ** (1 / 3)
        return eta, (2 * self.K * last_eta * eta).clamp(max=1)


@dataclass(frozen=True)
class Slot:
    """One parameter that has state.

    Buffers are looked up, not held, so that moving the state elsewhere frees them. They are dense
    and share one element order; so does the weight, unless it has gaps.
    """

    index: int  # among all of the optimizer's parameters
    row: int  # in the ledger
    group: int
    replicas: int  # ranks that add this same shard to the sums
    param: Tensor
    state: dict[str, Any]
    momentum_key: str
    second_key: str

    @property
    def weight(self) -> Tensor:
        return local(self.param)

    @property
    def momentum(self) -> Tensor:
        return local(self.state[self.momentum_key])

    @property
    def second(self) -> Tensor | None:
        """Nesterov's direction g + μm, or Adam's v."""
        return local(self.state[self.second_key]) if self.second_key in self.state else None

    @property
    def compensation(self) -> Tensor | None:
        return local(self.state["compensation"]) if "compensation" in self.state else None


@dataclass(frozen=True)
class Plan:
    """One device's share of the optimizer. It is replaced when any of its tensors moves."""

    device: torch.device
    ledger: Ledger
    slots: list[Slot]


@dataclass
class Step:
    rule: Rule
    groups: list[Group]
    grads: Operands  # by `Slot.index`; None passes a parameter over
    hvps: Operands  # by `Slot.index`; None stands for zero
    max_norm: float = math.inf
    folded: bool = False  # the gradients already hold g + c·h
    lookahead: bool = False
    skip_nonfinite: bool = False
    may_be_blank: bool = False
    spread: bool = False  # over several devices or ranks

    @property
    def may_skip(self) -> bool:
        """Whether the sums must be known before anything is written."""
        return self.skip_nonfinite or self.may_be_blank

    @property
    def needs_sums(self) -> bool:
        """Whether the step cannot end before the sums are global."""
        sums_norms = self.rule is Rule.ADAPTIVE and self.spread and not self.folded
        has_norm = self.rule is Rule.NORMALIZED or self.max_norm < math.inf
        return has_norm or sums_norms or self.may_skip


class Runner(Protocol):
    """A backend, bound to a plan and to operands of the dtypes and strides that `step` has."""

    def __init__(self, plan: Plan, step: Step) -> None: ...

    def run(self, step: Step, signals: Tensor) -> Iterator[None]:
        """Take the step, pausing once when `plan.ledger.sums` holds this device's sums.

        If `step.needs_sums`, the caller makes them global during the pause.
        """


def real_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of the arithmetic and of the momentum."""
    return torch.float64 if dtype == torch.float64 else torch.float32

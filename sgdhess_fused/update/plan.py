"""What a step is, as plain data. The backends read it, and nothing changes it once it is built."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from sgdhess_fused.distributed.dtensor import local
from sgdhess_fused.update.atomic import Write
from sgdhess_fused.update.rule import GroupOptions, ParamState, Rule
from sgdhess_fused.update.scalars import DeviceScalars

Operands = Sequence[Tensor | None]
CLIP_EPS = 1e-6  # as in clip_grad_norm_
SAFE_NORM = 2.0**60  # fp32 holds the squares of a gradient that is clipped to this


class PlannedParam(NamedTuple):
    """One parameter that has state.

    Buffers are looked up, not held, so that moving the state elsewhere frees them. They are dense
    and share one element order; so does the weight, unless it has gaps.
    """

    position: int  # among all of the optimizer's parameters
    row: int  # of its device scalars
    group: int
    replicas: int  # ranks that add this same shard to the sums
    param: Tensor
    states: Mapping[Tensor, ParamState]
    rule: Rule

    @property
    def weight(self) -> Tensor:
        return local(self.param)

    @property
    def momentum(self) -> Tensor:
        return local(self.states[self.param][self.rule.momentum_key])

    @property
    def second(self) -> Tensor | None:
        return self._buffer(self.rule.second_key)

    @property
    def compensation(self) -> Tensor | None:
        return self._buffer("compensation")

    def _buffer(self, key: str) -> Tensor | None:
        state = self.states[self.param]
        return local(state[key]) if key in state else None


class Plan(NamedTuple):
    """One device's share of the optimizer. It is replaced when any of its tensors moves."""

    device: torch.device
    scalars: DeviceScalars
    params: tuple[PlannedParam, ...]
    is_partial: bool  # other devices or ranks hold the rest of each sum


class DeviceInputs(NamedTuple):
    """Inputs of a step that are known only on the device, in the order of csrc/layout.h."""

    grad_scale: Tensor | None = None  # .grad is this many times g
    hvp_scale: Tensor | None = None
    found_inf: Tensor | None = None
    may_be_state_init: Tensor | None = None  # a first step at lr 0: no trace if g is zero too
    squared_norm: Tensor | None = None  # G², if the gradients are corrected


class Step(NamedTuple):
    rule: Rule
    groups: Sequence[GroupOptions]
    grads: Operands  # by `PlannedParam.position`; None passes a parameter over
    hvps: Operands  # likewise; None stands for zero
    inputs: DeviceInputs
    max_norm: float
    grad_is_corrected: bool  # the gradients already hold g + c·h
    lookahead: bool
    skip_nonfinite: bool
    max_grad_norm: float = 0.0  # 0 for none

    @property
    def needs_momentum_norm(self) -> bool:
        return self.rule.needs_momentum_norm or self.max_norm < math.inf

    @property
    def sums_gradient(self) -> bool:
        """Whether the rule needs ‖g‖², and neither `correct()` nor the clip has found it."""
        return self.rule.needs_gradient_norm and not (self.grad_is_corrected or self.max_grad_norm)

    @property
    def checks_moments(self) -> bool:
        """Whether the step may be skipped, and only the new moments' sums can tell."""
        may_skip = self.skip_nonfinite or self.inputs.may_be_state_init is not None
        # Through a norm, one weight that is not finite would spoil them all.
        return may_skip and (self.needs_momentum_norm or not 0 < self.max_grad_norm <= SAFE_NORM)

    def needs_sums(self, plan: Plan) -> bool:
        """Whether the step cannot end before the moments' sums are global."""
        joins_norms = self.sums_gradient and plan.is_partial
        return self.needs_momentum_norm or joins_norms or self.checks_moments


class Runner(Protocol):
    """A backend, bound to a plan and to operands of the dtypes and strides that `step` has.

    A step calls its three methods in order. The first two change no weight and no state. Where
    one leaves the device's part of some sums, the caller makes them global.
    """

    def __init__(self, plan: Plan, step: Step) -> None: ...

    def prepare(self, step: Step, inputs: Tensor) -> None:
        """Begin a step, and with max_grad_norm fill `plan.scalars.gradient_sums`.

        `inputs` is `step.inputs` as one tensor on the device.
        """

    def measure(self, step: Step, inputs: Tensor) -> None:
        """If the step needs sums and the plan is partial, fill `plan.scalars.sums`."""

    def writes(self, step: Step, inputs: Tensor) -> list[Write]:
        """The rest of the step, in order. Each allocates nothing and is harmless to repeat."""

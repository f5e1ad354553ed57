"""The plain data that a backend is given: a `Plan` of buffers, and the `Step` to take on them."""

import math
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from sgdhess_fused.distributed.dtensor import local
from sgdhess_fused.update.rule import GroupOptions, Rule, State
from sgdhess_fused.update.scalars import DeviceScalars

Operands = Sequence[Tensor | None]
CLIP_EPS = 1e-6  # as in clip_grad_norm_
SAFE_NORM = 2.0**60  # The squares of a gradient that is clipped to this norm fit in fp32.


class PlannedParam(NamedTuple):
    """A parameter that has state.

    Its buffers are looked up on each use, so that the plan does not keep them alive. They are
    dense and have the same element order as the weight, unless the weight has gaps.
    """

    position: int  # its index among all of the optimizer's parameters
    row: int  # its row in `DeviceScalars.param_scalars`
    group: int
    replicas: int  # how many ranks add this same shard to the sums
    param: Tensor
    states: State
    rule: Rule

    @property
    def weight(self) -> Tensor:
        return local(self.param)

    @property
    def momentum(self) -> Tensor:
        return local(self.states[self.param][self.rule.momentum_key])

    @property
    def second(self) -> Tensor | None:
        return local(self.states[self.param].get(self.rule.second_key))

    @property
    def compensation(self) -> Tensor | None:
        return local(self.states[self.param].get("compensation"))

    @property
    def trend(self) -> Tensor | None:
        return local(self.states[self.param].get("trend"))

    @property
    def block_scales(self) -> Tensor | None:
        return self.states[self.param].get("block_scales")


class Plan(NamedTuple):
    """The parameters on one device. A plan is replaced when any of its tensors moves."""

    device: torch.device
    scalars: DeviceScalars
    params: tuple[PlannedParam, ...]
    default_inputs: Tensor  # `DeviceInputs` as a tensor, with both scales 1 and the rest 0
    is_partial: bool  # whether other devices or ranks hold the rest of each sum


class DeviceInputs(NamedTuple):
    """The inputs of a step that stay on the device, in the order of csrc/layout.h."""

    grad_scale: Tensor | None = None  # the loss scale in .grad
    hvp_scale: Tensor | None = None
    found_inf: Tensor | None = None
    may_be_state_init: Tensor | None = None  # a first step with lr = 0, skipped if g is zero too
    squared_norm: Tensor | None = None  # ‖g‖², if the gradients are already corrected


class Sweep(IntEnum):
    """The passes that steps are made of. `Sweep` in csrc/layout.h has the same values."""

    SINGLE = 0  # Takes the whole step, when no part of it depends on a global sum.
    ACCUMULATE = 1  # Writes the new momentum and sums its squares.
    APPLY = 2  # Clips or normalizes the momentum, and moves the weights.
    MEASURE = 3  # Sums the squares of the new moments without writing, so the step can be skipped.
    UPDATE = 4  # Takes the whole step, given the sums of MEASURE.
    GRADIENT = 5  # Sums the squares of u, for max_grad_norm and skip_nonfinite.
    TO_ITERATE = 6  # Subtracts the look-ahead offset from the weights, and changes no scalar.
    RECORD_STEP = 7  # Stores d = weights − their earlier copy, and adds the new offset.


class Role(IntEnum):
    """What a sweep does with a parameter. `Role` in csrc/layout.h has the same values."""

    IDLE = 0  # It has no gradient, and is left alone.
    STEPS = 1  # It has a gradient.
    WATCHED = 2  # It has no gradient, but the wrapper records whatever its optimizer does to it.


class Step(NamedTuple):
    rule: Rule
    groups: Sequence[GroupOptions]
    grads: Operands  # indexed by `PlannedParam.position`; a parameter with None is left alone
    hvps: Operands  # indexed likewise; None stands for zero
    inputs: DeviceInputs
    max_norm: float = math.inf
    grad_is_corrected: bool = False  # whether the gradients already hold u
    lookahead: bool = False
    skip_nonfinite: bool = False
    max_grad_norm: float = 0.0  # zero turns this clip off
    wrapper_sweep: Sweep | None = None  # runs in place of the rule; see `TrackedUpdate`
    watched: frozenset[int] = frozenset()  # the positions that have `Role.WATCHED`
    part: range | None = None  # if set, the only positions that this step concerns

    def role(self, planned: PlannedParam) -> Role:
        if self.grads[planned.position] is None:
            return Role.IDLE
        return Role.WATCHED if planned.position in self.watched else Role.STEPS

    def trend(self, planned: PlannedParam) -> Tensor | None:
        """Return the parameter's trend, if it has one and this step updates it."""
        return planned.trend if self.role(planned) is Role.STEPS else None

    @property
    def needs_momentum_norm(self) -> bool:
        return self.rule.needs_momentum_norm or self.max_norm < math.inf

    @property
    def sums_gradient(self) -> bool:
        """Whether the rule needs ‖g‖², and neither `correct()` nor the clip has computed it."""
        return self.rule.needs_gradient_norm and not (self.grad_is_corrected or self.max_grad_norm)

    @property
    def checks_moments(self) -> bool:
        """Whether the sums of the new moments are needed to decide if the step is skipped."""
        may_skip = self.skip_nonfinite or self.inputs.may_be_state_init is not None
        # The clip's sums do not cover the weights, and one bad weight would spoil a norm of m.
        return may_skip and (self.needs_momentum_norm or not 0 < self.max_grad_norm <= SAFE_NORM)

    def sweeps(self, plan: Plan) -> list[Sweep]:
        if self.wrapper_sweep is not None:
            return [self.wrapper_sweep]
        first, checks_moments = [Sweep.GRADIENT] if self.max_grad_norm else [], self.checks_moments
        joins_gradient_sum = plan.is_partial and self.sums_gradient
        if not (checks_moments or self.needs_momentum_norm or joins_gradient_sum):
            return [*first, Sweep.SINGLE]
        # ACCUMULATE writes early, which is unsafe if adding up the ranks' sums then fails. It also
        # rounds m twice, which with the same random bits would be biased. Under look-ahead it
        # would round the weights twice, and 16-bit weights would lose more of their updates.
        if checks_moments or plan.is_partial or self.rule.rounds_state or self.lookahead:
            return [*first, Sweep.MEASURE, Sweep.UPDATE]
        return [*first, Sweep.ACCUMULATE, Sweep.APPLY]

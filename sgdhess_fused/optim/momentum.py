"""What the paper's three rules share: one momentum, with the decay as part of the objective."""

from collections.abc import Callable

import torch
from torch import Tensor

from sgdhess_fused.update.rule import (
    MIN_GRAD_COEF,
    GroupOptions,
    Moments,
    Move,
    ParamState,
    ParamValues,
    Rule,
    TorchCheckpoint,
    squared_norm,
    times,
)
from sgdhess_fused.update.scalars import ParamScalar


class MomentumRule(Rule):
    """m = momentum_coef·(m + γh) + α·g, and d = −η·m."""

    # The last two keys are those of the authors' class.
    torch_checkpoint = TorchCheckpoint(
        "SGD", "dampening", frozenset({"momentum_buffer", "displacement", "max_grad"})
    )
    momentum_key, second_key = "momentum_buffer", "direction"
    starts_from_gradient = True

    def direction_parts(self, state: ParamState) -> tuple[Tensor, Tensor | None]:
        return state[self.second_key if self.second_key in state else self.momentum_key], None

    def momentum_coef(self, group: GroupOptions, alpha: Tensor) -> Tensor:
        return torch.full_like(alpha, group.momentum_coef)

    def new_moments(
        self, old: ParamValues, group: GroupOptions, alpha: Tensor, *, grad_is_corrected: bool
    ) -> Moments:
        is_first_step = old.scalars[ParamScalar.STEP] == 0
        momentum_coef = torch.where(is_first_step, 0, self.momentum_coef(group, alpha))
        alpha = torch.where(is_first_step, 1, alpha)
        direction = old.momentum if old.second is None else old.second
        h = old.hvp + group.weight_decay * (old.scalars[ParamScalar.STEP_SCALE] * direction)
        m = (
            momentum_coef * old.momentum
            + times(momentum_coef * group.correction, h)
            + (alpha.clamp(min=MIN_GRAD_COEF) if grad_is_corrected else alpha) * old.grad
            + alpha * group.weight_decay * old.weight
        )
        g = old.grad + group.weight_decay * old.weight
        offset = old.scalars[ParamScalar.LOOKAHEAD_SCALE] * direction
        return Moments(m, g, squared_norm(old.grad), offset)

    def move(
        self,
        weight: Tensor,
        new: Moments,
        group: GroupOptions,
        scalars: Tensor,
        norm: Tensor,
        as_stored: Callable[[Tensor], Tensor],
    ) -> Move:
        m, g = new.momentum, new.second
        direction = as_stored(g + group.momentum_coef * m if group.nesterov else m)
        return Move(-scalars[ParamScalar.ETA], direction, -new.lookahead_offset, direction)

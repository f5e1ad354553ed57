"""AdamW with the Hessian correction. The paper leaves such a variant as future work."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from sgdhess_fused.optim.base import HessianOptimizer
from sgdhess_fused.optim.options import (
    defaults_from,
    extrapolation_options,
    number,
    plain_options,
    shared_options,
)
from sgdhess_fused.update import rule
from sgdhess_fused.update.rule import GroupOptions, Moments, Move, ParamValues, Rule
from sgdhess_fused.update.scalars import ParamScalar


class AdamRule(Rule):
    kernel = rule.RuleKernel.ADAM
    torch_checkpoint = rule.TorchCheckpoint(
        "AdamW", "amsgrad", frozenset({"step", "exp_avg", "exp_avg_sq"})
    )
    momentum_key, second_key = "exp_avg", "exp_avg_sq"
    second_is_variance = True
    decouples_weight_decay = True
    offers_extrapolation = True
    param_scalars = (*Rule.param_scalars, ParamScalar.STEP_EPS, *rule.EXTRAPOLATION_SCALARS)

    def read_group(self, group: Mapping[str, Any]) -> GroupOptions:
        if type(betas := group["betas"]) is not tuple:
            betas = plain_options({"betas": betas})["betas"]
        if type(betas) is not tuple or len(betas) != 2:
            raise ValueError(f"betas must be a pair of numbers, not {betas!r}.")
        beta1, beta2 = number("betas[0]", betas[0], below=1), number("betas[1]", betas[1], below=1)
        eps = number("eps", group["eps"])
        rest = shared_options(group) | extrapolation_options(group)
        return GroupOptions(momentum_coef=beta1, grad_coef=1 - beta1, beta2=beta2, eps=eps, **rest)

    def new_moments(
        self, old: ParamValues, group: GroupOptions, alpha: Tensor, *, grad_is_corrected: bool
    ) -> Moments:
        assert old.second is not None
        direction = old.momentum / (old.second.sqrt() + old.scalars[ParamScalar.STEP_EPS])
        direction = torch.where(old.second == 0, 0, direction)
        offset = rule.times(old.scalars[ParamScalar.LOOKAHEAD_SCALE], direction)
        u = old.grad + rule.times(group.correction * group.momentum_coef / alpha, old.hvp)
        v = group.beta2 * old.second + (1 - group.beta2) * u * u
        return Moments(
            group.momentum_coef * old.momentum + alpha * u, v, rule.squared_norm(v), offset
        )

    def move(
        self, x: Tensor, new: Moments, group: GroupOptions, scalars: Tensor, as_stored: Callable
    ) -> Move:
        step, lr = scalars[ParamScalar.STEP], scalars[ParamScalar.ETA]
        root = (1 - group.beta2**step).sqrt()
        scalars[ParamScalar.STEP_EPS] = group.eps * root
        v = as_stored(new.second)
        direction = new.momentum / (v.sqrt() + scalars[ParamScalar.STEP_EPS])
        shift = -new.lookahead_offset - lr * group.weight_decay * (x - new.lookahead_offset)
        return Move(-lr * root / (1 - group.momentum_coef**step), direction, shift)


class AdamHess(HessianOptimizer):
    """AdamW on a Hessian-corrected gradient.

    Let x be the weights, g the gradient, d the last step, H the Hessian of the loss over all
    parameters, and h = H·d. Step t computes::

        u = g + γ·β₁/(1−β₁)·h
        m = β₁m + (1−β₁)u
        v = β₂v + (1−β₂)u²
        d = −lr·(m/(1−β₁ᵗ)) / (√(v/(1−β₂ᵗ)) + eps)
        x += d − lr·λx

    With extrapolation, the step ends with a push along a slow average of all earlier steps::

        trend = ρ·trend + (1−ρ)·(d − lr·λx + the last push)
        x += b·lr/(the largest lr so far)·trend

    With correction=0 and no extrapolation it is torch.optim.AdamW, whose checkpoints it loads. An
    ordinary training loop needs `lookahead=True`. Without it, call
    `optimizer.correct(loss).backward()`, or use another mode that `HessianOptimizer` lists.

    Args:
        params: tensors, (name, tensor) pairs, or dicts that define parameter groups.
        lr: the learning rate, a number or a tensor of one element.
        betas: β₁ and β₂, each below 1.
        eps: keeps the denominator above zero.
        weight_decay: λ, decoupled as in AdamW. The decay is not part of d.
        correction: γ, the strength of the Hessian correction. 0 turns it off.
        lookahead: approximate h. Call `eval()` before you evaluate or export, and `train()` after.
        extrapolation: b, the strength of the push, below 1. 0 turns it off, and stores no trend.
        extrapolation_beta: ρ, below 1. The trend averages about 1/(1−ρ) steps.
        extrapolation_start: the number of steps that only build the trend, without a push.
        maximize, backend, skip_nonfinite, kahan, differentiable: see `HessianOptimizer`.
        max_correction, max_grad_norm, state_dtype, foreach, fused, capturable: likewise.
        amsgrad, decoupled_weight_decay: accepted as in torch, at AdamW's defaults.

    Example:
        >>> x = torch.ones(1, requires_grad=True)
        >>> optimizer = AdamHess([x], lr=0.25, betas=(0.5, 0.5), weight_decay=0, lookahead=True)
        >>> for _ in range(2):
        ...     optimizer.zero_grad()
        ...     (x.square().sum() / 2).backward()
        ...     optimizer.step()
        >>> optimizer.eval()
        >>> round(x.item(), 5)
        0.50309
    """

    rule = AdamRule()

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: Sequence[float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        correction: float = 0.1,
        maximize: bool = False,
        backend: str = "auto",
        skip_nonfinite: bool = False,
        kahan: bool = True,
        lookahead: bool = False,
        extrapolation: float = 0.0,
        extrapolation_beta: float = 0.99,
        extrapolation_start: int = 500,
        max_correction: float | None = 0.25,
        max_grad_norm: float | None = None,
        state_dtype: torch.dtype | str | None = None,
        foreach: bool | None = None,
        fused: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        amsgrad: bool = False,
        decoupled_weight_decay: bool = True,
    ) -> None:
        super().__init__(params, defaults_from(locals()))

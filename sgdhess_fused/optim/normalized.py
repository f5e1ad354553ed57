"""Algorithm 2 of the paper."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from sgdhess_fused.optim.base import HessianOptimizer
from sgdhess_fused.optim.momentum import MomentumRule
from sgdhess_fused.optim.options import backend_named_by, number, shared_options
from sgdhess_fused.update.rule import GroupOptions, Moments, Move, RuleKernel


class NormalizedRule(MomentumRule):
    kernel = RuleKernel.NORMALIZED
    needs_momentum_norm = True

    def read_group(self, group: Mapping[str, Any]) -> GroupOptions:
        momentum = number("momentum", group["momentum"], at_most=1)
        return GroupOptions(momentum_coef=momentum, grad_coef=1 - momentum, **shared_options(group))

    def move(
        self,
        weight: Tensor,
        new: Moments,
        group: GroupOptions,
        scalars: Tensor,
        norm: Tensor,
        as_stored: Callable[[Tensor], Tensor],
    ) -> Move:
        move = super().move(weight, new, group, scalars, norm, as_stored)
        return move._replace(scale=torch.where(norm == 0, 0, move.scale / norm))


class NormalizedSGDHess(HessianOptimizer):
    """Hessian-corrected momentum with steps of one length: the paper's Algorithm 2.

    With g the gradient, d the last step and h = H·d over all parameters::

        g += λx;  h += λd
        m = μ(m + γh) + (1−μ)g       m = g at a parameter's first step
        d = −lr·m/‖m‖                0 if ‖m‖ = 0; the norm spans all parameters
        x += d

    `HessianOptimizer` lists the ways to supply h, and `theory.normalized` gives the theorem's lr
    and momentum.

    Args:
        params: tensors, (name, tensor) pairs, or dicts that define parameter groups.
        lr: the length of every step, a number or a tensor of one element.
        momentum: μ, from 0 to 1.
        weight_decay: λ, as part of the objective.
        correction: γ, the strength of the Hessian term. 0 turns it off.
        maximize: ascend the loss; it negates g and h.
        backend: "auto", "native", "triton", "foreach" or "reference".
        skip_nonfinite: skip a step whose gradient or Hessian term holds inf or NaN.
        kahan: carry the rounding error of 16-bit weights into the next step.
        lookahead: approximate h by letting the weights rest ahead of the iterate.
        max_correction: the largest ‖c·h‖/‖g‖ of an exact term, or None.
        max_grad_norm: clip g and h as `clip_grad_norm_` would clip u, without writing `.grad`.
        state_dtype: torch.bfloat16 rounds the moments stochastically, and without `kahan` 16-bit
            weights too. None keeps them in fp32, or for fp64 weights in fp64.
        foreach, fused, capturable: torch's. foreach=True is backend="foreach"; the others ask
            for what backend="auto" does anyway.

    Raises:
        ValueError: an option is out of range, a parameter is listed twice or is not real, or an
            option of the whole optimizer differs between groups.
        RuntimeError: the named backend cannot run on the parameters' device, a parameter is
            sparse, or a data-parallel wrapper hides shards of the parameters.

    Example:
        >>> x = torch.ones(1, requires_grad=True)
        >>> optimizer = NormalizedSGDHess([x], lr=0.25)
        >>> for _ in range(2):
        ...     optimizer.zero_grad()
        ...     optimizer.correct(x.square().sum() / 2).backward()
        ...     optimizer.step()
        >>> round(x.item(), 5)
        0.5
    """

    rule = NormalizedRule()

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        momentum: float = 0.9,
        weight_decay: float = 0,
        *,
        correction: float = 1.0,
        maximize: bool = False,
        backend: str = "auto",
        skip_nonfinite: bool = False,
        kahan: bool = True,
        lookahead: bool = False,
        max_correction: float | None = None,
        max_grad_norm: float | None = None,
        state_dtype: torch.dtype | None = None,
        foreach: bool | None = None,
        fused: bool | None = None,
        capturable: bool = False,
    ) -> None:
        backend = backend_named_by(backend, foreach, fused, capturable)
        defaults = dict(
            lr=lr, momentum=momentum, weight_decay=weight_decay, correction=correction,
            maximize=maximize, backend=backend, skip_nonfinite=skip_nonfinite, kahan=kahan,
            lookahead=lookahead, max_correction=max_correction,
            max_grad_norm=max_grad_norm, state_dtype=state_dtype,
        )  # fmt: skip
        super().__init__(params, defaults)

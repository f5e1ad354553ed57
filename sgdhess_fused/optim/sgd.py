"""SGD with Hessian-corrected momentum: the authors' class, and Algorithm 1 of their paper."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from sgdhess_fused.optim.base import HessianOptimizer
from sgdhess_fused.optim.options import defaults_from, flag, number, shared_options
from sgdhess_fused.update import rule
from sgdhess_fused.update.rule import GroupOptions, Moments, Move, ParamValues, Rule
from sgdhess_fused.update.scalars import ParamScalar


class MomentumRule(Rule):
    """What the paper's three rules share: m = momentum_coef·(m + γh) + α·g, and d = −η·m."""

    # The last two keys are those that the authors' class saves.
    torch_checkpoint = rule.TorchCheckpoint(
        "SGD", "dampening", frozenset({"momentum_buffer", "displacement", "max_grad"})
    )
    momentum_key, second_key = "momentum_buffer", "direction"
    starts_from_gradient = True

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
            + rule.times(momentum_coef * group.correction, h)
            + (alpha.clamp(min=rule.MIN_GRAD_COEF) if grad_is_corrected else alpha) * old.grad
            + alpha * group.weight_decay * old.weight
        )
        g = old.grad + group.weight_decay * old.weight
        offset = old.scalars[ParamScalar.LOOKAHEAD_SCALE] * direction
        return Moments(m, g, rule.squared_norm(old.grad), offset)

    def move(
        self, x: Tensor, new: Moments, group: GroupOptions, scalars: Tensor, as_stored: Callable
    ) -> Move:
        m, g = new.momentum, new.second
        direction = as_stored(g + group.momentum_coef * m if group.nesterov else m)
        scale = self.step_scale(scalars[ParamScalar.ETA], new.norm)
        return Move(scale, direction, -new.lookahead_offset)

    def step_scale(self, eta: Tensor, momentum_norm: Tensor) -> Tensor:
        return -eta


class SGDRule(MomentumRule):
    kernel = rule.RuleKernel.SGD

    def read_group(self, group: Mapping[str, Any]) -> GroupOptions:
        momentum = number("momentum", group["momentum"])
        dampening = number("dampening", group["dampening"], at_most=1)
        nesterov = flag("nesterov", group["nesterov"])
        if nesterov and dampening:
            raise ValueError(f"nesterov=True needs dampening=0, not {dampening}.")
        coefs = dict(momentum_coef=momentum, grad_coef=1 - dampening if momentum else 1.0)
        return GroupOptions(**coefs, nesterov=float(nesterov), **shared_options(group))


class SGDHess(HessianOptimizer):
    """SGD whose momentum is corrected for the last step by a Hessian-vector product.

    Let x be the weights, g the gradient, d the last step, H the Hessian of the loss over all
    parameters, and h = H·d. Each step computes::

        g += λx;  h += λd
        m = μ(m + γh) + (1−τ)g       m = g at a parameter's first step, and at μ = 0
        m ·= min(1, max_norm/‖m‖)
        d = −lr·m                    with Nesterov, d = −lr(g + μm)
        x += d

    The positional arguments are those of torch.optim.SGD and of the SGDHess that the paper's
    authors published (arXiv:2103.03265). The paper's Algorithm 1 is
    `SGDHess(momentum=μ, dampening=μ, max_norm=G)`, where G bounds the gradient's norm. An ordinary
    training loop needs `lookahead=True`. Without it, call `optimizer.correct(loss).backward()`, or
    use another mode that `HessianOptimizer` lists.

    Args:
        params: tensors, (name, tensor) pairs, or dicts that define parameter groups.
        lr: the learning rate, a number or a tensor of one element.
        momentum: μ, the factor by which the momentum decays.
        dampening: τ, from 0 to 1.
        weight_decay: λ, an L2 penalty as in torch.optim.SGD.
        nesterov: step along g + μm. It needs dampening=0, and does not work with `correct()`.
        clip: accepted for the authors' programs. As in their code it has no effect; True warns.
        max_norm: if set, m is clipped to this norm over all parameters.
        correction: γ, the strength of the Hessian correction. 0 turns it off.
        lookahead: approximate h. Call `eval()` before you evaluate or export, and `train()` after.
        maximize, backend, skip_nonfinite, kahan, differentiable: see `HessianOptimizer`.
        max_correction, max_grad_norm, state_dtype, foreach, fused, capturable: likewise.

    Example:
        >>> x = torch.ones(1, requires_grad=True)
        >>> optimizer = SGDHess([x], lr=0.25, momentum=0.5)
        >>> for _ in range(2):
        ...     optimizer.zero_grad()
        ...     optimizer.correct(x.square().sum() / 2).backward()
        ...     optimizer.step()
        >>> round(x.item(), 5)
        0.46875
    """

    rule = SGDRule()

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        momentum: float = 0.9,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        clip: bool = False,
        *,
        max_norm: float | None = None,
        correction: float = 1.0,
        maximize: bool = False,
        backend: str = "auto",
        skip_nonfinite: bool = False,
        kahan: bool = True,
        lookahead: bool = False,
        max_correction: float | None = None,
        max_grad_norm: float | None = None,
        state_dtype: torch.dtype | str | None = None,
        foreach: bool | None = None,
        fused: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
    ) -> None:
        if nesterov and not number("momentum", momentum):
            raise ValueError("nesterov=True needs a momentum above 0.")
        super().__init__(params, defaults_from(locals()))
        if clip:
            warnings.warn(
                "clip=True has no effect, here or in the code of the paper's authors. To clip the "
                "momentum, pass max_norm.",
                stacklevel=2,
            )

"""SGD with Hessian-corrected momentum: the authors' class, and Algorithm 1 of their paper."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from sgdhess_fused.optim.base import HessianOptimizer
from sgdhess_fused.optim.momentum import MomentumRule
from sgdhess_fused.optim.options import backend_named_by, flag, number, shared_options
from sgdhess_fused.update.rule import GroupOptions, RuleKernel


class SGDRule(MomentumRule):
    kernel = RuleKernel.SGD

    def read_group(self, group: Mapping[str, Any]) -> GroupOptions:
        momentum = number("momentum", group["momentum"])
        dampening = number("dampening", group["dampening"], at_most=1)
        nesterov = flag("nesterov", group["nesterov"])
        if nesterov and dampening:
            raise ValueError(f"nesterov=True needs dampening=0, not {dampening}.")
        return GroupOptions(
            momentum_coef=momentum,
            grad_coef=1 - dampening if momentum else 1.0,
            nesterov=float(nesterov),
            **shared_options(group),
        )


class SGDHess(HessianOptimizer):
    """SGD whose momentum is carried to the present weights by a Hessian-vector product.

    With g the gradient, d the last step and h = H·d over all parameters::

        g += λx;  h += λd
        m = μ(m + γh) + (1−τ)g       m = g at a parameter's first step, and at μ = 0
        m ·= min(1, max_norm/‖m‖)
        d = −lr·m                    with Nesterov, d = −lr(g + μm)
        x += d

    The positional arguments are those of torch.optim.SGD and of the authors' class. The paper's
    Algorithm 1 is `SGDHess(momentum=μ, dampening=μ, max_norm=G)`. `HessianOptimizer` lists the
    ways to supply h.

    Args:
        params: tensors, (name, tensor) pairs, or dicts that define parameter groups.
        lr: the learning rate, a number or a tensor of one element.
        momentum: μ.
        dampening: τ, from 0 to 1.
        weight_decay: λ, as part of the objective.
        nesterov: step along g + μm. It needs dampening=0, and `correct()` cannot serve it.
        clip: accepted for the authors' programs. As there, it changes nothing; it warns.
        max_norm: the largest global norm of m, or None.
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
        state_dtype: torch.dtype | None = None,
        foreach: bool | None = None,
        fused: bool | None = None,
        capturable: bool = False,
    ) -> None:
        if nesterov and not number("momentum", momentum):
            raise ValueError("nesterov=True needs a momentum above 0.")
        backend = backend_named_by(backend, foreach, fused, capturable)
        defaults = dict(
            lr=lr, momentum=momentum, dampening=dampening, weight_decay=weight_decay,
            nesterov=nesterov, max_norm=max_norm, correction=correction, maximize=maximize,
            backend=backend, skip_nonfinite=skip_nonfinite, kahan=kahan, lookahead=lookahead,
            max_correction=max_correction,
            max_grad_norm=max_grad_norm, state_dtype=state_dtype,
        )  # fmt: skip
        super().__init__(params, defaults)
        if clip:
            warnings.warn(
                "clip=True changes nothing, as in the authors' code. max_norm clips the momentum.",
                stacklevel=2,
            )

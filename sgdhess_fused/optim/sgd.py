"""SGD with Hessian-corrected momentum: the authors' class, and Algorithm 1 of their paper."""

import warnings
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from sgdhess_fused.optim.base import HessianOptimizer
from sgdhess_fused.optim.options import flag, number, shared_terms
from sgdhess_fused.update.plan import Group, Rule


class SGDHess(HessianOptimizer):
    """m = μ(m + γ·H·d) + (1−τ)g, clipped to `max_norm`; d = −lr·m.

    The positional arguments are those of torch.optim.SGD and of the authors' class. Algorithm 1 is
    `SGDHess(momentum=μ, dampening=μ, max_norm=G)`. `HessianOptimizer` has the shared keywords.

    Args:
        momentum: μ. At 0, m = g.
        dampening: τ.
        weight_decay: λ, as part of the objective: g += λx and H·d += λd.
        nesterov: step along g + μm.
        clip: accepted for the authors' programs. As there, it changes nothing.
        max_norm: the largest global norm of m, or None.

    Example:
        >>> x = torch.ones(1, requires_grad=True)
        >>> optimizer = SGDHess([x], lr=0.25, momentum=0.5)
        >>> for _ in range(2):
        ...     optimizer.zero_grad()
        ...     optimizer.correct(x.square().sum() / 2).backward()
        ...     optimizer.step()
        >>> x.item()
        0.46875
    """

    rule = Rule.SGD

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
    ) -> None:
        if nesterov and not number("momentum", momentum):
            raise ValueError("nesterov=True needs a momentum above 0.")
        defaults = dict(
            lr=lr, momentum=momentum, dampening=dampening, weight_decay=weight_decay,
            nesterov=nesterov, max_norm=max_norm, correction=correction, maximize=maximize,
            backend=backend, skip_nonfinite=skip_nonfinite, kahan=kahan, lookahead=lookahead,
        )  # fmt: skip
        super().__init__(params, defaults)
        if clip:
            warnings.warn(
                "clip=True changes nothing, as in the authors' code. max_norm clips the momentum.",
                stacklevel=2,
            )

    def _read_group(self, group: Mapping[str, Any]) -> Group:
        momentum = number("momentum", group["momentum"])
        dampening = number("dampening", group["dampening"], at_most=1)
        nesterov = flag("nesterov", group["nesterov"])
        if nesterov and dampening:
            raise ValueError(f"nesterov=True needs dampening=0, not {dampening}.")
        take = 1 - dampening if momentum else 1.0
        return Group(keep=momentum, take=take, nesterov=float(nesterov), **shared_terms(group))

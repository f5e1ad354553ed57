"""Algorithm 2 of the paper."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from sgdhess_fused.optim.base import HessianOptimizer
from sgdhess_fused.optim.options import number, shared_terms
from sgdhess_fused.update.plan import Group, Rule


class NormalizedSGDHess(HessianOptimizer):
    """m = μ(m + γ·H·d) + (1−μ)g; d = −lr·m/‖m‖, so that `lr` is the length of every step.

    The norm is over all parameters. `HessianOptimizer` has the shared keywords.

    Args:
        momentum: μ.
        weight_decay: λ, as part of the objective: g += λx and H·d += λd.
    """

    rule = Rule.NORMALIZED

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
    ) -> None:
        defaults = dict(
            lr=lr, momentum=momentum, weight_decay=weight_decay, correction=correction,
            maximize=maximize, backend=backend, skip_nonfinite=skip_nonfinite, kahan=kahan,
            lookahead=lookahead,
        )  # fmt: skip
        super().__init__(params, defaults)

    def _read_group(self, group: Mapping[str, Any]) -> Group:
        momentum = number("momentum", group["momentum"], at_most=1)
        return Group(keep=momentum, take=1 - momentum, **shared_terms(group))

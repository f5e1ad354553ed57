"""Algorithm 3 of the paper."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from sgdhess_fused.optim.base import HessianOptimizer
from sgdhess_fused.optim.options import number, shared_terms
from sgdhess_fused.update.plan import Group, Rule


class AdaptiveSGDHess(HessianOptimizer):
    """m = (1−α)(m + γ·H·d) + αg, clipped to `max_norm`; d = −η_t·m.

    η_t = lr/(w + Σ_{i≤t−2} ‖g_i‖²)^⅓ and α = min(1, 2K·η_{t−1}·η_t) are worked out on the device;
    `stats()` reports them. `HessianOptimizer` has the shared keywords.

    Args:
        K: how fast the momentum forgets.
        w: stands in for the squared norms before there are any.
        weight_decay: λ, as part of the objective: g += λx and H·d += λd.
        max_norm: the largest global norm of m, or None.
    """

    rule = Rule.ADAPTIVE

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.1,
        K: float = 5.0,
        w: float = 1.0,
        weight_decay: float = 0,
        *,
        max_norm: float | None = None,
        correction: float = 1.0,
        maximize: bool = False,
        backend: str = "auto",
        skip_nonfinite: bool = False,
        kahan: bool = True,
        lookahead: bool = False,
    ) -> None:
        defaults = dict(
            lr=lr, K=K, w=w, weight_decay=weight_decay, max_norm=max_norm, correction=correction,
            maximize=maximize, backend=backend, skip_nonfinite=skip_nonfinite, kahan=kahan,
            lookahead=lookahead,
        )  # fmt: skip
        super().__init__(params, defaults)

    def _read_group(self, group: Mapping[str, Any]) -> Group:
        if group["lookahead"]:
            raise ValueError(
                "AdaptiveSGDHess cannot use lookahead=True: how far ahead to rest depends on the "
                "next step's α. Use correct(), or SGDHess."
            )
        K, w = (number(name, group[name], positive=True) for name in ("K", "w"))
        # keep and take come from α, on the device.
        return Group(keep=1.0, take=1.0, K=K, w=w, **shared_terms(group))

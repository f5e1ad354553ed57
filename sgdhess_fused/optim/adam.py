"""The per-coordinate variant, which the paper leaves as future work."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from sgdhess_fused.optim.base import HessianOptimizer
from sgdhess_fused.optim.options import number, shared_terms
from sgdhess_fused.update.plan import Group, Rule


class AdamHess(HessianOptimizer):
    """AdamW on u = g + γ·β₁/(1−β₁)·H·d, where d is AdamW's last step without its decay.

    With correction=0 it is torch.optim.AdamW, whose lr, betas, eps and weight_decay it takes and
    whose checkpoints it loads. `HessianOptimizer` has the shared keywords.
    """

    rule = Rule.ADAM

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        correction: float = 0.1,
        maximize: bool = False,
        backend: str = "auto",
        skip_nonfinite: bool = False,
        kahan: bool = True,
        lookahead: bool = False,
    ) -> None:
        defaults = dict(
            lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, correction=correction,
            maximize=maximize, backend=backend, skip_nonfinite=skip_nonfinite, kahan=kahan,
            lookahead=lookahead,
        )  # fmt: skip
        super().__init__(params, defaults)

    def _read_group(self, group: Mapping[str, Any]) -> Group:
        betas = group["betas"]
        if not isinstance(betas, Sequence) or len(betas) != 2:
            raise ValueError(f"betas must be a pair of numbers, not {betas!r}.")
        beta1, beta2 = number("betas[0]", betas[0], below=1), number("betas[1]", betas[1], below=1)
        eps = number("eps", group["eps"])
        return Group(keep=beta1, take=1 - beta1, beta2=beta2, eps=eps, **shared_terms(group))

"""STORM (Cutkosky and Orabona, 2019): momentum corrected by a second gradient."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor


class Storm(torch.optim.Optimizer):
    """d = g + (1−a)(d − g_old), η = k/(w + ΣG²)^⅓, a = min(1, cη²) with the last η, x −= η·d.

    `lr` is k. g_old is the previous weights' gradient on the same batch, so `step` runs its closure
    twice: at the current weights, then at the previous ones. G is ‖g‖ before decay.
    """

    def __init__(
        self, params: Iterable[Tensor], lr: float, c: float, w: float = 0.1, weight_decay: float = 0
    ) -> None:
        defaults = dict(lr=lr, c=c, w=w, weight_decay=weight_decay, squares=0.0, eta=None)
        super().__init__(params, defaults)
        if len(self.param_groups) != 1:
            raise ValueError("Storm takes one parameter group.")

    def _gradients(self, closure: Callable[[], Tensor]) -> tuple[Tensor, Tensor, list[Tensor]]:
        (group,) = self.param_groups
        self.zero_grad()
        with torch.enable_grad():
            loss = closure()
        norm = torch.nn.utils.get_total_norm([p.grad for p in group["params"]])
        return loss, norm, [p.grad.add(p, alpha=group["weight_decay"]) for p in group["params"]]

    @torch.no_grad()
    def step(self, closure: Callable[[], Tensor]) -> Tensor:
        (group,) = self.param_groups
        params = group["params"]
        current = [p.clone() for p in params]
        loss, norm, directions = self._gradients(closure)
        if group["eta"] is not None:
            for p in params:
                p.copy_(self.state[p]["previous"])
            keep = 1 - min(1.0, group["c"] * group["eta"] ** 2)
            for p, d, old in zip(params, directions, self._gradients(closure)[2], strict=True):
                d.add_(self.state[p]["direction"] - old, alpha=keep)
        group["squares"] += norm.item() ** 2
        group["eta"] = group["lr"] / (group["w"] + group["squares"]) ** (1 / 3)
        for p, x, d in zip(params, current, directions, strict=True):
            torch.add(x, d, alpha=-group["eta"], out=p)
            self.state[p].update(previous=x, direction=d)
        return loss

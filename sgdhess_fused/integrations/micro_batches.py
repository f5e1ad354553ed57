"""What the trainer integrations share: which micro-batches to correct, and the call that does."""

import random
from typing import Any

from torch import Tensor

from sgdhess_fused.optim.base import HessianOptimizer

NO_DEEPSPEED = (
    "{} hands the optimizer flat copies of the parameters, which the Hessian term and the norms "
    "cannot span. Use DDP, sgdhess_fused.shard(model), or FSDP2 with lookahead=True."
)


def hessian_weight(every: int, step: int, position: int) -> float:
    """The `weight` for micro-batch number `position` of optimizer step number `step`.

    It is `every` for one micro-batch in `every`, and 0 for the rest. Each position has its turn
    once in each round of `every` steps, so the mean weight is 1 however long the window is.
    Nothing else goes in, so ranks and resumed runs agree.
    """
    check_every(every)
    # A fixed rotation could keep time with the epochs, and always miss their short last window.
    start = int(random.Random(step // every).random() * every)
    return float(every) if (start + step + position) % every == 0 else 0.0


def check_every(every: int) -> None:
    if type(every) is not int or every < 1:
        raise ValueError(f"correct_every must be a whole number, 1 or more, not {every!r}.")


def unwrapped(optimizer: Any) -> HessianOptimizer:
    """The optimizer inside Accelerate's or Lightning's wrapper."""
    while hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    if not isinstance(optimizer, HessianOptimizer):
        raise TypeError(
            f"{type(optimizer).__name__} takes no Hessian term. Use one of sgdhess_fused's "
            "optimizers; with correction=0, AdamHess is AdamW and SGDHess is SGD."
        )
    return optimizer


def looks_ahead(optimizer: HessianOptimizer) -> bool:
    return bool(optimizer.param_groups[0]["lookahead"])


def corrected(
    optimizer: HessianOptimizer, loss: Tensor, weight: float, factor: Tensor | float = 1.0
) -> Tensor:
    """`correct()` for a loss that a trainer has already multiplied by `factor`."""
    if looks_ahead(optimizer):
        return loss
    # AdaptiveSGDHess reads the gradient's norm, which must hold no loss scale or window length.
    return optimizer.correct(loss / factor, weight) * factor

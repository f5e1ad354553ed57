"""What the trainer integrations share: which micro-batches to correct, and the call that does."""

import random
from typing import Any

from torch import Tensor

from sgdhess_fused.hessian.corrected_loss import unscaled
from sgdhess_fused.optim.protocol import CorrectedOptimizer

NO_DEEPSPEED = (
    "{} hands the optimizer flat copies of the parameters, which the Hessian term and the norms "
    "cannot span. Use DDP or FSDP2."
)


def hessian_weight(every: int, step: int, position: int) -> float:
    """The `weight` for `correct()` that takes the term from one micro-batch in `every`.

    It is `every` for that micro-batch, and 0 for the rest. Each position has its turn once in each
    round of `every` steps, so the mean weight is 1 however long the window is. Nothing else goes
    in, so ranks and resumed runs agree.

    Args:
        every: one in how many.
        step: the number of the optimizer step.
        position: the number of the micro-batch within that step.

    Raises:
        ValueError: `every` is not a whole number above 0.

    Example:
        >>> sorted(hessian_weight(4, step=0, position=position) for position in range(4))
        [0.0, 0.0, 0.0, 4.0]
    """
    check_every(every)
    # A fixed rotation could keep time with the epochs, and always miss their short last window.
    start = int(random.Random(step // every).random() * every)
    return float(every) if (start + step + position) % every == 0 else 0.0


def check_every(every: int) -> None:
    """Check a value of `correct_every`.

    Args:
        every: the value.

    Raises:
        ValueError: it is not a whole number above 0.

    Example:
        >>> check_every(0)
        Traceback (most recent call last):
        ValueError: correct_every must be a whole number, 1 or more, not 0.
    """
    if type(every) is not int or every < 1:
        raise ValueError(f"correct_every must be a whole number, 1 or more, not {every!r}.")


def unwrapped(optimizer: Any) -> CorrectedOptimizer:
    """The optimizer inside Accelerate's or Lightning's wrapper.

    Args:
        optimizer: one of this package's, inside any number of wrappers.

    Raises:
        TypeError: the innermost is another optimizer.

    Example:
        >>> optimizer = SGDHess([torch.ones(1, requires_grad=True)])
        >>> unwrapped(optimizer) is optimizer
        True
    """
    while hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    if not isinstance(optimizer, CorrectedOptimizer):
        raise TypeError(
            f"{type(optimizer).__name__} takes no Hessian term. Wrap it in HessianCorrected, "
            "or use one of sgdhess_fused's optimizers. For a baseline, set correction=0."
        )
    return optimizer


def looks_ahead(optimizer: CorrectedOptimizer) -> bool:
    """Whether a plain backward pass serves the optimizer.

    Args:
        optimizer: one of this package's.

    Example:
        >>> looks_ahead(SGDHess([torch.ones(1, requires_grad=True)], lookahead=True))
        True
    """
    return bool(optimizer.param_groups[0]["lookahead"])


def corrected(
    optimizer: CorrectedOptimizer, loss: Tensor, weight: float, factor: Tensor | float = 1.0
) -> Tensor:
    """`correct(loss / factor, weight) * factor`, or under look-ahead `loss` itself.

    Args:
        optimizer: one of this package's.
        loss: a scalar that a trainer has already multiplied by `factor`.
        weight: multiplies the Hessian term.
        factor: the loss scale over the number of micro-batches in a step.

    Raises:
        ValueError, RuntimeError: as `correct()` does.

    Example:
        >>> x = torch.ones(1, requires_grad=True)
        >>> corrected(SGDHess([x]), x.square().sum() / 4, weight=1.0, factor=0.25).item()
        0.25
    """
    if looks_ahead(optimizer):
        return loss
    # AdaptiveSGDHess reads the gradient's norm, which must hold no loss scale or window length.
    return optimizer.correct(unscaled(loss, factor), weight) * factor

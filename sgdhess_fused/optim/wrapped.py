"""What `HessianCorrected` needs to know of another package's optimizer, and which it refuses."""

import inspect
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from torch.optim import Optimizer

from sgdhess_fused.optim.options import number
from sgdhess_fused.optim.protocol import CorrectedOptimizer

# Methods that give away an optimizer whose weights are not its iterate, and what it is.
_OWN_POINT = {
    "train": "a schedule-free optimizer, or a trainer's wrapper",
    "backup_and_load_cache": "Lookahead's slow weights",
    "first_step": "a sharpness-aware step",
    "ascent_step": "a sharpness-aware step",
    "perturb_weights": "a sharpness-aware step",
}
_being_stepped: weakref.WeakSet[Optimizer] = weakref.WeakSet()


def momentum_of(group: Mapping[str, Any]) -> float:
    """β: the group's first of `betas`, or else its `momentum`, or else 0."""
    if (beta := (group.get("betas") or [None])[0]) is not None:
        return number("betas[0]", beta, below=1)
    return number("momentum", group.get("momentum") or 0.0, below=1)


def check_wrappable(optimizers: Sequence[Any]) -> None:
    if not optimizers:
        raise ValueError("HessianCorrected needs an optimizer: HessianCorrected(AdamW(...)).")
    for optimizer in optimizers:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(
                f"HessianCorrected takes built optimizers, each as an argument of its own, not a "
                f"{type(optimizer).__name__}: HessianCorrected(muon, adamw)."
            )
        if problem := _problem(optimizer):
            raise ValueError(f"HessianCorrected cannot serve {type(optimizer).__name__}: {problem}")
    check_disjoint(optimizers)


def _problem(optimizer: Optimizer) -> str | None:
    if isinstance(optimizer, CorrectedOptimizer):
        return "it has a Hessian term of its own. Use it by itself, or wrap torch's SGD or AdamW."
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        return "its step needs a closure, to take gradients of its own. Use one that does not."
    for method, kind in _OWN_POINT.items():
        if hasattr(optimizer, method):
            return (
                f"it moves the weights to a point of its own ({kind}), so their change is not its "
                "step, and it may need a closure. Wrap the plain optimizer underneath, or another."
            )
    if not any(map(momentum_of, optimizer.param_groups)):
        return (
            "it has no momentum to correct. Give it a `momentum` or `betas` above 0, or leave it "
            "out of the wrapper."
        )
    return None


def check_disjoint(optimizers: Sequence[Optimizer]) -> None:
    owners: dict[int, int] = {}
    for index, optimizer in enumerate(optimizers):
        for param in (param for group in optimizer.param_groups for param in group["params"]):
            if (owner := owners.setdefault(id(param), index)) != index:
                raise ValueError(
                    f"A parameter of shape {tuple(param.shape)} is in two optimizers, "
                    f"{type(optimizers[owner]).__name__} and {type(optimizer).__name__}, and would "
                    "be stepped twice. Give each parameter to one."
                )


def step_each(optimizers: Sequence[Optimizer]) -> None:
    for optimizer in optimizers:
        _being_stepped.add(optimizer)
        try:
            optimizer.step()
        finally:
            _being_stepped.discard(optimizer)


def refuse_steps_outside(wrapper: Optimizer, optimizers: Sequence[Optimizer]) -> None:
    """For as long as `wrapper` lives. It would not see such a step, and d would be wrong."""
    for optimizer in optimizers:
        weakref.finalize(wrapper, optimizer.register_step_pre_hook(_check_caller).remove)


def _check_caller(optimizer: Optimizer, *_: Any) -> None:
    if optimizer not in _being_stepped:
        raise RuntimeError(
            f"This {type(optimizer).__name__} is inside a HessianCorrected, so a step of its own "
            "would go uncorrected. Call the wrapper's step(), or give the wrapper to GradScaler."
        )

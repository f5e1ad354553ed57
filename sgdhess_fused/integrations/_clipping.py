"""Has the fused step clip in a trainer's place, where nothing could tell the difference."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from sgdhess_fused.integrations.micro_batches import unwrapped
from sgdhess_fused.optim.base import HessianOptimizer
from sgdhess_fused.torch_private.optim import step_pre_hooks

# Their own methods read no gradient between the clip and the step.
KNOWN = ("accelerate", "transformers", "lightning", "pytorch_lightning", "sgdhess_fused")


def defer_clip(
    wrapper: Any,
    params: Iterable[Tensor],
    max_norm: float,
    methods: Iterable[Callable[..., Any]],
) -> Tensor | None:
    """A tensor that the step fills with the norm, or None if the trainer must clip.

    `wrapper` is the optimizer as the trainer has it. `params` are those that it would clip, and
    `methods` take part in that or follow it.
    """
    optimizer, methods = unwrapped(wrapper), [*methods, wrapper.step]
    while wrapper is not optimizer:
        wrapper = wrapper.optimizer
        methods.append(wrapper.step)
    methods += step_pre_hooks(optimizer)

    def with_gradients(tensors: Iterable[Tensor]) -> set[int]:
        return {id(tensor) for tensor in tensors if tensor.grad is not None}

    if (
        isinstance(optimizer, HessianOptimizer)
        and all(str(getattr(m, "__module__", None)).partition(".")[0] in KNOWN for m in methods)
        and optimizer._device().type != "xla"  # there the clip also averages over the ranks
        and with_gradients(params) == with_gradients(optimizer._params())
    ):
        return optimizer._defer_clip(max_norm)
    return None

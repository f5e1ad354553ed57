"""Plugs `sgdhess_fused.checkpoint` into a Hugging Face model's own checkpointing points."""

from collections.abc import Callable
from functools import partial
from typing import Any

from sgdhess_fused.hessian.checkpoint import checkpoint


def enable_checkpointing(model: Any) -> None:
    """Run each layer through `sgdhess_fused.checkpoint` while the model is in train mode.

    It takes the place of the model's own switch and of `TrainingArguments`' one, either of which
    would put torch's checkpoint back.

    Args:
        model: a transformers model, or a peft model around one.

    Raises:
        ValueError: the model has no checkpointing points.

    Example:
        >>> from transformers import GPT2Config, GPT2Model
        >>> model = GPT2Model(GPT2Config(n_layer=1, n_head=1, n_embd=8))
        >>> enable_checkpointing(model)
        >>> model.is_gradient_checkpointing
        True
    """
    if not getattr(model, "supports_gradient_checkpointing", False):
        raise ValueError(
            f"{type(model).__name__} is not a transformers model that supports checkpointing. "
            "Call `sgdhess_fused.checkpoint(block, x)` in its forward instead."
        )
    # The public switch takes no function.
    model._set_gradient_checkpointing(enable=True, gradient_checkpointing_func=_checkpoint_layer)


def _checkpoint_layer(layer: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    # transformers binds keyword arguments beforehand, where their gradients would be out of sight.
    if isinstance(layer, partial):
        return checkpoint(layer.func, *layer.args, *args, **(layer.keywords | kwargs))
    return checkpoint(layer, *args, **kwargs)

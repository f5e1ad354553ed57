"""Gives the gradients from torch's fused attention kernels a derivative of their own."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from sgdhess_fused.devices import autocast_disabled
from sgdhess_fused.hessian.derivatives import fused, refusals
from sgdhess_fused.hessian.derivatives.attention_maths import Settings
from sgdhess_fused.hessian.derivatives.entries import Gradients, refuse_third_derivative
from sgdhess_fused.torch_private import node_types
from sgdhess_fused.torch_private.autograd import node_type, saved


def key_count(node: Node) -> int:
    return saved(node, "key")[0].shape[2]


def gradients(node: Node, grads: Gradients, output_grad: Tensor) -> Gradients:
    """Return `grads`, as `node`'s kernel computed them, attached to what they depend on."""
    layout = node_types.ATTENTION[node_type(node)]
    names = ["query", "key", "value", "output", "scale", "is_causal", "dropout_p"]
    if layout.bias_name:
        names.append(layout.bias_name)
    query, key, value, output, scale, is_causal, dropout_p, *bias = saved(node, *names)
    if dropout_p:
        raise RuntimeError(refusals.ATTENTION_DROPOUT)
    causal_offset = key.shape[2] - query.shape[2] if layout.causal_from_bottom_right else 0
    settings = Settings(
        scale=query.shape[3] ** -0.5 if scale is None else scale,
        causal_offset=causal_offset if is_causal else None,
    )
    return _AttentionGradients.apply(
        output_grad, query, key, value, bias[0] if bias else None, output.detach(), grads, settings
    )


def token_major_gradients(node: Node, grads: Gradients, output_grad: Tensor) -> Gradients:
    """The same for the memory-efficient kernel called directly, as `causal_lower_right` does."""
    *tensors, bias, starts, mask_type, scale, dropout_p = saved(node, *node_types.TOKEN_MAJOR_SAVES)
    if starts is not None or dropout_p:
        raise RuntimeError(refusals.RAW_ATTENTION)
    query, key, value, output = _heads_swapped(tensors)
    settings = Settings(
        scale=query.shape[3] ** -0.5 if scale is None else scale,
        # No mask, causal from the top left, and from the bottom right.
        causal_offset=[None, 0, key.shape[2] - query.shape[2]][mask_type],
    )
    grads = (*_heads_swapped(grads[:3]), *grads[3:])
    found = _AttentionGradients.apply(
        output_grad.transpose(1, 2), query, key, value, bias, output.detach(), grads, settings
    )
    return *_heads_swapped(found[:3]), *found[3:]


def _heads_swapped(tensors: Sequence[Tensor | None]) -> list[Any]:
    return [None if tensor is None else tensor.transpose(1, 2) for tensor in tensors]


class _AttentionGradients(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        output_grad: Tensor,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        bias: Tensor | None,
        output: Tensor,
        grads: Gradients,
        settings: Settings,
    ) -> Gradients:
        ctx.save_for_backward(output_grad, output, query, key, value, bias)
        ctx.settings = settings
        return tuple(None if grad is None else grad.detach() for grad in grads)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> Gradients:
        refuse_third_derivative("Fused attention", refusals.USE_MATH_ATTENTION)
        output_grad, output, *inputs = ctx.saved_tensors
        tangents: list[Tensor | None] = [
            torch.zeros_like(argument) if tangent is None else tangent
            for argument, tangent in zip(inputs[:3], incoming[:3], strict=True)
        ]
        # Only the memory-efficient kernel gives the bias a gradient.
        tangents.append(incoming[3] if len(incoming) == 4 else None)
        with autocast_disabled([output]):
            found = fused.ATTENTION(
                [*inputs, *tangents], output, output_grad, *ctx.settings, ctx.needs_input_grad[4]
            )
        return *found, *[None] * (len(ctx.needs_input_grad) - len(found))

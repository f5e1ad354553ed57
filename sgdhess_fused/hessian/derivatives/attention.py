"""Gives the gradients from torch's fused attention kernels a derivative of their own."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from sgdhess_fused.hessian.derivatives import compile_attention
from sgdhess_fused.hessian.derivatives.attention_maths import Operands, Settings, second_derivative
from sgdhess_fused.torch_private import autograd as private
from sgdhess_fused.torch_private.compile import is_stand_in

Gradients = tuple[Tensor | None, ...]


def differentiable_attention_gradients(
    node: Node, grads: Gradients, output_grad: Tensor
) -> Gradients:
    """Return `grads`, as `node`'s kernel computed them, attached to what they depend on."""
    layout = private.ATTENTION_NODES[private.kind(node)]
    names = ["query", "key", "value", "output", "scale", "is_causal", "dropout_p"]
    if layout.bias_name:
        names.append(layout.bias_name)
    query, key, value, output, scale, is_causal, dropout_p, *bias = private.saved(node, *names)
    if dropout_p:
        raise RuntimeError(
            "scaled_dot_product_attention ran a fused kernel with dropout, whose mask cannot be "
            "recovered for the Hessian term. Run the forward pass inside "
            "`with sgdhess_fused.twice_differentiable():`."
        )
    causal_offset = key.shape[2] - query.shape[2] if layout.causal_from_bottom_right else 0
    settings = Settings(
        scale=query.shape[3] ** -0.5 if scale is None else scale,
        causal_offset=causal_offset if is_causal else None,
    )
    return _AttentionGradients.apply(
        output_grad, query, key, value, bias[0] if bias else None, output.detach(), grads, settings
    )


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
        if torch.is_grad_enabled():
            raise RuntimeError(
                "Fused attention has a second derivative but no third: backpropagate a corrected "
                "loss without `create_graph=True`."
            )
        output_grad, output, *arguments = ctx.saved_tensors
        query_dot, key_dot, value_dot = (
            torch.zeros_like(argument) if tangent is None else tangent
            for argument, tangent in zip(arguments[:3], incoming[:3], strict=True)
        )
        # Only the memory-efficient kernel gives the bias a gradient.
        bias_dot = incoming[3] if len(incoming) == 4 else None
        maths = compile_attention.second_derivative if is_stand_in(output) else second_derivative
        with torch.autocast(output.device.type, enabled=False):
            grads_dot, output_dot = maths(
                Operands(*arguments),
                Operands(query_dot, key_dot, value_dot, bias_dot),
                output,
                output_grad,
                ctx.settings,
                for_bias=ctx.needs_input_grad[4],
            )
        return output_dot, *grads_dot, None, None, None

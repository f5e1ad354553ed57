"""Hooks that correct the autograd nodes whose second derivative torch lacks or gets wrong.

A hook stays on its node for good. It holds no reference, and leaves a plain backward alone.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.autograd.graph import Node

from sgdhess_fused.hessian.derivatives import dtensor as tensor_parallel
from sgdhess_fused.hessian.derivatives.attention import (
    Gradients,
    differentiable_attention_gradients,
)
from sgdhess_fused.torch_private import autograd as private

_HOOKED = "sgdhess_fused.hooked"


def hook_once(node: Node, hook: Callable[[Gradients, Gradients], Gradients | None]) -> None:
    if not is_hooked(node):
        node.metadata[_HOOKED] = True  # type: ignore[index]
        node.register_hook(hook)


def is_hooked(node: Node) -> bool:
    return _HOOKED in node.metadata  # type: ignore[operator]


def repair_forward_node(node: Node) -> None:
    """Make the gradients that `node` goes on to compute differentiable, if they are not."""
    if private.kind(node) in _REPLACEMENTS:
        hook_once(node, _replace_gradients)


def repair_gradient_node(node: Node) -> None:
    """Let d's `padding_idx` row count, if `node` differentiates an embedding's gradient.

    That row gets no gradient from the lookup, but it still moves, through weight decay or a tied
    output layer, and the other gradients change with it. torch's formula zeroes it.
    """
    if private.kind(node) == private.EMBEDDING_GRADIENT_NODE and private.has_padding_row(node):
        hook_once(node, _look_up_every_row)


def _look_up_every_row(grads: Gradients, incoming: Gradients) -> Gradients | None:
    if grads[0] is None or incoming[0] is None:
        return None
    (indices,) = private.saved(private.running_node(), "indices")
    return (torch.embedding(incoming[0], indices),)


def _replace_gradients(grads: Gradients, incoming: Gradients) -> Gradients | None:
    if not torch.is_grad_enabled() or incoming[0] is None:
        return None
    node = private.running_node()
    return _REPLACEMENTS[private.kind(node)](node, grads, incoming[0])


def _weight_norm_gradients(node: Node, grads: Gradients, weight_grad: Tensor) -> Gradients:
    """Recompute them: torch's formula treats the saved norm as a constant."""
    v, g, dim = private.saved(node, "v", "g", "dim")
    dtype = torch.promote_types(v.dtype, torch.float32)
    wide_v, weight_grad = v.to(dtype), weight_grad.to(dtype)
    norm = torch.norm_except_dim(wide_v, 2, dim)
    direction = wide_v / norm
    g_grad = (weight_grad * direction).sum_to_size(norm.shape)
    v_grad = g.reshape(norm.shape) / norm * (weight_grad - direction * g_grad)
    return (
        None if grads[0] is None else v_grad.to(v.dtype),
        None if grads[1] is None else g_grad.reshape(g.shape).to(g.dtype),
    )


def _hardsigmoid_gradients(node: Node, grads: Gradients, output_grad: Tensor) -> Gradients:
    (x,) = private.saved(node, "self")
    return (None if grads[0] is None else torch.where(x.abs() < 3, output_grad / 6, 0),)


_REPLACEMENTS: dict[str, Callable[[Node, Gradients, Tensor], Gradients]] = {
    **dict.fromkeys(private.ATTENTION_NODES, differentiable_attention_gradients),
    **tensor_parallel.REPLACEMENTS,
    private.WEIGHT_NORM_NODE: _weight_norm_gradients,
    private.HARDSIGMOID_NODE: _hardsigmoid_gradients,
}

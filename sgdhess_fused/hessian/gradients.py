"""Gradients whose own derivative is exact, or an error that says why it would not be."""

import contextlib
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from sgdhess_fused.hessian.derivatives import fast_path as rewiring
from sgdhess_fused.hessian.derivatives import refusals, repairs
from sgdhess_fused.hessian.derivatives.graph import nodes_behind
from sgdhess_fused.torch_private import autograd as private


def differentiable_gradients(
    loss: Tensor | Sequence[Tensor],
    params: Iterable[Tensor],
    seed: Tensor | Sequence[Tensor] | None = None,
    *,
    allow_opaque: bool = False,
    values: bool = True,
) -> tuple[Tensor | None, ...]:
    """`autograd.grad(loss, params, seed, create_graph=True, allow_unused=True)`, made exact.

    Raises RuntimeError, with the remedy, where the result could not be differentiated correctly.
    `allow_opaque` lets through custom Functions that hide their backward, to measure the damage.
    `values=False` saves work, but leaves gradients that are good only for differentiating.
    """
    outputs = [loss] if isinstance(loss, Tensor) else list(loss)
    params = list(params)
    nodes = list(nodes_behind(outputs))
    for node in nodes:
        refusals.refuse_before_backward(node)
        repairs.repair_forward_node(node)
        if not allow_opaque:
            refusals.refuse_if_opaque(node)
    # A parameter's hook sees the gradient that reaches `.grad`. Run here too, it would act twice.
    with autocast_disabled([*outputs, *params]), private.gradient_hooks_muted(params):
        grads = rewiring.gradients(outputs, nodes, params, seed, values=values)
    for node in nodes_behind(grads):
        if not (allow_opaque and private.kind(node) == private.ONCE_DIFFERENTIABLE_NODE):
            refusals.refuse_after_backward(node)
        repairs.repair_gradient_node(node)
    return grads


def check_gradient_graph(grads: Iterable[Tensor | None]) -> None:
    """Ready the gradients of `backward(create_graph=True)` for a product, or raise RuntimeError.

    The first backward is over, so of the repairs only that of `padding_idx` is still possible.
    """
    for node in nodes_behind(grads):
        refusals.refuse_after_backward(node)
        refusals.refuse_if_once_differentiable(node)
        repairs.repair_gradient_node(node)


def autocast_disabled(tensors: Iterable[Tensor]) -> contextlib.ExitStack:
    """A backward pass started under autocast would redo fp32 regions in 16 bits."""
    stack = contextlib.ExitStack()
    for device_type in {tensor.device.type for tensor in tensors}:
        if torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type):
            stack.enter_context(torch.autocast(device_type, enabled=False))
    return stack

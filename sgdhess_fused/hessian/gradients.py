"""Gradients whose own derivative is exact, or an error that says why it would not be."""

import contextlib
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from sgdhess_fused.hessian.derivatives import dtensor, fast_path, registry
from sgdhess_fused.hessian.derivatives.entries import Gradients, Stage
from sgdhess_fused.hessian.derivatives.graph import Graph
from sgdhess_fused.torch_private.autograd import gradient_hooks_muted


def differentiable_gradients(
    loss: Tensor | Sequence[Tensor] | Graph,
    params: Iterable[Tensor],
    seed: Tensor | Sequence[Tensor] | None = None,
    *,
    allow_opaque: bool = False,
    values: bool = True,
) -> Gradients:
    """`autograd.grad(loss, params, seed, create_graph=True, allow_unused=True)`, made exact.

    Raises RuntimeError, with the remedy, where the result could not be differentiated correctly.
    `allow_opaque` lets through custom Functions that hide their backward, to measure the damage.
    `values=False` saves work, but leaves gradients that are good only for differentiating.
    """
    graph = loss if isinstance(loss, Graph) else Graph([loss] if isinstance(loss, Tensor) else loss)
    params, skip = list(params), registry.OPAQUE if allow_opaque else ()
    registry.prepare(graph, Stage.LOSS, skip=skip)
    # A parameter's hook sees the gradient that reaches `.grad`. Run here too, it would act twice.
    with autocast_disabled([*graph.outputs, *params]), gradient_hooks_muted(params):
        grads = fast_path.gradients(graph, params, seed, values=values)
    registry.prepare(Graph(grads), Stage.GRADIENT, skip=skip)
    return grads


def drop_in_graph(grads: Iterable[Tensor | None]) -> Graph:
    """Ready the gradients of `backward(create_graph=True)` for a product, or raise RuntimeError."""
    graph = Graph(grads)
    dtensor.refuse_outside_shard(graph)
    registry.prepare(graph, Stage.DROP_IN)
    return graph


def autocast_disabled(tensors: Iterable[Tensor]) -> contextlib.ExitStack:
    """A backward pass started under autocast would redo fp32 regions in 16 bits."""
    stack = contextlib.ExitStack()
    for device_type in {tensor.device.type for tensor in tensors}:
        if torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type):
            stack.enter_context(torch.autocast(device_type, enabled=False))
    return stack

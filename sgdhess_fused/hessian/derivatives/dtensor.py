"""Second derivatives of DTensor's from_local, to_local and redistribute.

Depending on its version and the placements, torch computes their gradients outside autograd, or
takes a partial sum for a whole one on the way back. All three are linear, so the derivative of
their gradient is the operation itself, applied to the tangent.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from sgdhess_fused.distributed.dtensor import is_sharded
from sgdhess_fused.distributed.shard.collectives import SCATTER_NODE
from sgdhess_fused.hessian.derivatives.entries import Gradients, refuse_third_derivative
from sgdhess_fused.hessian.derivatives.graph import Graph
from sgdhess_fused.torch_private.autograd import leaf_of, saved, signed
from sgdhess_fused.torch_private.distributed import from_local_layout, to_local_placements

NOT_IN_DROP_IN = (
    "Under tensor parallelism, and through DTensor's from_local, to_local, full_tensor and "
    "redistribute, the graph of backward(create_graph=True) misses part of the Hessian "
    "term. Use optimizer.correct(loss).backward(), or lookahead=True."
)
Operation = Callable[[Any], Tensor]


class _LinearGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output_grad: Tensor, grads: Gradients, operation: Operation) -> Tensor:
        assert grads[0] is not None
        ctx.operation = operation
        ctx.set_materialize_grads(False)  # torch's zeros would be no DTensor
        return grads[0].detach()

    @staticmethod
    def backward(ctx: Any, tangent: Tensor | None) -> Gradients:
        refuse_third_derivative("Tensor parallelism", "Keep these layers whole on each rank")
        return None if tangent is None else ctx.operation(tangent), None, None


def _attached(grads: Gradients, output_grad: Tensor, operation: Operation) -> Gradients:
    if grads[0] is None:
        return grads
    return _LinearGradient.apply(output_grad, grads, operation), *grads[1:]


def from_local(node: Node, grads: Gradients, output_grad: Any) -> Gradients:
    from torch.distributed.tensor import DTensor

    mesh, placements = from_local_layout(node)
    shape, stride = output_grad.shape, torch.empty(output_grad.shape, device="meta").stride()

    def operation(tangent: Tensor) -> Tensor:
        return DTensor.from_local(
            tangent.contiguous(), mesh, placements, shape=shape, stride=stride
        )

    return _attached(grads, output_grad, operation)


def to_local(node: Node, grads: Gradients, output_grad: Any) -> Gradients:
    placements = to_local_placements(node)
    return _attached(grads, output_grad, lambda t: t.redistribute(placements=placements).to_local())


def redistribute(node: Node, grads: Gradients, output_grad: Any) -> Gradients:
    from torch.distributed.tensor import Replicate

    # Any placements hold the same value. These spare the next operation a collective.
    placements = [Replicate() if p.is_partial() else p for p in output_grad.placements]
    return _attached(grads, output_grad, lambda t: t.redistribute(placements=placements))


def loss_parallel(node: Node, grads: Gradients, incoming: Gradients) -> str | None:
    """Only loss_parallel() leaves a log_softmax cut along its own dimension."""
    if is_sharded(incoming[0]):
        result, dim = saved(node, "result", "dim")
        if any(p.is_shard(signed(dim) % max(result.ndim, 1)) for p in result.placements):
            return (
                "loss_parallel() replaces the backward of cross_entropy by one whose derivative is "
                "wrong. Gather the logits with ColwiseParallel(output_layouts=Replicate()), or use "
                "lookahead=True with a plain backward()."
            )
    return None


def restarted_graph(node: Node) -> str | None:
    """At a conversion, torch 2.11 restarts the gradient's graph from a new DTensor."""
    leaf = leaf_of(node)
    return NOT_IN_DROP_IN if is_sharded(leaf) and not isinstance(leaf, nn.Parameter) else None


def refuse_outside_shard(gradients: Graph) -> None:
    """Raise if `backward(create_graph=True)` gave DTensor gradients other than through `shard`."""
    if any(map(is_sharded, gradients.outputs)) and not gradients.of_type(SCATTER_NODE):
        raise RuntimeError(NOT_IN_DROP_IN)

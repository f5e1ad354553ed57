"""Second derivatives of DTensor's from_local, to_local and redistribute.

Depending on its version and the placements, torch computes their gradients outside autograd, or
takes a partial sum for a whole one on the way back. All three are linear, so the derivative of
their gradient is the operation itself, applied to the tangent.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from sgdhess_fused.distributed.dtensor import is_sharded
from sgdhess_fused.distributed.shard.collectives import is_scatter
from sgdhess_fused.torch_private import autograd
from sgdhess_fused.torch_private import distributed as private

Gradients = tuple[Tensor | None, ...]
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
        if torch.is_grad_enabled():
            raise RuntimeError(
                "Tensor parallelism has a second derivative but no third: backpropagate a "
                "corrected loss without `create_graph=True`."
            )
        return None if tangent is None else ctx.operation(tangent), None, None


def _from_local(node: Node, output_grad: Any) -> Operation:
    from torch.distributed.tensor import DTensor

    mesh, placements = private.from_local_layout(node)
    shape, stride = output_grad.shape, torch.empty(output_grad.shape, device="meta").stride()
    return lambda t: DTensor.from_local(
        t.contiguous(), mesh, placements, shape=shape, stride=stride
    )


def _to_local(node: Node, output_grad: Any) -> Operation:
    placements = private.to_local_placements(node)
    return lambda t: t.redistribute(placements=placements).to_local()


def _redistribute(node: Node, output_grad: Any) -> Operation:
    from torch.distributed.tensor import Replicate

    # Any placements hold the same value. These spare the next operation a collective.
    placements = [Replicate() if p.is_partial() else p for p in output_grad.placements]
    return lambda t: t.redistribute(placements=placements)


def _attached(
    operation_of: Callable[[Node, Any], Operation],
    node: Node,
    grads: Gradients,
    output_grad: Tensor,
) -> Gradients:
    if grads[0] is None:
        return grads
    return _LinearGradient.apply(output_grad, grads, operation_of(node, output_grad)), *grads[1:]


def _refuse_loss_parallel(node: Node, grads: Gradients, output_grad: Tensor) -> Gradients:
    """Only loss_parallel() leaves a softmax cut along its own dimension."""
    if is_sharded(output_grad):
        result, dim = private.log_softmax_result(node)
        if any(placement.is_shard(dim) for placement in result.placements):
            raise RuntimeError(
                "loss_parallel() replaces the backward of cross_entropy by one whose derivative is "
                "wrong. Gather the logits with ColwiseParallel(output_layouts=Replicate()), or use "
                "lookahead=True with a plain backward()."
            )
    return grads


_CONVERSIONS = {
    private.FROM_LOCAL_NODE: _from_local,
    private.TO_LOCAL_NODE: _to_local,
    private.REDISTRIBUTE_NODE: _redistribute,
}
# In the form that hessian.repairs takes: (node, its gradients, its output's gradient) -> gradients.
REPLACEMENTS: dict[str, Callable[[Node, Gradients, Tensor], Gradients]] = {
    **{kind: functools.partial(_attached, operation) for kind, operation in _CONVERSIONS.items()},
    private.LOG_SOFTMAX_NODE: _refuse_loss_parallel,
}


def refuse_unrepaired(grads: Sequence[Tensor | None], nodes: Sequence[Node]) -> None:
    """Raise if `backward(create_graph=True)` went through DTensors other than by `shard`."""
    outside_shard = any(map(is_sharded, grads)) and not any(map(is_scatter, nodes))
    if outside_shard or any(map(_is_trace_of_conversion, nodes)):
        raise RuntimeError(
            "Under tensor parallelism, and through DTensor's from_local, to_local, full_tensor and "
            "redistribute, the graph of backward(create_graph=True) misses part of the Hessian "
            "term. Use optimizer.correct(loss).backward()."
        )


def _is_trace_of_conversion(node: Node) -> bool:
    kind = autograd.kind(node)
    if kind != autograd.LEAF_NODE:
        return kind in _CONVERSIONS
    leaf = autograd.leaf_of(node)  # torch 2.11 restarts the gradient's graph from a new DTensor
    return is_sharded(leaf) and not isinstance(leaf, nn.Parameter)

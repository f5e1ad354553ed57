"""The all-gather of a weight and the reduce-scatter of its gradient, as each other's backward.

The objective is the mean of the ranks' losses, but each rank backpropagates its own loss whole. So
every gradient inside a rank is N times too large, in the first pass and in the second, and the one
division by N is where a gradient leaves the rank.
"""

from typing import Any

import torch
from torch import Tensor

from sgdhess_fused.distributed.shard import lockstep


def gather(param: Tensor, name: str) -> Tensor:
    """The whole of a DTensor parameter as a plain tensor, differentiable to any order."""
    whole = _Gather.apply(param, name)
    if whole.grad_fn is not None:
        lockstep.check_after_backward(whole.grad_fn.next_functions[0][0])
    return whole


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shards: Any, name: str) -> Tensor:
        ctx.layout = name, shards.device_mesh, shards.placements
        ctx.set_materialize_grads(False)
        lockstep.record(shards.device_mesh, f"gather {name}")
        return shards.full_tensor().detach()

    @staticmethod
    def backward(ctx: Any, whole: Tensor | None) -> tuple[Tensor | None, None]:
        return None if whole is None else _ScatterMean.apply(whole, *ctx.layout), None


class _ScatterMean(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: Tensor, name: str, mesh: Any, placements: Any) -> Tensor:
        from torch.distributed.tensor import DTensor, Partial

        ctx.parameter = name
        ctx.set_materialize_grads(False)
        lockstep.record(mesh, f"scatter {name}")
        partial = [Partial()] * mesh.ndim
        terms = DTensor.from_local(whole.detach().contiguous(), mesh, partial)
        # Scatter first, so that replicas all-reduce only their shard.
        terms = terms.redistribute(placements=[*partial[1:], placements[-1]])
        return terms.redistribute(placements=placements) / mesh.size()

    @staticmethod
    def backward(ctx: Any, shards: Tensor | None) -> tuple[Tensor | None, ...]:
        return None if shards is None else _Gather.apply(shards, ctx.parameter), None, None, None


SCATTER_NODE = f"{_ScatterMean.__name__}Backward"

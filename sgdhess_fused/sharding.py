"""DTensor parameters as the fused pass sees them: local shards, and sums across ranks."""

import math
import sys
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

PLAIN_TYPES = frozenset({Tensor, torch.nn.Parameter, type(None)})


def is_sharded(tensor: object) -> bool:
    # Importing DTensor takes a second, and there can be none before someone has.
    module = sys.modules.get("torch.distributed.tensor")
    return type(tensor) not in PLAIN_TYPES and bool(module) and isinstance(tensor, module.DTensor)  # type: ignore[union-attr]


def local(tensor: Any) -> Tensor:
    if not is_sharded(tensor):
        return tensor
    with torch.no_grad():
        return tensor.to_local()


def local_operand(operand: Any, param: Any) -> Tensor:
    """The part of a gradient or product that matches the parameter's local shard."""
    if is_sharded(operand) and operand.placements != param.placements:
        operand = operand.redistribute(placements=param.placements)
    return local(operand)


class Ranks:
    """The ranks that hold a set of parameters between them: those of the largest mesh."""

    def __init__(self, params: Iterable[Any]) -> None:
        meshes = list({p.device_mesh: None for p in params if is_sharded(p)})
        self.size = 1
        self._groups: list[Any] = []
        if not meshes:
            return
        largest = max(meshes, key=lambda mesh: mesh.size())
        members = set(largest.mesh.flatten().tolist())
        if any(not members.issuperset(mesh.mesh.flatten().tolist()) for mesh in meshes):
            raise ValueError(
                "The parameters lie on device meshes of which none spans the others, so a global "
                "norm has no meaning. Give each mesh's parameters an optimizer of their own."
            )
        self.size = largest.size()
        spans_world = largest.ndim > 1 and self.size == dist.get_world_size()
        self._groups = [dist.group.WORLD] if spans_world else largest.get_all_groups()

    def replicas(self, param: Any) -> int:
        """How many of these ranks hold the same part of `param` as this one."""
        if not is_sharded(param):
            return self.size
        axes = zip(param.device_mesh.shape, param.placements, strict=True)
        return self.size // math.prod(size for size, how in axes if not how.is_replicate())

    def sum_(self, values: Tensor) -> None:
        for group in self._groups:
            dist.all_reduce(values, group=group)

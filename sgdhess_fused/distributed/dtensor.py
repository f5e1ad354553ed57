"""Helpers for parameters that may be DTensors: local shards, and collectives across ranks."""

import math
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

PLAIN_TYPES = frozenset({Tensor, torch.nn.Parameter, type(None)})


def is_sharded(tensor: object) -> bool:
    """True for any DTensor, even a replicated one."""
    if type(tensor) in PLAIN_TYPES:
        return False
    # Importing DTensor takes a second, and none can exist until something else has imported it.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Any) -> Tensor:
    if not is_sharded(tensor):
        return tensor
    with torch.no_grad():
        return tensor.to_local()


def local_operand(operand: Any, param: Any) -> Tensor:
    """Return the part of a gradient or product that matches the parameter's local shard."""
    if is_sharded(operand) and operand.placements != param.placements:
        operand = operand.redistribute(placements=param.placements)
    return local(operand)


def sharded_like(tensor: Any, shard: Tensor, shape: Sequence[int]) -> Tensor:
    """Return a contiguous tensor of `shape` that is placed as `tensor` is, given its local part."""
    if not is_sharded(tensor):
        return shard
    whole = torch.empty(shape, device="meta")
    layout = dict(shape=whole.shape, stride=whole.stride())
    dtensor = sys.modules["torch.distributed.tensor"].DTensor
    return dtensor.from_local(shard, tensor.device_mesh, tensor.placements, **layout)


def shard_count(tensor: Any, along: int | None = None) -> int:
    """Return the number of distinct shards of `tensor`, or of one dimension, with empty ones."""
    if not is_sharded(tensor):
        return 1
    axes = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
    split = [(size, getattr(how, "dim", None)) for size, how in axes if not how.is_replicate()]
    return math.prod(size for size, dim in split if along in (None, dim))


class Ranks:
    """The ranks over which some tensors are spread, which are those of their largest device mesh.

    Plain tensors among DTensors are assumed to be equal on all these ranks.
    """

    def __init__(self, tensors: Iterable[Any] = ()) -> None:
        meshes = list(dict.fromkeys(t.device_mesh for t in tensors if is_sharded(t)))
        self.size = 1
        self.groups: list[Any] = []
        if not meshes:
            return
        largest = max(meshes, key=lambda mesh: mesh.size())
        members = {rank for mesh in meshes for rank in mesh.mesh.flatten().tolist()}
        if len(members) > largest.size() or any(mesh.get_coordinate() is None for mesh in meshes):
            raise ValueError(
                "The parameters are on several device meshes and no mesh contains all the others, "
                "or they are on a mesh that leaves out this rank. Put them on one mesh, or build a "
                "separate optimizer for each mesh, on that mesh's ranks."
            )
        self.size = largest.size()
        if largest.ndim > 1 and self.size == dist.get_world_size():
            self.groups = [dist.group.WORLD]
        else:
            self.groups = [group for group in largest.get_all_groups() if group.size() > 1]

    def replicas(self, param: Any) -> int:
        """Return how many of the ranks hold the same shard of `param` as this one."""
        return self.size // shard_count(param)

    def sum_(self, values: Tensor) -> None:
        for group in self.groups:
            dist.all_reduce(values, group=group)

    def max_(self, values: Tensor) -> None:
        for group in self.groups:
            dist.all_reduce(values, dist.ReduceOp.MAX, group=group)

    def disagree_on(self, values: Tensor) -> bool:
        """True if `values` differ between the ranks. This waits for the device."""
        if not self.groups:
            return False
        bounds = torch.stack([values, -values])
        self.max_(bounds)
        return bool((bounds[0] > -bounds[1]).any())


def start_all_gather(tensors: Sequence[Any], dtype: torch.dtype) -> Callable[[], list[Tensor]]:
    """Start one all-gather for DTensors that are sharded like the parameters of one FSDP2 group.

    Call the result once: it waits for the collective and returns the unsharded tensors.
    """
    mesh, placements = tensors[0].device_mesh, tensors[0].placements
    axis = next((axis for axis, how in enumerate(placements) if how.is_shard()), None)
    if axis is None or (count := mesh.size(axis)) == 1:
        return lambda: [local(tensor).to(dtype, copy=True) for tensor in tensors]

    # Move each sharded dimension to the front, and pad each shard to the size of the first rank's.
    dims = [tensor.placements[axis].dim for tensor in tensors]
    shards = [local(tensor).movedim(dim, 0) for tensor, dim in zip(tensors, dims, strict=True)]
    lengths = [tensor.shape[dim] for tensor, dim in zip(tensors, dims, strict=True)]
    shapes = [(-(-n // count), *shard.shape[1:]) for n, shard in zip(lengths, shards, strict=True)]
    sizes = list(map(math.prod, shapes))
    received = shards[0].new_empty((count, sum(sizes)), dtype=dtype)
    sent = received[mesh.get_local_rank(axis)].zero_()  # the gather is in place, as FSDP2's is
    for part, shape, shard in zip(sent.split(sizes), shapes, shards, strict=True):
        part.view(shape)[: len(shard)] = shard
    gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)  # renamed in 2.13
    work: Any = gather(received.view(-1), sent, mesh.get_group(axis), async_op=True)

    def finish() -> list[Tensor]:
        work.wait()
        # Copy the parts, so that each can be freed on its own.
        parts = [p.clone(memory_format=torch.contiguous_format) for p in received.split(sizes, 1)]
        received.untyped_storage().resize_(0)  # gloo's thread may still hold the tensor
        return [
            part.view(count * rows, *rest)[:length].movedim(0, dim)
            for part, (rows, *rest), length, dim in zip(parts, shapes, lengths, dims, strict=True)
        ]

    return finish

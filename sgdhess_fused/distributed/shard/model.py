"""Replaces a model's parameters by DTensors."""

import functools
from typing import TYPE_CHECKING, Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from sgdhess_fused.distributed.dtensor import is_sharded
from sgdhess_fused.distributed.shard import gathering
from sgdhess_fused.torch_private.distributed import is_fsdp1_parameter

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

Model = TypeVar("Model", bound=nn.Module)

# Each replaced parameter's successor, for as long as a tied module or an optimizer holds the old.
_successors = WeakIdKeyDictionary()


def shard(model: Model, mesh: "DeviceMesh | None" = None) -> Model:
    """Cut `model`'s parameters across ranks, in place, as ZeRO-3 does. Returns `model`.

    It gathers one tensor at a time, with no prefetch, so prefer `fully_shard` (FSDP2). Each rank
    feeds its own batch, and gradients are the mean over the ranks. Build the optimizer afterwards.

    Args:
        model: all ranks start from the first rank's weights and buffers. Buffers then stay
            local. Weights are cut along dimension 0, and scalars are replicated.
        mesh: parameters are cut along its last dimension and replicated along any others. The
            default is every rank, on the kind of device that the model is on.

    Raises:
        RuntimeError: there is no process group.
        ValueError: the model is lazy, is under DDP, FSDP, tensor parallelism or another mesh, or
            this rank is not in the mesh.
        TypeError: `model` is not a module.

    Example:
        >>> import torch.distributed as dist
        >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        >>> model = shard(torch.nn.Linear(4, 2))
        >>> optimizer = AdamHess(model.parameters())
        >>> optimizer.correct(model(torch.randn(8, 4)).square().mean()).backward()
        >>> optimizer.step()
        >>> dist.destroy_process_group()
    """
    _check(model)
    mesh = _whole_world(model) if mesh is None else mesh
    if mesh.get_coordinate() is None:
        raise ValueError("This rank is not in the mesh. Call shard() on the mesh's ranks only.")
    newest = (_successors.get(param, param) for param in model.parameters())
    if any(is_sharded(param) and param.device_mesh != mesh for param in newest):
        raise ValueError("Part of the model is already sharded on another mesh. Pass that mesh.")
    _watch_optimizers()
    buffers: dict[Tensor, Tensor] = {b: _from_first_rank(b, mesh) for b in model.buffers()}
    for path, module in model.named_modules():
        own = dict(recurse=False, remove_duplicate=False)
        for name, param in list(module.named_parameters(**own)):  # type: ignore[arg-type]
            if not is_sharded(param):
                setattr(module, name, _successor(param, mesh))
        for name, buffer in list(module.named_buffers(**own)):  # type: ignore[arg-type]
            setattr(module, name, buffers[buffer])
        gathering.start_gathering(module, path)
    return model


def _check(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"shard() takes an nn.Module, not a {type(model).__name__}.")
    if not (dist.is_available() and dist.is_initialized()):
        raise RuntimeError("Call torch.distributed.init_process_group() before shard().")
    for path, module in model.named_modules():
        params = list(module.parameters(recurse=False))
        if (
            isinstance(module, DistributedDataParallel)
            or any(map(is_fsdp1_parameter, params))
            or (any(map(is_sharded, params)) and not gathering.is_gathering(module))
        ):
            raise ValueError(
                f"shard() takes the place of DDP, FSDP and tensor parallelism, but "
                f"{path or 'the model'} is under one of them. Pass the plain model."
            )
        if any(map(nn.parameter.is_lazy, params)):
            raise ValueError(f"{path or 'The model'} is lazy. Run a forward pass before shard().")


def _whole_world(model: nn.Module) -> "DeviceMesh":
    from torch.distributed.device_mesh import init_device_mesh

    kinds = {param.device.type for param in model.parameters()}
    if len(kinds) != 1 or kinds == {"meta"}:
        raise ValueError(
            f"The model's devices, {sorted(kinds)}, do not say where to shard it. Pass a mesh."
        )
    return init_device_mesh(kinds.pop(), (dist.get_world_size(),))


def _successor(param: Tensor, mesh: "DeviceMesh") -> nn.Parameter:
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    if param not in _successors:
        placements = [*[Replicate()] * (mesh.ndim - 1), Shard(0) if param.ndim else Replicate()]
        # The clone owns its memory: a view would keep the whole weight alive.
        shards = distribute_tensor(param.detach().contiguous(), mesh, placements).clone()
        _successors[param] = nn.Parameter(shards, param.requires_grad)
    return _successors[param]


def _from_first_rank(buffer: Tensor, mesh: "DeviceMesh") -> Tensor:
    if buffer.is_meta:
        return buffer
    buffer = buffer.to(mesh.device_type).contiguous()
    for group in mesh.get_all_groups():
        dist.broadcast(buffer.detach(), group=group, group_src=0)
    return buffer


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_refuse_replaced_parameters)


def _refuse_replaced_parameters(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if _successors and any(p in _successors for g in optimizer.param_groups for p in g["params"]):
        raise RuntimeError(
            "This optimizer holds parameters that shard() has replaced, so it would train nothing. "
            "Build the optimizer after shard(model)."
        )

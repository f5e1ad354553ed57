"""Refuses each use of torch's data-parallel wrappers that would give a wrong step.

An exact optimizer that missed a DistributedDataParallel (DDP) could step with an averaged gradient
and this rank's own Hessian-vector product, or give each replica its own step size, and nothing
would raise. Nothing that the caller hands over shows it: DDP does not mark its parameters, usually
adds no autograd node, and keeps its hooks in C++. So one search of the heap finds those that exist
when an optimizer first needs them, and a hook notices later ones while an exact optimizer lives.
"""

import gc
import inspect
import traceback
import weakref
from collections.abc import Iterable, Mapping, Sequence
from itertools import repeat
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel as DDP

from sgdhess_fused.distributed.dtensor import Ranks, is_sharded
from sgdhess_fused.runtime.watch import Watch
from sgdhess_fused.torch_private import distributed as private
from sgdhess_fused.torch_private.fsdp import groups_holding

_USE_FSDP2 = "Use fully_shard (FSDP2), with optimizer.correct(loss) or lookahead=True."
_STATIC_GRAPH = (
    "DistributedDataParallel(static_graph=True) expects one backward pass in each step, but a "
    "Hessian-vector product needs two. Pass static_graph=False, or use lookahead=True with a "
    "plain backward()."
)
_CREATE_GRAPH = (
    "Under DistributedDataParallel, backward() cannot supply the Hessian correction, even with "
    "create_graph=True: DDP averages the gradient over the ranks, but not the Hessian-vector "
    "product. Use optimizer.correct(loss).backward(), or lookahead=True with a plain backward()."
)

_wrappers = weakref.WeakSet[DDP]()
_new_wrappers = Watch(lambda: register_module_module_registration_hook(_notice).remove)
_needs_search = True


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def watch_ddp(owner: object, params: Iterable[Tensor]) -> None:
    """Notice DDP wrappers around the parameters of an exact optimizer, while `owner` lives."""
    global _needs_search
    _new_wrappers.hold(owner)
    _needs_search = True  # a wrapper may be older than the hook, or have been unpickled
    for param in params if is_distributed() else ():
        if param.requires_grad and param.is_leaf and not is_sharded(param):
            hook = param.register_post_accumulate_grad_hook(_explain_create_graph)
            weakref.finalize(owner, hook.remove)


def ddp_wrappers(params: Iterable[Tensor]) -> list[DDP]:
    """Return the DDP wrappers that hold any of `params`, including those inside `replicate`."""
    global _needs_search
    if not is_distributed():
        return []
    if _needs_search or not _new_wrappers.is_held:
        _needs_search = False
        # isinstance would ask each object for its __class__, which wakes up lazy proxies.
        _wrappers.update(each for each in gc.get_objects() if issubclass(type(each), DDP))
    ours = set(map(id, params)) if _wrappers else set()
    built = (wrapper for wrapper in _wrappers if hasattr(wrapper, "reducer"))  # or __init__ raised
    return [wrapper for wrapper in built if not ours.isdisjoint(map(id, wrapper.parameters()))]


def _notice(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if isinstance(parent, DDP):
        _wrappers.add(parent)


def _explain_create_graph(param: Tensor) -> None:
    """Raise before DDP does: its own error for a gradient that has a graph names no cause."""
    has_graph = param.grad is not None and param.grad.requires_grad
    if has_graph and any(ddp.require_backward_grad_sync for ddp in ddp_wrappers([param])):
        raise RuntimeError(_CREATE_GRAPH)


def refuse_zero_redundancy() -> None:
    """Call this when an optimizer is built, and at its first step.

    ZeroRedundancyOptimizer leaves no mark on the optimizer that it builds or on the parameters, so
    only the call stack shows it. Unnoticed, it would make every norm span one rank's share.
    """
    frames = traceback.walk_stack(inspect.currentframe()) if is_distributed() else ()
    if private.ZERO_REDUNDANCY_MODULE in (frame.f_globals.get("__name__") for frame, _ in frames):
        raise RuntimeError(
            "ZeroRedundancyOptimizer gives each rank's optimizer only some of the parameters, but "
            f"the Hessian correction and the norms need all of them. {_USE_FSDP2}"
        )


def check_parameters(params: Sequence[Tensor]) -> None:
    """Refuse shards that look like whole tensors. A model can be wrapped at any time."""
    if not is_distributed():
        return
    if any(map(private.is_fsdp1_parameter, params)):
        raise RuntimeError(
            "FullyShardedDataParallel (FSDP1) hides that the parameters are sharded, so the "
            f"optimizer cannot compute norms or the Hessian correction over all ranks. {_USE_FSDP2}"
        )
    if any(map(private.is_localized_dtensor, params)):
        raise RuntimeError(
            "DistributedDataParallel or replicate() around tensor parallelism hides that the "
            "parameters are sharded, so the optimizer cannot compute norms over all ranks. Use "
            "tensor parallelism alone, or put fully_shard (FSDP2) around it and use lookahead=True."
        )


def check_create_graph(params: Sequence[Tensor]) -> None:
    """Refuse the wrappers under which `backward(create_graph=True)` gives a wrong correction."""
    if ddp_wrappers(params):
        raise RuntimeError(_CREATE_GRAPH)
    if groups_holding(params):
        raise RuntimeError(
            "Under fully_shard (FSDP2), backward() cannot supply the Hessian correction, even with "
            "create_graph=True: the gradients lose their graph when FSDP2 reduces them. Use "
            "optimizer.correct(loss).backward(), or lookahead=True with a plain backward()."
        )


def check_correct(params: Sequence[Tensor]) -> None:
    """Refuse the wrappers under which `correct()` gives a wrong gradient."""
    check_parameters(params)
    for wrapper in ddp_wrappers(params):
        if private.delays_all_reduce(wrapper):
            raise RuntimeError(
                "Under correct(), DistributedDataParallel would start its delayed all-reduce "
                "before the gradients are complete. Leave delay_all_reduce_named_params out, or "
                "use lookahead=True with a plain backward()."
            )
        if wrapper.static_graph:
            raise RuntimeError(_STATIC_GRAPH)


def check_hvp(params: Sequence[Tensor], nodes_by_type: Mapping[str, Sequence[Any]]) -> None:
    """`hvp` accumulates no gradient, so DDP takes part only through the nodes of the loss."""
    check_parameters(params)
    refuse_per_sample_gradients(params)
    if private.records_static_graph(nodes_by_type):
        raise RuntimeError(_STATIC_GRAPH)


def refuse_per_sample_gradients(params: Sequence[Tensor]) -> None:
    """Opacus and torch's `call_for_per_sample_grads` both keep them in `grad_sample`."""
    if any(map(hasattr, params, repeat("grad_sample"))):
        raise RuntimeError(
            "These parameters collect per-sample gradients, as they do under Opacus. The exact "
            "modes cannot be used with them: the hooks that collect them allow only one backward "
            "pass, and a Hessian-vector product would be neither clipped nor noised, which would "
            "break differential privacy. Use lookahead=True with a plain backward(). It reads the "
            "data only through the private gradient."
        )


def may_be_replicated_by_hand(params: Sequence[Tensor]) -> bool:
    """Whether there are other ranks, and nothing shows which of them train `params` too."""
    has_other_ranks = is_distributed() and dist.get_world_size() > 1
    return has_other_ranks and not (any(map(is_sharded, params)) or ddp_wrappers(params))


def sum_over_ranks_(values: Tensor, params: Sequence[Tensor]) -> None:
    """Add up `values` across the ranks that DDP or a device mesh shows to be training `params`."""
    if not is_distributed():
        return
    if (group := ddp_group(ddp_wrappers(params))) is not None:
        dist.all_reduce(values, group=group)
    Ranks(params).sum_(values)


def ddp_group(wrappers: Sequence[DDP]) -> Any:
    """Return the process group that these wrappers share, or None if there is no wrapper."""
    groups = [wrapper.process_group for wrapper in wrappers]
    if len({tuple(dist.get_process_group_ranks(group)) for group in groups}) > 1:
        raise RuntimeError(
            "These parameters are replicated over different groups of ranks, so they have no "
            "common mean. Give each DistributedDataParallel its own AdaptiveSGDHess or Hessian."
        )
    return groups[0] if groups else None

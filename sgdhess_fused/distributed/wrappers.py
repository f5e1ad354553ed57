"""What each of torch's data-parallel wrappers allows, and the remedy where it does not."""

import inspect
import sys
import warnings
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from sgdhess_fused.distributed.ddp import NO_TERM_FROM_BACKWARD, live_ddps
from sgdhess_fused.distributed.dtensor import Ranks, is_sharded
from sgdhess_fused.distributed.fsdp import groups_holding
from sgdhess_fused.torch_private.distributed import (
    ZERO_REDUNDANCY_MODULE,
    delays_all_reduce,
    is_disguised_shard,
    is_fsdp1_parameter,
)

_SHARD_INSTEAD = "Use fully_shard (FSDP2), with optimizer.correct(loss) or lookahead=True."


def _is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def check_new_optimizer() -> None:
    live_ddps.search_again()
    _refuse_zero_redundancy()


def check_new_group(optimizer: torch.optim.Optimizer, params: Sequence[Tensor]) -> None:
    live_ddps.watch(optimizer)
    if _is_distributed():
        _refuse_hidden_shards(params)
        for wrapper in live_ddps.around(params):
            live_ddps.explain_create_graph(wrapper, wrapper.module, params)


def check_step(params: Sequence[Tensor]) -> None:
    if _is_distributed():
        _refuse_zero_redundancy()
        _refuse_hidden_shards(params)


def check_drop_in(params: Sequence[Tensor]) -> None:
    if _is_distributed() and live_ddps.around(params):
        raise RuntimeError(NO_TERM_FROM_BACKWARD)
    if groups_holding(params):
        raise RuntimeError(
            "Under fully_shard (FSDP2), backward() cannot supply the Hessian term, even with "
            "create_graph=True: the gradients lose their graph when they are reduced. Use "
            "optimizer.correct(loss).backward(), or lookahead=True with a plain backward()."
        )


def check_correct(params: Sequence[Tensor]) -> None:
    if not _is_distributed():
        return
    _refuse_hidden_shards(params)
    for wrapper in live_ddps.around(params):
        if wrapper.static_graph:
            raise RuntimeError(
                "correct() cannot run under DistributedDataParallel(static_graph=True), which "
                "counts on one backward pass over the same graph each step. Pass "
                "static_graph=False, or use lookahead=True with a plain backward()."
            )
        if delays_all_reduce(wrapper):
            raise RuntimeError(
                "correct() would start DistributedDataParallel's delayed all-reduce before the "
                "gradients are complete. Leave delay_all_reduce_named_params out."
            )


def mean_over_ranks(total: Tensor, count: Tensor, params: Sequence[Tensor]) -> Tensor:
    """The mean of `count` values, summing to `total`, and of the other ranks' likewise."""
    if not _is_distributed():
        return total / count.clamp(min=1)
    sums = torch.stack([total, count.to(total)])
    groups = {
        tuple(dist.get_process_group_ranks(wrapper.process_group)): wrapper.process_group
        for wrapper in live_ddps.around(params)
    }
    if len(groups) > 1:
        raise RuntimeError(
            "The parameters are replicated over different groups of ranks, so G² has no one mean. "
            "Give each DistributedDataParallel its own AdaptiveSGDHess."
        )
    for group in groups.values():
        dist.all_reduce(sums, group=group)
    if any(map(is_sharded, params)):
        Ranks(params).sum_(sums)
    elif not groups and dist.get_world_size() > 1:
        # The other ranks may be training something else, and would never answer.
        warnings.warn(
            "AdaptiveSGDHess found neither DistributedDataParallel nor a device mesh, so its step "
            "size follows this rank's gradients alone. Replicas that average their gradients by "
            "hand will drift apart: wrap the model in DistributedDataParallel.",
            RuntimeWarning,
            stacklevel=2,
        )
    return sums[0] / sums[1].clamp(min=1)


def _refuse_zero_redundancy() -> None:
    """It keeps no mark on the optimizer that it builds and steps, but it is on the call stack."""
    module = sys.modules.get(ZERO_REDUNDANCY_MODULE)
    frame = inspect.currentframe() if module else None
    while frame is not None:
        if frame.f_globals is vars(module):
            raise RuntimeError(
                "ZeroRedundancyOptimizer shows each rank's optimizer only some of the parameters, "
                f"but the Hessian term and the norms span them all. {_SHARD_INSTEAD}"
            )
        frame = frame.f_back


def _refuse_hidden_shards(params: Sequence[Tensor]) -> None:
    if any(map(is_fsdp1_parameter, params)):
        raise RuntimeError(
            "FullyShardedDataParallel (FSDP1) passes shards off as whole tensors, but the Hessian "
            f"term and the norms span all ranks. {_SHARD_INSTEAD}"
        )
    if any(map(is_disguised_shard, params)):
        raise RuntimeError(
            "Data parallelism by DDP or replicate() around tensor parallelism passes shards off as "
            "whole tensors, but the norms span all ranks. Use tensor parallelism alone, or put "
            "fully_shard (FSDP2) around it and use lookahead=True."
        )

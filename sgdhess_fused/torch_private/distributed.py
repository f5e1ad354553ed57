"""Everything distributed training needs that torch does not promise to keep.

tests/torch_private/test_private_distributed.py pins each item.
"""

import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

SYNC_BATCH_NORM_NODE = "SyncBatchNormBackward"
FSDP2_NODE = "RegisterPostBackwardFunctionBackward"
ZERO_REDUNDANCY_MODULE = "torch.distributed.optim.zero_redundancy_optimizer"


def is_fsdp1_parameter(param: Tensor) -> bool:
    """True of a flat parameter, and of each one that went into it."""
    return getattr(param, "_fsdp_flattened", False)


def is_disguised_shard(param: Tensor) -> bool:
    """Whether `param` is a DTensor's local part, made plain so that DDP can hold it."""
    return hasattr(param, "_st_info")


def fsdp2_parameters() -> Iterator[Tensor]:
    """The sharded parameters of every live `fully_shard` module, even while it is unsharded."""
    states = sys.modules.get("torch.distributed._composable_state")
    for reference in list(states._module_state_mapping.values()) if states else ():
        state = reference()
        # From torch 2.12 a module can have several groups.
        groups = getattr(state, "_fsdp_param_groups", None)
        for group in [getattr(state, "_fsdp_param_group", None)] if groups is None else groups:
            yield from (param.sharded_param for param in (group.fsdp_params if group else ()))


def delays_all_reduce(wrapper: Any) -> bool:
    """Whether a DistributedDataParallel was given `delay_all_reduce_named_params`."""
    return bool(wrapper._delay_all_reduce_params)


def parameter_table(module: nn.Module) -> dict[str, Any]:
    """`module.weight` indexes this dict, whereas `parameters()` and `state_dict()` iterate it."""
    return module._parameters


def set_parameter_table(module: nn.Module, table: dict[str, Any]) -> None:
    module._parameters = table


def after_this_backward(callback: Callable[[], None]) -> None:
    """From a node's hook: run `callback` when the pass ends. Its exceptions reach the caller."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)

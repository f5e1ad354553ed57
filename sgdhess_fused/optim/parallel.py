"""Finds the data-parallel wrapper around an optimizer's parameters, which nothing tells it of."""

import gc
import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel


class _Wrappers:
    """Every live DistributedDataParallel: one search for those that exist, then a hook for new ones."""

    def __init__(self) -> None:
        self.found: weakref.WeakSet[Any] = weakref.WeakSet()
        self.found.update(
            o for o in gc.get_objects() if issubclass(type(o), DistributedDataParallel)
        )
        torch.nn.modules.module.register_module_module_registration_hook(self._notice)

    def _notice(self, parent: torch.nn.Module, name: str, child: object) -> None:
        if isinstance(parent, DistributedDataParallel):
            self.found.add(parent)


_wrappers: _Wrappers | None = None


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def data_parallel_wrapper(params: Sequence[Tensor]) -> DistributedDataParallel | None:
    global _wrappers
    if not is_distributed():
        return None
    _wrappers = _wrappers or _Wrappers()
    ours = set(map(id, params))
    return next((w for w in _wrappers.found if any(id(p) in ours for p in w.parameters())), None)


def check_drop_in(params: Sequence[Tensor]) -> None:
    if data_parallel_wrapper(params) is not None:
        raise RuntimeError(
            "backward(create_graph=True) cannot supply the Hessian term under "
            "DistributedDataParallel, which averages g but not H·d. "
            "Use optimizer.correct(loss).backward()."
        )


def check_correct(params: Sequence[Tensor]) -> None:
    wrapper = data_parallel_wrapper(params)
    if wrapper is not None and wrapper.static_graph:
        raise RuntimeError(
            "correct() cannot run under DistributedDataParallel(static_graph=True), which counts "
            "on one backward pass over the same graph each step. Pass static_graph=False."
        )


def mean_over_ranks(total: Tensor, count: int, params: Sequence[Tensor]) -> Tensor:
    """The mean of `count` values, summing to `total`, and of the other ranks' likewise."""
    if not is_distributed():
        return total / count
    wrapper = data_parallel_wrapper(params)
    both = torch.stack([total, torch.full_like(total, count)])
    dist.all_reduce(both, group=None if wrapper is None else wrapper.process_group)
    return both[0] / both[1]

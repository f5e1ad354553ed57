"""Goes through a data set again and again, with the same batches and random numbers each time."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from itertools import chain, repeat
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from sgdhess_fused.curvature.products import Products
from sgdhess_fused.curvature.space import Space
from sgdhess_fused.distributed import wrappers
from sgdhess_fused.distributed.dtensor import local
from sgdhess_fused.hessian import forward_state
from sgdhess_fused.hessian.context import twice_differentiable
from sgdhess_fused.hessian.corrected_loss import check_loss
from sgdhess_fused.torch_private.fsdp import drop_gathered_copies
from sgdhess_fused.update.checksum import checksum

_END = object()
_EMPTY = "data is empty. Give at least one batch with at least one example."
_DIFFERS = (
    "Batch {} is not the same as in the first pass over data, so this product would belong to "
    "another matrix. The global random generators are replayed, but not persistent workers, a "
    "generator of your own, or an iterator that has run out. Pass list(data) instead."
)
_LOSS_DIFFERS = (
    "The loss of batch {} has changed since the first pass over data, so this product would belong "
    "to another matrix. If the weights or the model's mode have changed, build a new Hessian. "
    "Otherwise loss_fn depends on something besides the batch and the global random generators."
)


class Term:
    """One batch's loss, or under DDP the weighted mean of the ranks' losses."""

    def __init__(self, space: Space, products: Products | None, share: float, group: Any) -> None:
        self._space, self._products, self._share, self._group = space, products, share, group

    def times(self, vector: Tensor) -> Tensor:
        found = self._products(self._space.unflatten(vector)) if self._products else None
        return self._mean(found)

    def gradient(self) -> Tensor:
        return self._mean(self._products.gradient() if self._products else None)

    def _mean(self, tensors: Sequence[Tensor | None] | None) -> Tensor:
        flat = self._space.zeros() if tensors is None else self._space.flatten(tensors)
        if self._group is not None:
            dist.all_reduce(flat.mul_(self._share), group=self._group)
        return flat


def one_loss(loss: Tensor, space: Space) -> list[tuple[Term, float]]:
    group = wrappers.ddp_group(wrappers.ddp_wrappers(space.params))
    products = Products(loss, space.params)
    products.take_gradient()
    return [(Term(space, products, 1 if group is None else 1 / group.size(), group), 1)]


class Batches:
    """Yields each batch's `Term` and length. A term is valid until the next one is asked for."""

    def __init__(self, loss_fn: Callable[[Any], Tensor], data: Iterable[Any], space: Space) -> None:
        if isinstance(data, Iterator | Tensor | Mapping) or not hasattr(data, "__iter__"):
            raise TypeError(
                f"data must yield its batches anew for each product, which a {type(data).__name__} "
                "does not. Pass a DataLoader or a list of batches. For one batch, pass [batch]."
            )
        if isinstance(data, Sequence) and not data and not wrappers.is_distributed():
            raise ValueError(_EMPTY)
        self._loss_fn, self._data, self._space = loss_fn, data, space
        self._ddp = wrappers.ddp_wrappers(space.params)
        self._group = wrappers.ddp_group(self._ddp)
        self._random = forward_state.RandomState(space.params)
        for owner in (data, getattr(data, "sampler", None)):  # as in a DataLoader
            if isinstance(generator := getattr(owner, "generator", None), torch.Generator):
                self._random.add(generator)
        self._checksums: list[list[int] | None] = []
        self._losses: list[float | None] = []
        self.weights_may_differ = False

    def __iter__(self) -> Iterator[tuple[Term, float]]:
        with self._random.replayed(), self._random.adding_pythons(), torch.enable_grad():
            total = 0.0
            for index, batch in enumerate(chain(self._data, repeat(_END))):
                tensors = [] if batch is _END else list(_tensors_in(batch))
                if batch is not _END and not (tensors and tensors[0].ndim):
                    raise ValueError(
                        f"Batch {index} has no tensor whose length is its number of examples. Make "
                        "each batch a tensor, or a tuple, list or dict that holds one first."
                    )
                length = len(tensors[0]) if tensors else 0
                sums = None if batch is _END else [int(checksum(local(t))) for t in tensors]
                differs = _first(self._checksums, index, sums) != sums
                lengths, present, ended, differs = self._summed(
                    length, length > 0, batch is _END, differs
                )
                if differs:
                    raise RuntimeError(_DIFFERS.format(index))
                if ended == self._rank_count:
                    break
                if 0 < present < self._space.ranks.size:
                    raise RuntimeError(
                        "Under FSDP2, all ranks need the same number of batches, and none of them "
                        "may be empty. Use a DistributedSampler, which pads them."
                    )
                if lengths:
                    with contextlib.ExitStack() as stack:
                        yield self._term(stack, index, batch, length / lengths), lengths
                total += lengths
        if not total:
            raise ValueError(_EMPTY)

    def _term(self, stack: contextlib.ExitStack, index: int, batch: Any, share: float) -> Term:
        products, value = None, None
        if share:
            stack.callback(drop_gathered_copies, self._space.params)
            for wrapper in self._ddp:  # Its later forward passes then need no other rank.
                stack.enter_context(wrapper.no_sync())
            restoring = forward_state.before_each_module(lambda m: _restore_buffers(stack, m))
            with restoring, twice_differentiable():
                check_loss(loss := self._loss_fn(batch), "Hessian")
            value = float(loss.detach())
        first = _first(self._losses, index, value)
        is_same = first is value or math.isclose(first or 0, value or 0, rel_tol=1e-5)
        if self._summed(not (is_same or self.weights_may_differ or math.isnan(value or 0)))[0]:
            raise RuntimeError(_LOSS_DIFFERS.format(index))
        if share:  # FSDP2 takes the plain mean over the ranks, so there the loss is weighted.
            weight = 1 if self._group is not None else share * self._space.ranks.size
            products = Products(loss if weight == 1 else loss * weight, self._space.params)
        return Term(self._space, products, share, self._group)

    @property
    def _rank_count(self) -> int:
        return self._space.ranks.size * (1 if self._group is None else self._group.size())

    def _summed(self, *numbers: float) -> list[Any]:
        if self._rank_count == 1:
            return list(numbers)
        sums = torch.tensor(numbers, dtype=torch.int64, device=self._space.device)
        if self._group is not None:
            dist.all_reduce(sums, group=self._group)
        self._space.ranks.sum_(sums)
        return sums.tolist()


def mean(terms: Iterable[tuple[Term, float]], function: Callable[[Term], Tensor]) -> Tensor:
    """Return the mean of `function` over the terms, weighted by their lengths."""
    total: Any = None
    count = 0.0
    with contextlib.ExitStack() as stack:
        if isinstance(remaining := iter(terms), Generator):  # An error must end the replay at once.
            stack.callback(remaining.close)
        for term, length in remaining:
            count += length
            found = function(term)
            total = found if total is None else total.lerp_(found, length / count)
    return total


def _first(seen: list[Any], index: int, value: Any) -> Any:
    """Return the value that the first pass had at this index."""
    seen.extend([value] * (index + 1 - len(seen)))
    return seen[index]


def _tensors_in(batch: Any) -> Iterator[Tensor]:
    if isinstance(batch, Tensor):
        yield batch
    elif isinstance(batch, Mapping | list | tuple) or dataclasses.is_dataclass(batch):
        members = vars(batch) if dataclasses.is_dataclass(batch) else batch
        for member in members.values() if isinstance(members, Mapping) else members:
            yield from _tensors_in(member)


def _restore_buffers(stack: contextlib.ExitStack, module: nn.Module) -> None:
    for name, buffer in forward_state.own_buffers(module).items():
        stack.callback(setattr, module, name, buffer)
        stack.callback(_put_back, buffer, buffer.clone())


def _put_back(buffer: Tensor, old: Tensor) -> None:
    if buffer.shape != old.shape:
        buffer.data = old
    elif not torch.equal(buffer, old):  # A constant buffer may be one that cannot be written to.
        buffer.data.copy_(old)

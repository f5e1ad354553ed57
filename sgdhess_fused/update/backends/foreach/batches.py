"""Cuts large tensors and joins small ones, so that the maths sees flat ones of a bounded size."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sgdhess_fused.torch_private.optim import foreach_copy_
from sgdhess_fused.update.plan import PlannedParam
from sgdhess_fused.update.rounding import Rounder
from sgdhess_fused.update.rule import real_dtype


class Buffers(NamedTuple):
    """The same elements of each, or a flat tensor for each."""

    weight: Any
    grad: Any
    hvp: Any
    momentum: Any
    second: Any
    compensation: Any


class Piece(NamedTuple):
    planned: PlannedParam
    start: int  # counted in the momentum's element order
    buffers: Buffers


def batch_size(device: torch.device) -> int:
    """In elements: what a CPU's cache holds, or enough to keep another device busy."""
    return 2**18 if device.type == "cpu" else 2**22


def pieces_of(planned: PlannedParam, grad: Tensor, hvp: Tensor | None, size: int) -> list[Piece]:
    momentum = planned.momentum
    whole = planned.weight, grad, hvp, momentum, planned.second, planned.compensation
    # Through .data, as the kernels write: a new version would pass for a user's edit.
    tensors = [None if tensor is None else tensor.data for tensor in whole]
    if not momentum.is_contiguous():
        order = sorted(range(momentum.ndim), key=momentum.stride, reverse=True)
        tensors = [None if tensor is None else tensor.permute(order) for tensor in tensors]
    pieces, start = [], 0
    for buffers in _cut(Buffers(*tensors), size) if momentum.numel() else ():
        pieces.append(Piece(planned, start, buffers))
        start += buffers.weight.numel()
    return pieces


def _cut(buffers: Buffers, size: int) -> Iterator[Buffers]:
    """Along the outer axes, which copies nothing whatever the strides."""
    weight = buffers.weight
    if weight.numel() <= size:
        yield buffers
        return
    rows = size // (weight.numel() // len(weight))
    parts = [repeat(None) if t is None else t.split(rows) if rows else t.unbind() for t in buffers]
    for part in map(Buffers, *parts):
        yield from _cut(part, size)


class Batch:
    """Pieces with the same buffers and dtypes, whose parameters take the same coefficients."""

    def __init__(self, first: Piece) -> None:
        self.first, self.dtype = first, real_dtype(first.buffers.weight.dtype)
        self.pieces: list[Piece] = []
        self.sizes: list[int] = []
        self.size = 0

    def add(self, piece: Piece) -> None:
        self.pieces.append(piece)
        self.sizes.append(piece.buffers.weight.numel())
        self.size += self.sizes[-1]

    def read(self, name: str, spare: Tensor) -> Tensor:
        """That buffer of all pieces, flat: in `spare`, unless it can be read where it is."""
        tensors = self._tensors(name)
        if len(tensors) == 1 and tensors[0].dtype == self.dtype and tensors[0].is_contiguous():
            return tensors[0].view(-1)
        foreach_copy_(self._split(spare, tensors), tensors)
        return spare

    def write(self, name: str, values: Tensor) -> None:
        tensors = self._tensors(name)
        foreach_copy_(tensors, self._split(values, tensors))

    def _tensors(self, name: str) -> list[Tensor]:
        return [getattr(piece.buffers, name) for piece in self.pieces]

    def _split(self, flat: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
        return list(map(Tensor.view_as, flat.split_with_sizes(self.sizes), like))


def batches_of(pieces: Iterable[tuple[Hashable, Piece]], size: int) -> list[Batch]:
    """Only pieces with equal keys are joined."""
    batches: list[Batch] = []
    filling: dict[Hashable, Batch] = {}
    for key, piece in pieces:
        kind = key, *(None if tensor is None else tensor.dtype for tensor in piece.buffers)
        if kind not in filling or filling[kind].size + piece.buffers.weight.numel() > size:
            batches.append(Batch(piece))
            filling[kind] = batches[-1]
        filling[kind].add(piece)
    return batches


class Workspace:
    """All the memory of a step, taken before anything is written."""

    def __init__(self, batches: Sequence[Batch], device: torch.device, rounds_state: bool) -> None:
        size = max((batch.size for batch in batches), default=0)
        self._reals = {
            dtype: torch.empty(len(Buffers._fields), size, dtype=dtype, device=device)
            for dtype in {batch.dtype for batch in batches}
        }
        self._halves = torch.empty(size, dtype=torch.int16, device=device)
        size *= rounds_state
        self._indices = torch.arange(size, dtype=torch.int32, device=device)
        self._words = self._indices.new_empty(Rounder.ROWS, size)

    def spares(self, batch: Batch) -> Buffers:
        return Buffers(*self._reals[batch.dtype][:, : batch.size].unbind())

    def halves(self, batch: Batch) -> Tensor:
        """In the weights' dtype, if that has 16 bits."""
        return self._halves[: batch.size].view(batch.first.buffers.weight.dtype)

    def rounder(self, batch: Batch, seeds: Sequence[int]) -> Rounder:
        """`seeds` are by `PlannedParam.row`."""
        memory = self._words[:, : batch.size]
        for piece, words in zip(batch.pieces, memory[0].split_with_sizes(batch.sizes), strict=True):
            first = (seeds[piece.planned.row] + piece.start + 2**31) % 2**32 - 2**31
            torch.add(self._indices[: len(words)], first, out=words)
        return Rounder(memory)

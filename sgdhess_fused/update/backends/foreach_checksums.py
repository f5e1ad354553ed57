"""Takes the checksums of the weights for the foreach backend, a batch at a time."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sgdhess_fused.update import checksum
from sgdhess_fused.update.backends.foreach_batches import PADDING, Batch, Element


class Checksums:
    """The checksums of one step. Its methods allocate nothing, and are safe to repeat.

    `needs` is indexed by `PlannedParam.row`, and `like` has the dtype and device of the scalars.
    """

    def __init__(self, batches: Sequence[Batch], needs: list[bool], like: Tensor) -> None:
        size = max((batch.size for batch in batches), default=0)
        self._keys = checksum.index_keys(size, like.device)
        self._words = self._keys.new_empty(2, size)
        self._totals, self._pending = self._keys.new_zeros(2, len(needs))
        self._pending_of, self._piece_sum = self._pending.unbind(), self._keys.new_empty(())
        self._needs = like.new_tensor(needs, dtype=torch.bool)
        self._as_scalars = like.new_empty(len(needs))

    def add(self, element: Element) -> None:
        """Sum the terms of the weights that `element` has stored. `keep` must follow."""
        batch = element.batch
        words, spare = self._words[:, : batch.size]
        pieces = list(zip(batch.starts, words.split(batch.sizes), strict=True))
        for (_, first), piece in pieces:
            torch.add(self._keys[: len(piece)], checksum.key_of(first), out=piece)
        checksum.terms_(words, element.read("weight"), spare)
        self._pending.copy_(self._totals)
        for (row, first), piece in pieces:
            if row == PADDING:
                continue
            total = self._pending_of[row]
            if first:
                total += torch.sum(piece, 0, dtype=torch.int32, out=self._piece_sum)
            else:
                torch.sum(piece, 0, dtype=torch.int32, out=total)

    def keep(self) -> None:
        self._totals.copy_(self._pending)

    def store(self, column: Tensor) -> None:
        totals = checksum.stored_(self._pending.copy_(self._totals))
        torch.where(self._needs, self._as_scalars.copy_(totals), column, out=column)

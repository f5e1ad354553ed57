"""A group's d, gathered when a sweep reaches it, and again if a checkpoint has let go of it."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from sgdhess_fused.distributed.fsdp import all_gather
from sgdhess_fused.hessian.passes import Directions
from sgdhess_fused.hessian.product import Tensors
from sgdhess_fused.torch_private import fsdp

_ORIGIN = "_sgdhess_origin"


class GroupDirections:
    """Which parameters are gathered depends on no rank's graph, so that all send alike."""

    def __init__(
        self, number: int, group: fsdp.Group, ours: set[int], directions: Directions
    ) -> None:
        self.number, self._directions = number, directions
        pairs = [(p, leaf) for p, leaf in fsdp.parameters(group) if id(p) in ours]
        self.params = [param for param, _ in pairs]
        self.leaves = [param if leaf is None else leaf for param, leaf in pairs]

    def gather(self) -> Tensors:
        shards = self._directions(self.params, None)
        moved = {i: shard for i, shard in enumerate(shards) if shard is not None}
        if not moved:
            return shards
        dtype = max((self.leaves[i].dtype for i in moved), key=lambda dtype: dtype.itemsize)
        if dtype == torch.float16:  # in which d would vanish, until it is scaled
            dtype = torch.float32
        wholes = dict(zip(moved, all_gather(list(moved.values()), dtype), strict=True))
        return list(map(wholes.get, range(len(shards))))

    def tangents(self, factor: Tensor, places: Sequence[int], *, again: bool) -> Tensors:
        """factor × d at `places`. With `again`, `set_aside` may let go of them."""
        wholes, found = self.gather(), list[Tensor | None]()
        for place in places:
            if (d := wholes[place]) is not None:
                # After the gather, so that ranks may scale their losses differently.
                d = d.mul_(factor).to(self.leaves[place].dtype)
                if again:
                    setattr(d, _ORIGIN, (self, factor, place))
            found.append(d)
        return found


def set_aside(tangents: Tensors) -> Callable[[], Tensors] | None:
    """A function that returns `tangents` and holds no gathered d, or None if they have none."""
    kept = [None if hasattr(tangent, _ORIGIN) else tangent for tangent in tangents]
    places: dict[GroupDirections, dict[int, int]] = {}
    for index, tangent in enumerate(tangents):
        if hasattr(tangent, _ORIGIN):
            group, factor, place = getattr(tangent, _ORIGIN)
            places.setdefault(group, {})[index] = place

    def fetch() -> Tensors:
        found: dict[int, Tensor | None] = {}
        for group in sorted(places, key=lambda group: group.number):
            wholes = group.tangents(factor, list(places[group].values()), again=False)
            found.update(zip(places[group], wholes, strict=True))
        return [found.get(index, tangent) for index, tangent in enumerate(kept)]

    return fetch if places else None

"""The sweep up the model, which retraces the first pass's gathers and releases in reverse.

Each of those leaves a node in a chain. autograd runs the newest node first, so the node of a
release runs just before the gradients' nodes that need those weights. The gradient that is passed
along the chain is the factor on d.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from sgdhess_fused.devices import scalar_dtype
from sgdhess_fused.distributed.agreement import Agreement
from sgdhess_fused.hessian.fsdp.directions import GroupDirections
from sgdhess_fused.hessian.product import Tensors
from sgdhess_fused.torch_private import fsdp
from sgdhess_fused.torch_private.fsdp import Group


class _Link(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, action: Callable[[Tensor], Tensors], earlier: Tensor, *_: Tensor
    ) -> Tensor:
        ctx.action = action
        ctx.set_materialize_grads(False)
        return earlier.new_zeros((), dtype=scalar_dtype(earlier.device))

    @staticmethod
    def backward(ctx: Any, factor: Tensor | None) -> tuple[Tensor | None, ...]:
        nothing = (None,) * len(ctx.needs_input_grad)
        return nothing if factor is None else (None, *ctx.action(factor))


class Retrace:
    def __init__(
        self, loss: Tensor, directions: Mapping[Group, GroupDirections], agreement: Agreement
    ) -> None:
        # Hung from the loss, so that every second pass ends in a whole sweep down, with its hooks.
        self.end = _Link.apply(lambda _: [None], loss)
        self.grads: dict[int, Tensor] = {}  # by their leaves' ids, until a link takes them
        self.gathers: list[int] = []  # the groups whose d the links will gather
        self._directions, self._agreement = directions, agreement
        self._released: list[Group] = []

    def note_gather(self, group: Group) -> None:
        released = self._released

        def release(factor: Tensor) -> Tensors:
            if group in released:
                fsdp.release(group)
            return [factor]

        self.end = _Link.apply(release, self.end)

    def note_release(self, group: Group) -> None:
        self._link(group, needs_weights=True, is_released=True)
        self._released.append(group)

    def finish(self) -> None:
        """A forward pass that comes before the second pass may release what is gathered now."""
        for group in self._directions:
            self._link(group, needs_weights=fsdp.is_gathered(group), is_released=False)

    def _link(self, group: Group, *, needs_weights: bool, is_released: bool) -> None:
        directions, agreement = self._directions[group], self._agreement
        places = [i for i, leaf in enumerate(directions.leaves) if id(leaf) in self.grads]
        if not (places or needs_weights):
            return
        following: Sequence[Group] = self._released[-1:] if is_released else ()
        self.gathers += [directions.number] if places else []

        def gather(factor: Tensor) -> Tensors:
            agreement.check(("up", directions.number))
            tangents = directions.tangents(factor, places, again=is_released) if places else []
            if needs_weights:
                fsdp.gather(group)
            for other in following:
                fsdp.prefetch(other)
            return [factor, *tangents]

        grads = [self.grads.pop(id(directions.leaves[i])) for i in places]
        self.end = _Link.apply(gather, self.end, *grads)

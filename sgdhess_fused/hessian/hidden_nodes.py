"""Finds a once_differentiable function that `backward(create_graph=True)` leaves no trace of.

Under a constant gradient, as at the end of a loss, its node is not in the gradients' graph, and
the optimizer never sees the loss. But while that backward pass runs, the node is alive on the heap.
"""

import gc
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.utils.hooks import RemovableHandle

from sgdhess_fused.hessian.derivatives.graph import nodes_from
from sgdhess_fused.hessian.derivatives.refusals import marked_once_differentiable
from sgdhess_fused.torch_private import autograd as private


def _descendants(base: type[Any]) -> Iterator[type]:
    for child in base.__subclasses__():
        yield child
        yield from _descendants(child)


class DropInAudit:
    """Searches the heap in one backward pass, the one after the first drop-in step."""

    def __init__(self) -> None:
        self._has_started = False
        self._suspects: set[type] = set()
        self._hooks: list[RemovableHandle] = []
        self._ours: set[int] = set()
        self._culprit: str | None = None

    def check(self, params: Sequence[Tensor]) -> None:
        """Call at each drop-in step. After a refusal, the next backward pass is searched again."""
        if not self._has_started or (self._culprit and not self._hooks):
            self._has_started = True
            self._watch(params)
        if self._culprit:
            raise RuntimeError(marked_once_differentiable(self._culprit))

    def _watch(self, params: Sequence[Tensor]) -> None:
        # The search takes a good part of a second, so spare programs that define no such function.
        self._suspects = {
            kind
            for kind in _descendants(torch.autograd.function.BackwardCFunction)
            if private.is_foreign_once_differentiable(kind)
        }
        if self._suspects:
            self._ours = set(map(id, params))
            trained = [p for p in params if p.requires_grad and p.is_leaf and not is_lazy(p)]
            self._hooks = [p.register_post_accumulate_grad_hook(self._search) for p in trained]

    def _search(self, _: Tensor) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        alive: list[Any] = [each for each in gc.get_objects() if type(each) in self._suspects]
        self._culprit = next((node.name() for node in alive if self._leads_to_ours(node)), None)

    def _leads_to_ours(self, start: Any) -> bool:
        try:
            leaves = [n for n in nodes_from([start]) if private.kind(n) == private.LEAF_NODE]
        except RuntimeError:  # the context of a call whose graph is gone
            return False
        return any(id(private.leaf_of(leaf)) in self._ours for leaf in leaves)

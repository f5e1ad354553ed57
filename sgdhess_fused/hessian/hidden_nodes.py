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

from sgdhess_fused.hessian.derivatives.custom_functions import marked_once_differentiable
from sgdhess_fused.hessian.derivatives.graph import nodes_from
from sgdhess_fused.torch_private import node_types
from sgdhess_fused.torch_private.autograd import is_foreign_once_differentiable, leaf_of, node_type


def _descendants(base: type[Any]) -> Iterator[type]:
    for child in base.__subclasses__():
        yield child
        yield from _descendants(child)


class HiddenNodeSearch:
    """Searches the heap in one backward pass, the one after the first drop-in step."""

    def __init__(self) -> None:
        self._has_started = False
        self._marked_classes: set[type] = set()
        self._hooks: list[RemovableHandle] = []
        self._ours: set[int] = set()
        self._found: str | None = None

    def check(self, params: Sequence[Tensor]) -> None:
        """Call at each drop-in step. After a refusal, the next backward pass is searched again."""
        if not self._has_started or (self._found and not self._hooks):
            self._has_started = True
            self._watch(params)
        if self._found:
            raise RuntimeError(marked_once_differentiable(self._found))

    def _watch(self, params: Sequence[Tensor]) -> None:
        # The search takes a good part of a second, so spare programs that define no such function.
        self._marked_classes = {
            node_class
            for node_class in _descendants(torch.autograd.function.BackwardCFunction)
            if is_foreign_once_differentiable(node_class)
        }
        if self._marked_classes:
            self._ours = set(map(id, params))
            trained = [p for p in params if p.requires_grad and p.is_leaf and not is_lazy(p)]
            self._hooks = [p.register_post_accumulate_grad_hook(self._search) for p in trained]

    def _search(self, _: Tensor) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        alive: list[Any] = [each for each in gc.get_objects() if type(each) in self._marked_classes]
        self._found = next((node.name() for node in alive if self._leads_to_ours(node)), None)

    def _leads_to_ours(self, start: Any) -> bool:
        try:
            leaves = [n for n in nodes_from([start]) if node_type(n) == node_types.LEAF]
        except RuntimeError:  # the context of a call whose graph is gone
            return False
        return any(id(leaf_of(leaf)) in self._ours for leaf in leaves)

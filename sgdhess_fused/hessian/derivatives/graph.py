"""Visits the nodes of an autograd graph."""

from collections.abc import Callable, Iterable, Iterator

from torch import Tensor
from torch.autograd.graph import Node


def nodes_behind(
    tensors: Iterable[Tensor | None], stop_at: Callable[[Node], bool] | None = None
) -> Iterator[Node]:
    """Yield once each node that `tensors` depend on, going no further than a `stop_at` node."""
    roots = (t.grad_fn for t in tensors if t is not None and t.grad_fn is not None)
    return nodes_from(roots, stop_at)


def nodes_from(
    roots: Iterable[Node], stop_at: Callable[[Node], bool] | None = None
) -> Iterator[Node]:
    pending = list(dict.fromkeys(roots))
    seen = set(pending)
    while pending:
        node = pending.pop()
        yield node
        if stop_at is not None and stop_at(node):
            continue
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in seen:
                seen.add(earlier)
                pending.append(earlier)

"""The nodes of an autograd graph, found in one walk."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property

from torch import Tensor
from torch.autograd.graph import Node

from sgdhess_fused.torch_private import node_types
from sgdhess_fused.torch_private.autograd import leaf_of, node_type, receives_float16


class Graph:
    """Each node that `outputs` depend on, once, going no further than a `stop_at` node."""

    def __init__(
        self, outputs: Iterable[Tensor | None], stop_at: Callable[[Node], bool] | None = None
    ) -> None:
        self.outputs = [output for output in outputs if output is not None]
        roots = (output.grad_fn for output in self.outputs if output.grad_fn is not None)
        self.nodes = list(nodes_from(roots, stop_at))
        self.by_type: dict[str, list[Node]] = defaultdict(list)
        for node in self.nodes:
            self.by_type[node_type(node)].append(node)

    def of_type(self, name: str) -> Sequence[Node]:
        return self.by_type.get(name, ())

    @cached_property
    def leaves(self) -> list[Tensor]:
        """The tensors whose `.grad` a backward pass would fill."""
        return list(map(leaf_of, self.of_type(node_types.LEAF)))

    @cached_property
    def has_float16(self) -> bool:
        return any(map(receives_float16, self.nodes))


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

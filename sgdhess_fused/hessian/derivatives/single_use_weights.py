"""Finds the weights whose gradient need not be computed, if only its derivative is wanted.

The derivative of a product's weight gradient needs the product's operands and not the gradient
itself, whose cost is one matrix product in a layer's nine.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor
from torch.autograd.graph import Node

from sgdhess_fused.hessian.derivatives.entries import Fast
from sgdhess_fused.hessian.derivatives.graph import Graph
from sgdhess_fused.torch_private import node_types
from sgdhess_fused.torch_private.autograd import node_type


class SingleUseWeight(NamedTuple):
    """A parameter that reaches one product, perhaps cast and transposed, and nothing else."""

    param: Tensor
    is_transposed: bool


def single_use_weights(
    graph: Graph, formulas: Mapping[Node, Fast], params: Sequence[Tensor]
) -> dict[Node, SingleUseWeight]:
    """The products that have such a weight and run without it.

    autograd skips a node that leads to none of the parameters asked for. A product's other
    operands lead to one if every leaf is a parameter, since no single-use weight is among them.
    """
    wanted = set(map(id, params))
    if not wanted.issuperset(map(id, graph.leaves)) or any(t.is_leaf for t in graph.outputs):
        return {}
    leaves = dict(zip(graph.of_type(node_types.LEAF), graph.leaves, strict=True))
    uses = Counter(earlier for node in graph.nodes for earlier, _ in node.next_functions)
    uses.update(output.grad_fn for output in graph.outputs)

    found = {}
    for node, fast in formulas.items():
        if not fast.ignores_weight_grad:
            continue
        operands = [earlier for earlier, _ in node.next_functions]
        source = operands.pop(fast.layer.slots[1])
        if source is None or not any(operands):
            continue
        is_transposed = node_type(source) == node_types.TRANSPOSE
        for name in (node_types.TRANSPOSE, node_types.CAST):
            if source is not None and uses[source] == 1 and node_type(source) == name:
                source = source.next_functions[0][0]
        if source in leaves and uses[source] == 1 and not leaves[source].is_complex():
            found[node] = SingleUseWeight(leaves[source], is_transposed)
    return found

"""Finds the weights whose gradient need not be computed, if only its derivative is wanted.

The derivative of a product's weight gradient needs the product's operands and not the gradient
itself, whose cost is one matrix product in a layer's nine.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor
from torch.autograd.graph import Node

from sgdhess_fused.torch_private import autograd
from sgdhess_fused.torch_private import layers as private

_WEIGHT_SLOTS = {
    layout.kind: layout.slots[1] for layout in (private.MM, private.ADDMM, private.CONVOLUTION)
}


class Weight(NamedTuple):
    """A parameter that reaches one product, perhaps cast and transposed, and nothing else."""

    param: Tensor
    is_transposed: bool


def lone_weights(
    outputs: Sequence[Tensor], nodes: Sequence[Node], params: Sequence[Tensor]
) -> dict[Node, Weight]:
    """The products, among all `nodes` behind `outputs`, that have such a weight and run without it.

    autograd skips a node that leads to none of the parameters asked for. A product's other
    operands lead to one if every leaf is a parameter, since no lone weight is among them.
    """
    wanted = set(map(id, params))
    leaves = {n: autograd.leaf_of(n) for n in nodes if autograd.kind(n) == autograd.LEAF_NODE}
    if not wanted.issuperset(map(id, leaves.values())) or any(t.is_leaf for t in outputs):
        return {}
    uses = Counter(earlier for node in nodes for earlier, _ in node.next_functions)
    uses.update(output.grad_fn for output in outputs)

    found = {}
    for node in nodes:
        if (slot := _WEIGHT_SLOTS.get(autograd.kind(node))) is None:
            continue
        operands = [earlier for earlier, _ in node.next_functions]
        source = operands.pop(slot)
        if source is None or not any(operands):
            continue
        is_transposed = autograd.kind(source) == private.TRANSPOSE_NODE
        for kind in (private.TRANSPOSE_NODE, private.CAST_NODE):
            if source is not None and uses[source] == 1 and autograd.kind(source) == kind:
                source = source.next_functions[0][0]
        if source in leaves and uses[source] == 1 and not leaves[source].is_complex():
            found[node] = Weight(leaves[source], is_transposed)
    return found

"""Checks that what is backpropagated is linear in the corrected loss.

The Hessian of f(loss) is f′·H + f″·g·gᵀ, and `correct()` was not shown f.
"""

import re
from collections.abc import Sequence

from torch import Tensor
from torch.autograd.graph import Node

from sgdhess_fused.hessian.derivatives.graph import nodes_from
from sgdhess_fused.torch_private import node_types
from sgdhess_fused.torch_private.autograd import leaf_of, node_type, sequence_number
from sgdhess_fused.torch_private.engine import backward_roots, saved_tensor_names
from sgdhess_fused.torch_private.functions import is_python_function


def refuse_nonlinear_use(corrected: Node, params: Sequence[Tensor]) -> None:
    """Call in the backward of `corrected`."""
    number = sequence_number(corrected)
    later = nodes_from(backward_roots(), stop_at=lambda node: sequence_number(node) <= number)
    users = {corrected}
    for node in sorted(later, key=sequence_number):
        operands = [earlier for earlier, _ in node.next_functions]
        if not users.isdisjoint(operands):
            users.add(node)
            if not _is_linear(node, operands, users, params):
                raise RuntimeError(
                    f"The result of correct() went through {node.name()}, which is not linear in "
                    "it, so the Hessian term misses that curvature. Call correct() last, on the "
                    "whole objective, and only scale or sum its result. Or use lookahead=True."
                )


def _is_linear(
    node: Node, operands: list[Node | None], users: set[Node], params: Sequence[Tensor]
) -> bool:
    operator = re.sub(r"Backward\d*$", "", node_type(node))
    if operator in node_types.PRODUCTS:
        varying = [each in users or _depends_on(each, params) for each in operands]
        return not varying[1] if operator == "Div" and varying[1:] else sum(varying) == 1
    # A backward that reads no values is the same at every point.
    reads_values = saved_tensor_names(node) - node_types.SELECTORS
    return not reads_values or operator in node_types.PIECEWISE_LINEAR or is_python_function(node)


def _depends_on(node: Node | None, params: Sequence[Tensor]) -> bool:
    if node is None:
        return False
    ours = set(map(id, params))
    return any(
        node_type(n) == node_types.LEAF and id(leaf_of(n)) in ours for n in nodes_from([node])
    )

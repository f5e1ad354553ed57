"""Embeddings with a `padding_idx`.

That row gets no gradient from the lookup, but it still moves, through weight decay or a tied output
layer, and the other gradients change with it. torch's second derivative zeroes it.
"""

import torch
from torch import Tensor
from torch.autograd.graph import Node

from sgdhess_fused.hessian.derivatives.entries import Gradients
from sgdhess_fused.torch_private.autograd import has_padding_row, saved


def second_derivative(node: Node, grads: Gradients, weight_dot: Tensor) -> Gradients:
    if grads[0] is None or not has_padding_row(node):
        return grads
    return (torch.embedding(weight_dot, *saved(node, "indices")),)


def is_sparse(node: Node) -> bool:
    return saved(node, "sparse")[0]


def sparse_with_padding(node: Node) -> str | None:
    if has_padding_row(node) and is_sparse(node):
        return (
            "torch's second derivative of a sparse embedding ignores the `padding_idx` row. "
            "Use `sparse=False`, or `lookahead=True`."
        )
    return None

"""What has no exact Hessian term and cannot be given one, each with its remedy."""

import torch
from torch.autograd.graph import Node

from sgdhess_fused.hessian.derivatives.attention import Gradients
from sgdhess_fused.hessian.derivatives.repairs import hook_once, is_hooked
from sgdhess_fused.torch_private import autograd as private

_IN_CONTEXT = "Run the forward pass inside `with sgdhess_fused.twice_differentiable():`"
_REWRITE = (
    "Write that part with differentiable torch operations, or use `lookahead=True`, which needs "
    "no second derivative."
)
_BEYOND_REPAIR = {
    **dict.fromkeys(
        private.COMPILED_NODES,
        "Part of the model went through torch.compile, whose backward cannot be differentiated. "
        "Call the uncompiled model, or give it to `sgdhess_fused.compile_loss`, or keep it "
        "compiled and use `lookahead=True`.",
    ),
    **dict.fromkeys(
        private.VENDOR_RNN_NODES,
        f"The cuDNN and MIOpen RNN kernels have no second derivative. {_IN_CONTEXT}.",
    ),
    private.REENTRANT_CHECKPOINT_NODE: (
        "Reentrant activation checkpointing hides its block from the Hessian term. Use "
        "`sgdhess_fused.checkpoint(module, ...)`. torch's checkpoint with `use_reentrant=False` is "
        "exact too, but saves no memory."
    ),
}
_TOO_LATE = (
    f"{_IN_CONTEXT}, or replace `loss.backward(create_graph=True)` with "
    "`opt.correct(loss).backward()`."
)


def refuse_before_backward(node: Node) -> None:
    """Raise if `node`, from the loss's graph, rules out a second derivative.

    It is no use asking whether it leads to a parameter: a reentrant checkpoint hides its own.
    """
    kind = private.kind(node)
    if reason := _BEYOND_REPAIR.get(kind):
        raise RuntimeError(reason)
    if (
        kind == private.EMBEDDING_NODE
        and private.has_padding_row(node)
        and private.saved(node, "sparse")[0]
    ):
        raise RuntimeError(
            "torch's second derivative of a sparse embedding ignores the `padding_idx` row. "
            "Use `sparse=False`."
        )


def refuse_if_opaque(node: Node) -> None:
    """Make a custom Function's node raise if it computes gradients out of autograd's sight."""
    if private.is_python_function(node):
        hook_once(node, _check_custom_backward)


def refuse_after_backward(node: Node) -> None:
    """Raise if a product through `node`, from the gradients' graph, would be wrong or fail."""
    refuse_before_backward(node)
    kind = private.kind(node)
    if kind == private.WEIGHT_NORM_NODE and not is_hooked(node):
        raise RuntimeError(f"torch's second derivative of weight_norm is wrong. {_TOO_LATE}")
    if kind == private.ONCE_DIFFERENTIABLE_NODE:
        raise RuntimeError(marked_once_differentiable("A custom Function's backward"))
    if operation := private.NODES_WITHOUT_FORMULA.get(kind):
        raise RuntimeError(f"torch has no second derivative for {operation}. {_REWRITE}")
    if kind == private.NOT_IMPLEMENTED_NODE:
        complaint = private.complaint_of(node)
        for operator, operation in private.REPAIRABLE_OPERATORS.items():
            if operator in complaint:
                raise RuntimeError(f"torch has no second derivative for {operation}. {_TOO_LATE}")
        raise RuntimeError(f"torch lacks a second derivative: {complaint}. {_REWRITE}")


def refuse_if_once_differentiable(node: Node) -> None:
    if private.is_python_function(node) and private.is_once_differentiable(node):
        raise RuntimeError(marked_once_differentiable(node.name()))


def marked_once_differentiable(subject: str) -> str:
    return f"{subject} is marked once_differentiable, so the Hessian term would miss it. {_REWRITE}"


def _check_custom_backward(grads: Gradients, incoming: Gradients) -> None:
    if not torch.is_grad_enabled():
        return
    node = private.running_node()
    refuse_if_once_differentiable(node)
    given = [grad for grad in grads if grad is not None]
    # A fresh leaf can need a gradient and still lead nowhere.
    attached = any(g.grad_fn is not None or any(g is other for other in incoming) for g in given)
    # A gradient is linear in the incoming one, so only zeros can be independent of it.
    if (
        any(grad is not None and grad.requires_grad for grad in incoming)
        and not attached
        and any(grad.requires_grad or grad.any() for grad in given)
    ):
        raise RuntimeError(
            f"{node.name()} computes its gradients outside autograd, so the Hessian term would "
            f"miss it. {_REWRITE}"
        )

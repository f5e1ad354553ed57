"""Tells whether a torch.autograd.Function computes its gradients in autograd's sight."""

from torch.autograd.graph import Node

from sgdhess_fused.hessian.derivatives.entries import Gradients
from sgdhess_fused.hessian.derivatives.refusals import REWRITE
from sgdhess_fused.torch_private.autograd import is_once_differentiable


def marked_once_differentiable(subject: str) -> str:
    return f"{subject} is marked once_differentiable, so the Hessian term would miss it. {REWRITE}"


UNNAMED_MARKED = marked_once_differentiable("A custom Function's backward")


def once_differentiable(node: Node) -> str | None:
    return marked_once_differentiable(node.name()) if is_once_differentiable(node) else None


def opaque_backward(node: Node, grads: Gradients, incoming: Gradients) -> str | None:
    if reason := once_differentiable(node):
        return reason
    given = [grad for grad in grads if grad is not None]
    # A fresh leaf can need a gradient and still lead nowhere.
    attached = any(g.grad_fn is not None or any(g is other for other in incoming) for g in given)
    # A gradient is linear in the incoming one, so only zeros can be independent of it.
    if (
        any(grad is not None and grad.requires_grad for grad in incoming)
        and not attached
        and any(grad.requires_grad or grad.any() for grad in given)
    ):
        return (
            f"{node.name()} computes its gradients outside autograd, so the Hessian term would "
            f"miss it. {REWRITE}"
        )
    return None

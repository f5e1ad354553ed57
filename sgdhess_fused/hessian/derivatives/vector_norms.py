"""Stable gradients, as in `stable`, of p-norms and what is built on them.

A norm has a kink at the origin, where torch takes its gradient to be zero. So is its derivative
here, which is exact for a row that stays at zero: padding, or a point's distance from itself.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from sgdhess_fused.hessian.derivatives.entries import Gradients
from sgdhess_fused.hessian.derivatives.formula import is_ordinary, like, widened
from sgdhess_fused.torch_private import node_types
from sgdhess_fused.torch_private.autograd import running_node, saved, signed

_DEPARTURE = "direction in which a zero row moves"


def norm(
    y_grad: Tensor, x: Tensor, y: Tensor, p: float | None, dims: Sequence[int] | None = None
) -> Tensor | None:
    p = 2 if p is None else p
    if p in (0, 1) or math.isinf(p):  # piecewise linear
        return None
    dims, shape = _reduced(x, dims)
    y_grad, y = y_grad.reshape(shape), y.reshape(shape)
    grad = _slope(x, y, p) * y_grad
    if p == 2 and y_grad.requires_grad:
        grad = _ThroughOrigin.apply(grad, y_grad, (y == 0) & (y_grad == 0), dims, running_node())
    return grad


def dist(y_grad: Tensor, a: Tensor, b: Tensor, y: Tensor, p: float) -> list[Tensor] | None:
    grad = norm(y_grad, a - b, y, p)
    return None if grad is None else [grad, -grad]


def renorm(y_grad: Tensor, x: Tensor, p: float, dim: int, limit: float) -> Tensor | None:
    if x.is_complex() or p == 1 or math.isinf(p):
        return None
    dims = [d for d in range(x.dim()) if d != signed(dim) % x.dim()]
    is_long = torch.linalg.vector_norm(x.detach(), p, dims, keepdim=True) > limit
    x = x.where(is_long, 1)
    length = _magnitude_power(x, p).sum(dims, keepdim=True) ** (1 / p)
    scale = 1 / (length + 1e-7)  # torch's margin
    along = (x * y_grad).sum(dims, keepdim=True) * scale
    return torch.where(is_long, limit * scale * (y_grad - along * _slope(x, length, p)), y_grad)


def std(
    y_grad: Tensor, x: Tensor, y: Tensor, dims: Sequence[int] | None, correction: Any
) -> Tensor | None:
    """The 2-norm of the deviations, over the root of the degrees of freedom."""
    if x.is_complex():
        return None
    dims, shape = _reduced(x, dims)
    freedom = max(x.numel() // math.prod(shape) - (1 if correction is None else correction), 0)
    y = y.reshape(shape)
    return _slope(x - x.mean(dims, keepdim=True), y, 2) * (y_grad.reshape(shape) / freedom)


def std_mean(node: Node, grads: Gradients, incoming: Gradients) -> Gradients | None:
    std_grad, mean_grad = incoming
    if not torch.is_grad_enabled() or std_grad is None or grads[0] is None:
        return None
    x, y, dims, correction = saved(node, *node_types.STD_MEAN_SAVES)
    if not is_ordinary(x):
        return None
    grad = std(widened(std_grad), widened(x), widened(y), dims, correction)
    assert grad is not None
    if mean_grad is not None:
        grad = grad + mean_grad.reshape(_reduced(x, dims)[1]) * (y.numel() / x.numel())
    return (like(grad, grads[0]),)


def _reduced(x: Tensor, dims: Sequence[int] | None) -> tuple[list[int], list[int]]:
    """The dimensions that a reduction took, and the shape that keepdim=True would give."""
    taken = [signed(d) % x.dim() for d in dims] if dims and x.dim() else list(range(x.dim()))
    return taken, [1 if d in taken else size for d, size in enumerate(x.shape)]


def _slope(x: Tensor, length: Tensor, p: float) -> Tensor:
    """The gradient of a p-norm whose value is `length`."""
    unit = x / length.where(length != 0, math.inf)
    return unit if p == 2 else unit.sgn() * _magnitude_power(unit, p - 1)


def _magnitude_power(x: Tensor, p: float) -> Tensor:
    return x.where(x != 0, 1).abs() ** p * (x != 0)


class _ThroughOrigin(torch.autograd.Function):
    """Passes on the gradient of a 2-norm, and adds the curvature of f(‖x‖) at x = 0, if f′(0) = 0.

    There f is smooth, as ‖x‖² is, but the chain rule passes through the kink. A row leaves the
    origin in the direction u of its tangent, so for one product the norm's gradient is u.
    """

    @staticmethod
    def forward(
        ctx: Any, grad: Tensor, y_grad: Tensor, is_smooth: Tensor, dims: list[int], node: Any
    ) -> Tensor:
        ctx.save_for_backward(is_smooth)
        ctx.dims, ctx.of_norm = dims, node.metadata
        return grad.detach()

    @staticmethod
    def backward(ctx: Any, x_dot: Tensor) -> Gradients:
        leaving = x_dot.where(ctx.saved_tensors[0], 0)
        speed = torch.linalg.vector_norm(leaving, 2, ctx.dims, keepdim=True)
        ctx.of_norm[_DEPARTURE] = _slope(leaving, speed, 2), speed.shape
        return x_dot, speed, None, None, None


def add_departure(node: Any, grads: Gradients, incoming: Gradients) -> Gradients | None:
    """The other half of `_ThroughOrigin`, on the norm's own node."""
    direction = node.metadata.pop(_DEPARTURE, None)
    if direction is None or incoming[0] is None:
        return None
    unit, shape = direction
    extra = unit * incoming[0].reshape(shape)
    # The second input, if there is one, is dist's.
    return tuple(
        None if grad is None else grad + like(sign * extra, grad)
        for grad, sign in zip(grads, (1, -1), strict=False)
    )

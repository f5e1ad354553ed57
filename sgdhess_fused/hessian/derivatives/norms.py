"""BatchNorm, LayerNorm, RMSNorm and weight_norm.

The first two are y = γ·n + β, where n = (x − mean x)·r and r = 1/√(variance + ε). RMSNorm is the
same with 0 for every mean of a single factor.

With P(v) = r·(v − mean v − n·mean(n·v)), which is what their backward kernels compute,

    ṅ = P(ẋ),   ẏ = γ·ṅ + γ̇·n + β̇,   x's gradient is P(γδ),   γ's is Σ δ·n,

and, as ṙ = −r²·a with a = mean(n·ẋ), the derivatives of those two gradients are

    P(γ̇δ − r·a·γδ) − r·mean(γδ·n)·ṅ − r·mean(γδ·ṅ)·n   and   Σ δ·ṅ.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from sgdhess_fused.hessian.derivatives.entries import Gradients
from sgdhess_fused.hessian.derivatives.formula import Derivatives, Tangents, Wanted, widened
from sgdhess_fused.torch_private.autograd import aten, saved


def batch_norm(
    y_grad: Tensor,
    dot: Tangents,
    wanted: Wanted,
    x: Tensor,
    weight: Tensor | None,
    mean: Tensor,
    r: Tensor,
    training: bool,
) -> Derivatives:
    """Every mean is one number a channel, so each result is a weighted sum of n, ẋ and δ."""
    x, y_grad, mean, r = map(widened, (x, y_grad, mean, r))
    ones = torch.ones_like(r)
    x_dot, weight_dot, bias_dot = _filled(dot, x, r)
    gain = r if weight is None else r * weight
    count = x.numel() // len(r)

    def means(v: Tensor, other: Tensor, centre: Tensor) -> tuple[Tensor, Tensor]:
        """Of v·(other − centre)·r and of v, in one pass."""
        _, *sums = aten.native_batch_norm_backward(
            v, other, ones, None, None, centre, r, True, 0.0, [False, True, True]
        )
        return sums[0] / count, sums[1] / count

    def times_n_plus(scale: Tensor, shift: Tensor) -> Tensor:
        return torch.native_batch_norm(x, scale * r, shift, mean, ones, False, 0.0, 0.0)[0]

    def by_channel(vector: Tensor) -> Tensor:
        return vector.view(-1, *[1] * (x.dim() - 2))

    a, x_dot_mean = means(x_dot, x, mean)
    scale_dot = weight_dot - gain * a
    y_dot = times_n_plus(scale_dot, bias_dot - gain * x_dot_mean).addcmul_(x_dot, by_channel(gain))

    b, y_grad_mean = means(y_grad, x, mean)
    c = means(y_grad, x_dot, x_dot_mean)[0] - r * a * b  # mean(δ·ṅ)
    x_grad_dot = None
    if wanted.x:
        of_y_grad, of_x_dot = r * scale_dot, -r * gain * b
        x_grad_dot = times_n_plus(
            -of_y_grad * b - of_x_dot * a - gain * c,
            -of_y_grad * y_grad_mean - of_x_dot * x_dot_mean,
        )
        x_grad_dot.addcmul_(y_grad, by_channel(of_y_grad)).addcmul_(x_dot, by_channel(of_x_dot))
    return Derivatives(y_dot, x_grad_dot, c * count if wanted.weight else None)


def is_training(*kept: Any) -> bool:
    """Of a BatchNorm. In eval mode it is linear, and autograd's formula is short."""
    return kept[-1]


def layer_norm(
    y_grad: Tensor,
    dot: Tangents,
    wanted: Wanted,
    x: Tensor,
    weight: Tensor | None,
    mean: Tensor | None,
    r: Tensor,
    normalized_shape: Sequence[int],
) -> Derivatives:
    """Without a `mean`, RMSNorm."""
    shape, width = x.shape, math.prod(normalized_shape)
    x, y_grad = (widened(t).reshape(-1, width) for t in (x, y_grad))
    r = r.to(x.dtype).reshape(-1, 1)
    mean = None if mean is None else mean.to(x.dtype).reshape(-1, 1)
    n = x * r if mean is None else (x - mean).mul_(r)
    weight = x.new_ones(width) if weight is None else weight.to(x.dtype).reshape(width)
    x_dot, weight_dot, bias_dot = _filled(dot, x, weight)

    def project(v: Tensor) -> Tensor:
        if mean is None:
            return torch.addcmul(v, n, (n * v).mean(1, keepdim=True), value=-1).mul_(r)
        return aten.native_layer_norm_backward(
            v, x, [width], mean, r, None, None, [True, False, False]
        )[0]

    def minus_r_mean(v: Tensor) -> Tensor:
        return v.sum(1, keepdim=True).mul_(r).div_(-width)

    n_dot = project(x_dot)
    y_dot = torch.addcmul(bias_dot, n, weight_dot).addcmul_(n_dot, weight)
    scratch = y_grad * n_dot
    weight_grad_dot = scratch.sum(0).view(normalized_shape) if wanted.weight else None
    if not wanted.x:
        return Derivatives(y_dot.reshape(shape), None, weight_grad_dot)

    of_n = minus_r_mean(scratch.mul_(weight))
    of_n_dot = minus_r_mean(torch.mul(y_grad, n, out=scratch).mul_(weight))
    of_weight = minus_r_mean(torch.mul(x_dot, n, out=scratch))
    scale_dot = torch.addcmul(weight_dot, of_weight, weight, out=scratch)
    x_grad_dot = project(scale_dot.mul_(y_grad)).addcmul_(n_dot, of_n_dot).addcmul_(n, of_n)
    return Derivatives(y_dot.reshape(shape), x_grad_dot.view(shape), weight_grad_dot)


def weight_norm_gradients(node: Node, grads: Gradients, weight_grad: Tensor) -> Gradients:
    """Recompute them: torch's formula treats the saved norm as a constant."""
    v, g, dim = saved(node, "v", "g", "dim")
    wide_v = widened(v)
    weight_grad = weight_grad.to(wide_v.dtype)
    norm = torch.norm_except_dim(wide_v, 2, dim)
    direction = wide_v / norm
    g_grad = (weight_grad * direction).sum_to_size(norm.shape)
    v_grad = g.reshape(norm.shape) / norm * (weight_grad - direction * g_grad)
    return (
        None if grads[0] is None else v_grad.to(v.dtype),
        None if grads[1] is None else g_grad.reshape(g.shape).to(g.dtype),
    )


def _filled(dot: Tangents, x: Tensor, vector: Tensor) -> list[Tensor]:
    """The tangents in the shapes and dtypes of `x`, `vector` and `vector`, with zeros for None."""
    return [
        torch.zeros_like(like) if tangent is None else tangent.to(like.dtype).reshape(like.shape)
        for tangent, like in zip(dot, (x, vector, vector), strict=True)
    ]

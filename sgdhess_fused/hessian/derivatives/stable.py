"""Gradients, written so that autograd's derivative of them is finite wherever the true one is.

torch's own divide by zero and mask afterwards, overflow inside a saturated function, or cancel.
Each formula takes the output's gradient δ and what the node saved, and returns a gradient for each
input. A value that is masked out must be harmless before it is used, or 0·∞ comes back as NaN.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.autograd.graph import Node

from sgdhess_fused.hessian.derivatives.entries import Exact, Gradients
from sgdhess_fused.hessian.derivatives.formula import is_ordinary, like, widened
from sgdhess_fused.torch_private.autograd import saved, signed

# A formula returns None to keep torch's gradients.
StableFormula = Callable[..., Tensor | Sequence[Tensor] | None]


def entry(formula: StableFormula, names: Sequence[str]) -> Exact:
    """Recompute a node's gradients by `formula`, from what it saved under `names`."""

    def gradients(node: Node, grads: Gradients, y_grad: Tensor) -> Gradients:
        operands = [y_grad, *saved(node, *names)]
        operands = [widened(t) if isinstance(t, Tensor) else t for t in operands]
        # A Python number is saved as a tensor too.
        tensors = [t for t in operands if isinstance(t, Tensor) and (t.dim() or t.requires_grad)]
        if not all(is_ordinary(t.real if t.is_complex() else t) for t in tensors):
            return grads
        found = formula(*operands)
        if found is None:
            return grads
        found = [found] if isinstance(found, Tensor) else found
        return tuple(
            None if old is None else like(new, old) for new, old in zip(found, grads, strict=True)
        )

    return Exact(gradients)


def logaddexp(y_grad: Tensor, a: Tensor, b: Tensor, scale: float = 1) -> list[Tensor] | None:
    if y_grad.is_complex():
        return None
    gap = (a - b) * scale
    return [y_grad * gap.sigmoid(), y_grad * (-gap).sigmoid()]


def logaddexp2(y_grad: Tensor, a: Tensor, b: Tensor) -> list[Tensor] | None:
    return logaddexp(y_grad, a, b, math.log(2))


def logcumsumexp(y_grad: Tensor, x: Tensor, y: Tensor, dim: int) -> Tensor | None:
    """torch takes the logarithm of δ, which may be zero."""
    if x.is_complex() or not x.dim():
        return None
    x, y = (t.clamp_min(torch.finfo(t.dtype).min) for t in (x, y))
    dim = signed(dim)
    decay = (y - y.roll(-1, dim)).clamp_max(0).exp()
    return (x - y).exp() * _discounted_sums(y_grad, decay, dim)


def cumprod(y_grad: Tensor, x: Tensor, dim: int) -> Tensor | None:
    """torch divides by x, so the terms of the derivative cancel where a factor is small."""
    if x.is_complex() or not x.dim():
        return None
    dim = signed(dim)
    return _products_before(x, dim) * _discounted_sums(y_grad, x.roll(-1, dim), dim)


def prod(y_grad: Tensor, x: Tensor, dim: int | None = None) -> Tensor | None:
    if x.is_complex() or not x.dim():
        return None
    rows = x.flatten() if dim is None else x.movedim(signed(dim), -1)
    others = _products_before(rows, -1) * _products_before(rows.flip(-1), -1).flip(-1)
    grad = others * y_grad.reshape(*rows.shape[:-1], 1)
    return grad.view(x.shape) if dim is None else grad.movedim(-1, signed(dim))


def _products_before(x: Tensor, dim: int) -> Tensor:
    first = torch.ones_like(x.narrow(dim, 0, 1))
    return torch.cat([first, x.narrow(dim, 0, x.shape[dim] - 1)], dim).cumprod(dim)


def _discounted_sums(terms: Tensor, decay: Tensor, dim: int) -> Tensor:
    """s[i] = terms[i] + decay[i]·s[i + 1], by doubling the reach of each sum."""
    sums, decay, reach = terms.movedim(dim, 0), decay.movedim(dim, 0)[:-1], 1
    while reach < len(sums):
        sums = torch.cat([sums[:-reach].addcmul(decay, sums[reach:]), sums[-reach:]])
        decay, reach = decay[:-reach] * decay[reach:], 2 * reach
    return sums.movedim(0, dim)


def mish(y_grad: Tensor, x: Tensor) -> Tensor:
    gate = torch.nn.functional.softplus(x, threshold=40).tanh()
    return y_grad * (gate + x * x.sigmoid() * (1 - gate * gate))


def logit(y_grad: Tensor, x: Tensor, eps: float | None) -> Tensor | None:
    if eps is None or eps < 0:
        return None
    inside = (x >= eps) & (x <= 1 - eps)
    x = x.where(inside, 0.5)
    return y_grad * inside / (x * (1 - x))


def sinc(y_grad: Tensor, x: Tensor) -> Tensor | None:
    if x.is_complex():
        return None
    is_small = x.abs() < 0.1
    near, far = math.pi * x.where(is_small, 0), x.where(~is_small, 1)
    series = sum(
        (-1) ** k * 2 * k / math.factorial(2 * k + 1) * near ** (2 * k - 1) for k in range(1, 7)
    )
    return y_grad * torch.where(
        is_small, math.pi * series, ((math.pi * far).cos() - far.sinc()) / far
    )


def log_ndtr(y_grad: Tensor, x: Tensor) -> Tensor:
    """The normal density over its integral, both of which vanish on the left."""
    left, right, far = x.clamp(-31, 0), x.where(x >= 0, 0), x.clamp_max(-29)
    on_left = 2 / torch.special.erfcx(-left / math.sqrt(2))
    on_right = (-right * right / 2).exp() / torch.special.ndtr(right)
    near = torch.where(x < 0, on_left, on_right) / math.sqrt(2 * math.pi)
    # The terms of erfcx's derivative cancel far out, where a continued fraction is exact.
    fraction = far
    for k in range(8, 0, -1):
        fraction = far + k / fraction
    return y_grad * torch.where(x <= -30, -fraction, near)


def atan2(y_grad: Tensor, a: Tensor, b: Tensor) -> list[Tensor]:
    square = a * a + b * b
    scale = y_grad / square.where(square != 0, 1) * (square != 0)
    return [scale * b, -scale * a]


def angle(y_grad: Tensor, z: Tensor) -> Tensor | None:
    if not z.is_complex():
        return None
    imaginary, real = atan2(y_grad, z.imag, z.real)
    return torch.complex(real, imaginary)


def power(y_grad: Tensor, x: Tensor, exponent: Tensor, y: Tensor) -> list[Tensor] | None:
    """Of a tensor exponent. At x = 0 torch multiplies zero by 0⁻¹, and by log 0."""
    if y.is_complex():
        return None
    slope = exponent * x.where((exponent != 0) | (x != 0), 1) ** (exponent - 1)
    return [y_grad * slope, y_grad * y * x.where((x != 0) | (exponent < 0), 1).log()]

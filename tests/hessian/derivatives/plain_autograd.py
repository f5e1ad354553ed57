"""H·d through the shortcuts, and from autograd alone."""

import pytest
import torch

from sgdhess_fused.hessian.derivatives.graph import nodes_behind
from sgdhess_fused.hessian.gradients import differentiable_gradients

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def randoms(*shapes, seed=0, dtype=torch.float64, device="cpu"):
    """The same in every dtype."""
    generator = torch.Generator().manual_seed(seed)
    return [
        torch.randn(shape, generator=generator).bfloat16().to(device, dtype) for shape in shapes
    ]


def leaves(*shapes, **options):
    return [tensor.requires_grad_() for tensor in randoms(*shapes, **options)]


def curved(output):
    """A loss that weighs each element differently and couples them all."""
    output = output.flatten().to(torch.promote_types(output.dtype, torch.float32))
    waves = (output * torch.linspace(0.5, 1.5, len(output)).to(output) + 0.3).sin()
    return waves.sum() + waves.sum().square() / (len(output) + 1)


def plain_gradients(loss, params):
    return torch.autograd.grad(loss, params, create_graph=True, allow_unused=True)


def directions(params):
    values = randoms(*(p.shape for p in params), seed=1)
    return [value.to(p) for value, p in zip(values, params, strict=True)]


def product(grads, params, moved=None, **options):
    """Along a direction that is zero but for the parameters at `moved`."""
    steps = directions(params)
    moved = range(len(params)) if moved is None else moved
    moved = [i for i in moved if grads[i] is not None and grads[i].requires_grad]
    hvps = torch.autograd.grad(
        [grads[i] for i in moved],
        params,
        [steps[i] for i in moved],
        materialize_grads=True,
        **options,
    )
    for step, untouched in zip(steps, directions(params), strict=True):
        assert torch.equal(step, untouched)
    return hvps


def formulas(grads):
    """The names of the shortcuts that `grads` lead to."""
    return sorted(n.formula.__name__ for n in nodes_behind(grads) if hasattr(n, "formula"))


def assert_same(got, want):
    torch.testing.assert_close(got, want, rtol=1e-10, atol=1e-10)


def check(loss_fn, params, expected, subsets=(None,)):
    """Assert that the `expected` shortcuts run and change nothing; return who was left unread."""
    want = plain_gradients(loss_fn(), params)
    for values in (True, False):
        grads = differentiable_gradients(loss_fn(), params, values=values)
        assert formulas(grads) == sorted(expected)
        unread = [i for i, g in enumerate(grads) if g is not None and g.isnan().any()]
        assert not (values and unread)
        for i in set(range(len(params))) - set(unread):
            assert (grads[i] is want[i] is None) or torch.allclose(grads[i], want[i], 1e-12, 1e-12)
        for moved in subsets:
            assert_same(
                product(grads, params, moved, retain_graph=True),
                product(want, params, moved, retain_graph=True),
            )
    return unread

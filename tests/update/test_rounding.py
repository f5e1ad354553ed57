"""Stochastic rounding has no bias and no pattern, and is the same in every backend."""

import math

import pytest
import torch
from training import assert_identical

from sgdhess_fused import AdamHess, SGDHess
from sgdhess_fused.update.rounding import Draw, Rounder, seeds_of

LEAN = dict(state_dtype=torch.bfloat16, kahan=False)
COUNT = 2**15


def assert_share(hits, chance):
    """To within five standard errors."""
    spread = math.sqrt(chance * (1 - chance) / hits.numel())
    assert abs(hits.double().mean().item() - chance) <= 5 * spread


def rounded(values, dtype, backend):
    """`values`, all equal, as a weight that moves there from zero, and as a momentum."""
    weight, other = (torch.zeros_like(values, dtype=dtype).requires_grad_() for _ in range(2))
    value = values[0].item()
    other.grad_dtype = None
    weight.grad, other.grad = torch.full_like(weight, math.copysign(1, -value)), values
    groups = [{"params": [weight], "lr": abs(value)}, {"params": [other]}]
    optimizer = SGDHess(groups, backend=backend, **LEAN)
    optimizer.step()
    return weight.detach(), optimizer.state[other]["momentum_buffer"]


@pytest.mark.parametrize(
    ("dtype", "low", "gap", "share"),
    [
        (torch.bfloat16, 1.0, 2**-7, 1 / 256),
        (torch.bfloat16, -2 + 2**-7, -(2**-7), 0.75),
        (torch.float16, 1.0, 2**-10, 0.25),
        (torch.float16, 0.0, 2**-24, 0.125),
        (torch.float16, -(2**-15), -(2**-24), 0.625),
    ],
)
def test_a_value_goes_to_a_neighbour_as_often_as_it_is_near(
    dtype, low, gap, share, backend, device
):
    values = torch.full((COUNT,), low + share * gap, device=device)
    weight, momentum = rounded(values, dtype, backend)
    for result in (weight, momentum)[: 1 + (dtype == torch.bfloat16)]:
        assert set(result.unique().tolist()) == {low, low + gap}
        assert_share(result == low + gap, share)
    assert_identical(weight.cpu(), rounded(values.cpu(), dtype, "reference")[0])


def test_what_bf16_holds_stays_and_nan_stays_nan(backend, device):
    values = torch.arange(-(2**15), 2**15, 3, dtype=torch.int16).view(torch.bfloat16).float()
    odd_nans = torch.tensor([0x7FFFFFFF, -1], dtype=torch.int32).view(torch.float32)
    values = torch.cat([values, odd_nans, torch.tensor([math.inf, -math.inf])]).to(device)
    x = torch.zeros_like(values, requires_grad=True)
    x.grad = values
    optimizer = SGDHess([x], backend=backend, **LEAN)
    optimizer.step()
    assert_identical(optimizer.state[x]["momentum_buffer"].float(), values)


def test_every_backend_draws_the_same_bits_in_any_layout(backend, device):
    """These coefficients make the moments' arithmetic exact."""

    def moments(backend, device):
        generator = torch.Generator().manual_seed(0)
        shapes = [(3,), (131, 127), (5, 7)]
        params = [torch.zeros(shape, device=device).t().requires_grad_() for shape in shapes]
        optimizer = AdamHess(params, betas=(0.5, 0.5), correction=0, backend=backend, **LEAN)
        for _ in range(2):
            for param in params[1:]:
                param.grad = torch.randint(2048, param.shape, generator=generator).to(param)
            optimizer.step()
        keys = "exp_avg", "exp_avg_sq"
        return [entry[key].cpu() for entry in optimizer.state.values() for key in keys]

    assert_identical(moments(backend, device), moments("reference", "cpu"))


def went_up(words, draw):
    rounder = Rounder(words.flatten().int().repeat(Rounder.ROWS, 1))
    halfway = torch.full((words.numel(),), 1 + 2**-8)
    return rounder.round_(halfway, torch.bfloat16, draw).view(words.shape) > 1


def test_draws_steps_parameters_and_neighbours_are_independent():
    steps, indices = torch.arange(1, 513), torch.arange(512)
    words = seeds_of(steps, 0)[:, None] + indices
    ups = [went_up(words, draw) for draw in Draw]
    ups += [ups[0].roll(1, 0), ups[0].roll(1, 1)]
    ups += [went_up(seeds_of(steps, 1)[:, None] + indices, Draw.MOMENTUM)]
    for number, first in enumerate(ups):
        assert_share(first[:, 0], 0.5)
        for second in ups[:number]:
            assert_share(first & second, 0.25)


@pytest.mark.parametrize("draw", Draw)
@pytest.mark.parametrize("width", [256, 384])
def test_a_matrix_gets_no_noise_of_low_rank(draw, width):
    """Independent signs have a spectral norm of 2√n."""
    words = seeds_of(torch.tensor(7), 3) + torch.arange(width**2).view(width, width)
    signs = 2 * went_up(words, draw).float() - 1
    assert torch.linalg.matrix_norm(signs, 2) < 2.1 * math.sqrt(width)

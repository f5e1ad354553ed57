"""The format of int8 state, and its rounding in every backend."""

import math
from itertools import chain

import pytest
import torch
from int8_oracle import FRACTIONS, decoded, in_numbers
from training import assert_identical, build, given_steps, parameters

from sgdhess_fused import AdamHess, SGDHess
from sgdhess_fused.update import codes
from sgdhess_fused.update.backends import extension, foreach_batches, native

INT8 = dict(state_dtype=torch.int8)
PUSHED = dict(extrapolation=0.6, extrapolation_beta=0.5, extrapolation_start=0)
SHAPES = [(33, 7), (0,), (5,), (3, 64), (16384 + 97,)]
RULES = [
    ("plain", dict(nesterov=True, lookahead=True)),
    ("clipped", {}),
    ("normalized", {}),
    ("adaptive", {}),
    ("adam", dict(lookahead=True, kahan=False, max_grad_norm=3.0)),
    ("adam", PUSHED),
    ("wrapped", dict(lookahead=True, **PUSHED)),
]


def spread_out(count, is_signed):
    generator = torch.Generator().manual_seed(0)
    values = (4 * torch.randn(count, generator=generator)).exp()
    return values * torch.randn(count, generator=generator).sign() if is_signed else values**2


def encoded(values, is_signed):
    found, scales = torch.empty_like(values, dtype=torch.int8), codes.new_scales(values)[:, 0]
    codes.encode(values, is_signed, found, scales)
    return found, scales


@pytest.mark.parametrize("is_signed", [True, False])
@pytest.mark.parametrize("scale", [41, 127, 254])
def test_every_code_stands_for_the_documented_value(is_signed, scale):
    every = torch.arange(-127 if is_signed else -128, 128).to(torch.int8)
    scales = torch.full((8,), scale, dtype=torch.uint8)
    got = codes.decoded(every, scales, is_signed)
    assert_identical(got.double(), decoded(every, scales, is_signed))


@pytest.mark.parametrize("is_signed", [True, False])
def test_a_conversion_takes_a_neighbour_and_then_keeps_it(is_signed, monkeypatch):
    monkeypatch.setattr(codes, "PIECE", 256)
    values = spread_out(1000, is_signed).bfloat16()
    found, scales = encoded(values, is_signed)
    once = codes.decoded(found, scales, is_signed)
    lattice = (
        2.0 ** (scales.double() - 127).repeat_interleave(32)[:1000, None] * FRACTIONS[is_signed]
    )
    nearest = (lattice[:, 1:] - values.abs()[:, None]).abs().amin(1)
    in_range = values.abs() >= lattice[:, 1]
    assert in_range.sum() > 500
    assert_identical((once.double() - values).abs()[in_range], nearest[in_range])
    assert_identical(codes.decoded(*encoded(once, is_signed), is_signed), once)


def test_rounding_is_unbiased(backend, device):
    values = torch.tensor([3.0, -2.01, 0.7, -0.003, 1.2345e-4, 0, 2.999, 0.26], device=device)
    x = torch.zeros(8 * 2048, device=device, requires_grad=True)
    x.grad = values.repeat(2048)
    optimizer = AdamHess([x], betas=(0.0, 0.0), correction=0, backend=backend, **INT8)
    optimizer.step()
    entry = in_numbers(optimizer.state[x])
    for key, want in [("exp_avg", values.double()), ("exp_avg_sq", values.double() ** 2)]:
        got = entry[key].view(-1, 8)
        assert ((got.mean(0) - want).abs() <= 4 * got.std(0) / math.sqrt(2048) + 1e-9).all()
        assert all(len(column.unique()) <= 2 for column in got.T)


def test_a_variance_that_is_not_zero_never_becomes_zero(backend, device):
    x = torch.zeros(40, device=device, requires_grad=True)
    x.grad = torch.tensor([1e12, 0, *[1e-12] * 38], device=device)
    (optimizer := AdamHess([x], lr=0.01, eps=0.0, correction=0, backend=backend, **INT8)).step()
    assert (in_numbers(optimizer.state[x])["exp_avg_sq"] > 0).tolist() == (x.grad > 0).tolist()
    assert x[2:].abs().max() < 0.015


@pytest.mark.parametrize("bits", [0x7F800000, 0x7FC00000, 0x7FFFFFFF, -1])
@pytest.mark.parametrize("kind", [SGDHess, AdamHess])
def test_a_gradient_that_is_not_finite_shows_in_its_weight(kind, bits, backend, device):
    x = torch.zeros(128, device=device, requires_grad=True)
    x.grad = torch.ones_like(x)
    x.grad.view(torch.int32)[5] = bits
    kind([x], correction=0, backend=backend, **INT8).step()
    assert not x[5].isfinite()
    assert (x[32:] < 0).all()


def test_the_padding_does_not_decide_a_scale(backend, device):
    """With eps = 0, Adam's direction is 0/0 past the end of the tensor."""
    [x] = parameters([(37,)], device=device)
    given_steps(optimizer := AdamHess([x], eps=0.0, backend=backend, **PUSHED, **INT8), 2)
    assert in_numbers(optimizer.state[x])["trend"].abs().min() > 0


def states_after_each_step(case, options, dtype, backend, device="cpu", follow=None):
    """With `follow`, each step starts from that run's weights and state."""
    params = parameters(SHAPES, dtype, device)
    params[0].data = params[0].data.t().contiguous().t()
    optimizer = build(case, params, backend=backend, **options, **INT8)
    seen = []
    for step in range(3):
        given_steps(optimizer, 1, step)
        entries = [dict(optimizer.state[p], weight=p.detach()) for p in params]
        seen.append([{key: value.clone() for key, value in e.items()} for e in entries])
        for entry, theirs in zip(entries, follow[step], strict=True) if follow else ():
            for key, value in entry.items():
                value.data.copy_(theirs[key])
    return seen


@pytest.mark.parametrize(("case", "options"), RULES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_every_backend_draws_the_references_codes(
    case, options, dtype, backend, device, monkeypatch
):
    """A value rounds the other way only if the last bit of the arithmetic decides it."""
    monkeypatch.setattr(foreach_batches, "batch_size", lambda _: 4096)
    want = states_after_each_step(case, options, dtype, "reference", device)
    got = states_after_each_step(case, options, dtype, backend, device, follow=want)
    for ours, theirs in zip(chain(*got), chain(*want), strict=True):
        coded = [key for key, value in theirs.items() if value.dtype is torch.int8]
        assert coded
        ours, theirs = in_numbers(ours), in_numbers(theirs)
        differs = sum(ours[key] != theirs[key] for key in coded)
        assert differs.count_nonzero() <= 1 + differs.numel() / 500
        weights = [each["weight"][differs == 0] for each in (ours, theirs)]
        torch.testing.assert_close(*weights, rtol=max(torch.finfo(dtype).eps, 2e-6), atol=2e-6)


@pytest.mark.parametrize(("case", "options"), RULES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_every_instruction_set_gives_the_same_bits(case, options, dtype, monkeypatch):
    runs = []
    for name in extension.load().module.cpu_instruction_sets():
        monkeypatch.setenv(native.INSTRUCTION_SET, name)
        runs.append(states_after_each_step(case, options, dtype, "native"))
        assert_identical(runs[-1], runs[0])

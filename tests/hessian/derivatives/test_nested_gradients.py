"""A loss that holds a gradient, as a penalty does, needs third derivatives."""

import pytest
import torch
import torch.nn.functional as F
from hvp_oracles import curved, randoms
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from verdicts import (
    corrected,
    corrected_in_context,
    drop_in,
    drop_in_in_context,
    stepped,
    verdict,
    with_penalty,
)

from sgdhess_fused import checkpoint, twice_differentiable


def penalty(layer, run=lambda layer, x: layer(x)):
    torch.manual_seed(0)
    first = nn.Linear(4, 4).double()
    layer = layer().double()
    params = [*first.parameters(), *layer.parameters()]

    def loss_fn():
        x = randoms((3, 4, 4))[0].requires_grad_()
        y = curved(run(layer, first(x)))
        return y + torch.autograd.grad(y, x, create_graph=True)[0].square().mean()

    return loss_fn, params


NORMS = {
    "layer": lambda: nn.LayerNorm(4),
    "bare layer": lambda: nn.LayerNorm((4, 4), elementwise_affine=False),
    "batch": lambda: nn.BatchNorm1d(4, track_running_stats=False),
    "frozen batch": lambda: nn.BatchNorm1d(4).eval(),
    "instance": lambda: nn.InstanceNorm1d(4, affine=True),
    "group": lambda: nn.GroupNorm(2, 4),
    "rms": lambda: nn.RMSNorm(4),
}


@pytest.mark.parametrize("name", NORMS)
def test_norms_are_exact_once_they_are_seen(name):
    for way in (corrected, corrected_in_context, drop_in_in_context):
        assert verdict(way, *penalty(NORMS[name])) == "exact"
    assert verdict(drop_in, *penalty(NORMS[name])) in ("exact", "refused")


def test_weight_norm_needs_the_context():
    layer = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)).double()
    params = list(layer.parameters())
    loss_fn = with_penalty(lambda: curved(layer(*randoms((3, 4)))), params)
    assert verdict(corrected, loss_fn, params) == "refused"
    # Outside the context even the gradient of such a loss is wrong.
    assert verdict(corrected, twice_differentiable()(loss_fn), params) == "exact"


def attend(_, x):
    return F.scaled_dot_product_attention(*[x[None]] * 3)


@pytest.mark.parametrize("way", [corrected, corrected_in_context, drop_in_in_context])
def test_attention_names_the_true_cause_and_a_remedy_that_works(way):
    loss_fn, params = penalty(nn.Identity, attend)
    with pytest.raises(RuntimeError, match=r"(?s)holds a gradient.*SDPBackend.MATH.*lookahead"):
        stepped(way, loss_fn, params)
    assert verdict(way, sdpa_kernel(SDPBackend.MATH)(loss_fn), params) == "exact"


def test_checkpoint_names_the_true_cause():
    with pytest.raises(RuntimeError, match=r"holds a gradient.*lookahead"):
        stepped(corrected, *penalty(NORMS["layer"], checkpoint))

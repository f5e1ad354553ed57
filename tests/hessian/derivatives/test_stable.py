"""Points where a loss and its gradient are finite, and a careless second derivative is not."""

import pytest
import torch
import torch.nn.functional as F
from hvp_oracles import by_differences, curved, distance, gradient, leaves, repaired
from torch import special
from verdicts import corrected, drop_in, drop_in_in_context, stepped, verdict

from sgdhess_fused import NonfiniteTermError

TOKENS = torch.tensor([[1], [1], [0], [1], [0]])  # two rows are padding
SIGNS = torch.tensor([1, -1, 0, 1])


def saturated(function, by=200):
    return lambda x: function(x + by * SIGNS) - function((by * SIGNS).to(x))


def masked(x):
    return x.masked_fill(SIGNS < 0, -torch.inf)


EDGES = {
    "pairwise norm": lambda x: (x[:, None] - x).norm(dim=-1),
    "pairwise 3-norm": lambda x: torch.linalg.vector_norm(x[:, None] - x, 3, -1),
    "pairwise 1.5-norm": lambda x: torch.linalg.vector_norm(x[:, None] - x, 1.5, -1),
    "frobenius": lambda x: torch.linalg.matrix_norm((x * TOKENS).view(5, 2, 2)),
    "dist": lambda x: torch.dist(x, x) + torch.dist(x[0], x[1]),
    "pairwise_distance": lambda x: F.pairwise_distance(x, x.roll(1, 0) * TOKENS + x * (1 - TOKENS)),
    "triplet": lambda x: F.triplet_margin_loss(x, x, x.flip(0), margin=9, eps=0),
    "normalize": lambda x: F.normalize(x * TOKENS, dim=-1),
    "cosine_similarity": lambda x: F.cosine_similarity(x * TOKENS, x.roll(1, 0)),
    "renorm": lambda x: (x * TOKENS).renorm(2, 0, 1),
    "std": lambda x: (x * TOKENS).std(1),
    "std_mean": lambda x: torch.stack(torch.std_mean(x * TOKENS, 1)),
    "hypot": lambda x: torch.hypot(x * TOKENS + 1e-3 * (1 - TOKENS), x.flip(1) * TOKENS),
    "atan2": lambda x: torch.atan2(x * TOKENS, x.flip(1) * TOKENS),
    "complex abs": lambda x: torch.complex(x * TOKENS, x.flip(1) * TOKENS).abs(),
    "angle": lambda x: torch.complex(x * TOKENS, x.flip(1) * TOKENS).angle(),
    "rms_norm": lambda x: F.rms_norm(x * TOKENS, (4,), eps=1e-6),
    "layer_norm": lambda x: F.layer_norm(x * TOKENS, (4,)),
    "group_norm": lambda x: F.group_norm(x * TOKENS, 1),
    "prod": lambda x: (x * SIGNS).prod(1) + (x * TOKENS).prod(0)[0] + x.prod(1),
    "cumprod": lambda x: (x * SIGNS).cumprod(1),
    "tensor power": lambda x: (x * TOKENS).square() ** (2 + x.sigmoid()),
    "zeroth power": lambda x: (x * TOKENS) ** torch.arange(4),
    "sinc": lambda x: (x * TOKENS).sinc(),
    "logit": lambda x: (x.sigmoid() * TOKENS).logit(1e-3),
    "xlogy": lambda x: torch.xlogy(TOKENS.to(x), x.sigmoid()),
    "logaddexp": saturated(lambda x: torch.logaddexp(x, x.flip(0) / 9)),
    "logaddexp2": saturated(lambda x: torch.logaddexp2(x, x.flip(0) / 9)),
    "logaddexp with -inf": lambda x: torch.logaddexp(masked(x), x.flip(0)),
    "logsumexp with -inf": lambda x: masked(x).logsumexp(1),
    "logcumsumexp": lambda x: masked(x).logcumsumexp(1)[:, ::2],
    "softmax with -inf": lambda x: masked(x).softmax(1),
    "cross_entropy with -inf": lambda x: F.cross_entropy(masked(x), TOKENS[:, 0] * 2),
    "log_ndtr": saturated(special.log_ndtr, 12),
    "bce_with_logits": saturated(
        lambda x: F.binary_cross_entropy_with_logits(x, torch.full_like(x, 0.3), reduction="none")
    ),
    "soft_margin_loss": saturated(
        lambda x: F.soft_margin_loss(x, torch.ones_like(x), reduction="none"), 60
    ),
    "glu": saturated(F.glu),
    "tanh gelu": saturated(lambda x: F.gelu(x, approximate="tanh")),
    **{
        function.__name__: saturated(function)
        for function in (
            *(F.elu, F.celu, F.selu, F.gelu, F.silu, F.mish, F.softplus, F.softsign, F.logsigmoid),
            *(F.tanhshrink, F.hardswish, torch.sigmoid, torch.tanh, torch.erf, torch.erfc),
            *(torch.atan, torch.asinh, special.ndtr, special.i0e, special.i1e),
        )
    },
}


def problem(name, dtype):
    params = leaves((5, 4), dtype=dtype)
    return lambda: curved(EDGES[name](params[0])), params


@pytest.mark.parametrize("name", EDGES)
def test_the_term_is_finite_and_exact(name):
    want = by_differences(*problem(name, torch.float64))
    assert distance(repaired(*problem(name, torch.float64)), want) < 1e-6
    assert distance(repaired(*problem(name, torch.float32)), want) < 1e-3


@pytest.mark.parametrize("name", EDGES)
@pytest.mark.parametrize("way", [corrected, drop_in_in_context, drop_in])
def test_a_step_is_exact_or_without_the_context_not_taken(name, way):
    loss_fn, params = problem(name, torch.float32)
    want = by_differences(*problem(name, torch.float64))
    try:
        got = 2 * (stepped(way, loss_fn, params) - gradient(loss_fn, params))
    except NonfiniteTermError as error:
        assert way is drop_in
        assert "correct(loss)" in str(error)
    else:
        assert distance(got, want) < 1e-3


def test_a_squared_norm_that_leaves_the_origin():
    """‖x‖² is smooth there, though the chain rule goes through the norm's kink."""
    x = torch.zeros(3, 4, dtype=torch.float64, requires_grad=True)

    def loss_fn():
        return x.norm(dim=1).square().sum()

    assert distance(repaired(loss_fn, [x]), by_differences(loss_fn, [x])) < 1e-9


@pytest.mark.parametrize("way", [corrected, drop_in])
def test_operators_whose_gradient_in_torch_is_not_their_derivative(way):
    base, values = leaves((1, 4), (1, 2))

    def scattered(base):
        return lambda: curved(torch.as_strided_scatter(base, values, (1, 2), (2, 1), 1))

    def unpooled(*indices):
        return lambda: curved(F.max_unpool1d(values, torch.tensor([indices]), 2))

    for loss_fn in (scattered(base.detach()), unpooled(0, 3)):
        assert verdict(way, loss_fn, [values]) == "exact"
    assert verdict(way, scattered(base), [base, values]) == "refused"
    assert verdict(way, unpooled(1, 1), [values]) == "refused"

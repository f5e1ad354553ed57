"""`theory.estimate` on problems whose constants are known."""

import pytest
import torch
from training import assert_identical, flat, network

from sgdhess_fused import AdaptiveSGDHess, Hessian, theory


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_cubic(dtype):
    x = torch.zeros(3, dtype=dtype, requires_grad=True)
    squares, cubes = torch.tensor([[1.0, -5, 2], [0.5, 3, 1]], dtype=dtype)
    data = [torch.full((length,), value, dtype=dtype) for length, value in [(1, 3.0), (3, -1.0)]]

    def loss(batch):
        return squares @ x**2 / 2 + cubes @ x**3 / 6 + batch[0] * (x[0] + x[2] ** 2)

    found = theory.estimate(loss, [x], data)
    assert found == pytest.approx((5, 3, 3**0.5, 2 * 3**0.5, 3), rel=1e-3)


def test_a_network_against_its_batches_dense_hessians():
    model, data = network(), torch.randn(4, 6, 5, dtype=torch.float64).unbind()
    before = flat(model.parameters())

    def loss(rows):
        return (model(rows[:, :3]) - rows[:, 3:]).square().mean()

    found = theory.estimate(loss, model.parameters(), data)
    each = torch.stack([Hessian(loss(rows), model.parameters()) @ torch.eye(32) for rows in data])
    noise = each - each.mean(0)
    assert pytest.approx(torch.linalg.matrix_norm(each.mean(0), 2).item(), rel=1e-4) == found.L
    worst = torch.linalg.eigvalsh((noise @ noise).mean(0))[-1].sqrt()
    assert found.sigma_H == pytest.approx(worst.item(), rel=1e-2)
    assert_identical(flat(model.parameters()), before)
    constants = dict(L=found.L, rho=found.rho, sigma_H=found.sigma_H, G=found.G)
    assert AdaptiveSGDHess(model.parameters(), **theory.adaptive(**constants))


def test_16_bit_weights_are_refused():
    x = torch.ones(2, dtype=torch.bfloat16, requires_grad=True)
    with pytest.raises(ValueError, match=r"model\.float\(\)"):
        theory.estimate(lambda batch: (batch * x).square().sum(), [x], [torch.ones(2)])

"""`theory` against the theorems as they are printed."""

from math import sqrt

import pytest
from training import given_steps, parameters

from sgdhess_fused import AdaptiveSGDHess, CubeRootSchedule, NormalizedSGDHess, SGDHess, theory


@pytest.mark.parametrize(("L", "rho", "s", "G"), [(2, 3, 0.5, 1.5), (0.01, 0.2, 2, 7)])
def test_algorithms_1_and_3(L, rho, s, G):
    K = 2 * G**2 * rho**2 / (sqrt(4 * s**4 + rho**2 * G**2) - 2 * s**2)
    want = dict(C=max(sqrt(2 * K), 4 * L), K=K)
    assert theory.clipped(L=L, rho=rho, sigma_H=s, G=G) == pytest.approx(want)

    K = 2 * G**2 * rho**2 / (sqrt(16 * s**4 + rho**2 * G**2) - 4 * s**2)
    c = 2 * G ** (2 / 3) / sqrt(K)
    want = dict(lr=c, K=K, w=max((4 * L * c) ** 3, 3 * G**2), max_norm=G)
    assert theory.adaptive(L=L, rho=rho, sigma_H=s, G=G) == pytest.approx(want)


@pytest.mark.parametrize(
    ("rho", "sG", "sH"), [(1e-4, 5, 1e-3), (50, 1, 0.1), (0.01, 1, 9), (1, 1e-4, 1)]
)
def test_algorithm_2(rho, sG, sH):
    L, D, T = 2, 3, 10_000
    second = D ** (4 / 5) * rho ** (2 / 5) / (T ** (4 / 5) * sG ** (6 / 5))
    third = (2 * D * sH) ** (2 / 3) / (T ** (2 / 3) * sG ** (4 / 3))
    a = min(1, max(T ** (-2 / 3), second, third))
    lr = min(
        sqrt(2 * D) * a**0.25 / sqrt(T * (L * sqrt(a) + 4 * sH)), (D * a / (rho * T)) ** (1 / 3)
    )
    got = theory.normalized(L=L, rho=rho, sigma_G=sG, sigma_H=sH, Delta=D, T=T)
    assert got == pytest.approx(dict(lr=lr, momentum=1 - a))


def test_a_quadratic_has_settings_that_the_optimizers_take():
    constants = dict(L=1, rho=0, sigma_H=0.5)
    assert theory.clipped(**constants, G=1)["K"] == 2
    assert theory.adaptive(**constants, G=1)["K"] == 4
    scheduled = SGDHess(parameters(), max_norm=1)
    CubeRootSchedule(scheduled, **theory.clipped(**constants, G=1))
    normalized = theory.normalized(**constants, sigma_G=0, Delta=1, T=10)
    adaptive = AdaptiveSGDHess(parameters(), **theory.adaptive(**constants, G=1))
    for optimizer in (scheduled, NormalizedSGDHess(parameters(), **normalized), adaptive):
        given_steps(optimizer, 2)
        assert 0 < optimizer.stats()["eta"] < 1

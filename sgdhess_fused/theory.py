"""The settings under which the paper's theorems hold, from the constants of a problem.

`estimate` measures those constants on a model. Each of the other functions raises ValueError if
a constant is negative, is not finite, or cannot be 0 and is.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from sgdhess_fused.curvature.constants import Constants, measure
from sgdhess_fused.curvature.operator import Hessian
from sgdhess_fused.curvature.space import Params
from sgdhess_fused.optim.options import number


def estimate(
    loss_fn: Callable[[Any], Tensor], params: Params, data: Iterable[Any], *, radius: float = 0.01
) -> Constants:
    """Measure the theorems' constants near the present weights. They are estimates, not bounds.

    The result has five fields. `L` is the Hessian's largest eigenvalue in size, and `rho` is the
    fastest change of the Hessian that was found. `sigma_G` is the root mean square distance of a
    batch's gradient from their mean, and `sigma_H` is the same for H·v, along the worst unit vector
    v that was found. `G` is the largest norm of a batch's gradient.

    This takes up to about a hundred passes over `data`. Weights, buffers and `.grad` stay as they
    were.

    Args:
        loss_fn, params, data: as for `Hessian`. Give batches of the size that you will train with.
        radius: how far the weights are moved to either side, to see the Hessian change.

    Example:
        >>> x = torch.zeros(1, requires_grad=True)
        >>> found = theory.estimate(lambda b: (b * x).square().sum(), [x], [torch.ones(1)])
        >>> found.L, found.sigma_G
        (2.0, 0.0)
    """
    return measure(Hessian(loss_fn, params, data), number("radius", radius, positive=True))


def _K(L: float, rho: float, sigma_H: float, G: float, factor: int) -> float:
    """Return 2G²ρ²/(√(n² + ρ²G²) − n) for n = factor·σ_H², rationalized so that ρ = 0 works."""
    for name, value in dict(G=G, L=L, rho=rho, sigma_H=sigma_H).items():
        number(name, value, positive=name == "G")
    noise = factor * sigma_H**2
    if (K := 2 * (math.hypot(noise, rho * G) + noise)) == 0:
        raise ValueError("With rho = sigma_H = 0 the theorem gives K = 0. Make either above 0.")
    return K


def clipped(*, L: float, rho: float, sigma_H: float, G: float) -> dict[str, float]:
    """Return C and K for Algorithm 1, `CubeRootSchedule` on `SGDHess(params, max_norm=G)`::

        K = 2G²ρ²/(√(4σ_H⁴ + ρ²G²) − 2σ_H²)
        C = max(√(2K), 4L)

    Args:
        L: the Lipschitz constant of the gradient.
        rho: ρ, the Lipschitz constant of the Hessian.
        sigma_H: σ_H, the standard deviation of the noise in H·v, at ‖v‖ = 1.
        G: a bound on the gradient's norm, above 0.

    Example:
        >>> theory.clipped(L=1.0, rho=1.0, sigma_H=0.0, G=1.0)
        {'C': 4.0, 'K': 2.0}
    """
    K = _K(L, rho, sigma_H, G, factor=2)
    return {"C": max(math.sqrt(2 * K), 4 * L), "K": K}


def normalized(
    *, L: float, rho: float, sigma_G: float, sigma_H: float, Delta: float, T: int
) -> dict[str, float]:
    """Return lr and momentum = 1 − α for Algorithm 2, which is `NormalizedSGDHess`::

        α = min(1, max(T^−⅔, Δ^⅘·ρ^⅖/(T^⅘·σ_G^(6/5)), (2Δσ_H)^⅔/(T^⅔·σ_G^(4/3))))
        lr = min(√(2Δ)·α^¼/√(T(L√α + 4σ_H)), (Δα/(ρT))^⅓)

    Args:
        L, rho, sigma_H: as for `clipped`, but L must be above 0.
        sigma_G: σ_G, the standard deviation of the gradient's noise.
        Delta: Δ, how far the initial loss is above the lowest possible loss.
        T: the number of steps.

    Example:
        >>> theory.normalized(L=1, rho=0, sigma_G=1, sigma_H=0, Delta=1, T=1000)["momentum"]
        0.99
    """
    constants = dict(L=L, Delta=Delta, T=T, rho=rho, sigma_G=sigma_G, sigma_H=sigma_H)
    for name, value in constants.items():
        number(name, value, positive=name in ("L", "Delta", "T"))
    alpha = 1.0  # without noise there is nothing to average
    if sigma_G > 0:
        from_curvature = (Delta / T) ** (4 / 5) * rho ** (2 / 5) / sigma_G ** (6 / 5)
        from_noise = (2 * Delta * sigma_H / T) ** (2 / 3) / sigma_G ** (4 / 3)
        alpha = min(1.0, max(T ** (-2 / 3), from_curvature, from_noise))
    lr = math.sqrt(2 * Delta) * alpha**0.25 / math.sqrt(T * (L * math.sqrt(alpha) + 4 * sigma_H))
    if rho > 0:
        lr = min(lr, (Delta * alpha / (rho * T)) ** (1 / 3))
    return {"lr": lr, "momentum": 1 - alpha}


def adaptive(*, L: float, rho: float, sigma_H: float, G: float) -> dict[str, float]:
    """Return the options for Algorithm 3, `AdaptiveSGDHess`, with the largest lr allowed::

        K = 2G²ρ²/(√(16σ_H⁴ + ρ²G²) − 4σ_H²)
        lr = 2G^⅔/√K
        w = max((4L·lr)³, 3G²)

    Args:
        L, rho, sigma_H, G: as for `clipped`.

    Example:
        >>> theory.adaptive(L=1.0, rho=2.0, sigma_H=0.0, G=1.0)
        {'lr': 1.0, 'K': 4.0, 'w': 64.0, 'max_norm': 1.0}
    """
    K = _K(L, rho, sigma_H, G, factor=4)
    lr = 2 * G ** (2 / 3) / math.sqrt(K)
    return {"lr": lr, "K": K, "w": max((4 * L * lr) ** 3, 3 * G**2), "max_norm": G}

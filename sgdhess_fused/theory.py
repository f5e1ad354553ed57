"""The settings under which the paper's theorems hold, from the constants of a problem.

Each function returns keyword arguments. The constants are:

    L        the gradient is L-Lipschitz
    rho      the Hessian is ρ-Lipschitz
    sigma_G  the standard deviation of the gradient's noise
    sigma_H  the same for H·v, at ‖v‖ = 1
    G        a bound on the gradient's norm
    Delta    f(x₁) − inf f
    T        the number of steps

Example:
    >>> normalized(L=1, rho=0, sigma_G=1, sigma_H=0, Delta=1, T=1000)["momentum"]
    0.99
"""

import math

from sgdhess_fused.optim.options import number


def _check(positive: dict[str, float], others: dict[str, float]) -> None:
    for name, value in (positive | others).items():
        number(name, value, positive=name in positive)


def _K(G: float, rho: float, noise: float) -> float:
    """2G²ρ²/(√(noise² + ρ²G²) − noise), in a form that holds at ρ = 0 too."""
    K = 2 * (math.hypot(noise, rho * G) + noise)
    if K == 0:
        raise ValueError(
            "With rho = sigma_H = 0 the theorem gives K = 0. Pass a bound above 0 for either."
        )
    return K


def clipped(*, L: float, rho: float, sigma_H: float, G: float) -> dict[str, float]:
    """Algorithm 1: `CubeRootSchedule(SGDHess(params, max_norm=G), **clipped(...))`."""
    _check({"G": G}, {"L": L, "rho": rho, "sigma_H": sigma_H})
    K = _K(G, rho, 2 * sigma_H**2)
    return {"C": max(math.sqrt(2 * K), 4 * L), "K": K}


def normalized(
    *, L: float, rho: float, sigma_G: float, sigma_H: float, Delta: float, T: int
) -> dict[str, float]:
    """Algorithm 2: `NormalizedSGDHess(params, **normalized(...))`. Its α is 1 − momentum."""
    _check({"L": L, "Delta": Delta, "T": T}, {"rho": rho, "sigma_G": sigma_G, "sigma_H": sigma_H})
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
    """Algorithm 3: `AdaptiveSGDHess(params, **adaptive(...))`, with the largest lr allowed."""
    _check({"G": G}, {"L": L, "rho": rho, "sigma_H": sigma_H})
    K = _K(G, rho, 4 * sigma_H**2)
    lr = 2 * G ** (2 / 3) / math.sqrt(K)
    return {"lr": lr, "K": K, "w": max((4 * L * lr) ** 3, 3 * G**2), "max_norm": G}

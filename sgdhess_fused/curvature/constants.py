"""Measures the constants of the paper's theorems near a model's present weights."""

import contextlib
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from sgdhess_fused.curvature import lanczos
from sgdhess_fused.curvature.batches import Batches, Term, mean
from sgdhess_fused.curvature.operator import Hessian
from sgdhess_fused.distributed.dtensor import local

_NOISE_STEPS, _CHANGE_STEPS, _MOST_PRODUCTS = 12, 6, 1000


class Constants(NamedTuple):
    L: float
    rho: float
    sigma_G: float
    sigma_H: float
    G: float


def measure(hessian: Hessian, radius: float) -> Constants:
    space = hessian._space
    if any(param.element_size() < 4 or not param.is_leaf for param in space.params):
        raise ValueError(
            "theory.estimate moves the weights a little, so they must be leaf tensors in fp32 or "
            "fp64. Call model.float() first."
        )
    with hessian._counted("Constants", most=_MOST_PRODUCTS) as times:
        (largest,), (sharpest,) = lanczos.eigenpairs(times, space, 1, 1e-3, by_size=True)
        gradient = mean(hessian._terms, Term.gradient)
        norms: list[float] = []

        def squared_distance(term: Term) -> Tensor:
            norms.append(space.norm(own := term.gradient()))
            return space.dots(own.sub_(gradient), own)

        sigma_G = float(mean(hessian._terms, squared_distance)) ** 0.5

        def variance(rows: Tensor) -> Tensor:
            """Multiply by the mean of (H_b − H)², where H_b is a batch's Hessian."""
            (average,) = times(rows)
            return mean(hessian._terms, lambda term: term.times(term.times(rows[0]) - average))[
                None
            ]

        steps = min(_NOISE_STEPS, space.dimension)
        *_, last = islice(lanczos.tridiagonals(variance, space, space.random()[None]), steps)
        sigma_H = max(0.0, float(lanczos.quadrature(last[0][0], last[1][0])[0][-1])) ** 0.5
        starts = sharpest, gradient, space.random()
        rho = max(_fastest_change(hessian, times, start, radius) for start in starts)
    return Constants(abs(float(largest)), rho, sigma_G, sigma_H, max(norms))


def _fastest_change(hessian: Hessian, times: lanczos.Matrix, u: Tensor, radius: float) -> float:
    """Return the largest change of H·u along a unit vector u that a power iteration finds."""
    space, fastest = hessian._space, 0.0
    for _ in range(_CHANGE_STEPS):
        if not (norm := space.norm(u)):
            break
        u, sides = u / norm, list[Tensor]()
        for step in (radius, -radius):
            with _moved(hessian, step * u):
                sides += times(u[None])
        u = (sides[0] - sides[1]) / (2 * radius)
        before, fastest = fastest, max(fastest, space.norm(u))
        if fastest < 1.01 * before:
            break
    return fastest


@contextlib.contextmanager
def _moved(hessian: Hessian, step: Tensor) -> Iterator[None]:
    batches, space = hessian._terms, hessian._space
    assert isinstance(batches, Batches)
    with contextlib.ExitStack() as stack, torch.no_grad():
        stack.callback(setattr, batches, "weights_may_differ", False)
        batches.weights_may_differ = True
        for param, part in zip(space.params, space.unflatten(step), strict=True):
            weights = local(param).data  # This leaves the version counters of other graphs alone.
            stack.callback(weights.copy_, weights.clone())
            weights.add_(local(part), alpha=int(param.requires_grad))
        yield

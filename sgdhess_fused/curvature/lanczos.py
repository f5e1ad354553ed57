"""The Lanczos method, which finds a symmetric matrix's spectrum from its products alone."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from sgdhess_fused.curvature.space import Space

Matrix = Callable[[Tensor], Tensor]  # multiplies each row of a tensor
# A repeated eigenvalue is overlooked with a probability of about the square root of this.
_LEAST_WEIGHT = 1e-6
# The tolerance is relative to each eigenvalue, but at least to this fraction of the largest one.
_FLOOR = 0.01


def tridiagonals(matrix: Matrix, space: Space, starts: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the diagonals and the off-diagonals so far, with a row for each of the `starts`.

    It keeps no basis. Once a start's Krylov space is exhausted, its further entries are zero.
    """
    current = torch.stack([start / space.norm(start) for start in starts])
    before = torch.zeros_like(current)
    alphas = betas = torch.zeros(len(starts), 0, dtype=torch.float64, device="cpu")
    while True:
        following, steps = matrix(current), []
        for row, (new, now, old) in enumerate(zip(following, current, before, strict=True)):
            size, alpha = space.norm(new), float(space.dots(new, now))
            new.sub_(now, alpha=alpha).sub_(old, alpha=float(betas[row, -1:].sum()))
            beta = _normalize_(space, new, size)
            steps.append((alpha, beta))
        columns = alphas.new_tensor(steps)
        alphas, betas = (
            torch.cat([alphas, columns[:, :1]], 1),
            torch.cat([betas, columns[:, 1:]], 1),
        )
        yield alphas, betas
        before, current = current, following


def quadrature(alphas: Tensor, betas: Tensor) -> tuple[Tensor, Tensor]:
    """Return the Ritz values of one tridiagonal in rising order, and the start's weight in each."""
    steps = min(len(alphas), int(betas.count_nonzero()) + 1)
    values, vectors = torch.linalg.eigh(alphas[:steps].diag() + betas[: steps - 1].diag(-1))
    return values, vectors[0].square()


def eigenpairs(
    matrix: Matrix, space: Space, k: int, tolerance: float, *, by_size: bool = False
) -> tuple[Tensor, Tensor]:
    """Return the k largest eigenvalues, and their vectors as rows. `by_size` needs k = 1.

    One start finds only one vector of a repeated eigenvalue. So further starts search the rest of
    the space, until they have shown that it holds no copy that would belong among the k.
    """
    values, vectors, size = _restarted(matrix, space, k, tolerance, space.zeros(0), by_size)
    while True:
        bar = float(values[-1] + _allowed(values[-1], size, tolerance))
        above = values[values > bar + _allowed(values[-1], size, tolerance)]
        if not len(above) or not _has_more(matrix, space, vectors, bar, float(above[-1])):
            return values, vectors
        count = min(k - 1, space.dimension - k)
        more, more_vectors, _ = _restarted(matrix, space, count, tolerance, vectors, False)
        values, order = torch.cat([values, more]).topk(k)
        vectors = torch.cat([vectors, more_vectors])[order.to(space.device)]


def _restarted(
    matrix: Matrix, space: Space, k: int, tolerance: float, known: Tensor, by_size: bool
) -> tuple[Tensor, Tensor, float]:
    """Thick-restart Lanczos, orthogonal to `known`. It also returns the largest |eigenvalue|."""
    free = space.dimension - len(known)
    capacity = min(free, max(20, 3 * k))
    basis, used, size = space.zeros(capacity + 1), 0, 0.0
    # Column j holds the product of basis vector j, in the basis.
    projected = torch.zeros(capacity + 1, capacity, dtype=torch.float64, device="cpu")
    basis[0] = _new_direction(space, known)
    while True:
        (new,) = matrix(basis[used][None])
        used, length = used + 1, space.norm(new)
        projected[:used, used - 1] = _orthogonalize_(space, new, known, basis[:used])
        projected[used, used - 1] = beta = _normalize_(space, new, length) * (used < free)
        basis[used] = new if beta or used == free else _new_direction(space, known, basis[:used])

        square = projected[:used, :used]
        values, ritz = torch.linalg.eigh((square + square.T) / 2)
        order = (values.abs() if by_size else values).argsort(descending=True)
        values, ritz, size = values[order], ritz[:, order], max(size, float(values.abs().max()))
        allowed = _allowed(values[:k], size, tolerance)
        if used >= k and (beta * ritz[-1, :k].abs() <= allowed).all():
            asymmetry = (square @ ritz[:, :k] - ritz[:, :k] * values[:k]).norm(dim=0)
            if (asymmetry > allowed).any():
                raise RuntimeError(
                    f"The eigenvalues cannot converge to {tolerance=:g}, because the products are "
                    "not symmetric to that accuracy. Raise the tolerance, or compute the loss in a "
                    "wider dtype. A hook that changes gradients can also cause this."
                )
            return values[:k], ritz[:, :k].T.to(basis) @ basis[:used], size
        if used == capacity:
            kept = ritz[:, : (k + capacity) // 2]
            used, last = kept.shape[1], basis[capacity]
            basis[:used], basis[used] = kept.T.to(basis) @ basis[:capacity], last
            top = torch.cat([kept.T @ square @ kept, beta * kept[-1:]])
            projected.zero_()[: used + 1, :used] = top


def _has_more(matrix: Matrix, space: Space, known: Tensor, bar: float, copy: float) -> bool:
    """Whether there is an eigenvalue above `bar` besides `known`. It rules out one at `copy`."""

    def deflated(rows: Tensor) -> Tensor:
        found = matrix(rows)
        _orthogonalize_(space, found[0], known)
        # Rounding lets a little of `known` back in, so its eigenvalues are moved below the bar.
        return found.add_(space.dots(known, rows[0]).to(known) @ known, alpha=2 * bar - copy)

    if len(known) == space.dimension:
        return False
    before, now, total = 0.0, 1.0, 1.0
    for (alphas,), (betas,) in tridiagonals(deflated, space, _new_direction(space, known)[None]):
        if (has_more := bool(quadrature(alphas, betas)[0][-1] > bar)) or not betas[-1]:
            return has_more
        # The start's weight in any eigenvalue is at most 1/Σp², over its Lanczos polynomials p.
        previous = float(betas[-2:-1].sum()) * before
        before, now = now, float(((copy - alphas[-1]) * now - previous) / betas[-1])
        if (total := total + now**2) > space.dimension / _LEAST_WEIGHT:
            break
    return False


def _allowed(values: Tensor, size: float, tolerance: float) -> Tensor:
    return tolerance * values.abs().clamp(min=_FLOOR * size)


def _orthogonalize_(space: Space, vector: Tensor, *bases: Tensor) -> Tensor:
    """Remove the vector's parts along orthonormal rows, and return those along the last basis."""
    total = torch.zeros(len(bases[-1]), dtype=torch.float64, device="cpu")
    for _ in range(2):  # The second round removes the rounding errors of the first.
        for basis in bases:
            parts = space.dots(basis, vector)
            vector.sub_(parts.to(basis) @ basis)
        total += parts
    return total


def _normalize_(space: Space, vector: Tensor, size: float) -> float:
    """Return the vector's norm. One that is mere rounding error of `size` becomes zero."""
    norm = space.norm(vector)
    norm *= norm > 10 * torch.finfo(space.dtype).eps * size
    vector.mul_(1 / norm if norm else 0)
    return norm


def _new_direction(space: Space, *bases: Tensor) -> Tensor:
    _orthogonalize_(space, vector := space.random(), *bases)
    return vector / space.norm(vector)

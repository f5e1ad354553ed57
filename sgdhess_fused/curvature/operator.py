"""The Hessian as a matrix: its products, eigenvalues, trace and spectrum."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import count, islice
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from sgdhess_fused.curvature import lanczos
from sgdhess_fused.curvature.batches import Batches, Term, mean, one_loss
from sgdhess_fused.curvature.products import check_vectors
from sgdhess_fused.curvature.space import Params, Space
from sgdhess_fused.distributed.wrappers import is_distributed
from sgdhess_fused.hessian.nonfinite import NonfiniteTermError
from sgdhess_fused.torch_private.optim import disable_dynamo

if TYPE_CHECKING:
    from scipy.sparse.linalg import LinearOperator

_SAMPLES_A_PASS = 8  # So many random vectors share each batch's forward pass and gradient.


class Hessian:
    """The Hessian of a loss, as a matrix that is never formed. `H @ v` multiplies a vector.

    `Hessian(loss, params)` takes the gradient of one loss once, and keeps its graph for all
    products. `Hessian(loss_fn, params, data)` is the Hessian of the mean of `loss_fn(batch)` over
    `data`, with each batch weighted by the length of its first tensor. Every product then sees the
    same batches and the same random numbers, or it raises. Weights, buffers and `.grad` stay as
    they were.

    v may be a tensor for each parameter, a dict of them by name, a flat vector with the n elements
    of all parameters in order, or an (n, k) matrix of such columns. The result has the same form,
    and is in fp32 or wider. Products are exact or refused, as those of `hvp` are. Under DDP and
    FSDP2, they are the mean over the ranks, which must all make the same calls. Under FSDP2, a flat
    vector holds only this rank's shards.

    Args:
        loss: a tensor of one element with its graph, or a function from a batch to such a tensor.
        params: tensors, or (name, tensor) pairs.
        data: the batches for a function, as a DataLoader, a list or another re-iterable object.
        seed: seeds the random vectors of the methods. torch's own generator is not used.

    Raises:
        ValueError, TypeError: `params` or `data` is empty or invalid, or a vector does not fit.
        RuntimeError: as for `hvp`, or a pass over `data` differs from the first.

    Example:
        >>> x = torch.tensor([1.0, -2.0], requires_grad=True)
        >>> Hessian(x.pow(3).sum(), [x]) @ torch.ones(2)
        tensor([  6., -12.])
    """

    @disable_dynamo
    def __init__(
        self,
        loss: Tensor | Callable[[Any], Tensor],
        params: Params,
        data: Iterable[Any] | None = None,
        *,
        seed: int = 0,
    ) -> None:
        if callable(loss) == (data is None):
            raise TypeError("Call either Hessian(loss, params) or Hessian(loss_fn, params, data).")
        self._space = space = Space(params, seed)
        self._terms: Iterable[tuple[Term, float]]
        self._terms = Batches(loss, data, space) if callable(loss) else one_loss(loss, space)  # type: ignore[arg-type]
        self._together = 1 if data is None else _SAMPLES_A_PASS

    @property
    def shape(self) -> tuple[int, int]:
        """(n, n), where n is the length of a flat vector on this rank."""
        return self._space.length, self._space.length

    def unflatten(self, vector: Tensor) -> list[Tensor]:
        """Return a tensor for each parameter, which under FSDP2 is a DTensor like the parameter.

        Args:
            vector: a flat vector, such as a column of what `eigenpairs` returns.
        """
        return self._space.unflatten(self._checked(vector, dimensions=(1,)))

    def __matmul__(self, vectors: Any) -> Any:
        space = self._space
        if isinstance(vectors, Tensor):
            columns = self._checked(vectors, dimensions=(1, 2))
            return self._times(columns.T).T if columns.ndim == 2 else self._times(columns[None])[0]
        if isinstance(vectors, Mapping):
            if len(space.names) != len(space.params) or vectors.keys() != set(space.names):
                odd = sorted({*vectors} ^ {*space.names})[:3]
                raise ValueError(
                    "A dict of vectors needs exactly the names of the (name, tensor) pairs that "
                    f"were given as params, but differs in {odd}."
                )
            return dict(zip(space.names, self @ [vectors[n] for n in space.names], strict=True))
        check_vectors(space.params, parts := list(vectors))
        return space.unflatten(self._times(space.flatten(parts)[None])[0])

    def _checked(self, flat: Tensor, dimensions: tuple[int, ...]) -> Tensor:
        if flat.ndim not in dimensions or len(flat) != self._space.length or flat.is_complex():
            raise ValueError(
                f"A flat vector must be real and have the size {self._space.length}, but this "
                f"{flat.dtype} tensor has the shape {tuple(flat.shape)}. Use a list for a tensor "
                "with a parameter's shape."
            )
        return flat.detach().to(self._space.device, self._space.dtype)

    @disable_dynamo
    def _times(self, rows: Tensor) -> Tensor:
        if not len(rows):
            return rows.clone()
        return mean(self._terms, lambda term: torch.stack([term.times(row) for row in rows]))

    @contextlib.contextmanager
    def _counted(
        self, title: str, total: int | None = None, most: int | None = None
    ) -> Iterator[lanczos.Matrix]:
        """Yield `_times`, with a progress bar on a terminal and a limit on the products."""
        from tqdm import tqdm

        is_hidden = True if is_distributed() and dist.get_rank() else None
        calls = count(1)
        with tqdm(desc=title, total=total, unit=" products", delay=1, disable=is_hidden) as bar:

            def times(rows: Tensor) -> Tensor:
                if most is not None and next(calls) > most:
                    raise RuntimeError(
                        f"The eigenvalues have not converged after {most} products. Raise "
                        "max_products or the tolerance, or ask for fewer eigenvalues."
                    )
                found = self._times(rows)
                if not self._space.dots(found, found[0]).isfinite().all():
                    raise NonfiniteTermError(
                        "H·v is not finite. Check that the weights and the loss are finite."
                    )
                bar.update(len(rows))
                return found

            yield times

    def eigenpairs(
        self, k: int = 1, *, largest: bool = True, tolerance: float = 1e-3, max_products: int = 1000
    ) -> tuple[Tensor, Tensor]:
        """Return k extreme eigenvalues, the most extreme first, and their vectors as columns.

        The Lanczos method finds them. It keeps max(20, 3k) vectors, however many products it takes.

        Args:
            k: the number of eigenvalues. One that is repeated counts as often as it occurs.
            largest: True gives the most positive eigenvalues, and False the most negative ones.
            tolerance: the bound on ‖Hv − λv‖, and so on the error of λ, as a fraction of |λ|. It is
                relative to a hundredth of the largest |λ| of all if that is more.
            max_products: after this many products, it raises a RuntimeError.
        """
        _check_count("k", k, 1, self._space.dimension)
        _check_count("max_products", max_products, 1)
        if not 0 < tolerance < 1:
            raise ValueError(f"tolerance must be between 0 and 1, not {tolerance}.")
        sign = 1 if largest else -1
        with self._counted("Eigenvalues", most=max_products) as times:
            values, vectors = lanczos.eigenpairs(
                lambda rows: times(rows).mul_(sign), self._space, k, tolerance
            )
        return sign * values.to(vectors), vectors.T

    def trace(self, samples: int = 100) -> tuple[Tensor, Tensor]:
        """Return Hutchinson's estimate of the trace, and its standard error.

        Args:
            samples: the number of random vectors, each of which costs one product.
        """
        _check_count("samples", samples, 2)
        with self._counted("Trace", samples) as times:
            pairs = (zip(rows, times(rows), strict=True) for rows in self._signs(samples))
            estimates = torch.stack([self._space.dots(*pair) for some in pairs for pair in some])
        like = self._space.zeros(0)
        return estimates.mean().to(like), (estimates.std() / samples**0.5).to(like)

    def density(self, steps: int = 50, samples: int = 4) -> tuple[Tensor, Tensor]:
        """Estimate the spectrum by Lanczos quadrature, and return nodes and weights that sum to 1.

        The nodes are in rising order. A weight is the share of the eigenvalues near its node.

        Args:
            steps: the number of nodes from each random vector. More steps resolve more detail.
            samples: the number of random vectors, each of which costs `steps` products.
        """
        _check_count("steps", steps, 1)
        _check_count("samples", samples, 1)
        steps, rules = min(steps, self._space.dimension), list[tuple[Tensor, Tensor]]()
        with self._counted("Spectrum", steps * samples) as times:
            for starts in self._signs(samples):
                *_, last = islice(lanczos.tridiagonals(times, self._space, starts), steps)
                rules += map(lanczos.quadrature, *last)
        nodes, weights = (torch.cat(part).to(starts) for part in zip(*rules, strict=True))
        nodes, order = nodes.sort()
        return nodes, weights[order] / samples

    def _signs(self, samples: int) -> Iterator[Tensor]:
        """Yield rows of random signs, as many at a time as share a pass."""
        for first in range(0, samples, self._together):
            rows = [self._space.random() for _ in range(min(self._together, samples - first))]
            yield torch.stack(rows).ge_(0).mul_(2).sub_(1)

    def to_scipy(self) -> "LinearOperator":
        """Return the matrix as a `scipy.sparse.linalg.LinearOperator`, which takes NumPy arrays."""
        from scipy.sparse.linalg import LinearOperator

        if self._space.ranks.size > 1:
            raise RuntimeError(
                "SciPy needs whole vectors, but these parameters are sharded. Use eigenpairs(), "
                "trace() and density(), or build the Hessian of the model before it is sharded."
            )

        def times(array: Any) -> Any:
            return (self @ torch.tensor(array.copy())).cpu().numpy()

        dtype = "float64" if self._space.dtype == torch.float64 else "float32"
        return LinearOperator(self.shape, times, times, times, dtype, times)


def _check_count(name: str, value: int, least: int, most: float = float("inf")) -> None:
    if not (hasattr(value, "__index__") and least <= value <= most):
        limit = "" if most == float("inf") else f" and at most {most}"
        raise ValueError(f"{name} must be a whole number of at least {least}{limit}, not {value}.")

"""The Hessian-vector product by itself, with no optimizer."""

import contextlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from sgdhess_fused.curvature import float16
from sgdhess_fused.curvature.space import check_params
from sgdhess_fused.distributed import wrappers
from sgdhess_fused.hessian import reruns
from sgdhess_fused.hessian.corrected_loss import check_loss
from sgdhess_fused.hessian.derivatives import registry
from sgdhess_fused.hessian.fsdp.passes import passes_for, raising_on_all_ranks
from sgdhess_fused.hessian.nonfinite import NonfiniteTermError, is_finite, likely_cause
from sgdhess_fused.hessian.passes import FirstPass, Tensors, has_value, scaled
from sgdhess_fused.hessian.torch_version import check_torch
from sgdhess_fused.hessian.watching import watched
from sgdhess_fused.runtime import devices
from sgdhess_fused.torch_private.autograd import is_immutable_zero
from sgdhess_fused.torch_private.optim import disable_dynamo


@disable_dynamo
def hvp(
    loss: Tensor, params: Tensor | Iterable[Tensor], vectors: Tensor | Iterable[Tensor | None]
) -> list[Tensor]:
    """Return H·v, where H is the Hessian of `loss` with respect to all of `params` at once.

    The product uses the same formulas and kernels as `correct()`, and is either exact or refused.
    No parameter's `.grad` changes, and no hook on a parameter runs. The loss keeps its graph, so it
    can serve further products and a backward pass. Under DDP, the product is that of this rank's
    loss. Under FSDP2 it is the mean over the ranks, which must all call this function.

    If the loss was computed in fp16, this function finds a loss scale itself, by computing the
    product a few times.

    Args:
        loss: a tensor of one element, with its graph.
        params: the tensors to differentiate by, or one tensor.
        vectors: for each parameter, a tensor with its shape and device, or None for zeros.

    Returns:
        One tensor for each parameter, with no graph. It is zero if the parameter is frozen or the
        loss does not use it.

    Raises:
        ValueError: the loss is not a scalar, a parameter is listed twice or is complex, or the
            vectors do not match the parameters.
        RuntimeError: the loss has no graph, uses none of the parameters, or has no exact second
            derivative.
        NonfiniteTermError: the product contains inf or NaN, although the gradient does not. This
            check waits for the device.

    Example:
        >>> x = torch.tensor([1.0, 2.0], requires_grad=True)
        >>> hvp(x.pow(3).sum(), [x], [torch.ones(2)])
        [tensor([ 6., 12.])]
    """
    params = [params] if isinstance(params, Tensor) else list(params)
    with raising_on_all_ranks(loss, lambda: params):
        directions: Tensors = [vectors] if isinstance(vectors, Tensor) else list(vectors)
        _check(loss, params)
        check_vectors(params, directions)
    found = Products(loss, params)(directions)
    results = list(map(_like, found, params))
    # Autograd gives both operands of a sum the same tensor, so an in-place edit would hit both.
    uses = Counter(result.untyped_storage() for result in results)
    return [t.clone() if uses[t.untyped_storage()] > 1 or 0 in t.stride() else t for t in results]


class Products:
    """Multiplies vectors by the Hessian of one loss. All products share its first backward pass."""

    def __init__(self, loss: Tensor, params: Sequence[Tensor]) -> None:
        self._vectors: Tensors = ()
        self._first: FirstPass | None = None  # that of the latest run
        # These are the vectors of the run in progress, by their parameters' ids.
        current = self._current = dict[int, Tensor | None]((id(param), None) for param in params)

        def directions(some: Sequence[Tensor], factor: Tensor | None) -> Tensors:
            found = [current[id(param)] for param in some]
            return found if factor is None else scaled(found, factor)

        with raising_on_all_ranks(loss, lambda: params):
            _check(loss, params)
            check_torch()
            self.passes = passes_for(loss, params, directions)
            wrappers.check_hvp(params, self.passes.graph.by_type)

    def __call__(self, vectors: Tensors) -> Tensors:
        self._vectors = vectors
        self._current.update(zip(self._current, vectors, strict=True))
        try:
            with self._on_all_ranks([v is None for v in vectors]):
                return self._checked()
        finally:
            self._vectors = ()
            self._current.update(dict.fromkeys(self._current))

    def take_gradient(self) -> None:
        """Run the first pass now, so that a loss without an exact Hessian is refused now."""
        with self._on_all_ranks("gradient"), torch.enable_grad():
            self._first = self._first_pass(None)

    def gradient(self) -> Tensors:
        """Return the gradient, which under FSDP2 is the mean over the ranks."""
        with self._on_all_ranks("gradient's values"):
            with torch.enable_grad():
                first = self.passes.first(values=True, keeps_grads=True)
            with torch.no_grad():
                return self.passes.averaged(self.passes.for_parameters(first.grads))

    @contextlib.contextmanager
    def _on_all_ranks(self, plan: object) -> Iterator[None]:
        passes = self.passes
        with watched(passes.graph), passes.together(lambda: plan, is_last=True):
            if not any(p.grad_fn is None or p.grad_fn in passes.graph.nodes for p in passes.used):
                passes.prepare()  # This refuses a reentrant checkpoint, which hides its parameters.
                raise RuntimeError(
                    "The loss uses none of params, or all that it uses are frozen. Pass the "
                    "parameters of the model that computed the loss, and get them after any call "
                    "that copies or replaces them."
                )
            yield
        reruns.raise_if_one_differed(wait=True)

    def _checked(self) -> Tensors:
        passes, loss = self.passes, self.passes.loss
        found = self._in_float16() if passes.has_float16 and not loss.is_meta else self._run()
        if devices.can_wait_for(loss.device) and not is_finite(found):
            grads = self._first.values if self._first else ()
            computed = [grad.detach() for grad in grads if grad is not None and has_value(grad)]
            if all(is_finite(tensors) for tensors in (self._vectors, computed, [loss])):
                reruns.raise_if_one_differed(wait=True)
                cause = likely_cause(registry.singular_operators(passes.graph))
                raise NonfiniteTermError(
                    f"H·v is not finite, although the gradient is finite. {cause} After an "
                    "overflow, scale the vectors down. For training, lookahead=True needs no "
                    "second derivative."
                )
        return found

    def _first_pass(self, seed: Tensor | None) -> FirstPass:
        return self.passes.first(seed, values=not all(p.is_leaf for p in self.passes.used))

    def _run(self, seed: Tensor | None = None) -> Tensors:
        """A `seed` is a loss scale, which needs a first pass of its own."""
        if self._first is None or seed is not None:
            self._first = None  # This frees its graph before the next is built.
            with torch.enable_grad():
                self._first = self._first_pass(seed)
        with torch.no_grad():
            found, _ = self.passes.second(self._first, has_float16=False)
            return self.passes.averaged(self.passes.for_parameters(found))

    def _in_float16(self) -> Tensors:
        def run(loss_scale: float, vectors: Tensors) -> Tensors:
            self._current.update(zip(self._current, vectors, strict=True))
            return self._run(torch.ones_like(self.passes.loss) * loss_scale)

        return float16.product(run, self._vectors, self.passes.loss.dtype)


def _like(found: Tensor | None, param: Tensor) -> Tensor:
    if found is None or is_immutable_zero(found):
        return torch.zeros_like(param)
    return (found.to_dense() if found.is_sparse else found).to(param.dtype)


def _check(loss: Tensor, params: Sequence[Tensor]) -> None:
    check_loss(loss, "hvp")
    if not loss.requires_grad:
        raise RuntimeError(
            "The loss has no graph. Compute it outside torch.no_grad(), from tensors that require "
            "a gradient."
        )
    check_params(params)


def check_vectors(params: Sequence[Tensor], vectors: Tensors) -> None:
    if len(params) != len(vectors):
        raise ValueError(
            f"There are {len(params)} params and {len(vectors)} vectors. Give one vector for each "
            "parameter, with None for zeros. A generator can be read only once."
        )
    for index, (param, vector) in enumerate(zip(params, vectors, strict=True)):
        if vector is not None and not (
            isinstance(vector, Tensor)
            and not vector.is_complex()
            and (vector.shape, vector.device) == (param.shape, param.device)
            and getattr(vector, "placements", None) == getattr(param, "placements", None)
        ):
            raise ValueError(
                f"vectors[{index}] must be None, or a real tensor with its parameter's shape "
                f"{tuple(param.shape)}, device {param.device} and sharding."
            )

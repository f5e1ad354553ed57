"""The Hessian-vector product by itself, with no optimizer."""

from collections import Counter
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from sgdhess_fused import devices
from sgdhess_fused.distributed import wrappers
from sgdhess_fused.hessian import probes
from sgdhess_fused.hessian.derivatives import registry
from sgdhess_fused.hessian.derivatives.entries import Stage
from sgdhess_fused.hessian.derivatives.graph import Graph
from sgdhess_fused.hessian.gradients import differentiable_gradients, has_value, inner_pass
from sgdhess_fused.hessian.product import Tensors, float16_product, is_finite, product
from sgdhess_fused.optim.nonfinite import NonfiniteTermError
from sgdhess_fused.torch_private.autograd import is_immutable_zero
from sgdhess_fused.torch_private.optim import disable_dynamo


@disable_dynamo
def hvp(
    loss: Tensor, params: Tensor | Iterable[Tensor], vectors: Tensor | Iterable[Tensor | None]
) -> list[Tensor]:
    """H·v, where H is the Hessian of `loss` over all of `params` at once.

    It is exact or refused wherever `correct()` is, and runs on the same kernels. No `.grad` is
    touched and no hook on a parameter runs. The loss keeps its graph, so it can serve further
    products and a backward pass. Under DDP the product is that of this rank's loss.

    Args:
        loss: a tensor of one element, with its graph.
        params: the tensors to differentiate by, or one tensor.
        vectors: v, a tensor of each one's shape and device. None stands for zeros.

    Returns:
        A tensor like each parameter, with no graph. It is zero for a parameter that is frozen or
        that the loss does not use.

    Raises:
        ValueError: the loss is no scalar, a parameter is listed twice or is complex, or the vectors
            do not match the parameters.
        RuntimeError: the loss has no graph, or has no exact second derivative.
        NonfiniteTermError: the product is not finite though the gradient is. This check waits for
            the device.

    Example:
        >>> x = torch.tensor([1.0, 2.0], requires_grad=True)
        >>> hvp(x.pow(3).sum(), [x], [torch.ones(2)])
        [tensor([ 6., 12.])]
    """
    params = [params] if isinstance(params, Tensor) else list(params)
    directions: Tensors = [vectors] if isinstance(vectors, Tensor) else list(vectors)
    _check(loss, params, directions)
    wrappers.check_correct(params)
    probes.check_guards()
    graph = Graph([loss])
    leaves = set(map(id, graph.leaves))
    used = [
        i
        for i, param in enumerate(params)
        if id(param) in leaves or param is loss or param.grad_fn is not None
    ]
    found = _products(graph, [params[i] for i in used], [directions[i] for i in used])
    by_place = dict(zip(used, found, strict=True))
    return _unshared([_like(by_place.get(i), param) for i, param in enumerate(params)])


def _products(graph: Graph, params: list[Tensor], vectors: Tensors) -> Tensors:
    if not params:
        registry.prepare(graph, Stage.LOSS)  # what hides the parameters is refused there
        return []
    (loss,) = graph.outputs
    has_float16 = graph.has_float16 or devices.autocast_dtype(loss.device) == torch.float16
    values = has_float16 or not all(param.is_leaf for param in params)
    with torch.enable_grad():
        grads = differentiable_gradients(graph, params, values=values)
    with inner_pass(params), torch.no_grad():
        if has_float16 and any(vector is not None for vector in vectors):
            found, factor = float16_product(grads, params, vectors)
            found = [h if h is None else (h.float() / factor.to(h.device)).to(h) for h in found]
        else:
            found = product(grads, params, vectors, retain_graph=True)
    if devices.can_wait_for(loss.device) and not is_finite(found):
        computed = [grad for grad in grads if grad is not None and has_value(grad)]
        if all(is_finite(tensors) for tensors in ([loss], computed, vectors)):
            suspects = ", ".join(registry.singular_operators(graph)) or "an overflow"
            raise NonfiniteTermError(
                f"H·v is not finite, though the gradient is. Suspect {suspects}. Keep such an "
                "operator's argument away from its singular point, as with an eps, or scale the "
                "vectors down. To train, `lookahead=True` needs no second derivative."
            )
    return found


def _like(found: Tensor | None, param: Tensor) -> Tensor:
    if found is None or is_immutable_zero(found):
        return torch.zeros_like(param)
    return (found.to_dense() if found.is_sparse else found).to(param.dtype)


def _unshared(results: list[Tensor]) -> list[Tensor]:
    """Autograd gives both terms of a sum one tensor, which a caller would then scale twice."""
    uses = Counter(result.untyped_storage() for result in results)
    return [t.clone() if uses[t.untyped_storage()] > 1 or 0 in t.stride() else t for t in results]


def _check(loss: object, params: Sequence[Tensor], vectors: Tensors) -> None:
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        got = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise ValueError(f"hvp needs a scalar loss tensor, not {got}. Reduce it, as with mean().")
    if not loss.requires_grad:
        raise RuntimeError(
            "The loss has no graph. Compute it outside torch.no_grad(), from tensors that require "
            "a gradient."
        )
    if len(params) != len(vectors):
        raise ValueError(
            f"There are {len(params)} params and {len(vectors)} vectors. Give one vector for each "
            "parameter, with None for zeros."
        )
    seen: dict[int, int] = {}
    for index, (param, vector) in enumerate(zip(params, vectors, strict=True)):
        if not isinstance(param, Tensor) or param.is_complex():
            raise ValueError(f"params[{index}] must be a real tensor, as in model.parameters().")
        if (first := seen.setdefault(id(param), index)) != index:
            raise ValueError(f"params[{first}] is params[{index}] too. List a tied weight once.")
        if vector is not None and not _fits(vector, param):
            raise ValueError(
                f"vectors[{index}] must be None, or a real tensor with its parameter's shape "
                f"{tuple(param.shape)}, device {param.device} and sharding."
            )


def _fits(vector: object, param: Tensor) -> bool:
    return (
        isinstance(vector, Tensor)
        and not vector.is_complex()
        and (vector.shape, vector.device) == (param.shape, param.device)
        and getattr(vector, "placements", None) == getattr(param, "placements", None)
    )

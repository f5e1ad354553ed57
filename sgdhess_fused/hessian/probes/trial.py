"""Runs one case: its Hessian-vector product must be exact, or be refused by this package."""

import dis
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sgdhess_fused.hessian import function_hooks
from sgdhess_fused.hessian.derivatives.graph import Graph
from sgdhess_fused.hessian.gradients import differentiable_gradients, drop_in_graph
from sgdhess_fused.hessian.probes.cases import Case
from sgdhess_fused.hessian.product import Tensors, product

_STEP, _TOLERANCE = 1e-6, 1e-6
# From a loss and its leaves to gradients that are ready for a product.
Way = Callable[[Tensor, list[Tensor]], Tensors]


class Footprint(NamedTuple):
    """The types of node that a case makes, by the names that this torch gives them."""

    own: set[str]  # the operator's
    gradient: set[str]  # those that its backward ends in
    every: set[str]


def by_correct(loss: Tensor, leaves: list[Tensor]) -> Tensors:
    return differentiable_gradients(loss, leaves, values=False)


def by_drop_in(loss: Tensor, leaves: list[Tensor]) -> Tensors:
    function_hooks.watch(leaves)
    grads = _plain_gradients(loss, leaves, create_graph=True)
    drop_in_graph(grads)
    return grads


def fault(case: Case, way: Way, *, may_refuse: bool) -> str | None:
    """What went wrong, if anything."""
    point, direction = _drawn(case, seed=0), _drawn(case, seed=1)

    def gradient_at(step: float) -> Tensor:
        leaves = [(x + step * d).requires_grad_() for x, d in zip(point, direction, strict=True)]
        return _flat(_plain_gradients(_loss(case.function(*leaves)), leaves), leaves)

    try:
        leaves: list[Tensor] = [torch.nn.Parameter(x.clone()) for x in point]
        loss = _loss(case.function(*leaves))
        if set(map(id, Graph([loss]).leaves)) != set(map(id, leaves)):
            return "its parameters were not found in the graph"
        grads = [g if g is None else g.to_dense() for g in way(loss, leaves)]
        got = _flat(product(grads, leaves, direction, retain_graph=False), leaves)
        want = (gradient_at(_STEP) - gradient_at(-_STEP)) / (2 * _STEP)
    except Exception as error:  # whatever torch has changed, the answer is the same
        if may_refuse and _is_our_refusal(error):
            return None
        return f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
    off = float((got - want).norm() / want.norm())
    return None if off <= _TOLERANCE else f"H·d was off by {off:.1e}"


def footprint(case: Case) -> Footprint:
    """As much of it as can be built."""
    found = Footprint(set(), set(), set())
    leaves = [x.requires_grad_() for x in _drawn(case, seed=0)]
    try:
        output = case.function(*leaves)
        found.own.update(_root_types([output]))
        found.every.update(Graph([loss := _loss(output)]).by_type)
        grads: list[Tensor] = []
        output.grad_fn.register_hook(lambda given, _: grads.extend(given))  # type: ignore[union-attr]
        found.every.update(Graph(_plain_gradients(loss, leaves, create_graph=True)).by_type)
        found.gradient.update(_root_types(grads))
    except Exception:  # `fault` reports it
        pass
    return found


def _root_types(tensors: Tensors) -> list[str]:
    return list(Graph(tensors, stop_at=lambda _: True).by_type)


def _drawn(case: Case, seed: int) -> list[Tensor]:
    generator = torch.Generator().manual_seed(seed)
    return [
        torch.randn(shape, generator=generator, dtype=torch.float64, device="cpu")
        for shape in case.shapes
    ]


def _loss(output: Tensor) -> Tensor:
    """Curved, so that the operator's backward is differentiated in the upstream gradient too."""
    return output.sin().sum()


def _plain_gradients(loss: Tensor, leaves: list[Tensor], create_graph: bool = False) -> Tensors:
    loss.backward(create_graph=create_graph)  # a reentrant checkpoint refuses autograd.grad
    grads = [leaf.grad for leaf in leaves]
    for leaf in leaves:
        leaf.grad = None
    return grads


def _flat(tensors: Tensors, likes: Sequence[Tensor]) -> Tensor:
    pairs = zip(tensors, likes, strict=True)
    dense = (torch.zeros_like(like) if t is None else t.detach().to_dense() for t, like in pairs)
    return torch.cat([tensor.flatten() for tensor in dense])


def _is_our_refusal(error: Exception) -> bool:
    """Whether it comes from a `raise` of ours, and not from an operator that we called."""
    last = error.__traceback__
    assert last is not None
    while last.tb_next is not None:
        last = last.tb_next
    return (
        isinstance(error, RuntimeError)
        and last.tb_frame.f_globals["__name__"].startswith("sgdhess_fused.")
        and last.tb_frame.f_code.co_code[last.tb_lasti] == dis.opmap["RAISE_VARARGS"]
    )

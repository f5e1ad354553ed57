"""Takes a first backward whose gradients lead to the registry's fast formulas.

torch's kernels still compute the gradients. A hook on each layer's node then swaps the graph that
they recorded for one node of ours. A case that is declined keeps autograd's own formula.
"""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node

from sgdhess_fused.devices import autocast_disabled
from sgdhess_fused.hessian.derivatives import registry
from sgdhess_fused.hessian.derivatives.entries import Fast, Gradients, refuse_third_derivative
from sgdhess_fused.hessian.derivatives.formula import Tangents, Wanted, is_ordinary
from sgdhess_fused.hessian.derivatives.graph import Graph
from sgdhess_fused.hessian.derivatives.single_use_weights import SingleUseWeight, single_use_weights
from sgdhess_fused.torch_private.autograd import is_immutable_zero, saved_directly, saved_options
from sgdhess_fused.torch_private.engine import wanted_gradients


class _Saved(NamedTuple):
    tensors: list[Tensor | None]
    options: list[Any]


def gradients(
    graph: Graph, params: Sequence[Tensor], seed: Tensor | Sequence[Tensor] | None, *, values: bool
) -> Gradients:
    """`autograd.grad(graph.outputs, params, seed, create_graph=True, allow_unused=True)`.

    Without `values`, a gradient may be NaN, and good only for differentiating.
    """
    formulas = registry.fast_formulas(graph)
    weights = {} if values else single_use_weights(graph, formulas, params)
    weights = {node: w for node, w in weights.items() if _saved_if_covered(node, formulas[node])}
    skipped = {id(weight.param) for weight in weights.values()}
    asked = [param for param in params if id(param) not in skipped]
    found: dict[int, Tensor | None] = {}
    # The hooks go at once, so that any other pass over this graph is autograd's own.
    with contextlib.ExitStack() as hooks:
        for node, fast in formulas.items():
            hook = functools.partial(_attach_formula, node, fast, weights.get(node), found)
            if fast.hides_grad_mode:
                hooks.enter_context(node.register_prehook(functools.partial(_hide, node, fast)))
            hooks.enter_context(node.register_hook(hook))
        grads = torch.autograd.grad(
            graph.outputs, asked, seed, create_graph=True, allow_unused=True
        )
    found.update(zip(map(id, asked), grads, strict=True))
    return tuple(found[id(param)] for param in params)


def _saved_if_covered(node: Node, fast: Fast) -> _Saved | None:
    tensors = saved_directly(node, fast.layer.tensors)
    if tensors is None or not all(t is None or is_ordinary(t, or_indices=True) for t in tensors):
        return None
    options = saved_options(node, fast.layer.options)
    return _Saved(tensors, options) if fast.covers(*tensors, *options) else None


def _saved_if_served(node: Node, fast: Fast, incoming: Gradients) -> _Saved | None:
    """A norm's statistics get a gradient too if the loss holds one that was taken through it."""
    y_grad, *others = incoming
    if y_grad is None or not is_ordinary(y_grad) or any(grad is not None for grad in others):
        return None
    return _saved_if_covered(node, fast)


def _hide(node: Node, fast: Fast, incoming: Gradients) -> None:
    """Grad mode is off for this node alone, until `_attach_formula` runs."""
    if _saved_if_served(node, fast, incoming):
        torch.set_grad_enabled(False)


def _attach_formula(
    node: Node,
    fast: Fast,
    skipped: SingleUseWeight | None,
    found: dict[int, Tensor | None],
    grads: Gradients,
    incoming: Gradients,
) -> Gradients | None:
    """A `skipped` weight's gradient goes into `found`, as autograd was not asked for it."""
    if fast.hides_grad_mode:
        torch.set_grad_enabled(True)
    y_grad = incoming[0]
    if y_grad is None:
        if skipped is not None:
            found[id(skipped.param)] = None
        return None
    saved = _saved_if_covered(node, fast) if skipped else _saved_if_served(node, fast, incoming)
    if saved is None:
        return None
    slots = fast.layer.slots
    ordered = [grads[slot] for slot in slots]
    if skipped is not None:
        ordered[1] = skipped.param.new_full((), torch.nan).expand_as(skipped.param)
    is_transposed = skipped is not None and skipped.is_transposed
    details = fast.formula, saved.options, ordered, is_transposed
    attached = list(_LayerGradients.apply(details, y_grad, *saved.tensors))
    if skipped is not None:
        found[id(skipped.param)], attached[1] = attached[1], None
    by_slot = dict(zip(slots, attached, strict=True))
    return tuple(by_slot[slot] for slot in range(len(grads)))


class _LayerGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, details: Any, y_grad: Tensor, *tensors: Tensor | None) -> Gradients:
        ctx.formula, ctx.options, grads, ctx.is_transposed = details
        ctx.save_for_backward(y_grad, *tensors)
        ctx.set_materialize_grads(False)
        return tuple(None if grad is None else grad.detach() for grad in grads)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> Gradients:
        nothing = (None,) * len(ctx.needs_input_grad)
        if all(tangent is None for tangent in incoming):
            return nothing
        refuse_third_derivative("A layer under correct()", "Call correct() once, on the final loss")
        y_grad, *tensors = ctx.saved_tensors
        dot = Tangents(*map(_materialized, incoming))
        if dot.weight is not None:
            # A skipped weight's tangent has not come the way from the parameter to the product.
            weight_dot = dot.weight.to(tensors[1])
            dot = dot._replace(weight=weight_dot.T if ctx.is_transposed else weight_dot)
        # A parameter with a wider `grad_dtype` has a wider tangent.
        if dot.x is not None:
            dot = dot._replace(x=dot.x.to(tensors[0].dtype))
        if dot.bias is not None and tensors[1] is not None:
            dot = dot._replace(bias=dot.bias.to(tensors[1].dtype))
        is_wanted = iter(wanted_gradients(ctx))
        flags = [tensor is not None and next(is_wanted) for tensor in (y_grad, *tensors[:2])]
        for_y, for_x, for_weight = [*flags, False][:3]
        wanted = Wanted(for_x, for_weight, for_y)
        with autocast_disabled([y_grad]):
            found = ctx.formula(_materialized(y_grad), dot, wanted, *tensors, *ctx.options)
        return (None, *found, *nothing)[: len(nothing)]


def _materialized(tensor: Tensor | None) -> Tensor | None:
    return tensor.clone() if tensor is not None and is_immutable_zero(tensor) else tensor

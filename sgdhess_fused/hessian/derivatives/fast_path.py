"""Takes a first backward whose gradients lead to the shortcuts' formulas.

torch's kernels still compute the gradients. A hook on each layer's node then swaps the graph that
they recorded for one node of ours. A case that is declined keeps autograd's own formula.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node

from sgdhess_fused.distributed.dtensor import PLAIN_TYPES
from sgdhess_fused.hessian.derivatives import activations, norms, products
from sgdhess_fused.hessian.derivatives.attention import Gradients
from sgdhess_fused.hessian.derivatives.formula import Formula, Tangents, Wanted
from sgdhess_fused.hessian.derivatives.single_use_weights import Weight, lone_weights
from sgdhess_fused.torch_private import autograd
from sgdhess_fused.torch_private import layers as private
from sgdhess_fused.torch_private.compile import is_stand_in


class Shortcut(NamedTuple):
    layout: private.Layout
    formula: Formula
    # Called with the node's saved tensors and options.
    covers: Callable[..., bool] = lambda *_: True


def _has_two_variables(
    x: Tensor | None, weight: Tensor | None, alpha: Any = 1, beta: Any = 1
) -> bool:
    """A product saves an operand only if the other needs a gradient."""
    return x is not None and weight is not None and alpha == beta == 1


def _is_training(*saved: Any) -> bool:
    return saved[-1]


SHORTCUTS = {
    shortcut.layout.kind: shortcut
    for shortcut in (
        Shortcut(private.MM, products.matrix_product, _has_two_variables),
        Shortcut(private.ADDMM, products.matrix_product, _has_two_variables),
        Shortcut(private.CONVOLUTION, products.convolution),
        Shortcut(private.BATCH_NORM, norms.batch_norm, _is_training),
        Shortcut(private.CUDNN_BATCH_NORM, norms.batch_norm, _is_training),
        Shortcut(private.LAYER_NORM, norms.layer_norm),
        Shortcut(private.GELU, activations.gelu),
        Shortcut(private.SILU, activations.silu),
        Shortcut(private.RELU, activations.relu),
        Shortcut(private.LOG_SOFTMAX, activations.log_softmax),
    )
}


class _Layer(NamedTuple):
    shortcut: Shortcut
    tensors: list[Tensor | None]
    options: list[Any]


def gradients(
    outputs: Sequence[Tensor],
    nodes: Sequence[Node],
    params: Sequence[Tensor],
    seed: Tensor | Sequence[Tensor] | None,
    *,
    values: bool,
) -> Gradients:
    """`autograd.grad(outputs, params, seed, create_graph=True, allow_unused=True)`.

    `nodes` are all those behind `outputs`. Without `values`, a gradient may be NaN, and good only
    for differentiating.
    """
    weights = {} if values else lone_weights(outputs, nodes, params)
    weights = {node: weight for node, weight in weights.items() if _covered_layer(node)}
    unread = {id(weight.param) for weight in weights.values()}
    asked = [param for param in params if id(param) not in unread]
    found: dict[int, Tensor | None] = {}
    # The hooks go at once, so that any other pass over this graph is autograd's own.
    with contextlib.ExitStack() as hooks:
        for node in nodes:
            if autograd.kind(node) in SHORTCUTS:
                hook = functools.partial(_rewire, node, weights.get(node), found)
                hooks.enter_context(node.register_hook(hook))
        grads = torch.autograd.grad(outputs, asked, seed, create_graph=True, allow_unused=True)
    found.update(zip(map(id, asked), grads, strict=True))
    return tuple(found[id(param)] for param in params)


def _covered_layer(node: Node) -> _Layer | None:
    shortcut = SHORTCUTS[autograd.kind(node)]
    tensors = private.saved_tensors(node, shortcut.layout)
    if tensors is None or not all(t is None or _is_ordinary(t) for t in tensors):
        return None
    options = private.saved_options(node, shortcut.layout)
    return _Layer(shortcut, tensors, options) if shortcut.covers(*tensors, *options) else None


def _is_ordinary(tensor: Tensor) -> bool:
    return (
        (type(tensor) in PLAIN_TYPES or is_stand_in(tensor))
        and tensor.layout == torch.strided
        and tensor.is_floating_point()
        and not tensor.is_nested
        and tensor.numel() > 0
    )


def _rewire(
    node: Node,
    unread: Weight | None,
    found: dict[int, Tensor | None],
    grads: Gradients,
    incoming: Gradients,
) -> Gradients | None:
    """An `unread` weight's gradient goes into `found`, as autograd was not asked for it."""
    y_grad = incoming[0]
    if y_grad is None:
        if unread is not None:
            found[id(unread.param)] = None
        return None
    if (layer := _covered_layer(node)) is None or (unread is None and not _is_ordinary(y_grad)):
        return None
    slots = layer.shortcut.layout.slots
    ordered = [grads[slot] for slot in slots]
    if unread is not None:
        ordered[1] = unread.param.new_full((), torch.nan).expand_as(unread.param)
    is_transposed = unread is not None and unread.is_transposed
    details = layer.shortcut.formula, layer.options, ordered, is_transposed
    attached = list(_LayerGradients.apply(details, y_grad, *layer.tensors))
    if unread is not None:
        found[id(unread.param)], attached[1] = attached[1], None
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
        if torch.is_grad_enabled():
            raise RuntimeError(
                "The Hessian term has no derivative of its own: backpropagate a corrected loss "
                "without `create_graph=True`."
            )
        y_grad, *tensors = ctx.saved_tensors
        dot = Tangents(*map(_materialized, incoming))
        if dot.weight is not None:
            # An unread weight's tangent has skipped the way from the parameter to the product.
            weight_dot = dot.weight.to(tensors[1])
            dot = dot._replace(weight=weight_dot.T if ctx.is_transposed else weight_dot)
        # A parameter with a wider `grad_dtype` has a wider tangent.
        if dot.x is not None:
            dot = dot._replace(x=dot.x.to(tensors[0].dtype))
        if dot.bias is not None and tensors[1] is not None:
            dot = dot._replace(bias=dot.bias.to(tensors[1].dtype))
        wanted = Wanted(*ctx.needs_input_grad[2:4])
        with torch.autocast(y_grad.device.type, enabled=False):
            found = ctx.formula(_materialized(y_grad), dot, wanted, *tensors, *ctx.options)
        return (None, *found, *nothing)[: len(nothing)]


def _materialized(tensor: Tensor | None) -> Tensor | None:
    return tensor.clone() if tensor is not None and private.is_immutable_zero(tensor) else tensor

"""Extends a captured forward pass by its gradient and Hessian product, and compiles the whole."""

import contextlib
import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.fx import GraphModule
from torch.nn.attention import SDPBackend, sdpa_kernel

from sgdhess_fused.distributed.dtensor import PLAIN_TYPES
from sgdhess_fused.hessian import forward_state as ambient
from sgdhess_fused.hessian.context import twice_differentiable
from sgdhess_fused.hessian.derivatives.graph import nodes_behind
from sgdhess_fused.hessian.gradients import autocast_disabled, differentiable_gradients
from sgdhess_fused.hessian.product import Tensors, product
from sgdhess_fused.torch_private import autograd
from sgdhess_fused.torch_private import compile as private

UNCOMPILED = "optimizer.correct(loss_fn(model, *batch))"
# Up to this many keys, attention is faster as plain operators that the compiler fuses. Beyond, it
# stays on the fused kernel, whose memory is linear in length.
LONGEST_PLAIN_ATTENTION = 256


def refuse(what: str, remedy: str = "") -> NoReturn:
    choice = f"{remedy}, or use" if remedy else "Use"
    raise RuntimeError(f"compile_loss cannot serve {what}. {choice} {UNCOMPILED}.")


def mark_as_loss(loss: Tensor) -> Tensor:
    """Stands in a captured graph, to tell the loss from the other tensors that leave it."""
    return loss.clone()


def plain_function(captured: GraphModule) -> Callable[..., Any]:
    """Called as a module, it would run global module hooks on top of those that it captured."""
    return GraphModule(captured, captured.graph).forward


class Form(enum.Enum):
    GRADIENT = enum.auto()  # g alone
    FOLDED = enum.auto()  # g + H·d as one sum, which saves a matrix product in nine
    APART = enum.auto()  # g, and H·d


class Results(NamedTuple):
    outputs: list[Tensor]  # those of the forward pass
    grads: Tensors  # for each leaf
    hvps: Tensors  # for each moved leaf, if apart


@dataclass
class Survey:
    leaves: list[int]  # the inputs that the loss has a gradient for
    attached: list[int]  # the outputs that would need a gradient
    has_long_attention: bool = False


class LossGraph:
    """A forward pass for inputs of fixed shapes, and what has been compiled from it."""

    def __init__(
        self, forward: GraphModule, inputs: Sequence[Tensor], compiler: private.Compiler
    ) -> None:
        _refuse_hidden_work(forward, inputs)
        self._forward, self._compiler = plain_function(forward), compiler
        self._compiled: dict[tuple[Form, tuple[int, ...]], Callable[..., Results]] = {}
        targets = [getattr(node, "target", None) for node in forward.graph.output_node().args[0]]  # type: ignore[union-attr]
        self.loss_index = targets.index(mark_as_loss)
        self.survey = self._survey(inputs)

    def run(
        self, form: Form, inputs: Sequence[Tensor], moved: Sequence[int], steps: Sequence[Tensor]
    ) -> Results:
        """`steps` holds d for the inputs at `moved`, each laid out as `empty_like` would."""
        key = form, tuple(moved)
        if key not in self._compiled:
            self._compiled[key] = self._compile(form, inputs, moved, steps)
        return self._compiled[key](*(t.detach() for t in inputs), *steps)

    def _outputs(self, inputs: Sequence[Tensor], fused_attention: bool) -> list[Tensor]:
        kernels = contextlib.nullcontext() if fused_attention else sdpa_kernel(SDPBackend.MATH)
        with twice_differentiable(), kernels:
            return list(self._forward(*inputs))

    def _survey(self, inputs: Sequence[Tensor]) -> Survey:
        survey = Survey([], [])

        def look(*stand_ins: Tensor) -> None:
            outputs = self._outputs(stand_ins, fused_attention=True)
            nodes = list(nodes_behind([outputs[self.loss_index]]))
            if any(map(autograd.receives_float16, nodes)):
                refuse(
                    "float16: its gradients would underflow, as they are computed before the loss "
                    "scale is known",
                    "Train in bfloat16",
                )
            if any(map(_is_sparse_embedding, nodes)):  # torch 2.14 fails to trace its backward
                refuse("a sparse embedding", "Pass sparse=False")
            found = {
                id(autograd.leaf_of(n)) for n in nodes if autograd.kind(n) == autograd.LEAF_NODE
            }
            survey.leaves.extend(i for i, t in enumerate(stand_ins) if id(t) in found)
            survey.attached.extend(i for i, t in enumerate(outputs) if t.requires_grad)
            survey.has_long_attention = any(map(_is_long_attention, nodes))

        _trace(look, inputs)
        return survey

    def _compile(
        self, form: Form, inputs: Sequence[Tensor], moved: Sequence[int], steps: Sequence[Tensor]
    ) -> Callable[..., Results]:
        count, places = len(inputs), [self.survey.leaves.index(i) for i in moved]
        present: list[list[bool]] = []

        def whole(*arguments: Tensor) -> list[Tensor]:
            outputs = self._outputs(arguments[:count], self.survey.has_long_attention)
            leaves = [arguments[i] for i in self.survey.leaves]
            loss = outputs[self.loss_index]
            parts = [outputs, *_derivatives(form, loss, leaves, places, arguments[count:])]
            present.extend([t is not None for t in part] for part in parts)
            return [t.detach() for part in parts for t in part if t is not None]

        graph = _trace(whole, [*inputs, *steps])
        examples = [t.detach() for t in (*inputs, *steps)]
        with (
            ambient.RandomState(ambient.devices_in_use(examples)).replayed(),
            torch.no_grad(),
            autocast_disabled(examples),
        ):
            compiled = private.lowered(graph, examples, self._compiler)

        def run(*arguments: Tensor) -> Results:
            # The graph has autocast's casts in it already.
            with torch.no_grad(), autocast_disabled(arguments):
                flat = iter(compiled(*arguments))
            parts: list[Any] = [[next(flat) if p else None for p in part] for part in present]
            return Results(*parts)

        return run


def _derivatives(
    form: Form, loss: Tensor, leaves: list[Tensor], places: list[int], steps: Sequence[Tensor]
) -> tuple[Tensors, Tensors]:
    if form is Form.GRADIENT:
        with autocast_disabled(leaves):
            return _dense(torch.autograd.grad(loss, leaves, allow_unused=True)), ()
    # The compiler drops an unread matrix product, but not one output of a convolution's backward.
    grads = _dense(differentiable_gradients(loss, leaves, values=form is Form.APART))
    moved_grads = [grads[i] for i in places]
    if form is Form.APART:
        return grads, product(moved_grads, [leaves[i] for i in places], steps, retain_graph=False)
    pairs = zip(moved_grads, steps, strict=True)
    curved = [(g, d) for g, d in pairs if g is not None and g.requires_grad]
    outputs, seeds = zip((loss, torch.ones_like(loss)), *curved, strict=True)
    with autocast_disabled(leaves):
        return torch.autograd.grad(outputs, leaves, seeds, allow_unused=True), ()


def _is_long_attention(node: Node) -> bool:
    is_attention = autograd.kind(node) in autograd.ATTENTION_NODES
    return is_attention and autograd.saved(node, "key")[0].shape[2] > LONGEST_PLAIN_ATTENTION


def _is_sparse_embedding(node: Node) -> bool:
    return autograd.kind(node) == autograd.EMBEDDING_NODE and autograd.saved(node, "sparse")[0]


def _dense(grads: Tensors) -> Tensors:
    if any(g is not None and g.is_sparse for g in grads):
        refuse("a sparse gradient", "Pass sparse=False")
    return grads


def _trace(function: Callable[..., Any], inputs: Sequence[Tensor]) -> GraphModule:
    try:
        return private.traced(function, inputs)
    except private.data_dependence_errors() as error:
        refuse(
            f"a number, branch or shape that depends on a tensor's values ({error})",
            "Keep it a tensor of fixed shape, as with torch.where or ignore_index",
        )


def _refuse_hidden_work(forward: GraphModule, inputs: Sequence[object]) -> None:
    for given in inputs:
        if type(given) not in PLAIN_TYPES:
            refuse(
                f"a {type(given).__name__} among the graph's inputs, which must be plain tensors"
            )
    for node in forward.graph.nodes:
        # Capture flattens a custom backward into operators that autograd cannot differentiate.
        if private.is_higher_order(node.target):
            refuse(
                f"a custom Function, backward hook, checkpoint or the like ({node.target})",
                "Write that part with plain torch operations",
            )
        if private.is_collective(node.target):
            refuse("communication between ranks inside the loss", "Move it out of loss_fn")

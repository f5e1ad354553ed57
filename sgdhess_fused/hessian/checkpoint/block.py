"""Activation checkpointing that also saves memory in the second-order pass.

torch's checkpoint recomputes a block for the first backward, whose graph then keeps all that was
recomputed. Here the first backward is itself a checkpoint: it keeps only the block's arguments and
incoming gradients, and its own backward recomputes both the forward and the gradient.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from sgdhess_fused.devices import autocast_disabled
from sgdhess_fused.hessian.checkpoint.replay import Replay, TensorTree
from sgdhess_fused.hessian.derivatives.entries import Gradients, refuse_third_derivative
from sgdhess_fused.hessian.gradients import differentiable_gradients

Result = TypeVar("Result")


def checkpoint(module: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Result:
    """Return `module(*args, **kwargs)`, recomputing its activations instead of keeping them.

    Unlike torch's checkpoint, it saves memory in an exact step, where the module runs four times.
    Each run sees the same random numbers, autocast state and buffers as the first, and leaves
    buffers such as BatchNorm's statistics alone.

    Args:
        module: a module or any other callable.
        args, kwargs: its arguments. Tensors may be nested in tuples, lists and dicts, here and in
            the result.

    Raises:
        RuntimeError: the module changes an argument in place, is under FSDP, or uses a tensor that
            needs a gradient and came in another way. The backward pass raises if such a tensor left
            another way, or if a later run differs from the first.

    Example:
        >>> block, x = torch.nn.Linear(4, 4), torch.randn(2, 4)
        >>> torch.equal(checkpoint(block, x), block(x))
        True
    """
    if not torch.is_grad_enabled():
        return module(*args, **kwargs)
    arguments, inputs = TensorTree.split((args, kwargs))
    replay = Replay(module, arguments)
    result, outputs = replay.record(inputs)
    if any(output.requires_grad for output in outputs):
        attached = iter(_Block.apply(replay, _differentiable(outputs), *inputs, *replay.params))
        outputs = [next(attached) if output.requires_grad else output for output in outputs]
    return result.fill(outputs)


class _Block(torch.autograd.Function):
    """Attaches a block's outputs to its sources: its tensor arguments, then its parameters."""

    @staticmethod
    def forward(ctx: Any, replay: Replay, outputs: list[Tensor], *sources: Tensor) -> Gradients:
        ctx.replay = replay
        ctx.save_for_backward(*sources)
        ctx.set_materialize_grads(False)
        return *(output.detach() for output in outputs), _float16_marker(replay)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> Gradients:
        sources, output_grads = ctx.saved_tensors, incoming[:-1]
        if all(grad is None for grad in output_grads):
            return (None,) * len(ctx.needs_input_grad)
        if torch.is_grad_enabled():
            grads = _BlockGradient.apply(ctx.replay, len(sources), *sources, *output_grads)[:-1]
        else:
            inputs = _detached_inputs(ctx.replay, sources)
            with ctx.replay.again(inputs) as outputs:
                leaves = [*inputs, *ctx.replay.params]
                grads = _vjp(_differentiable(outputs), leaves, output_grads, _plain_gradients)
        return None, None, *grads


class _BlockGradient(torch.autograd.Function):
    """Maps a block's sources and its outputs' gradients to the sources' gradients."""

    @staticmethod
    def forward(ctx: Any, replay: Replay, source_count: int, *tensors: Any) -> Gradients:
        ctx.replay, ctx.source_count = replay, source_count
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        inputs = _detached_inputs(replay, tensors[:source_count])
        output_grads = _detached(tensors[source_count:])
        # The graph is dropped at once. It is built so that what cannot be differentiated is
        # refused now, and not halfway through accumulating gradients.
        with replay.again(inputs) as outputs:
            leaves = [*inputs, *replay.params]
            grads = _vjp(_differentiable(outputs), leaves, output_grads, differentiable_gradients)
        return *(None if g is None else g.detach() for g in grads), _float16_marker(replay)

    @staticmethod
    def backward(ctx: Any, *tangents: Tensor | None) -> Gradients:
        refuse_third_derivative("A checkpointed module", "Call the module directly")
        tensors = ctx.saved_tensors
        inputs = _detached_inputs(ctx.replay, tensors[: ctx.source_count])
        output_grads = _detached(tensors[ctx.source_count :])
        with ctx.replay.again(inputs) as outputs:
            leaves = [*inputs, *ctx.replay.params]
            graph_only = functools.partial(differentiable_gradients, values=False)
            grads = _vjp(_differentiable(outputs), leaves, output_grads, graph_only)
            products = _vjp(grads, [*leaves, *output_grads], tangents[:-1], _plain_gradients)
        return None, None, *products


def _float16_marker(replay: Replay) -> Tensor | None:
    """An extra output that shows the block's fp16, for which d must be scaled, to a graph walk."""
    return torch.empty(0, dtype=torch.float16) if replay.uses_float16 else None


def _vjp(
    outputs: Sequence[Tensor | None],
    leaves: Sequence[Tensor | None],
    seeds: Sequence[Tensor | None],
    gradients: Callable[[list[Tensor], list[Tensor], list[Tensor]], Gradients],
) -> Gradients:
    """Call `gradients` on the outputs and leaves that take part; the other leaves get None."""
    pairs = [
        (output, seed)
        for output, seed in zip(outputs, seeds, strict=True)
        if output is not None and output.requires_grad and seed is not None
    ]
    if not pairs:
        return (None,) * len(leaves)
    grads = iter(gradients([o for o, _ in pairs], _differentiable(leaves), [s for _, s in pairs]))
    return tuple(next(grads) if t is not None and t.requires_grad else None for t in leaves)


def _plain_gradients(outputs: list[Tensor], leaves: list[Tensor], seeds: list[Tensor]) -> Gradients:
    with autocast_disabled([*outputs, *leaves]):
        return torch.autograd.grad(outputs, leaves, seeds, allow_unused=True)


def _differentiable(tensors: Sequence[Tensor | None]) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor is not None and tensor.requires_grad]


def _detached_inputs(replay: Replay, sources: Sequence[Tensor]) -> list[Tensor]:
    return _detached(sources[: len(sources) - len(replay.params)])


def _detached(tensors: Sequence[Tensor | None]) -> list[Any]:
    return [None if t is None else t.detach().requires_grad_(t.requires_grad) for t in tensors]

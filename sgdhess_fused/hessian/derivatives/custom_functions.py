"""Tells whether a torch.autograd.Function's backward shows autograd all that it depends on.

A fused loss takes its gradient in the forward pass and returns it times the upstream gradient. Its
graph is that of a linear Function, so only trying it tells the two apart. Each Function that keeps
numbers for its backward is tried once, for each pattern of arguments.
"""

import functools
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from sgdhess_fused.distributed.dtensor import PLAIN_TYPES
from sgdhess_fused.hessian.derivatives import function_probe, linear_loss
from sgdhess_fused.hessian.derivatives.entries import Gradients
from sgdhess_fused.hessian.derivatives.refusals import REWRITE
from sgdhess_fused.torch_private import functions
from sgdhess_fused.torch_private.autograd import version

_REMEDY = (
    "Give it a plain torch equivalent with `sgdhess_fused.register_second_derivative`, write that "
    "part with differentiable torch operations (for a fused or chunked loss, its plain form), or "
    "use `lookahead=True`, which needs no second derivative."
)
_CALL, _RECORD = "_sgdhess_call", "_sgdhess_record"
_OUR_OPERATORS = {
    functions.function_name_of_operator(operator)
    for operator in (linear_loss.linear_losses, linear_loss.linear_loss_gradients)
}
Reference = Callable[..., Any]


@dataclass(eq=False)
class Arguments:
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    autocast: Callable[[], AbstractContextManager[Any]] = nullcontext  # as the call had it


@dataclass
class Record:
    """What is known of one Function, by pattern of arguments."""

    reference: Reference | None = None
    # Why it is refused, or None once it has passed.
    verdicts: dict[Hashable, str | None] = field(default_factory=dict)
    leaves_arguments_alone: set[Hashable] = field(default_factory=set)
    # Nodes share the arguments of one call to try it on, so that they hold few tensors.
    samples: weakref.WeakValueDictionary[Hashable, Arguments] = field(
        default_factory=weakref.WeakValueDictionary
    )


class Kept(NamedTuple):
    """What the forward left for the backward."""

    has_numbers: bool
    has_unexplained_numbers: bool  # neither arguments nor in autograd's sight


@dataclass
class Call:
    """What a node keeps of its own call. A plain backward frees the arguments."""

    pattern: Hashable
    constants: frozenset[int] = frozenset()  # the ids of its tensor arguments
    arguments: Arguments | None = None  # its own if there is a reference, else a sample
    versions: list[int] | None = None  # of its own arguments
    kept: Kept | None = None  # as it was before the backward, which may throw it away


def record_of(node_class: type) -> Record:
    if _RECORD not in vars(node_class):
        setattr(node_class, _RECORD, Record())
    return getattr(node_class, _RECORD)


def call_of(node: Any) -> Call | None:
    return getattr(node, _CALL, None)


def is_ours(node: Node) -> bool:
    function = functions.function_of(node)
    return function.__module__.startswith("sgdhess_fused.") or function.__name__ in _OUR_OPERATORS


def arguments_for_reference(node: Node) -> Arguments | None:
    call = call_of(node)
    return call.arguments if call is not None and call.versions is not None else None


def forget_arguments(node: Node) -> None:
    if (call := call_of(node)) is not None:
        call.arguments = call.versions = None


def note_call(
    node: Node, args: Sequence[Any], kwargs: Mapping[str, Any], reference: Reference | None
) -> None:
    if record_of(type(node)).reference is not reference:
        setattr(type(node), _RECORD, Record(reference))
    record, values = record_of(type(node)), (*args, *kwargs.values())
    call = Call(tuple(map(_pattern_of, values)))
    if record.reference is not None:
        if call.pattern not in record.leaves_arguments_alone:
            args = [value.clone() if isinstance(value, Tensor) else value for value in args]
        call.arguments = Arguments(args, kwargs, _autocast_as_now(args))
        call.versions = versions_of(args)
    elif call.pattern not in record.verdicts:
        call.constants = frozenset(id(v) for v in values if isinstance(v, Tensor))
        call.arguments = record.samples.get(call.pattern)
        if call.arguments is None:
            sample = Arguments([_detached(value) for value in args], kwargs)
            call.arguments = record.samples[call.pattern] = sample
    setattr(node, _CALL, call)


def _autocast_as_now(args: Sequence[Any]) -> Callable[[], AbstractContextManager[Any]]:
    kind = next((value.device.type for value in args if isinstance(value, Tensor)), "cpu")
    if not torch.amp.is_autocast_available(kind):
        return nullcontext
    now = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
    return functools.partial(torch.autocast, kind, *now, cache_enabled=False)


def versions_of(args: Sequence[Any]) -> list[int]:
    return [version(value) for value in args if isinstance(value, Tensor)]


def _pattern_of(value: Any) -> object:
    """What may choose between branches of a Function. Sizes and weights vary too much."""
    if isinstance(value, Tensor):
        return type(value) in PLAIN_TYPES, value.requires_grad, value.device.type
    return value if isinstance(value, bool | str) else type(value)


def _detached(value: Any) -> Any:
    needs_grad = isinstance(value, Tensor) and value.requires_grad
    return value.detach().requires_grad_() if needs_grad else value


def marked_once_differentiable(subject: str) -> str:
    return f"{subject} is marked once_differentiable, so the Hessian term would miss it. {_REMEDY}"


UNNAMED_MARKED = marked_once_differentiable("A custom Function's backward")


def once_differentiable(node: Node) -> str | None:
    if not functions.is_python_function(node):
        return None
    is_marked = functions.is_once_differentiable(node) and record_of(type(node)).reference is None
    return marked_once_differentiable(node.name()) if is_marked else None


class RefusedGradient(torch.autograd.Function):
    """Marks a parameter's gradient with the reason why it has no exact derivative."""

    @staticmethod
    def forward(ctx: Any, grad: Tensor, param: Tensor, reason: str) -> Tensor:
        ctx.reason = reason
        return grad.detach()

    @staticmethod
    def backward(ctx: Any, tangent: Tensor) -> Gradients:
        return tangent, None, None


REFUSED_GRADIENT = f"{RefusedGradient.__name__}Backward"


def mark_of(node: Any) -> str:
    return node.reason


def has_passed(node: Node, grads: Gradients, incoming: Gradients) -> bool:
    """Whether `refusal` is sure to find nothing, without trying the Function."""
    call, verdicts = call_of(node), record_of(type(node)).verdicts
    return (
        call is not None
        and verdicts.get(call.pattern, "untried") is None
        and not _is_opaque(grads, incoming)
    )


def refusal(node: Node, grads: Gradients, incoming: Gradients) -> str | None:
    """Why the `grads` that `node` has just computed with a graph have no exact derivative."""
    if not functions.is_python_function(node):
        return _opaque(node.name(), REWRITE) if _is_opaque(grads, incoming) else None
    if is_ours(node):
        return None
    record, call = record_of(type(node)), call_of(node)
    name = functions.display_name(functions.function_of(node))
    if call is not None and arguments_for_reference(node) is not None:
        return _check_reference(node, record, call, name)
    if functions.is_once_differentiable(node):
        return marked_once_differentiable(name)
    if _is_opaque(grads, incoming):
        return _opaque(name, _REMEDY)
    is_known = call is not None and record.reference is None
    if call is not None and is_known and call.pattern in record.verdicts:
        return record.verdicts[call.pattern]

    kept = call.kept if call is not None and call.kept is not None else _kept(node, call)
    hides = _try(node, call) if kept.has_numbers else False
    is_certain, reason = hides is not None, None
    if hides if is_certain else kept.has_unexplained_numbers:
        reason = (
            f"{name} {'hides' if is_certain else 'may hide'} its curvature: as in a fused loss, "
            "its backward uses numbers from the forward pass that autograd takes for constants, "
            f"so the Hessian term would be wrong. {_REMEDY}"
        )
    if call is not None and is_known and call.arguments is not None:
        record.verdicts[call.pattern] = reason
    return reason


@contextmanager
def explaining_writes(node: Node) -> Iterator[None]:
    """Under create_graph=True, torch stops a backward that fills buffers of its own."""
    try:
        yield
    except RuntimeError as error:
        if "don't support automatic differentiation" not in str(error):
            raise
        name = functions.display_name(functions.function_of(node))
        raise RuntimeError(f"{_opaque(name, _REMEDY)} torch says: {error}") from error


def _opaque(name: str, remedy: str) -> str:
    cause = f"{name} computes its gradients outside autograd, so the Hessian term would miss it."
    return f"{cause} {remedy}"


def _is_opaque(grads: Gradients, incoming: Gradients) -> bool:
    given = [grad for grad in grads if grad is not None]
    # A fresh leaf can need a gradient and still lead nowhere.
    attached = any(g.grad_fn is not None or any(g is other for other in incoming) for g in given)
    # A gradient is linear in the incoming one, so only zeros can be independent of it.
    return (
        any(grad is not None and grad.requires_grad for grad in incoming)
        and not attached
        and any(grad.requires_grad or bool(grad.any()) for grad in given)
    )


def note_what_was_kept(node: Node) -> None:
    call = call_of(node)
    if call and call.kept is None and call.pattern not in record_of(type(node)).verdicts:
        call.kept = _kept(node, call)


def _kept(node: Node, call: Call | None) -> Kept:
    values = functions.kept_values(node, _CALL)
    unexplained = any(_may_depend_on_arguments(value, call) for value in values)
    return Kept(any(map(_is_numbers, values)), unexplained)


def _is_numbers(value: Any) -> bool:
    """A backward that reads only masks, indices and sizes is piecewise linear."""
    if isinstance(value, Tensor):
        return value.is_floating_point() or value.is_complex()
    return isinstance(value, float) or hasattr(value, "__array__")


def _may_depend_on_arguments(value: Any, call: Call | None) -> bool:
    if not isinstance(value, Tensor):
        return hasattr(value, "__array__")
    is_given = isinstance(value, nn.Parameter) or (call is not None and id(value) in call.constants)
    return _is_numbers(value) and not (value.requires_grad or is_given)


def _can_run(arguments: Arguments) -> bool:
    tensors = [value for value in arguments.args if isinstance(value, Tensor)]
    return all(type(t) in PLAIN_TYPES and not (t.is_meta or t.is_complex()) for t in tensors)


def _runner(node: Node, arguments: Arguments) -> Callable[..., Any]:
    function = functions.function_of(node)
    return lambda *args: functions.apply_again(function, args, arguments.kwargs)


def _try(node: Node, call: Call | None) -> bool | None:
    if call is None or call.arguments is None or not _can_run(call.arguments):
        return None
    return function_probe.hides_curvature(_runner(node, call.arguments), call.arguments.args)


def run_reference(
    node: Node, arguments: Arguments, *args: Any, incoming: Gradients | None = None
) -> list[Any]:
    """Its outputs. Given their `incoming` gradients, a lazy output that has none is left out."""
    reference = record_of(type(node)).reference
    assert reference is not None
    given, kwargs = functions.users_arguments(functions.function_of(node), args, arguments.kwargs)
    result = reference(*given, **kwargs)
    outputs = result if isinstance(result, tuple | list) else (result,)
    unwanted = {place for place, grad in enumerate(incoming or ()) if grad is None}
    return [y() if callable(y) and i not in unwanted else y for i, y in enumerate(outputs)]


def _check_reference(node: Node, record: Record, call: Call, name: str) -> str | None:
    arguments = call.arguments
    assert arguments is not None
    if versions_of(arguments.args) != call.versions:
        return (
            f"An argument of {name} was changed in place after the call, and its registered "
            "equivalent needs the old values. Change a clone, or use `lookahead=True`."
        )
    if call.pattern not in record.verdicts and _can_run(arguments):
        reference = functools.partial(run_reference, node, arguments)
        with arguments.autocast():
            same, writes = function_probe.compare(
                _runner(node, arguments), reference, arguments.args
            )
        if not writes:
            record.leaves_arguments_alone.add(call.pattern)
        record.verdicts[call.pattern] = None if same else (
            f"{name} and the equivalent that was given to `register_second_derivative` have "
            "different gradients. Make it compute the same outputs, with no random numbers of its "
            "own, or use `lookahead=True`."
        )  # fmt: skip
    return record.verdicts.get(call.pattern)

"""`twice_differentiable()`: a forward pass that avoids what cannot be differentiated twice."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from sgdhess_fused.hessian.derivatives import registry
from sgdhess_fused.hessian.derivatives.entries import Stage
from sgdhess_fused.hessian.derivatives.graph import Graph
from sgdhess_fused.torch_private.autograd import (
    function_modes,
    next_sequence_number,
    sequence_number,
)

# Where each takes `dropout_p`. A mode is off while it handles a call, so it never sees the
# attention inside multi_head_attention_forward.
_DROPOUT_POSITION = {
    functional.scaled_dot_product_attention: 4,
    functional.multi_head_attention_forward: 10,
}
_RNNS = {torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu}
_BACKWARD_PASSES = {Tensor.backward, torch.autograd.backward, torch.autograd.grad}


@contextlib.contextmanager
def twice_differentiable() -> Iterator[None]:
    """Run a forward pass so that its gradient has an exact derivative.

    `loss.backward(create_graph=True)` needs it for fused attention, weight_norm and hardsigmoid.
    `opt.correct(loss)` needs it only on a GPU, for attention with dropout and for RNNs. Those two
    are also all whose kernels it changes: to the MATH backend, and away from cuDNN.

    Example:
        >>> x = torch.randn(1, 2, 4, 8, requires_grad=True)
        >>> optimizer = SGDHess([x])
        >>> for _ in range(2):
        ...     optimizer.zero_grad()
        ...     with twice_differentiable():
        ...         loss = torch.nn.functional.scaled_dot_product_attention(x, x, x).square().mean()
        ...     loss.backward(create_graph=True)
        ...     optimizer.step()
    """
    with _TwiceDifferentiable() as mode:
        yield
    mode.prepare_new_nodes()


def is_active() -> bool:
    return any(isinstance(mode, _TwiceDifferentiable) for mode in function_modes())


class _TwiceDifferentiable(TorchFunctionMode):
    """Prepares the nodes made inside it at its end, or before a backward pass inside it."""

    def __init__(self) -> None:
        super().__init__()
        self._first = None if torch.compiler.is_compiling() else next_sequence_number()
        self._results: list[weakref.ref[Tensor]] = []

    def prepare_new_nodes(self) -> None:
        if (first := self._first) is not None:
            alive, self._results = [result() for result in self._results], []
            graph = Graph(alive, stop_at=lambda node: sequence_number(node) < first)
            registry.prepare(graph, Stage.FORWARD)
            self._first = next_sequence_number()

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or not torch.is_grad_enabled():
            return func(*args, **kwargs)
        if func in _BACKWARD_PASSES:
            self.prepare_new_nodes()
        if func in _RNNS or func in _DROPOUT_POSITION:
            with _kernels_for(func, args, kwargs):
                result = func(*args, **kwargs)
        else:
            result = func(*args, **kwargs)
        for output in result if isinstance(result, tuple | list) else (result,):
            if isinstance(output, Tensor):
                self._results.append(weakref.ref(output))
        return result


def _kernels_for(
    func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> contextlib.AbstractContextManager[Any]:
    if func in _RNNS:
        return _cudnn_disabled()
    if func in _DROPOUT_POSITION:
        position = _DROPOUT_POSITION[func]
        dropout_p = args[position] if position < len(args) else kwargs.get("dropout_p", 0)
        if dropout_p and kwargs.get("training", True):
            return sdpa_kernel(SDPBackend.MATH)
    return contextlib.nullcontext()


@contextlib.contextmanager
def _cudnn_disabled() -> Iterator[None]:
    # torch.backends.cudnn.flags would also reset every flag that it is not given.
    enabled = torch.backends.cudnn.enabled
    torch.backends.cudnn.enabled = False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = enabled

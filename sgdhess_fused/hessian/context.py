"""`twice_differentiable()`: a forward pass that avoids what cannot be differentiated twice."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from sgdhess_fused.hessian.derivatives.graph import nodes_behind
from sgdhess_fused.hessian.derivatives.repairs import repair_forward_node
from sgdhess_fused.torch_private import autograd as private

# Where each takes `dropout_p`. A mode is off while it handles a call, so it never sees the
# attention inside multi_head_attention_forward.
_DROPOUT_POSITION = {
    functional.scaled_dot_product_attention: 4,
    functional.multi_head_attention_forward: 10,
}
_RNNS = {torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu}
_WATCHED = {*_DROPOUT_POSITION, *_RNNS, functional.hardsigmoid, private.weight_norm}


@contextlib.contextmanager
def twice_differentiable() -> Iterator[None]:
    """Run a forward pass so that its gradient has an exact derivative.

    `loss.backward(create_graph=True)` needs it for fused attention, weight_norm and hardsigmoid.
    `opt.correct(loss)` needs it only on a GPU, for attention with dropout and for RNNs.

        with twice_differentiable():
            loss = loss_fn(model(x), y)
        loss.backward(create_graph=True)
        opt.step()
    """
    with _TwiceDifferentiable():
        yield


def is_active() -> bool:
    return any(isinstance(mode, _TwiceDifferentiable) for mode in private.function_modes())


class _TwiceDifferentiable(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or func not in _WATCHED or not torch.is_grad_enabled():
            return func(*args, **kwargs)
        first = private.next_sequence_number()
        with _kernels_for(func, args, kwargs):
            result = func(*args, **kwargs)
        outputs = [result] if isinstance(result, Tensor) else result
        for node in nodes_behind(outputs, lambda node: private.sequence_number(node) < first):
            repair_forward_node(node)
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

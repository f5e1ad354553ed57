"""Attention's second derivative as one operator, so that a trace does not unroll its tiles."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sgdhess_fused.hessian.derivatives import attention_maths
from sgdhess_fused.hessian.derivatives.attention_maths import Operands, Settings


def second_derivative(
    inputs: Operands,
    tangents: Operands,
    output: Tensor,
    output_grad: Tensor,
    settings: Settings,
    *,
    for_bias: bool,
) -> tuple[Operands, Tensor]:
    """As in `attention_maths`."""
    output_dot, query, key, value, *bias = _operator(
        [*inputs, *tangents], output, output_grad, *settings, for_bias
    )
    return Operands(query, key, value, bias[0] if bias else None), output_dot


@torch.library.custom_op("sgdhess_fused::attention_second_derivative", mutates_args=())
def _operator(
    operands: Sequence[Tensor | None],
    output: Tensor,
    output_grad: Tensor,
    scale: float,
    causal_offset: int | None,
    for_bias: bool,
) -> list[Tensor]:
    inputs, tangents = Operands._make(operands[:4]), Operands._make(operands[4:])
    grads_dot, output_dot = attention_maths.second_derivative(
        inputs, tangents, output, output_grad, Settings(scale, causal_offset), for_bias=for_bias
    )
    return [output_dot, *(grad for grad in grads_dot if grad is not None)]


@_operator.register_fake
def _layouts(
    operands: Sequence[Tensor],
    output: Tensor,
    output_grad: Tensor,
    scale: float,
    causal_offset: int | None,
    for_bias: bool,
) -> list[Tensor]:
    query, key, value = operands[:3]
    results = [torch.empty_like(tensor) for tensor in (output_grad, query, key, value)]
    return [*results, query.new_empty(*query.shape[:3], key.shape[2])] if for_bias else results

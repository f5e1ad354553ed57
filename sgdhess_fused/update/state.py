"""Makes and checks the buffers in `optimizer.state`. docs/api.md describes its keys."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from sgdhess_fused.distributed.dtensor import is_sharded, local
from sgdhess_fused.update.strides import is_dense, same_order


@contextlib.contextmanager
def making_state() -> Iterator[None]:
    """State made under inference_mode could not be written to outside it."""
    with torch.inference_mode(False), torch.no_grad():
        yield


def new_buffer(param: Tensor, dtype: torch.dtype, values: Tensor | None = None) -> Tensor:
    """A dense buffer in the weight's element order, holding `values` or zeros."""
    order = torch.preserve_format if is_dense(local(param)) else torch.contiguous_format
    buffer = torch.zeros_like(param, dtype=dtype, memory_format=order)
    return buffer if values is None else buffer.copy_(values.detach())


def buffer_fits(buffer: Tensor, param: Tensor, dtype: torch.dtype) -> bool:
    weight, values = local(param), local(buffer)
    in_order = same_order(values, weight) if is_dense(weight) else values.is_contiguous()
    return in_order and values.dtype == dtype and values.device == weight.device


def buffer_mismatch(buffer: object, param: Any) -> str | None:
    """Why `buffer` cannot be state of `param`, if it cannot."""
    if not isinstance(buffer, Tensor) or not buffer.is_floating_point() or buffer.is_sparse:
        return "is not a dense tensor of real numbers"
    if buffer.shape != param.shape:
        return f"has shape {tuple(buffer.shape)}, but the parameter has {tuple(param.shape)}"
    if is_sharded(buffer) != is_sharded(param) or local(buffer).shape != local(param).shape:
        return "is not sharded as the parameter is (torch.distributed.checkpoint can reshard it)"
    return None
